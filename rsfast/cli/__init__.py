"""The `rsfast` command. Commands import torch only when they run, so that --help is quick."""

import warnings
from typing import Any

import typer

from rsfast.cli import detection, diagnostics, models, pictures
from rsfast.cli.output import tell

app = typer.Typer(
    help="Fused kernels and detectors for aerial and satellite images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    detection.train,
    detection.val,
    pictures.predict,
    pictures.explain,
    models.info,
    diagnostics.check,
    diagnostics.bench,
    diagnostics.demo,
):
    app.command()(command)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tell(f"Warning: {message}")


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        app(prog_name="rsfast")
    except Exception as error:
        from rsfast.ops import BackendError

        if not isinstance(error, ValueError | OSError | FloatingPointError | BackendError):
            raise
        tell(f"Error: {error}")
        raise SystemExit(1) from None
