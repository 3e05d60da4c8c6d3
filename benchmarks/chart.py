"""Draws the README's chart from the recorded results: python -m benchmarks.chart"""

from pathlib import Path

from benchmarks.report import draw_gains

RESULTS = Path(__file__).parents[1] / "docs" / "results"
# A bar's title, the page, and its row.
BARS = (
    (
        "An epoch in Ultralytics' trainer, beside its own",
        "zen3/ultralytics",
        "In its trainer: a yolov8n epoch",
    ),
    ("An epoch of rsfast train, beside Ultralytics", "zen5/cpu", "Second epoch"),
    ("An image file to boxes, beside Ultralytics", "zen5/cpu", "An NWPU file to boxes, `yolov8n`"),
    ("A 12,000 px scene, beside SAHI", "zen5/cpu", "A 12,000 px scene"),
    ("The network alone, beside OpenVINO", "zen5/cpu", "RS-FeatFuseNet, batch 1, bfloat16"),
)


def gain_in(page, work):
    lines = (RESULTS / f"{page}.md").read_text(encoding="utf-8").splitlines()
    cells = next(line for line in lines if line.startswith(f"| {work} |")).split("|")
    return float(cells[5].strip().removesuffix("x"))


if __name__ == "__main__":
    gains = {title: gain_in(page, work) for title, page, work in BARS}
    draw_gains(gains, "Speed-up on two CPU cores", RESULTS / "speed.png")
