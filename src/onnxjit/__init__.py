"""An ONNX inference engine that compiles each model to native code."""

from onnxjit.api.compat import (
    GraphOptimizationLevel,
    InferenceSession,
    SessionOptions,
    get_available_providers,
)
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
    "get_available_providers",
    "host_op",
    "load",
    "op",
]
