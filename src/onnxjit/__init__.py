"""An ONNX inference engine that compiles each model to native code."""

from onnxjit.api.session import Session, load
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
from onnxjit.ops.registry import op

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "ModelError",
    "ModelWarning",
    "OnnxJitError",
    "OptionError",
    "RunError",
    "SequenceError",
    "Session",
    "UnsupportedError",
    "load",
    "op",
]
