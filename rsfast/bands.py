"""The bands that a model can read, in the order of its input channels."""

Bands = tuple[str, ...]

RGB: Bands = ("red", "green", "blue")
INFRARED: Bands = ("infrared",)
BAND_SETS = {"rgb": RGB, "ir": INFRARED, "rgb+ir": RGB + INFRARED}


def bands_named(name: str | None) -> Bands | None:
    if name is not None and name not in BAND_SETS:
        raise ValueError(f"bands must be one of {', '.join(BAND_SETS)}, not {name!r}.")
    return None if name is None else BAND_SETS[name]
