"""A model as it was when it was loaded, which is parsed only while a variant is being compiled.

Its files may change at any time, so it keeps a copy of their bytes: in memory if they are small,
and otherwise in a blob that it holds open. Without a copy, it keeps the parsed model.
"""

import mmap
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import FileIO
from itertools import accumulate

import numpy as np
from blake3 import blake3

from onnxjit.cache.codec import decode, encode
from onnxjit.cache.folder import CHUNK, Folder, digest, without_delay
from onnxjit.cache.keys import key, toolchain_is_unchanged, uses_custom_operators
from onnxjit.errors import ModelError
from onnxjit.loader.files import Files, Source
from onnxjit.loader.interface import Interface
from onnxjit.loader.model import Model

LARGEST_IN_MEMORY = 4 << 20


class _Content:
    """The identity of a model's bytes: those of its own file, then those of each external one."""

    def __init__(self) -> None:
        self._hasher = blake3()
        self.sizes: list[int] = []
        self.data: bytearray | None = bytearray()
        """All the bytes, while they are few."""

    def add(self, pieces: Iterable[bytes | memoryview]) -> None:
        size, before = 0, sum(self.sizes)
        for piece in pieces:
            self._hasher.update(piece)
            size += len(piece)
            if self.data is not None and before + size <= LARGEST_IN_MEMORY:
                self.data += piece
            else:
                self.data = None
        self.sizes.append(size)

    @property
    def digest(self) -> str:
        return self._hasher.hexdigest()

    def key(self, purpose: str) -> str:
        return key(purpose, self.digest, self.sizes)


def _pieces(file: FileIO) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(CHUNK))
    with file:
        while count := file.readinto(buffer):
            yield buffer[:count]


class StoredModel:
    interface: Interface
    _content: _Content
    _locations: list[str]

    def __init__(self, source: Source, folder: Folder | None) -> None:
        files = Files(source)
        self._path, self._folder = files.path, folder
        self._parsed: Model | None = None
        self._blob: FileIO | None = None
        self._is_needed = True
        if folder is None or not self._recognise(files, folder):
            self._learn(files)

    @property
    def folder(self) -> Folder | None:
        """Where its variants are cached, if they are."""
        return None if uses_custom_operators(self.interface) else self._folder

    def key(self) -> str:
        return self._content.key("model")

    def parsed(self) -> Model:
        self._is_needed = True
        if (model := self._parsed) is None:
            from onnxjit.loader.read import read_files

            model = self._parsed = read_files(self._restored())
        return model

    def release(self) -> None:
        """Lets go of a large parsed model, as soon as there is a copy to parse it from again."""
        self._is_needed = False
        if self._blob:
            self._parsed = None

    def _recognise(self, files: Files, folder: Folder) -> bool:
        """Whether the cache knows these very bytes. They stream by, so they take no memory."""
        content = _Content()
        try:
            # A pipe can be read only once.
            is_file = files.path is not None and files.path.is_file()
            content.add(_pieces(FileIO(str(files.path))) if is_file else [files.main()])
            if (entry := folder.read_entry(content.key("locations"))) is None:
                return False
            locations = decode(entry)
            for location in locations:
                content.add(_pieces(FileIO(files.locate(location, "a tensor"))))
        except (OSError, ModelError):
            return False
        if (entry := folder.read_entry(content.key("model"))) is None:
            return False
        self.interface, self._content, self._locations = decode(entry), content, locations
        return self.folder is not None and (content.data is not None or self._hold(folder))

    def _learn(self, files: Files) -> None:
        from onnxjit.loader.read import read_files
        from onnxjit.loader.support import check_supported, interface_of

        model = self._parsed = read_files(files)
        check_supported(model)
        self.interface = interface_of(model)
        try:
            folder = self.folder
            parts = files.parts() if folder else []
        except ModelError:
            folder = None
        self._folder = folder
        if folder is None:
            return
        # The key comes from the bytes that were parsed, whatever the files hold by now.
        content = self._content = _Content()
        self._locations = list(files.externals)
        content.add(parts[:1])
        locations_key = content.key("locations")
        for part in parts[1:]:
            content.add([part])
        if toolchain_is_unchanged():
            folder.write_entry(locations_key, encode(self._locations))
            folder.write_entry(self.key(), encode(self.interface))
        if content.data is None:
            without_delay(sum(content.sizes), lambda: self._keep(folder, parts))

    def _keep(self, folder: Folder, parts: Sequence[bytes | memoryview]) -> None:
        stored = folder.write_blob(self._content.digest, parts) and self._hold(folder)
        if stored and not self._is_needed:
            self._parsed = None

    def _hold(self, folder: Folder) -> bool:
        self._blob = folder.open_blob(self._content.digest, sum(self._content.sizes))
        if self._blob:
            weakref.finalize(self, self._blob.close)
        return self._blob is not None

    def _restored(self) -> Files:
        if self._content.data is not None:
            return self._split(bytes(self._content.data))
        assert self._blob and self._folder
        # Mapping, unlike reading, moves no file position that a forked process shares.
        with (
            suppress(OSError, ValueError),
            mmap.mmap(self._blob.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        ):
            if digest([data := mapped[:]]) == self._content.digest:
                return self._split(data)
        self._folder.remove_blob(self._content.digest)
        with suppress(ModelError):
            files = Files(self._path or b"")
            for location in self._locations:
                files.external(location, "a tensor")
            parts = files.parts()
            if (digest(parts), [*map(len, parts)]) == (self._content.digest, self._content.sizes):
                return files
        problem = (
            "these feeds need more code, but the cache's copy of the model is damaged, "
            "and the original has changed or gone since it was loaded."
        )
        raise ModelError(problem, "load the model again.")

    def _split(self, data: bytes) -> Files:
        ends = list(accumulate(self._content.sizes))
        files = Files(data[: ends[0]])
        files.externals = dict(
            zip(self._locations, np.split(np.frombuffer(data, np.uint8), ends)[1:])
        )
        return files
