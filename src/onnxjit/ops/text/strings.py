"""Joining, splitting, matching and cleaning strings."""

from collections.abc import Callable, Sequence

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir import dims, texts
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


def cut_up(x: Tensor, cut: Callable[[Array], texts.Pieces], filler: str) -> tuple[Tensor, Tensor]:
    """Each string's pieces, along a new last axis that is as long as the most, and their counts."""
    pieces, counts = host(cut, [reshape(x, [x.size])], (OBJECT, [None]), (INT64, [x.size]))
    width = to_dim(reduce("max", counts), low=0)
    starts, at = unsqueeze(scan("add", counts, 0) - counts, 1), positions([x.size, width], 1)
    rows = where(at < unsqueeze(counts, 1), take(pieces, starts + at), constant(filler, OBJECT))
    return reshape(rows, [*x.shape, width]), reshape(counts, x.shape)


@op("StringConcat", host=True)
def string_concat(x: Tensor, y: Tensor) -> Tensor:
    need_strings(x, y)
    operands, shape = align([x, y])
    return host(texts.Join(), operands, (OBJECT, shape))[0]


@op("RegexFullMatch", host=True)
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    need_strings(x)
    return host(texts.FullMatch(compile_re2(pattern)), [x], (BOOL, x.shape))[0]


@op("StringSplit", host=True)
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, ...]:
    need_strings(x)
    return cut_up(x, texts.Split(delimiter, maxsplit), "")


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
    if case_change_action not in texts.CASE_CHANGES:
        problem = f"case_change_action is {case_change_action!r}."
        raise ModelError(problem, f"use one of {list(texts.CASE_CHANGES)}.")
    if locale.lower().startswith(("tr", "az")):
        problem = f"the locale {locale!r} has rules of case that onnxjit lacks."
        raise UnsupportedError(problem, "change the case before the model, and use another locale.")
    one_row = x.rank in (1, 2) and dims.same(dims.product(x.shape[:-1]), 1)
    problem = "its input has shape {}, but needs [C] or [1, C]."
    require(one_row, problem, x.shape, fix="flatten the strings into one row.")
    fold = "NONE" if is_case_sensitive else "LOWER"
    normalise = texts.Normalise(list(stopwords), fold, case_change_action)
    (kept,) = host(normalise, [reshape(x, [x.size])], (OBJECT, [None if stopwords else x.size]))
    return reshape(kept, (1,) * (x.rank - 1) + kept.shape)
