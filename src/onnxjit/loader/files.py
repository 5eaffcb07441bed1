"""The bytes of a model: its own file, and those beside it that hold external data."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from onnxjit.errors import ModelError, OptionError
from onnxjit.ir.dtypes import Array
from onnxjit.loader import hub

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"


class Files:
    """Each file is read once, when it is first asked for, so all who ask see the same bytes."""

    def __init__(self, source: Source) -> None:
        self.path: Path | None = None
        self.proto: onnx.ModelProto | None = None
        self.externals: dict[str, Array] = {}
        self.hub_file = hub.download(source) if hub.is_on_hub(source) else None
        self._main: bytes | None = None
        if isinstance(source, bytes | bytearray | memoryview):
            self._main = bytes(source)
        elif isinstance(source, str | os.PathLike):
            self.path = Path(self.hub_file.path if self.hub_file else source).absolute()
        else:
            from onnx import ModelProto

            if not isinstance(source, ModelProto):
                problem = f"the model is a {type(source).__name__}."
                raise OptionError(problem, "pass a path, bytes or an onnx.ModelProto.")
            self.proto = source

    def main(self) -> bytes:
        if self._main is None:
            self._main = self._serialised() if self.path is None else _read(self.path)
        return self._main

    def _serialised(self) -> bytes:
        from google.protobuf.message import EncodeError

        assert self.proto is not None
        try:
            data: bytes = self.proto.SerializeToString()
        except (EncodeError, ValueError) as error:
            raise ModelError("the model is over 2 GB.", "save it with external data.") from error
        return data

    def parts(self) -> list[bytes | memoryview]:
        """The model's own bytes, then those of each external file that has been read."""
        return [self.main(), *(array.data for array in self.externals.values())]

    def external(self, location: str, subject: str) -> Array:
        """The bytes of an external file. Errors say that `subject` is stored there."""
        if location not in self.externals:
            path = self.locate(location, subject)
            try:
                self.externals[location] = np.fromfile(path, np.uint8)
            except (OSError, MemoryError) as error:
                problem = f"{subject} is stored in {location!r}, which cannot be read ({error})."
                raise ModelError(problem, "check its permissions and its size.") from error
        return self.externals[location]

    def locate(self, location: str, subject: str) -> Path:
        if self.path is None:
            problem = f"{subject} is stored in the file {location!r}, beside the model."
            raise ModelError(problem, "load the model by its path, so that the file can be found.")
        folder = self.path.parent
        path = (folder / location).resolve()
        is_blob = ".." not in Path(location).parts and _is_blob_beside(path, self.path)
        if Path(location).is_absolute() or not (path.is_relative_to(folder.resolve()) or is_blob):
            problem = f"{subject} is stored in {location!r}, outside the model's folder."
            raise ModelError(problem, "keep external data in the folder that holds the model.")
        if self.hub_file and not path.exists():
            path = self.hub_file.neighbour(location).path
        if not path.is_file():
            problem = f"{subject} is stored in {location!r}, which is not beside the model."
            raise ModelError(problem, f"copy {location!r} into {str(folder)!r}.")
        return path


def _is_blob_beside(path: Path, model: Path) -> bool:
    """In a Hugging Face cache, a model and its data are both links into its repository's blobs.

    Any of those may link on, to `blobs/xx/` in the cache's own folder, which repositories share.
    """
    if not model.is_symlink():
        return False
    blobs = (model.parent / model.readlink()).parent.resolve()
    shared = blobs.parent.parent / "blobs"
    return path.parent in (blobs, model.resolve().parent) or path.parent.parent == shared


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        problem = f"cannot read {str(path)!r}: {error.strerror}."
        raise ModelError(problem, "give the path of an .onnx file.") from error
