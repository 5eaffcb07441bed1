"""An engine in a process of its own, where it shares no memory, threads or libraries."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

import onnxjit
from onnxjit.cli.terminal import require_extra
from onnxjit.errors import OnnxJitError, RunError
from onnxjit.loader import hub

PEER = "onnxruntime"
Feeds = Mapping[str, Any]


@contextmanager
def process_for(engine: str) -> Iterator[Callable[..., Any]]:
    """Gives a way to call this module's functions there."""
    if engine == PEER:
        require_extra(PEER, "compare")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:

        def call(function: Callable[..., Any], *arguments: object) -> Any:
            try:
                return pool.submit(_guarded, engine, function, *arguments).result()
            except BrokenExecutor as error:
                problem = f"the process that ran {engine} died."
                raise RunError(problem, "check that there is enough memory.") from error

        yield call


def local_path(model: str) -> Path:
    """Where another engine finds the model, once loading it here has downloaded all its files."""
    return hub.download(model).path if hub.is_on_hub(model) else Path(model).absolute()


def _guarded(engine: str, function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # the peer's errors have no base of their own
        if engine != PEER or isinstance(error, OnnxJitError):
            raise
        fix = f"give inputs that it accepts, or leave out --vs {PEER}."
        raise RunError(f"{PEER} failed: {str(error).strip()}", fix) from None


def _peer() -> tuple[Any, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = import_module(PEER)
    options = module.SessionOptions()
    options.log_severity_level = 4
    return module, options


def peer_values(path: Path, feeds: Feeds, names: Sequence[str]) -> dict[str, Any]:
    """Any values of the model, as the peer computes them with its rewrites off."""
    import onnx

    from onnxjit.loader.files import Files
    from onnxjit.loader.read import read_files

    read_files(files := Files(path))
    model = onnx.ModelProto.FromString(files.main())
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in declared)
    module, options = _peer()
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Given only a folder, it refuses the links of a Hugging Face cache.
    if data := list(files.externals.values()):
        sizes = [part.size for part in data]
        options.add_external_initializers_from_files_in_memory(list(files.externals), data, sizes)
    session = module.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return dict(zip(names, session.run(list(names), feeds)))


_started: list[Callable[[], object]] = []
"""What `start` leaves for `time_runs`."""


def start(engine: str, path: Path, feeds: Feeds, settings: Mapping[str, Any]) -> float:
    """The seconds from importing the engine to its first answer."""
    began = time.perf_counter()
    if engine == PEER:
        module, options = _peer()
        options.intra_op_num_threads = settings["threads"]
        peer = module.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        _started.append(lambda: peer.run(None, feeds))
    else:
        session = onnxjit.load(path, **settings)
        _started.append(lambda: session.run(feeds))
    _started[0]()
    return time.perf_counter() - began


def time_runs(seconds: float) -> list[float]:
    """The time of each run that starts within `seconds`, after one that wakes the threads."""
    run, times = _started[0], list[float]()
    run()
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or not times:
        run()
        times.append(time.perf_counter() - began)
    return times


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
