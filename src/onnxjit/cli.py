"""The `onnxjit` command. Each subcommand imports what it needs, so that help is quick."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from onnxjit import __version__
from onnxjit.errors import OnnxJitError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"onnxjit {__version__}")
        raise typer.Exit


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except OnnxJitError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compiles ONNX models to native code, and runs them."""


@app.command()
def demo() -> None:
    """Classify handwritten digits with a small model that ships with onnxjit."""
    from onnxjit.demo.classify import report

    with _errors_as_messages():
        typer.echo(report())
