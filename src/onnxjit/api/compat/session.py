"""onnxruntime's Python interface, as a thin layer over `Session`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from onnxjit.api.runner import Optimize
from onnxjit.api.session import load
from onnxjit.loader.files import Source
from onnxjit.loader.model import Metadata, ValueInfo

_CPU = "CPUExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@dataclass(slots=True)
class SessionOptions:
    """0 threads means every core that the process may use. onnxjit writes no log."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    precision: str | None = None


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


def _node_args(values: Sequence[ValueInfo]) -> list[NodeArg]:
    return [NodeArg(value.name, value.type, list(value.content.shape or ())) for value in values]


def get_available_providers() -> list[str]:
    return [_CPU]


class InferenceSession:
    """As in onnxruntime, dimensions that share a name may differ, and odd keywords are ignored."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = options = sess_options or SessionOptions()
        for provider in providers or ():
            if (name := provider if isinstance(provider, str) else provider[0]) != _CPU:
                warnings.warn(f"{name!r} is not available; {_CPU!r} is.", stacklevel=2)
        # Those who turn onnxruntime's rewrites off still expect native code.
        fused = options.graph_optimization_level >= GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        optimize: Optimize = "all" if fused else "basic"
        threads = options.intra_op_num_threads or None
        self._session = load(
            path_or_bytes, "cpu", threads, options.precision, optimize, check_dims=False
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[Any]:
        return self._session.run_in_order(input_feed, output_names or None)

    def get_inputs(self) -> list[NodeArg]:
        return _node_args(self._session.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return _node_args(self._session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _node_args(self._session.defaulted_inputs)

    def get_modelmeta(self) -> Metadata:
        return self._session.metadata

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_session_options(self) -> SessionOptions:
        return self._options
