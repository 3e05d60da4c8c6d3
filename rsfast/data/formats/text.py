"""Lines, fields and numbers, as editors and spreadsheets save them."""

import io
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

LARGEST_FILE = 64 << 20  # bytes; about two million boxes

_SEPARATOR = re.compile(r"\s*,\s+|\s+,|[\s;]+")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class LabelError(ValueError):
    """Its message says the cause. Whoever catches it adds the file."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def place(path: Path, line: int | str | None) -> str:
    if line is None:
        return str(path)
    return f"{path}, line {line}" if str(line)[0].isdigit() else f"{path}, {line}"


def read_bytes(path: Path, limit: int = LARGEST_FILE) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise LabelError(f"is larger than the limit of {limit >> 20:,} MB")
        return file.readall()


def read_text(path: Path, limit: int = LARGEST_FILE) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, limit)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise LabelError(f"is not UTF-8 text ({error}). Save it as UTF-8") from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause, line = getattr(error, "msg", error), getattr(error, "lineno", None)
        raise LabelError(f"is not sound JSON ({cause})", line) from None


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line := line.strip().strip(",;\t \x1a"):
            yield number, line


def first_line(path: Path, skipping: re.Pattern[str] | None = None) -> list[str]:
    """Its fields, to tell a file's format by. There are none if it cannot be read."""
    with suppress(LabelError):
        for _, line in lines(path):
            if not (skipping and skipping.match(line)):
                return fields(line)
    return []


def fields(line: str) -> list[str]:
    """Spaces, tabs or semicolons part them. Commas do where there is nothing else."""
    found = _SEPARATOR.split(line.replace('"', "").strip())
    return (
        found if len(found) > 2 else [field.strip() for field in line.replace('"', "").split(",")]
    )


def number(text: str, *, fraction: bool = False) -> float:
    """A decimal comma is read, unless it might group thousands, which a `fraction` has none of."""
    try:
        value = float(text)
    except ValueError:
        if not fraction and _THOUSANDS.fullmatch(text.strip()):
            raise LabelError(
                f"the comma in {text} may mark decimals or thousands. Use a decimal point"
            ) from None
        value = (
            float(text.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(text.strip()) else math.nan
        )
    if not math.isfinite(value):
        raise LabelError(f"expected a number, but found {text[:40]!r}")
    return value


def is_number(text: str) -> bool:
    try:
        number(text, fraction=True)
    except LabelError:
        return False
    return True
