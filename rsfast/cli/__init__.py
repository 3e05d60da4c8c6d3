"""The `rsfast` command. Commands import torch only when they run, so that --help is quick."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import typer

from rsfast.cli import data, detection, diagnostics, models, pictures
from rsfast.cli.output import tell

app = typer.Typer(
    help="Fused kernels and detectors for aerial and satellite images.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _needing_torch(command: Callable[..., None]) -> Callable[..., None]:
    """The collector would walk torch's objects many times as they are made, and again at exit."""

    @wraps(command)
    def run(**options: Any) -> None:
        if "torch" not in sys.modules:
            gc.disable()
            import_module("torch")
            gc.freeze()
            gc.enable()
            atexit.register(gc.freeze)
        command(**options)

    return run


app.command()(data.data)
for command in (
    detection.train,
    detection.val,
    detection.ablate,
    pictures.predict,
    pictures.explain,
    models.export,
    models.info,
    diagnostics.check,
    diagnostics.bench,
    diagnostics.demo,
):
    app.command()(_needing_torch(command))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tell(f"Warning: {message}")


def _mistake(error: Exception) -> str | None:
    """The line for an error that is no fault of rsfast's."""
    if hasattr(error, "format_message"):  # of the command line's parser
        return error.format_message()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(
        error, ValueError | OSError | FloatingPointError | ModuleNotFoundError | MemoryError
    ):
        return str(error) or "The machine ran out of memory."
    from torch import OutOfMemoryError

    from rsfast.ops import BackendError

    return str(error) if isinstance(error, BackendError | OutOfMemoryError) else None


def main() -> None:
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="rsfast", standalone_mode=False)
    except Exception as error:
        if (mistake := _mistake(error)) is None:
            raise
        tell(f"Error: {' '.join(mistake.splitlines())}")
        status = getattr(error, "exit_code", 1)
    raise SystemExit(status)
