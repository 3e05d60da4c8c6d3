"""Classes are matched by name, and never by position."""

import re
import unicodedata
from collections.abc import Iterable


def plain_name(name: str) -> str:
    """Whatever its case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name)).casefold()


def positions_of(names: Iterable[str], among: Iterable[str]) -> list[int | None]:
    """Where each class stands in another list, if it does."""
    known = {plain_name(name): index for index, name in enumerate(among)}
    return [known.get(plain_name(name)) for name in names]
