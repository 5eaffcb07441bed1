"""The `onnxjit` command. Each subcommand imports what it needs, so that help is quick."""

from typing import Annotated

import typer

from onnxjit import __version__
from onnxjit.cli import bench, cache, check, demo, execute, generate, graph, info, profile, run
from onnxjit.cli.terminal import without_tracebacks

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"onnxjit {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Compiles ONNX models to native code, and runs them."""


for _command in (
    demo.demo,
    info.info,
    run.run,
    generate.generate,
    bench.bench,
    check.check,
    profile.profile,
    graph.graph,
    cache.cache,
):
    app.command()(without_tracebacks(_command))

# A script keeps its own options, and its own tracebacks.
app.command("exec", context_settings={"allow_interspersed_args": False})(execute.execute)
