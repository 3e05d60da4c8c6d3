"""Draws the README's chart from the recorded results: python -m benchmarks.chart"""

from pathlib import Path

from benchmarks.report import draw_gains

RESULTS = Path(__file__).parents[1] / "docs" / "results"
# A bar's title, the machine, and its row.
BARS = (
    ("An epoch in Ultralytics' trainer, beside its own", "zen3", "In its trainer: a yolov8n epoch"),
    ("An epoch of rsfast train, beside Ultralytics", "zen5", "Second epoch"),
    ("An image file to boxes, beside Ultralytics", "zen5", "An NWPU file to boxes, `yolov8n`"),
    ("A 12,000 px scene, beside SAHI", "zen5", "A 12,000 px scene"),
    ("The network alone, beside OpenVINO", "zen5", "RS-FeatFuseNet, batch 1, bfloat16"),
)


def gain_in(machine, work):
    lines = (RESULTS / machine / "cpu.md").read_text(encoding="utf-8").splitlines()
    cells = next(line for line in lines if line.startswith(f"| {work} |")).split("|")
    return float(cells[5].strip().removesuffix("x"))


if __name__ == "__main__":
    gains = {title: gain_in(machine, work) for title, machine, work in BARS}
    draw_gains(gains, "Speed-up on two CPU cores", RESULTS / "speed.png")
