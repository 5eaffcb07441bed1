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
    from onnxjit.api.compat.redirect import replace_onnxruntime
    from onnxjit.api.compat.session import (
        GraphOptimizationLevel,
        InferenceSession,
        SessionOptions,
        get_available_providers,
    )
    from onnxjit.api.session import Session, load
    from onnxjit.ops.custom import host_op
    from onnxjit.ops.registry import op

__version__ = "0.1.0"

__all__ = [
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "ModelError",
    "ModelWarning",
    "OnnxJitError",
    "OptionError",
    "RunError",
    "SequenceError",
    "Session",
    "SessionOptions",
    "UnsupportedError",
    "backend",
    "get_available_providers",
    "host_op",
    "load",
    "op",
    "replace_onnxruntime",
    "tensor",
]

# These bring in onnx and LLVM, which `onnxjit --help` should not wait for.
_SUBMODULES = ("backend", "tensor")
_HOMES = {
    "GraphOptimizationLevel": "api.compat.session",
    "InferenceSession": "api.compat.session",
    "Session": "api.session",
    "SessionOptions": "api.compat.session",
    "get_available_providers": "api.compat.session",
    "host_op": "ops.custom",
    "load": "api.session",
    "op": "ops.registry",
    "replace_onnxruntime": "api.compat.redirect",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
