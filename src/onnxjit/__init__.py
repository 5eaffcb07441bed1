"""An ONNX inference engine that compiles each model to native code."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnxjit.errors import (
    InputError,
    ModelError,
    ModelWarning,
    OnnxJitError,
    OptionError,
    RunError,
    SequenceError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from onnxjit import backend, tensor
    from onnxjit.api.compat.binding import IOBinding
    from onnxjit.api.compat.environment import (
        disable_telemetry_events,
        enable_telemetry_events,
        get_all_providers,
        get_available_providers,
        get_device,
        preload_dlls,
        set_default_logger_severity,
        set_default_logger_verbosity,
    )
    from onnxjit.api.compat.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from onnxjit.api.compat.redirect import replace_onnxruntime
    from onnxjit.api.compat.session import InferenceSession, ModelMetadata, NodeArg
    from onnxjit.api.compat.values import OrtValue
    from onnxjit.api.session import Session, load
    from onnxjit.generation.model import LanguageModel, generate
    from onnxjit.ops.custom import host_op
    from onnxjit.ops.registry import op
    from onnxjit.redirected import capi

__version__ = "0.1.0"

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "ModelError",
    "ModelMetadata",
    "ModelWarning",
    "NodeArg",
    "OnnxJitError",
    "OptionError",
    "OrtValue",
    "RunError",
    "RunOptions",
    "SequenceError",
    "Session",
    "SessionOptions",
    "UnsupportedError",
    "backend",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "generate",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "host_op",
    "load",
    "op",
    "preload_dlls",
    "replace_onnxruntime",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "tensor",
]

# These bring in onnx and LLVM, which `onnxjit --help` should not wait for.
_SUBMODULES = ("backend", "tensor")
_HOMES = {
    "ExecutionMode": "api.compat.options",
    "ExecutionOrder": "api.compat.options",
    "GraphOptimizationLevel": "api.compat.options",
    "IOBinding": "api.compat.binding",
    "InferenceSession": "api.compat.session",
    "LanguageModel": "generation.model",
    "ModelMetadata": "api.compat.session",
    "NodeArg": "api.compat.session",
    "OrtValue": "api.compat.values",
    "RunOptions": "api.compat.options",
    "Session": "api.session",
    "SessionOptions": "api.compat.options",
    "disable_telemetry_events": "api.compat.environment",
    "enable_telemetry_events": "api.compat.environment",
    "generate": "generation.model",
    "get_all_providers": "api.compat.environment",
    "get_available_providers": "api.compat.environment",
    "get_device": "api.compat.environment",
    "host_op": "ops.custom",
    "load": "api.session",
    "op": "ops.registry",
    "preload_dlls": "api.compat.environment",
    "replace_onnxruntime": "api.compat.redirect",
    "set_default_logger_severity": "api.compat.environment",
    "set_default_logger_verbosity": "api.compat.environment",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name == "capi":
            return import_module(f"{__name__}.redirected.capi")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
