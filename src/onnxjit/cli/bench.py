"""`onnxjit bench`."""

import math
import time
from contextlib import ExitStack
from typing import Annotated, Literal

from typer import BadParameter, Option

from onnxjit.cli import options as o
from onnxjit.cli.terminal import progress, say, show_table, to_json

_TURNS = 5
_PAUSE_SECONDS = 0.1
"""Long enough for one engine's threads to stop spinning before the other's turn."""

_ROWS = {
    "p50_ms": ("Latency, median (ms)", ".4g"),
    "p90_ms": ("Latency, 90% (ms)", ".4g"),
    "p99_ms": ("Latency, 99% (ms)", ".4g"),
    "runs_per_second": ("Runs a second", ",.1f"),
    "runs": ("Runs timed", ","),
    "startup_seconds": ("Start-up (s)", ".2f"),
    "memory_mb": ("Memory (MB)", ",.0f"),
}


def bench(
    model: o.ModelPath,
    files: o.InputFiles = None,
    values: o.Values = None,
    dims: o.Dims = None,
    shapes: o.Shapes = None,
    vs: Annotated[Literal["onnxruntime"] | None, Option(help="Time this engine too.")] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each engine.")] = 2,
    threads: o.Threads = None,
    precision: o.Precision = None,
    optimize: o.Level = "all",
    as_json: o.AsJson = False,
) -> None:
    """Measure latency, throughput, start-up and memory."""
    import numpy as np

    from onnxjit.cli import processes
    from onnxjit.cli.inputs import gather_inputs
    from onnxjit.runtime.cores import usable_cores

    if not math.isfinite(seconds):
        raise BadParameter(f"{seconds} is not finite.", param_hint="--seconds")
    threads = threads or usable_cores()
    settings = {"threads": threads, "precision": precision, "optimize": optimize}
    names = ["onnxjit", vs] if vs else ["onnxjit"]
    results: dict[str, dict[str, float]] = {}
    times: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(processes.process_for(name)) for name in names}
        inputs = gather_inputs(model, files, values, dims, shapes)
        path = processes.local_path(model)
        update = stack.enter_context(progress("Starting"))
        for name, call in engines.items():
            update(f"Starting {name}")
            startup = call(processes.start, name, path, inputs.feeds, settings)
            memory = call(processes.resident_bytes)
            results[name] = {"startup_seconds": startup, "memory_mb": memory / 1e6}
        for turn in range(1, _TURNS + 1):
            for name, call in engines.items():
                update(f"Timing {name}, turn {turn} of {_TURNS}")
                time.sleep(_PAUSE_SECONDS if vs else 0)
                times[name] += call(processes.time_runs, seconds / _TURNS)
    for name, each in times.items():
        results[name] |= {f"p{n}_ms": float(np.percentile(each, n)) * 1e3 for n in (50, 90, 99)}
        results[name] |= {"runs": len(each), "runs_per_second": len(each) / sum(each)}
    speedup = results[vs]["p50_ms"] / results["onnxjit"]["p50_ms"] if vs else None
    if as_json:
        say(to_json(settings | {"made_up": inputs.made_up, "engines": results, "speedup": speedup}))
        return
    show_table(
        (f"{threads} thread{'s' * (threads > 1)}", *names),
        (
            (label, *(format(result[key], form) for result in results.values()))
            for key, (label, form) in _ROWS.items()
        ),
        numeric=[1, 2],
    )
    if speedup:
        say(f"At the median, onnxjit runs at {speedup:.2f} times the speed of {vs}.")
