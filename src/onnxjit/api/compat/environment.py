"""onnxruntime's functions about the process. onnxjit has no log, no telemetry and no DLLs."""

CPU = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def _nothing_to_set(*args: object, **kwargs: object) -> None:
    """Accepted so that programs written for onnxruntime run. It has no bearing on any result."""


set_default_logger_severity = set_default_logger_verbosity = _nothing_to_set
disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_set
