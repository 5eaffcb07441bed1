"""`InferenceSession`, over `Session`."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxjit.api.compat.callers import call_soon
from onnxjit.api.compat.environment import CPU
from onnxjit.api.compat.errors import specific
from onnxjit.api.compat.options import GraphOptimizationLevel, RunOptions, SessionOptions
from onnxjit.api.session import Session, checked_options
from onnxjit.errors import ModelError, OptionError
from onnxjit.loader.files import Source
from onnxjit.loader.model import Metadata, ValueInfo

if TYPE_CHECKING:
    from onnxjit.api.compat.binding import IOBinding
    from onnxjit.api.compat.trace import Trace
    from onnxjit.api.compat.values import OrtValue

ModelMetadata = Metadata
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


def _node_args(values: Sequence[ValueInfo]) -> list[NodeArg]:
    return [NodeArg(value.name, value.type, list(value.content.shape or ())) for value in values]


def _warn_of_missing(providers: Providers | None) -> None:
    for provider in providers or ():
        if (name := provider if isinstance(provider, str) else provider[0]) != CPU:
            warnings.warn(f"{name!r} is not available; {CPU!r} is.", stacklevel=3)


def _load(source: Source, options: SessionOptions) -> Session:
    if options.optimized_model_filepath:
        raise OptionError(
            "optimized_model_filepath is set, but onnxjit makes machine code, not another model.",
            "leave it empty: compiled models are cached without it.",
        )
    # Those who turn onnxruntime's rewrites off still expect native code.
    fused = options.graph_optimization_level >= GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    threads = options.intra_op_num_threads or None
    checked = checked_options("cpu", threads, options.precision, "all" if fused else "basic")
    try:
        return Session(source, checked, check_dims=False, dimensions=options.free_dimensions)
    except ModelError as error:
        raise specific(error, source) from error.__cause__


class InferenceSession:
    """As in onnxruntime, dimensions that share a name may differ, and odd keywords are ignored."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        _warn_of_missing(providers)
        self._sess_options = options = sess_options or SessionOptions()
        self._session = _load(path_or_bytes, options)
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._providers = [CPU]
        self._provider_options: dict[str, dict[str, str]] = {CPU: {}}
        self._record(options.enable_profiling)

    def _record(self, on: bool) -> None:
        """Chooses the functions that run, so that a run need not ask whether it is profiled."""
        self._run_in_order: Callable[..., list[Any]] = self._session.run_in_order
        self._run_until: Callable[..., list[Any]] = self._session.run_until
        self._run_trace: Trace | None = None
        if on:
            from onnxjit.api.compat import trace

            self._run_trace = trace.Trace(self._sess_options.profile_file_prefix)
            self._run_in_order = partial(self._run_trace.timed, self._run_in_order)
            self._run_until = partial(self._run_trace.timed, self._run_until)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        if run_options is None:
            return self._run_in_order(input_feed, output_names or None)
        return self._run_until(run_options.stop, input_feed, output_names or None)

    run_plainly = run
    """For the other ways to run, which in onnxruntime do not pass through a subclass's `run`."""

    def run_into(
        self,
        out: Mapping[str, Any],
        output_names: Sequence[str],
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None,
    ) -> list[Any]:
        """For bindings. A result may be its array in `out`."""
        return self._run_until(run_options and run_options.stop, input_feed, output_names, out)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls `callback(results, user_data, error)`. No error is ""."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                results, problem = self.run_plainly(output_names, feeds, run_options), ""
            except Exception as error:
                results, problem = [], str(error) or repr(error)
            callback(results, user_data, problem)

        call_soon(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, "OrtValue"],
        run_options: RunOptions | None = None,
    ) -> list["OrtValue"]:
        from onnxjit.api.compat.values import OrtValue

        feeds = {name: value.content for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run_plainly(output_names, feeds, run_options)))

    def io_binding(self) -> "IOBinding":
        from onnxjit.api.compat.binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: "IOBinding", run_options: RunOptions | None = None
    ) -> None:
        iobinding.run_on(self, run_options)

    def end_profiling(self) -> str:
        """Writes the trace and gives its path, or "" if there is none."""
        trace = self._run_trace
        self._record(False)
        return trace.write() if trace else ""

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._session.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self._session.defaulted_inputs)

    def get_modelmeta(self) -> Metadata:
        return self._session.metadata

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        _warn_of_missing(providers)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def disable_fallback(self) -> None:
        """There is one provider, and so none to fall back to."""

    enable_fallback = disable_fallback
