"""The host functions of the string operators. Like those in `hosts`, they are plain data."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.ir.dtypes import BOOL, INT64, OBJECT, Array

CASE_CHANGES = {"NONE": None, "LOWER": str.lower, "UPPER": str.upper}

Pieces = tuple[Array, Array]
"""The pieces of all the texts in one vector, and how many each text has."""


def _vector(items: list[str]) -> Array:
    return np.fromiter(items, OBJECT, len(items))


def _flattened(rows: Iterable[Sequence[str]]) -> Pieces:
    pieces: list[str] = []
    counts = []
    for row in rows:
        pieces += row
        counts.append(len(row))
    return _vector(pieces), np.array(counts, INT64)


@dataclass(eq=False)
class Join:
    def __call__(self, left: Array, right: Array) -> Array:
        # The sum of two scalars is a str, and NumPy's own type of string would drop trailing NULs.
        return np.asarray(left + right, OBJECT)


@dataclass(eq=False)
class FullMatch:
    pattern: re.Pattern[str]

    def __call__(self, texts: Array) -> Array:
        matches = map(self.pattern.fullmatch, texts.ravel().tolist())
        return np.fromiter(matches, BOOL, texts.size).reshape(texts.shape)


@dataclass(eq=False)
class Split:
    delimiter: str
    most: int

    def __call__(self, vector: Array) -> Pieces:
        texts, delimiter = vector.tolist(), self.delimiter
        if len(delimiter) == 1 and self.most < 0 and texts and all(texts):
            # One split of them all needs no list for each.
            counts = np.array([text.count(delimiter) + 1 for text in texts], INT64)
            return _vector(delimiter.join(texts).split(delimiter)), counts
        texts = texts if delimiter else map(str.strip, texts)
        return _flattened(x.split(delimiter or None, self.most) if x else [] for x in texts)


@dataclass(eq=False)
class Normalise:
    """Drops the words that equal a stopword under the case change `fold`, then makes `change`."""

    stopwords: list[str]
    fold: str
    change: str

    def __post_init__(self) -> None:
        self._unwanted = set(_recased(self.stopwords, CASE_CHANGES[self.fold]))

    def __call__(self, vector: Array) -> Array:
        words = vector.tolist()
        if self._unwanted:
            folded = zip(words, _recased(words, CASE_CHANGES[self.fold]))
            words = [word for word, key in folded if key not in self._unwanted] or [""]
        return _vector(_recased(words, CASE_CHANGES[self.change]))


def _recased(texts: list[str], change: Callable[[str], str] | None) -> list[str]:
    """Changes each character alone, and never into several, as C's towupper and towlower do."""
    if change is None:
        return texts
    if all(map(str.isascii, texts)):
        return list(map(change, texts))

    def by_character(text: str) -> str:
        return "".join(new if len(new := change(old)) == 1 else old for old in text)

    return [change(text) if text.isascii() else by_character(text) for text in texts]


@dataclass(eq=False)
class Tokenize:
    """Tokens match `token`, or else lie between `separators`, or else are single characters."""

    token: re.Pattern[str] | None
    separators: list[re.Pattern[str]]
    shortest: int
    marked: bool

    def __call__(self, vector: Array) -> Pieces:
        rows = list(map(self._cut, vector.tolist()))
        if self.marked and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return _flattened(rows)

    def _cut(self, text: str) -> list[str]:
        if self.token:
            return _tokens(self.token, self.shortest, text)
        return list(_separated(self.separators, self.shortest, text) if self.separators else text)


def _tokens(pattern: re.Pattern[str], shortest: int, text: str) -> list[str]:
    """The usual pattern, such as \\w+, needs no step of Python for each token."""
    if not pattern.groups and "|" not in pattern.pattern:
        found = pattern.findall(text)
        if min(map(len, found), default=shortest) >= shortest:
            return found
    return list(_matches(pattern, shortest, text))


def _matches(pattern: re.Pattern[str], shortest: int, text: str) -> Iterator[str]:
    """Each match is the longest from its start, whereas Python takes the first alternative."""
    start, may_be_longer = 0, "|" in pattern.pattern
    while start < len(text) and (match := pattern.search(text, start)):
        start, end = match.span()
        if may_be_longer:
            longer = range(len(text), end, -1)
            end = next((stop for stop in longer if pattern.fullmatch(text, start, stop)), end)
        if end - start >= shortest:
            yield text[start:end]
        start = end if end - start >= shortest else start + 1


def _separated(separators: Sequence[re.Pattern[str]], shortest: int, text: str) -> Iterator[str]:
    if not separators:
        yield from [text] * (len(text) >= shortest)
        return
    # Python's split also gives what each group captures.
    for piece in separators[0].split(text)[:: separators[0].groups + 1]:
        yield from _separated(separators[1:], shortest, piece)
