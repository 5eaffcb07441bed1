"""`onnxjit info`."""

from dataclasses import asdict
from typing import Annotated

import typer

import onnxjit
from onnxjit.cli import options as o
from onnxjit.cli.terminal import progress, say, show_table, to_json
from onnxjit.errors import OptionError


def info(
    model: o.ModelPath,
    placement: Annotated[
        bool, typer.Option("--placement", help="Compile the model, and show what runs where.")
    ] = False,
    files: o.InputFiles = None,
    values: o.Values = None,
    dims: o.Dims = None,
    shapes: o.Shapes = None,
    as_json: o.AsJson = False,
) -> None:
    """Show a model's inputs, outputs, operators and size, and anything unsupported."""
    has_inputs = any((files, values, dims, shapes))
    if has_inputs and not placement:
        raise OptionError(
            "inputs change only the placement.", "add --placement, or leave them out."
        )
    with progress("Reading the model"):
        from onnxjit.api.feeds import describe
        from onnxjit.loader.files import Files
        from onnxjit.loader.read import read_files
        from onnxjit.loader.support import interface_of, unsupported

        parsed = read_files(stored := Files(model))
        interface, gaps = interface_of(parsed), unsupported(parsed)
    placed = None
    if placement and not gaps:
        from onnxjit.cli.inputs import gather_inputs

        feeds = gather_inputs(model, files, values, dims, shapes).feeds if has_inputs else None
        with progress("Compiling"):
            placed = onnxjit.load(model).placement(feeds)
    opsets = {domain or "ai.onnx": version for domain, version in parsed.opsets.items()}
    file_bytes = sum(map(len, stored.parts()))
    sides = {"inputs": interface.inputs, "outputs": interface.outputs}
    if as_json:
        facts = {
            side: [{"name": x.name, "type": x.type, "shape": x.content.shape} for x in values]
            for side, values in sides.items()
        } | {
            "inputs_with_defaults": sorted(interface.defaults),
            "opsets": opsets,
            "operators": interface.node_counts,
            "file_bytes": file_bytes,
            "weight_bytes": interface.weight_bytes,
            "metadata": asdict(parsed.metadata),
            "unsupported": dict(gaps),
        }
        say(to_json(facts | {"placement": asdict(placed)} if placed else facts))
    else:
        about = parsed.metadata
        rows = [
            ("Graph", about.graph_name),
            ("Made by", f"{about.producer_name} {about.producer_version}".strip()),
            ("Opsets", ", ".join(f"{domain} {version}" for domain, version in opsets.items())),
            ("Size", f"{file_bytes:,} bytes"),
            *((key, text[:200]) for key, text in about.custom_metadata_map.items()),
        ]
        show_table(("", ""), (row for row in rows if row[1]))
        for side, declared in sides.items():
            show_table(
                (side.capitalize(), "Type"),
                (
                    (x.name, describe(x) + ", has a default" * (x.name in interface.defaults))
                    for x in declared
                ),
            )
        show_table(("Operator", "Nodes"), interface.node_counts.items(), numeric=[1])
        show_table(("Unsupported", "Nodes"), gaps.items(), numeric=[1])
        if not gaps:
            say("Every operator is supported.")
        if placed:
            say(f"\n{placed}")
    if gaps:
        raise typer.Exit(o.FOUND_A_PROBLEM)
