"""Joining, splitting, matching and cleaning strings."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir import dims
from onnxjit.ir.control import host
from onnxjit.ir.dtypes import BOOL, INT64, OBJECT, Array
from onnxjit.ir.elementwise import align, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import take, to_dim
from onnxjit.ir.reductions import reduce, scan
from onnxjit.ir.trace import constant, require
from onnxjit.ir.views import positions, reshape, unsqueeze
from onnxjit.ops.registry import op
from onnxjit.ops.text.patterns import compile_re2


def need_strings(*inputs: Tensor) -> None:
    for x in inputs:
        if x.dtype != OBJECT:
            raise ModelError(f"its input is {x.dtype.name}, not strings.", "Cast it to strings.")


Pieces = tuple[list[str], Iterable[int]]
"""The pieces of all the texts in one list, and how many each text has."""


def cut_up(x: Tensor, cut: Callable[[list[str]], Pieces], filler: str) -> tuple[Tensor, Tensor]:
    """Each string's pieces, along a new last axis that is as long as the most, and their counts."""

    def as_arrays(texts: Array) -> tuple[Array, Array]:
        pieces, counts = cut(texts.tolist())
        return np.fromiter(pieces, OBJECT, len(pieces)), np.fromiter(counts, INT64, len(texts))

    pieces, counts = host(as_arrays, [reshape(x, [x.size])], (OBJECT, [None]), (INT64, [x.size]))
    width = to_dim(reduce("max", counts), low=0)
    starts, at = unsqueeze(scan("add", counts, 0) - counts, 1), positions([x.size, width], 1)
    rows = where(at < unsqueeze(counts, 1), take(pieces, starts + at), constant(filler, OBJECT))
    return reshape(rows, [*x.shape, width]), reshape(counts, x.shape)


def flattened(rows: Iterable[Sequence[str]]) -> Pieces:
    pieces: list[str] = []
    counts = []
    for row in rows:
        pieces += row
        counts.append(len(row))
    return pieces, counts


def _joined(left: Array, right: Array) -> Array:
    # The sum of two scalars is a str, and NumPy's own type of string would drop trailing NULs.
    return np.asarray(left + right, OBJECT)


@op("StringConcat", host=True)
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    need_strings(x, y)
    operands, shape = align([x, y])
    return host(_joined, operands, (OBJECT, shape))[0]


@op("RegexFullMatch", host=True)
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    need_strings(x)
    match = compile_re2(pattern).fullmatch

    def matches(texts: Array) -> Array:
        return np.fromiter(map(match, texts.ravel().tolist()), BOOL).reshape(texts.shape)

    return host(matches, [x], (BOOL, x.shape))[0]


@op("StringSplit", host=True)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    need_strings(x)

    def pieces(text: str) -> list[str]:
        text = text if delimiter else text.strip()
        return text.split(delimiter or None, maxsplit) if text else []

    def split(texts: list[str]) -> Pieces:
        if len(delimiter) == 1 and maxsplit < 0 and texts and all(texts):
            # One split of them all needs no list for each.
            counts = [text.count(delimiter) + 1 for text in texts]
            return delimiter.join(texts).split(delimiter), counts
        return flattened(map(pieces, texts))

    return cut_up(x, split, "")


def _recased(texts: list[str], change: Callable[[str], str] | None) -> list[str]:
    """Changes each character alone, and never into several, as C's towupper and towlower do."""
    if change is None:
        return texts
    if all(map(str.isascii, texts)):
        return list(map(change, texts))

    def by_character(text: str) -> str:
        return "".join(new if len(new := change(old)) == 1 else old for old in text)

    return [change(text) if text.isascii() else by_character(text) for text in texts]


_CASE_CHANGES = {"NONE": None, "LOWER": str.lower, "UPPER": str.upper}


@op("StringNormalizer", host=True)
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Tensor:
    need_strings(x)
    if case_change_action not in _CASE_CHANGES:
        problem = f"case_change_action is {case_change_action!r}."
        raise ModelError(problem, f"use one of {list(_CASE_CHANGES)}.")
    if locale.lower().startswith(("tr", "az")):
        problem = f"the locale {locale!r} has rules of case that onnxjit lacks."
        raise UnsupportedError(problem, "change the case before the model, and use another locale.")
    one_row = x.rank in (1, 2) and dims.same(dims.product(x.shape[:-1]), 1)
    problem = "its input has shape {}, but needs [C] or [1, C]."
    require(one_row, problem, x.shape, fix="flatten the strings into one row.")
    change, fold = (
        _CASE_CHANGES[c] for c in (case_change_action, "NONE" if is_case_sensitive else "LOWER")
    )
    unwanted, leading = set(_recased(list(stopwords), fold)), (1,) * (x.rank - 1)

    def normalise(array: Array) -> Array:
        words = array.ravel().tolist()
        if unwanted:
            folded = zip(words, _recased(words, fold))
            words = [word for word, key in folded if key not in unwanted] or [""]
        return np.fromiter(_recased(words, change), OBJECT, len(words)).reshape(*leading, -1)

    return host(normalise, [x], (OBJECT, (*leading, None if stopwords else x.shape[-1])))[0]
