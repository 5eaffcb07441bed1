"""The errors that onnxruntime tells apart and `Session` does not."""

import os

from onnxjit.errors import ModelError, OnnxJitError, UnsupportedError
from onnxjit.loader.files import Files, Source
from onnxjit.loader.hub import NotOnHub, is_on_hub


class NoSuchFile(ModelError):
    """The model's path leads nowhere."""


class InvalidProtobuf(ModelError):
    """The bytes are not a model."""


class UsageError(OnnxJitError, RuntimeError):
    """A binding or a configuration entry is misused, for which onnxruntime has RuntimeError."""


def specific(error: ModelError, source: Source) -> ModelError:
    """The error that onnxruntime's clients would catch, for one raised while loading."""
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    if isinstance(error, UnsupportedError) or isinstance(source, ModelProto):
        return error
    if is_on_hub(source):
        return NoSuchFile(error.problem, error.fix) if isinstance(error, NotOnHub) else error
    if isinstance(source, str | os.PathLike) and not os.path.exists(source):
        return NoSuchFile(error.problem, error.fix)
    try:
        ModelProto.FromString(Files(source).main())
    except (DecodeError, ModelError):
        return InvalidProtobuf(error.problem, error.fix)
    return error
