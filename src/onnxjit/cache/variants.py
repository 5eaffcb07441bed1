"""What came of compiling a variant, in the cache: an entry, and blobs for its packed weights."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

from onnxjit.cache.codec import Closures, Unstorable, decode, encode
from onnxjit.cache.folder import Folder, without_delay
from onnxjit.cache.hashing import checksum, digest_of_bulk
from onnxjit.cache.keys import toolchain_is_unchanged
from onnxjit.loader.interface import Forms, NeedsFeeds
from onnxjit.runtime.image import TABLES, Image

Outcome = tuple[Image, Forms] | NeedsFeeds


def store(
    folder: Folder, key: str, outcome: Outcome, warned: frozenset[str], closures: Closures = ()
) -> None:
    blocks = {} if isinstance(outcome, NeedsFeeds) else outcome[0].blocks
    if not isinstance(outcome, NeedsFeeds):
        outcome = replace(outcome[0], blocks={}), outcome[1]

    def write() -> None:
        blobs = {
            kind: (digest_of_bulk(x.data, 1), x.size, digest_of_bulk(x.data, 1, checksum))
            for kind, x in blocks.items()
        }
        with suppress(Unstorable):
            body = encode((blobs, warned, encode(outcome, closures)))
            if all(
                folder.write_blob(blobs[kind][0], [block.data], sparse=kind == TABLES)
                for kind, block in blocks.items()
            ):
                folder.write_entry(key, body)

    if toolchain_is_unchanged():
        without_delay(sum(block.size for block in blocks.values()), write)


def fetch(
    folder: Folder,
    key: str,
    threads: int,
    warn: Callable[[frozenset[str]], None],
    closures: Callable[[], Closures],
) -> Outcome | None:
    """`warn` is given the warnings that compiling gave."""
    if (entry := folder.read_entry(key)) is None:
        return None
    blobs, warned, body = decode(entry)
    blocks = {}
    for kind, (name, size, expected) in blobs.items():
        block = folder.read_blob(name, size, expected, threads, sparse=kind == TABLES)
        if block is None:
            return None
        blocks[kind] = block
    warn(warned)
    outcome: Outcome = decode(body, cache(closures))
    if not isinstance(outcome, NeedsFeeds):
        outcome[0].blocks = blocks
    return outcome
