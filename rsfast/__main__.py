from rsfast.cli import main

main()
