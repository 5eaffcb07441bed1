"""The options of a session and of a run."""

import warnings
from dataclasses import dataclass, field
from enum import IntEnum

from onnxjit.api.compat.errors import UsageError
from onnxjit.runtime.stop import Stop

_TUNING = (
    "disable_synchronize_execution_providers",
    "gpu_graph_id",
    "memory.",
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op.",
    "session.intra_op.",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
)
"""How the keys start that only tune onnxruntime's threads and memory."""


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Entries(dict[str, str]):
    def add(self, key: str, value: str) -> None:
        if not key.startswith(_TUNING):
            warnings.warn(f"onnxjit ignores the configuration entry {key!r}.", stacklevel=3)
        self[key] = value

    def __missing__(self, key: str) -> str:
        raise UsageError(f"there is no configuration entry {key!r}.", "add it first.")


@dataclass(slots=True)
class SessionOptions:
    """0 threads means every core that the process may use. onnxjit writes no log."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    precision: str | None = None
    logid: str = ""
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    free_dimensions: dict[str, int] = field(default_factory=dict, init=False)
    _entries: _Entries = field(default_factory=_Entries, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_dimensions[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries.add(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass(slots=True)
class RunOptions:
    """Setting `terminate`, from any thread, ends the runs that were given these options."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    stop: Stop = field(default_factory=Stop, init=False)
    _entries: _Entries = field(default_factory=_Entries, init=False)

    @property
    def terminate(self) -> bool:
        return self.stop.requested

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self.stop.requested = value

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries.add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]
