"""Hashes of content. Names are cryptographic, so nobody can craft a model to stand for another.

What the cache itself wrote is only checked for damage, by a checksum that is as fast as memory.
Bulk data is hashed in segments, which threads share. Its digest is that of theirs.
"""

from collections.abc import Callable, Iterable
from io import FileIO

from blake3 import blake3
from xxhash import xxh3_128

from onnxjit.native.crew import each

SEGMENT = 8 << 20

_CHUNK = 256 << 10
"""Files are hashed in pieces that are still in the processor's cache from being read."""


Parts = Iterable[bytes | memoryview]
Method = Callable[[Parts], str]


def _fed(hasher: blake3 | xxh3_128, parts: Parts) -> str:
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def digest(parts: Parts) -> str:
    return _fed(blake3(), parts)


def checksum(parts: Parts) -> str:
    return _fed(xxh3_128(), parts)


def _joined(segment: Callable[[int], str], size: int, threads: int) -> str:
    return digest(map(str.encode, each(segment, range(0, size, SEGMENT), threads)))


def digest_of_bulk(data: bytes | memoryview, threads: int, method: Method = digest) -> str:
    view = memoryview(data)
    return _joined(lambda start: method([view[start : start + SEGMENT]]), len(view), threads)


def digest_of_file(
    opened: Callable[[], FileIO],
    size: int,
    threads: int,
    method: Method = digest,
    into: memoryview | None = None,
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
            return method(piece[: file.readinto(piece)] for piece in pieces)

    return _joined(segment, size, threads)
