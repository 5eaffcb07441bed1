"""`onnxjit graph`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from onnxjit.cli import options as o
from onnxjit.cli.terminal import progress, require_extra, say, to_json
from onnxjit.errors import OptionError


def graph(
    model: o.ModelPath,
    files: o.InputFiles = None,
    values: o.Values = None,
    dims: o.Dims = None,
    shapes: o.Shapes = None,
    fused: Annotated[
        bool, Option("--fused", help="Draw the compiled kernels, not the ONNX nodes.")
    ] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .dot, .svg, .png or .pdf file.")
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Draw the graph, before or after fusion. Prints DOT unless a file is named."""
    from dataclasses import asdict

    from onnxjit.cli import diagrams, drawing
    from onnxjit.cli.inputs import gather_inputs
    from onnxjit.loader.read import read_model

    has_inputs = any((files, values, dims, shapes))
    if has_inputs and not fused:
        raise OptionError("inputs change only the fused graph.", "add --fused, or leave them out.")
    if output and drawing.format_of(output) != "dot":
        require_extra("graphviz", "graph")
    feeds = gather_inputs(model, files, values, dims, shapes).feeds if has_inputs else None
    with progress("Reading the model") as update:
        parsed = read_model(model)
        if fused:
            from onnxjit.cli.kernel_diagram import of_kernels

            update("Fusing")
            diagram = of_kernels(parsed, feeds)
        else:
            diagram = diagrams.of_nodes(parsed.graph)
        if output:
            update(f"Drawing {len(diagram.boxes)} boxes")
            drawing.save(diagram, output)
    if as_json:
        say(to_json(asdict(diagram)))
    elif not output:
        say(drawing.to_dot(diagram))
