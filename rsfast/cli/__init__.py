"""The `rsfast` command. Commands import torch only when they run, so that --help is quick."""

import io
import sys
import warnings
from typing import Any

import typer

from rsfast.cli import data, detection, diagnostics, models, pictures
from rsfast.cli.output import tell

app = typer.Typer(
    help="Fused kernels and detectors for aerial and satellite images.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    data.data,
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
    app.command()(command)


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
