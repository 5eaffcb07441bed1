"""`onnxjit run`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import onnxjit
from onnxjit.cli import options as o
from onnxjit.cli.terminal import progress, say, show_table, to_json

_MOST_SHOWN = 6


def run(
    model: o.ModelPath,
    files: o.InputFiles = None,
    values: o.Values = None,
    dims: o.Dims = None,
    shapes: o.Shapes = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save to this .npz, .npy or .json file.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="NAME", help="An output, or any value inside the model.")
    ] = None,
    threads: o.Threads = None,
    precision: o.Precision = None,
    optimize: o.Level = "all",
    as_json: o.AsJson = False,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    from onnxjit.cli.inputs import gather_inputs
    from onnxjit.cli.tensor_files import writer_for

    write = writer_for(output) if output else None
    inputs = gather_inputs(model, files, values, dims, shapes)
    with progress("Compiling") as update:
        session = onnxjit.load(model, threads=threads, precision=precision, optimize=optimize)
        update("Running")
        results = session.run(inputs.feeds, only or None)
    if write and output:
        write(output, results)
    summaries = {name: _summary(value) for name, value in results.items()}
    if as_json:
        say(to_json({"made_up": inputs.made_up, "outputs": summaries}))
        return
    show_table(
        ("Output", "Type", "Min", "Mean", "Max", "First values"),
        (
            (
                name,
                f"{x['type']}{x.get('shape', '')}",
                *(_brief(x.get(key, "")) for key in ("min", "mean", "max")),
                " ".join(map(_brief, x["first"])),
            )
            for name, x in summaries.items()
        ),
        numeric=[2, 3, 4],
    )


def _brief(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _summary(value: Any) -> dict[str, Any]:
    import numpy as np

    if value is None:
        return {"type": "none", "first": []}
    if isinstance(value, dict):
        return {"type": "map", "shape": [len(value)], "first": [*value.items()][:_MOST_SHOWN]}
    if isinstance(value, list):
        items = (x if isinstance(x, dict) else f"{x.dtype}{[*x.shape]}" for x in value)
        return {"type": "sequence", "shape": [len(value)], "first": [*items][:_MOST_SHOWN]}
    is_text = value.dtype == object
    summary = {
        "type": "string" if is_text else value.dtype.name,
        "shape": list(value.shape),
        "first": value.flat[:_MOST_SHOWN].tolist(),
    }
    if value.size and not is_text and value.dtype.kind != "c":
        with np.errstate(all="ignore"):
            mean = value.astype(np.float64).mean().item()
            summary |= {"min": value.min().item(), "mean": mean, "max": value.max().item()}
    return summary
