"""Classes are matched by name, and never by position."""

import re
import unicodedata


def plain_name(name: str) -> str:
    """Whatever its case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name)).casefold()
