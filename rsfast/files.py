"""Writing results without losing earlier ones."""

import io
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL.Image import Image, registered_extensions

StrPath = str | os.PathLike[str]


def numbered(stem: Path) -> list[Path]:
    """Those of stem, stem2, stem3, ... that exist."""
    return [
        p
        for p in stem.parent.glob(f"{stem.name}*")
        if re.fullmatch(r"\d*", p.name[len(stem.name) :])
    ]


def new_folder(stem: Path) -> Path:
    """Make `stem`, or the first of stem2, stem3, ... that does not exist."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = stem if number == 1 else stem.with_name(f"{stem.name}{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


@contextmanager
def replacing(path: Path, suffix: str = "") -> Iterator[Path]:
    """A file to write. Whatever happens, `path` holds either its old content or all of the new."""
    partial = path.with_name(f".{path.name}.partial{suffix}")
    try:
        partial.unlink(missing_ok=True)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # a failed write names no file
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def save_image(image: Image, path: Path) -> None:
    """Atomically, in the format of the path's suffix."""
    image.save(content := io.BytesIO(), registered_extensions()[path.suffix.lower()])
    write_atomically(path, content.getvalue())
