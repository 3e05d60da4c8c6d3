"""The bands that a model reads, in the order of its input channels, and their scaling."""

import math
from collections.abc import Sequence

Bands = tuple[str, ...]
Limits = tuple[float, float]  # the values that become 0 and 1
Scaling = tuple[Limits, ...]  # for each band

RGB: Bands = ("red", "green", "blue")
INFRARED: Bands = ("infrared",)
ALL: Bands = ("all",)  # until the images say how many that is
BAND_SETS = {"rgb": RGB, "ir": INFRARED, "rgb+ir": RGB + INFRARED, "all": ALL}
EIGHT_BITS: Limits = (0.0, 255.0)
MOST_BANDS = 1024

_WORDS = {name: name for name in RGB + INFRARED} | {"nir": "infrared", "ir": "infrared"}


def numbered(numbers: Sequence[int]) -> Bands:
    return tuple(f"band {number}" for number in numbers)


def number_of(band: str) -> int | None:
    """Counted from 1, as GIS programs do."""
    return int(band[5:]) if band.startswith("band ") and band[5:].isdecimal() else None


def bands_named(text: str | Sequence[int | str] | None) -> Bands | None:
    """From the name of a set, or a list of numbers and colours such as 5,3,2."""
    if text is None or (isinstance(text, str) and text.lower() in BAND_SETS):
        return text and BAND_SETS[text.lower()]  # type: ignore[return-value]
    items = text.replace(",", " ").split() if isinstance(text, str) else map(str, text)
    bands = [
        f"band {int(item)}" if item.isdecimal() and int(item) else _WORDS.get(item.lower(), "")
        for item in items
    ]
    if not (all(bands) and 0 < len(bands) <= MOST_BANDS):
        raise ValueError(
            f"bands must be one of {', '.join(BAND_SETS)}, or a list of numbers from 1 such as "
            f"5,3,2, not {text!r:.80}."
        )
    return tuple(bands)


def text_of(bands: Bands) -> str:
    """The inverse of `bands_named`."""
    listed = ",".join(str(number_of(band) or band) for band in bands)
    return next((name for name, own in BAND_SETS.items() if own == bands), listed)


def limits_named(text: str | Sequence[float] | None) -> Limits | None:
    if text is None:
        return None
    try:
        low, high = map(float, text.split(",") if isinstance(text, str) else text)
    except (ValueError, TypeError):
        low = high = 0
    if not 0 < high - low < math.inf:
        raise ValueError(f"The range must be two rising numbers such as 0,3000, not {text!r:.80}.")
    return low, high
