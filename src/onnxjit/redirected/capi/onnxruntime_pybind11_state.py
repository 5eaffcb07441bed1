"""onnxruntime's names for errors. Its other names here are those of the package itself."""

import onnxjit
from onnxjit.api.compat import errors

NoSuchFile, InvalidProtobuf = errors.NoSuchFile, errors.InvalidProtobuf
InvalidArgument = onnxjit.InputError
InvalidGraph = onnxjit.ModelError
NotImplemented = onnxjit.UnsupportedError
Fail = RuntimeException = EPFail = onnxjit.RunError


def __getattr__(name: str) -> object:
    if name not in onnxjit.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(onnxjit, name)
