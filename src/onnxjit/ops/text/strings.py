"""Joining, splitting, matching and cleaning strings."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

import numpy as np

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir import dims
from onnxjit.ir.control import host
from onnxjit.ir.dtypes import BOOL, INT64, OBJECT, Array, DType
from onnxjit.ir.elementwise import align
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import require
from onnxjit.ops.registry import op
from onnxjit.ops.text.patterns import compile_re2


def need_strings(*inputs: Tensor) -> None:
    for x in inputs:
        if x.dtype != OBJECT:
            raise ModelError(f"its input is {x.dtype.name}, not strings.", "Cast it to strings.")


def padded(items: Sequence[str], counts: Array, filler: str) -> Array:
    """`counts` items at a time, each along a new last axis that is as long as the longest."""
    is_item = np.arange(max(counts.ravel().tolist(), default=0)) < counts[..., None]
    result = np.empty(is_item.shape, OBJECT)
    result.fill(filler)
    result[is_item] = np.fromiter(items, OBJECT, len(items))
    return result


def flattened(rows: Iterable[Sequence[str]], shape: tuple[int, ...]) -> tuple[list[str], Array]:
    """The items and the counts for `padded`, from a row for each element of `shape`."""
    items: list[str] = []
    counts = []
    for row in rows:
        items += row
        counts.append(len(row))
    return items, np.array(counts, INT64).reshape(shape)


def _shaped_like(texts: Array, values: Iterable[object], dtype: DType) -> Array:
    return np.fromiter(values, dtype, texts.size).reshape(texts.shape)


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
        return _shaped_like(texts, map(match, texts.ravel().tolist()), BOOL)

    return host(matches, [x], (BOOL, x.shape))[0]


@op("StringSplit", host=True)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    need_strings(x)

    def pieces(text: str) -> list[str]:
        text = text if delimiter else text.strip()
        return text.split(delimiter or None, maxsplit) if text else []

    def split(array: Array) -> tuple[Array, Array]:
        texts = array.ravel().tolist()
        if len(delimiter) == 1 and maxsplit < 0 and texts and all(texts):
            # One split of them all needs no list for each.
            items = delimiter.join(texts).split(delimiter)
            counts = _shaped_like(array, map(str.count, texts, repeat(delimiter)), INT64)
            counts += 1
        else:
            items, counts = flattened(map(pieces, texts), array.shape)
        return padded(items, counts, ""), counts

    return host(split, [x], (OBJECT, (*x.shape, None)), (INT64, x.shape))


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
