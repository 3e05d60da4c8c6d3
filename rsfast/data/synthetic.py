"""Generated aerial scenes in NWPU's layout, for the demo and the tests."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rsfast.data.formats.nwpu import LABELS, NAMES, POSITIVES

OVERSAMPLING = 2  # scenes are drawn this much larger, for smooth edges
CELLS = 3  # objects sit in the cells of a grid, so that they do not overlap


def _mirrored(half: list[tuple[float, float]]) -> np.ndarray:
    return np.array(half + [(x, -y) for x, y in reversed(half)])


_TURN = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_CIRCLE = 0.75 * np.stack([np.cos(_TURN), np.sin(_TURN)], axis=1)
_COURT, _ROOF = _mirrored([(0.88, 0.46), (-0.88, 0.46)]), _mirrored([(0.7, 0.55), (-0.7, 0.55)])
_HULL = _mirrored([(1, 0), (0.55, 0.27), (-0.95, 0.27)])
_AIRPLANE = _mirrored(
    [
        (1, 0.04),
        (0.8, 0.12),
        (0.3, 0.12),
        (-0.25, 0.95),
        (-0.4, 0.92),
        (-0.15, 0.12),
        (-0.7, 0.1),
        (-0.9, 0.38),
        (-1, 0),
    ]
)

# Each kind is polygons within the unit circle, with their colours. The first is its outline.
KINDS = {
    "airplane": [(_AIRPLANE, (235, 235, 240))],
    "ship": [(_HULL, (60, 70, 105)), (_HULL * 0.45 - (0.3, 0), (225, 225, 220))],
    "storage tank": [(_CIRCLE, (170, 170, 165)), (_CIRCLE * 0.8, (228, 226, 215))],
    "tennis court": [
        (_COURT, (240, 240, 240)),
        (_COURT * (0.43, 0.82) + (0.42, 0), (55, 115, 170)),
        (_COURT * (0.43, 0.82) - (0.42, 0), (55, 115, 170)),
    ],
    "building": [(_ROOF, (150, 95, 75)), (_ROOF * (1, 0.5) + (0, 0.27), (120, 75, 60))],  # no label
}


def write_scenes(folder: Path, count: int, size: int, seed: int = 0) -> None:
    (folder / POSITIVES).mkdir(parents=True)
    (folder / LABELS).mkdir()
    for index in range(count):
        image, labels = draw_scene(size, np.random.default_rng([seed, index]))
        image.save(folder / POSITIVES / f"{index:04}.jpg", quality=92)
        (folder / LABELS / f"{index:04}.txt").write_text("".join(labels))


def draw_scene(size: int, rng: np.random.Generator) -> tuple[Image.Image, list[str]]:
    """Fields, roads and objects with shadows. Returns the scene and its lines of labels."""
    side = size * OVERSAMPLING
    ground = rng.uniform((85, 100, 65), (135, 135, 100)) + rng.normal(0, 14, (6, 6, 1))
    image = Image.fromarray(ground.astype(np.uint8)).resize((side, side), Image.Resampling.BICUBIC)
    pen, labels = ImageDraw.Draw(image), []
    for a, b in rng.uniform(0, side, (2, 2)):
        road = (0, a, side, b) if rng.random() < 0.5 else (a, 0, b, side)
        pen.line(road, fill=(115, 115, 118), width=side // 24)

    cell = side / CELLS
    for place in rng.permutation(CELLS**2)[: rng.integers(4, 8)]:
        name = str(rng.choice(list(KINDS)))
        radius, angle = rng.uniform(0.3, 0.48) * cell, rng.uniform(0, 2 * np.pi)
        centre = np.array(divmod(place, CELLS)) * cell + rng.uniform(radius, cell - radius, 2)
        turn = radius * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        outline = KINDS[name][0][0] @ turn + centre
        pen.polygon((outline + 0.1 * radius).ravel().tolist(), fill=(55, 62, 52))
        for points, colour in KINDS[name]:
            shade = tuple(int(value) for value in np.multiply(colour, rng.uniform(0.88, 1.05)))
            pen.polygon((points @ turn + centre).ravel().tolist(), fill=shade)
        if name in NAMES:
            (x1, y1), (x2, y2) = outline.min(0) / OVERSAMPLING, outline.max(0) / OVERSAMPLING
            labels.append(f"({x1:.0f},{y1:.0f}),({x2:.0f},{y2:.0f}),{NAMES.index(name) + 1}\n")
    pixels = np.asarray(image.reduce(OVERSAMPLING)) + rng.normal(0, 4, (size, size, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), labels
