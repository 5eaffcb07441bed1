"""Reads a model from wherever the user has it, and says what a file is when it is not ONNX."""

import onnx
from google.protobuf.message import DecodeError

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.loader.decode import Decoder
from onnxjit.loader.files import Files, Source
from onnxjit.loader.limits import DEEPEST_NESTING
from onnxjit.loader.model import Model
from onnxjit.loader.upgrade import upgraded

_LOOKALIKES = [
    (0, b"version https://git-lfs", "a Git LFS pointer", "fetch the real file: git lfs pull."),
    (0, b"<", "a web page", "download the raw file, not the page that shows it."),
    (0, b"PK", "a zip archive or a PyTorch checkpoint", "unpack it, or use torch.onnx.export."),
    (0, b"\x80", "a Python pickle", "export the model to ONNX, as with torch.onnx.export."),
    (8, b"{", "a safetensors file, which has weights but no graph", "export the model to ONNX."),
    (4, b"ORTM", "in onnxruntime's own .ort format", "use the .onnx file that it was made from."),
]


def read_model(source: Source) -> Model:
    return read_files(Files(source))


def read_files(files: Files) -> Model:
    name = repr(str(files.path)) if files.path else "the data"
    proto = _parse(files.main(), name) if files.proto is None else files.proto
    try:
        return Decoder(files).model(upgraded(proto))
    except RecursionError:
        raise _too_deep(name) from None


def _too_deep(name: str) -> UnsupportedError:
    problem = f"the subgraphs or types in {name} nest beyond the limit of {DEEPEST_NESTING}."
    return UnsupportedError(problem, "export a simpler model.")


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise _too_deep(name) from None
        proto = onnx.ModelProto()
    if proto.HasField("graph"):
        return proto
    head = data[:64].removeprefix(b"\xef\xbb\xbf")
    for offset, mark, kind, fix in _LOOKALIKES:
        if head[offset:].lstrip().startswith(mark):
            raise ModelError(f"{name} is not an ONNX model: it is {kind}.", fix)
    state = "it is cut short, damaged or of another format" if data else "it is empty"
    raise ModelError(f"{name} is not an ONNX model: {state}.", "download or export it again.")
