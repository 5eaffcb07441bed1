"""`onnxjit profile`."""

from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import onnxjit
from onnxjit.cli import options as o
from onnxjit.cli.terminal import progress, say, to_json

if TYPE_CHECKING:
    from onnxjit.api.profile import Profile


def profile(
    model: o.ModelPath,
    files: o.InputFiles = None,
    values: o.Values = None,
    dims: o.Dims = None,
    shapes: o.Shapes = None,
    trace: Annotated[Path | None, Option(help="Write a trace that opens in Perfetto.")] = None,
    runs: Annotated[int, Option(min=1, help="How many runs to take the median of.")] = 20,
    threads: o.Threads = None,
    precision: o.Precision = None,
    as_json: o.AsJson = False,
) -> None:
    """Show where the time of a run goes, kernel by kernel."""
    from onnxjit.cli.inputs import gather_inputs

    inputs = gather_inputs(model, files, values, dims, shapes)
    with progress("Compiling") as update:
        session = onnxjit.load(model, threads=threads, precision=precision)
        update(f"Timing {runs} runs")
        measured = session.profile(inputs.feeds, runs)
    if trace:
        trace.write_text(to_json(_trace(measured)), encoding="utf-8")
    say(to_json(asdict(measured) | {"made_up": inputs.made_up}) if as_json else measured)


def _trace(measured: "Profile") -> dict[str, Any]:
    """Chrome's trace event format: the kernels end to end, each as long as its median."""
    # In whole nanoseconds, since a viewer drops a slice that rounding makes overlap the next.
    lengths = [round(use.seconds * 1e9) for use in measured.kernels]
    slices = (
        {
            "name": use.nodes[-1].removeprefix("Node ") if use.nodes else use.kernel,
            "cat": use.kernel,
            "ph": "X",
            "pid": 1,
            "tid": 1,
            "ts": start / 1e3,
            "dur": length / 1e3,
            "args": asdict(use),
        }
        for use, start, length in zip(measured.kernels, accumulate(lengths, initial=0), lengths)
    )
    title = {"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "onnxjit"}}
    return {"traceEvents": [title, *slices], "displayTimeUnit": "ns"}
