"""The cache's files. Each is checked as it is read, and one that cannot be written is left out.

An entry is a small record under a key. A blob is bulk data, named for its own hash, so entries
share it. Both appear by renaming, and are never changed afterwards.
"""

from __future__ import annotations

import os
import re
import stat
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import platformdirs

from onnxjit import debug
from onnxjit.cache.hashing import checksum, digest, digest_of_bulk, digest_of_file
from onnxjit.errors import OptionError
from onnxjit.ir.dtypes import Array
from onnxjit.runtime.memory import allocate, map_file, map_in_huge_pages

DEFAULT_MEGABYTES = 10_000
LARGEST_AWAITED = 32 << 20
"""Writing more bytes than this is left to a thread, so that the first answer does not wait."""

SMALLEST_MAPPED = 32 << 20
"""Fewer bytes of weights are quick to copy."""

_LARGEST_SPARSE_WRITE = 64 << 10
"""Linux caches a file in runs as long as the writes that made it, and maps a whole run at once."""

_MOST_FILES = 4096
_ABANDONED_SECONDS = 3600
OUR_FILES = re.compile(r"[0-9a-f]{64}\.(entry|blob|partial)")


def without_delay(size: int, write: Callable[[], None]) -> None:
    """Python waits for the thread at exit. A forked child has neither it nor buffers to flush."""
    if size <= LARGEST_AWAITED:
        write()
    else:
        threading.Thread(target=write, name="onnxjit cache", daemon=False).start()


def open_folder() -> Folder | None:
    """The folder that the environment asks for, if it can be used."""
    setting = os.environ.get("ONNXJIT_CACHE")
    if setting == "off" or any(map(debug.is_on, debug.LEVELS)):
        return None
    megabytes = os.environ.get("ONNXJIT_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise OptionError(f"ONNXJIT_CACHE_MB is {megabytes!r}.", "set it to a whole number.")
    try:
        path = Path(setting or platformdirs.user_cache_dir("onnxjit", False)).absolute()
        path.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(path.stat()):
            return Folder(path, int(megabytes) * 10**6)
    except OSError:
        return None
    warnings.warn(
        f"the cache {str(path)!r} is not used, since other users can write to it.\n"
        "To fix: set ONNXJIT_CACHE to a folder of your own with mode 700, or to off.",
        stacklevel=2,
    )
    return None


def _is_private(status: os.stat_result) -> bool:
    # Windows has no such bits, and keeps a user's local application data private by itself.
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name != "posix" or (status.st_uid == os.geteuid() and not shared)


def _create(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@dataclass(frozen=True)
class Folder:
    path: Path
    capacity: int

    def read_entry(self, key: str) -> bytes | None:
        with suppress(OSError), self._open(f"{key}.entry") as file:
            stated, _, body = file.readall().partition(b"\n")
            if stated == digest([key.encode(), body]).encode():
                return body
        return None

    def write_entry(self, key: str, body: bytes) -> None:
        self._write(f"{key}.entry", [f"{digest([key.encode(), body])}\n".encode(), body])

    def open_blob(self, name: str, size: int) -> FileIO | None:
        """Its content is not checked. It stays readable even if the cache is then emptied."""
        with suppress(OSError):
            file = self._open(f"{name}.blob")
            if os.fstat(file.fileno()).st_size == size:
                return file
            file.close()
        return None

    def read_blob(
        self, name: str, size: int, expected: str, threads: int, *, sparse: bool
    ) -> Array | None:
        """None unless it has the `expected` checksum.

        Of a blob that is used `sparse`ly, only the parts that are read take memory.
        """
        if (file := self.open_blob(name, size)) is None:
            return None
        with suppress(OSError, ValueError), file:
            large = size >= SMALLEST_MAPPED and not sparse
            if large and (block := map_in_huge_pages(file, size)) is not None:
                found = digest_of_bulk(block.data, threads, checksum)
            else:
                block = map_file(file, size) if sparse else allocate(size)
                into = None if sparse else block.data
                found = digest_of_file(lambda: FileIO(file.name), size, threads, checksum, into)
                # What is mapped has to be the file that was checked, not one that it replaced.
                if sparse and not os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
                    return None
            if found == expected:
                return block
            self.remove_blob(name)
        return None

    def write_blob(
        self, name: str, parts: Sequence[bytes | memoryview], *, sparse: bool = False
    ) -> bool:
        """Whether the blob is there afterwards. `name` is a digest of `parts`."""
        if file := self.open_blob(name, sum(map(len, parts))):
            file.close()
            return True
        if sparse:
            step = _LARGEST_SPARSE_WRITE
            parts = [x[at : at + step] for x in parts for at in range(0, len(x), step)]
        return self._write(f"{name}.blob", parts)

    def remove_blob(self, name: str) -> None:
        self._remove(f"{name}.blob")

    def _open(self, name: str) -> FileIO:
        # The file itself is checked too, since the folder may have been swapped or once been open.
        file = FileIO(self.path / name)
        if not _is_private(os.fstat(file.fileno())):
            file.close()
            raise PermissionError(name)
        self._touch(name)
        return file

    def _touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.path / name, ns=(time.time_ns(),) * 2)

    def _remove(self, name: str) -> None:
        with suppress(OSError):
            (self.path / name).unlink()

    def _write(self, name: str, parts: Sequence[bytes | memoryview]) -> bool:
        if sum(map(len, parts)) > self.capacity:
            return False
        partial = f"{os.urandom(32).hex()}.partial"
        try:
            with FileIO(str(self.path / partial), "x", opener=_create) as file:
                for part in parts:
                    rest = memoryview(part)
                    while rest:
                        rest = rest[file.write(rest) :]
            self._touch(partial)
            (self.path / partial).replace(self.path / name)
            self._trim()
        except OSError:
            return False
        finally:
            self._remove(partial)
        return True

    def _trim(self) -> None:
        """Removes the least recently used of our files, and those that a killed process left."""
        files = []
        for name in filter(OUR_FILES.fullmatch, os.listdir(self.path)):
            with suppress(OSError):
                status = os.stat(os.path.join(self.path, name))
                if name.endswith(".partial") and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    self._remove(name)
                else:
                    files.append((status.st_mtime_ns, status.st_size, name))
        room = self.capacity
        for count, (_, size, name) in enumerate(sorted(files, reverse=True), 1):
            room -= size
            if room < 0 or count > _MOST_FILES:
                self._remove(name)
