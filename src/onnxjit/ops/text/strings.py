"""Joining, splitting, matching and cleaning strings."""

from collections.abc import Callable, Sequence
from typing import Any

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


def padded(rows: Sequence[Sequence[str]], shape: tuple[int, ...], filler: str) -> Array:
    """One row for each element of `shape`, along a new last axis as long as the longest."""
    result = np.full((len(rows), max(map(len, rows), default=0)), filler, OBJECT)
    for place, row in zip(result, rows):
        place[: len(row)] = row
    return result.reshape(*shape, result.shape[1])


def _each(function: Callable[..., Any], dtype: DType, *inputs: Tensor) -> Tensor:
    need_strings(*inputs)
    operands, shape = align(inputs)
    return host(np.vectorize(function, [dtype]), operands, (dtype, shape))[0]


@op("StringConcat", host=True)
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    return _each(str.__add__, OBJECT, x, y)


@op("RegexFullMatch", host=True)
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    compiled = compile_re2(pattern)
    return _each(lambda text: compiled.fullmatch(text) is not None, BOOL, x)


@op("StringSplit", host=True)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    need_strings(x)

    def pieces(text: str) -> list[str]:
        text = text if delimiter else text.strip()
        return text.split(delimiter or None, maxsplit) if text else []

    def split(texts: Array) -> tuple[Array, Array]:
        rows = [pieces(text) for text in texts.flat]
        counts = np.array([len(row) for row in rows], INT64)
        return padded(rows, texts.shape, ""), counts.reshape(texts.shape)

    return host(split, [x], (OBJECT, (*x.shape, None)), (INT64, x.shape))


def _recased(text: str, change: Callable[[str], str]) -> str:
    """Changes each character alone, and never into several, as C's towupper and towlower do."""
    if text.isascii():
        return change(text)
    return "".join(new if len(new := change(old)) == 1 else old for old in text)


_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}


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
    unwanted, leading = {_recased(word, fold) for word in stopwords}, (1,) * (x.rank - 1)

    def normalise(words: Array) -> Array:
        kept = [_recased(w, change) for w in words.flat if _recased(w, fold) not in unwanted]
        return np.array((kept or [""]) if stopwords else kept, OBJECT)[(None,) * len(leading)]

    return host(normalise, [x], (OBJECT, (*leading, None if stopwords else x.shape[-1])))[0]
