"""What came of compiling a variant, in the cache: an entry, and a blob for its packed weights."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

from onnxjit.cache.codec import Closures, Unstorable, decode, encode
from onnxjit.cache.folder import Folder, digest, without_delay
from onnxjit.cache.keys import toolchain_is_unchanged
from onnxjit.loader.interface import Forms, NeedsFeeds
from onnxjit.runtime.image import Image

Outcome = tuple[Image, Forms] | NeedsFeeds


def store(
    folder: Folder, key: str, outcome: Outcome, warned: frozenset[str], closures: Closures = ()
) -> None:
    weights = None if isinstance(outcome, NeedsFeeds) else outcome[0].weights
    if not isinstance(outcome, NeedsFeeds):
        outcome = replace(outcome[0], weights=None), outcome[1]

    def write() -> None:
        blob = None if weights is None else (digest([weights.data]), weights.size)
        with suppress(Unstorable):
            body = encode((blob, warned, encode(outcome, closures)))
            if weights is None or (blob and folder.write_blob(blob[0], [weights.data])):
                folder.write_entry(key, body)

    if toolchain_is_unchanged():
        without_delay(0 if weights is None else weights.size, write)


def fetch(
    folder: Folder,
    key: str,
    warn: Callable[[frozenset[str]], None],
    closures: Callable[[], Closures],
) -> Outcome | None:
    """`warn` is given the warnings that compiling gave."""
    if (entry := folder.read_entry(key)) is None:
        return None
    blob, warned, body = decode(entry)
    weights = blob and folder.read_blob(*blob)
    if blob and weights is None:
        return None
    warn(warned)
    outcome: Outcome = decode(body, cache(closures))
    if not isinstance(outcome, NeedsFeeds):
        outcome[0].weights = weights
    return outcome
