import ast
from pathlib import Path

ORDER = [
    "files",
    "names",
    "bands",
    "framing",
    "processes",
    "ops",
    "nn",
    "models",
    "integrations",
    "data",
    "inference",
    "evaluation",
    "training",
    "diagnostics",
    "cli",
]
SOURCE = Path(__file__).parents[1] / "rsfast"


def test_imports_run_one_way():
    pairs = {
        (path.relative_to(SOURCE).parts[0], node.module.split(".")[1])
        for path in SOURCE.glob("*/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rsfast.")
    }
    assert len(pairs) > len(ORDER)
    assert {(a, b) for a, b in pairs if ORDER.index(a) < ORDER.index(b)} == set()
    assert not pairs & {("data", "models"), ("data", "integrations")}
