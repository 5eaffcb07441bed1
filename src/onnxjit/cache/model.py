"""A model as it was when it was loaded, which is parsed only while a variant is being compiled.

Its files may change at any time, so it keeps a copy of their bytes: in memory if they are small,
and otherwise in a blob that it holds open. Without a copy, it keeps the parsed model.
"""

import mmap
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import FileIO
from itertools import accumulate
from pathlib import Path

import numpy as np

from onnxjit.cache.codec import decode, encode
from onnxjit.cache.folder import Folder, without_delay
from onnxjit.cache.hashing import digest, digest_of_bulk, digest_of_file
from onnxjit.cache.keys import key, toolchain_is_unchanged, uses_custom_operators
from onnxjit.errors import ModelError
from onnxjit.loader.files import Files, Source
from onnxjit.loader.interface import Interface
from onnxjit.loader.model import Model

LARGEST_IN_MEMORY = 4 << 20


class _Content:
    """The identity of a model's bytes: those of its own file, then those of each external one."""

    def __init__(self, threads: int, parts: Iterable[bytes | memoryview] = ()) -> None:
        self._threads = threads
        self._digests: list[str] = []
        self.sizes: list[int] = []
        self.data: bytearray | None = bytearray()
        """All the bytes, while they are few."""
        for part in parts:
            self.add(part)

    def add(self, part: bytes | memoryview) -> None:
        self._digests.append(digest_of_bulk(part, self._threads))
        self.sizes.append(len(part))
        if self.data is not None and sum(self.sizes) <= LARGEST_IN_MEMORY:
            self.data += part
        else:
            self.data = None

    def add_file(self, path: Path) -> None:
        size = path.stat().st_size
        if sum(self.sizes) + size <= LARGEST_IN_MEMORY:
            self.add(path.read_bytes())
        else:
            self._digests.append(digest_of_file(lambda: FileIO(path), size, self._threads))
            self.sizes.append(size)
            self.data = None

    @property
    def digest(self) -> str:
        return digest(map(str.encode, self._digests))

    def key(self, purpose: str) -> str:
        return key(purpose, self.digest)


class StoredModel:
    interface: Interface
    _content: _Content
    _locations: list[str]

    def __init__(self, source: Source, folder: Folder | None, threads: int = 1) -> None:
        files = Files(source)
        self._path, self._folder, self._threads = files.path, folder, threads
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
        content = _Content(self._threads)
        try:
            # A pipe can be read only once.
            if files.path and files.path.is_file():
                content.add_file(files.path)
            else:
                content.add(files.main())
            if (entry := folder.read_entry(content.key("locations"))) is None:
                return False
            locations = decode(entry)
            for location in locations:
                content.add_file(files.locate(location, "a tensor"))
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
        content = self._content = _Content(self._threads, parts[:1])
        self._locations = list(files.externals)
        locations_key = content.key("locations")
        for part in parts[1:]:
            content.add(part)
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
            if self._is_original(files := self._split(mapped[:])):
                return files
        self._folder.remove_blob(self._content.digest)
        with suppress(ModelError):
            files = Files(self._path or b"")
            for location in self._locations:
                files.external(location, "a tensor")
            if self._is_original(files):
                return files
        problem = (
            "these feeds need more code, but the cache's copy of the model is damaged, "
            "and the original has changed or gone since it was loaded."
        )
        raise ModelError(problem, "load the model again.")

    def _is_original(self, files: Files) -> bool:
        return _Content(self._threads, files.parts()).digest == self._content.digest

    def _split(self, data: bytes) -> Files:
        ends = list(accumulate(self._content.sizes))
        files = Files(data[: ends[0]])
        files.externals = dict(
            zip(self._locations, np.split(np.frombuffer(data, np.uint8), ends)[1:])
        )
        return files
