import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


# Ultralytics' defaults are made small, so that the examples can leave them out.
SHORT_RUNS = """
import ultralytics
vars(ultralytics.utils.DEFAULT_CFG).update(epochs=1, imgsz=64, plots=False)
ultralytics.YOLO("yolov8n.yaml").save("yolov8n.pt")
"""
RUN_EACH = "import sys\nfor example in sys.argv[1:]: exec(example, {'__name__': '__main__'})"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, request):
    text = page.read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    if any("ultralytics" in example for example in examples):
        request.getfixturevalue("ultralytics")
        shutil.copytree(request.getfixturevalue("yolo_data").parent, tmp_path, dirs_exist_ok=True)
        examples.insert(0, SHORT_RUNS)
    for name, contents in re.findall(r"```yaml\n# (\S+)\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(contents, encoding="utf-8")
    command = [sys.executable, "-c", RUN_EACH, *examples]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == 0
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
