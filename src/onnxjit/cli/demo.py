"""`onnxjit demo`."""

import typer


def demo() -> None:
    """Classify handwritten digits with a small model that ships with onnxjit."""
    from onnxjit.demo.classify import report

    typer.echo(report())
