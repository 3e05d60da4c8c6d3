"""Images' headers, which other processes read ahead while this one parses the labels."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from rsfast.data.images import Header, read_header

FEWEST_IMAGES, MOST_WORKERS, IMAGES_A_TASK = 2000, 4, 200


class Headers(ExitStack):
    """The workers end with its block."""

    def __init__(self) -> None:
        super().__init__()
        self._coming: Iterator[tuple[Path, Header | str]] = iter(())
        self._arrived: dict[Path, Header | str] = {}

    def read_ahead(self, images: Sequence[Path]) -> None:
        if len(images) < FEWEST_IMAGES or sys.platform != "linux":
            return
        workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)) - 1)
        if workers and not multiprocessing.current_process().daemon:
            ignoring = (signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is this process's to handle
            pool = multiprocessing.get_context("fork").Pool(workers, signal.signal, ignoring)
            found = self.enter_context(pool).imap(_read, map(str, images), IMAGES_A_TASK)
            self._coming = zip(images, found, strict=True)

    def of(self, image: Path) -> Header | str:
        """Or why it cannot be read."""
        if (found := self._arrived.pop(image, None)) is not None:
            return found
        for path, found in self._coming:
            if path is image or path == image:
                return found
            self._arrived[path] = found
        return _read(image)


def _read(path: Path | str) -> Header | str:
    try:
        return read_header(path)
    except (ValueError, OSError) as error:
        return str(error).rstrip(".")
