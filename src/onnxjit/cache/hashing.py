"""Hashes of content. They are cryptographic, so nobody can craft a model to stand for another.

Bulk data is hashed in segments, which threads share. Its digest is that of theirs.
"""

from collections.abc import Callable, Iterable
from io import FileIO

from blake3 import blake3

from onnxjit.native.crew import each

SEGMENT = 8 << 20

_CHUNK = 256 << 10
"""Files are hashed in pieces that are still in the processor's cache from being read."""


def digest(parts: Iterable[bytes | memoryview]) -> str:
    hasher = blake3()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def _joined(segment: Callable[[int], str], size: int, threads: int) -> str:
    return digest(map(str.encode, each(segment, range(0, size, SEGMENT), threads)))


def digest_of_bulk(data: bytes | memoryview, threads: int) -> str:
    view = memoryview(data)
    return _joined(lambda start: digest([view[start : start + SEGMENT]]), len(view), threads)


def digest_of_file(
    opened: Callable[[], FileIO], size: int, threads: int, into: memoryview | None = None
) -> str:
    """`digest_of_bulk` of a file's first `size` bytes, which take no memory unless read `into` it.

    Each segment has the file `opened` afresh, for a position of its own.
    """

    def segment(start: int) -> str:
        count = min(SEGMENT, size - start)
        starts = range(0, count, _CHUNK)
        if into is None:
            reused = memoryview(bytearray(min(_CHUNK, count)))
            pieces = (reused[: count - at] for at in starts)
        else:
            pieces = (into[start : start + count][at : at + _CHUNK] for at in starts)
        with opened() as file:
            file.seek(start)
            return digest(piece[: file.readinto(piece)] for piece in pieces)

    return _joined(segment, size, threads)
