"""`onnxjit info`."""

from dataclasses import asdict

import typer

from onnxjit.cli.options import FOUND_A_PROBLEM, AsJson, ModelPath
from onnxjit.cli.terminal import progress, say, show_table, to_json


def info(model: ModelPath, as_json: AsJson = False) -> None:
    """Show a model's inputs, outputs, operators and size, and anything unsupported."""
    with progress("Reading the model"):
        from onnxjit.api.feeds import describe
        from onnxjit.loader.files import Files
        from onnxjit.loader.read import read_files
        from onnxjit.loader.support import interface_of, unsupported

        files = Files(model)
        parsed = read_files(files)
        interface, gaps = interface_of(parsed), unsupported(parsed)
    opsets = {domain or "ai.onnx": version for domain, version in parsed.opsets.items()}
    file_bytes = sum(map(len, files.parts()))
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
        say(to_json(facts))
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
        for side, values in sides.items():
            show_table(
                (side.capitalize(), "Type"),
                (
                    (x.name, describe(x) + ", has a default" * (x.name in interface.defaults))
                    for x in values
                ),
            )
        show_table(("Operator", "Nodes"), interface.node_counts.items(), numeric=[1])
        show_table(("Unsupported", "Nodes"), gaps.items(), numeric=[1])
        if not gaps:
            say("Every operator is supported.")
    if gaps:
        raise typer.Exit(FOUND_A_PROBLEM)
