"""Cutting text into tokens, and counting their n-grams."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.control import host
from onnxjit.ir.dtypes import FLOAT32, OBJECT, Array
from onnxjit.ir.elementwise import minimum
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import constant, decide
from onnxjit.ops.registry import op
from onnxjit.ops.text.patterns import compile_re2
from onnxjit.ops.text.strings import need_strings, padded

_FIX = "convert the model to ONNX again."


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


@op("Tokenizer", domain="com.microsoft", host=True)
def tokenizer(
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Tensor:
    need_strings(x)
    if bool(separators) == bool(tokenexp) or mincharnum < 1:
        raise ModelError("it needs either separators or tokenexp, and a mincharnum from 1.", _FIX)
    if decide(dims.same(x.size, 0), guess=False):
        return x
    cut: Callable[[str], Iterator[str]]
    if tuple(separators) == ("",) or tokenexp == ".":
        cut = iter
    elif tokenexp:
        cut = partial(_matches, compile_re2(tokenexp), mincharnum)
    else:
        cut = partial(_separated, [compile_re2(each) for each in separators], mincharnum)

    def tokenize(texts: Array) -> Array:
        rows = [list(cut(text)) for text in texts.flat]
        if mark and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return padded(rows, texts.shape, pad_value)

    return host(tokenize, [x], (OBJECT, (*x.shape, None)))[0]


def _vocabulary(
    pool: Sequence[object], starts: Sequence[int], places: Sequence[int]
) -> dict[tuple[object, ...], int]:
    """Where each n-gram is counted. `starts` are those of the 1-grams, 2-grams and so on."""
    if not all(0 <= start <= len(pool) for start in starts):
        raise ModelError(f"ngram_counts is {list(starts)}, but the pool has {len(pool)}.", _FIX)
    grams = [
        tuple(pool[at : at + length])
        for length, (start, stop) in enumerate(pairwise([*starts, len(pool)]), 1)
        for at in range(start, stop, length)
    ]
    if len(grams) != len(places) or min(places) < 0:
        raise ModelError(f"ngram_indexes does not place its {len(grams)} n-grams.", _FIX)
    return dict(zip(grams, places))


@op("TfIdfVectorizer", host=True)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"mode is {mode!r}.", "use 'TF', 'IDF' or 'TFIDF'.")
    if x.rank > 2 or (x.dtype == OBJECT) != bool(pool_strings):
        raise ModelError(f"its input {x} is not a vector or matrix of its pool's type.", _FIX)
    vocabulary = _vocabulary(pool_strings or pool_int64s, ngram_counts, ngram_indexes)
    width = max(ngram_indexes) + 1
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)

    def count(tokens: Array) -> Array:
        skips = min(max_skip_count, tokens.shape[-1])
        spacings = [
            range(0, length * step, step)
            for length in lengths
            for step in range(1, 2 + (skips if length > 1 else 0))
        ]
        rows = np.atleast_2d(tokens).tolist()
        counts = np.zeros((len(rows), width), FLOAT32)
        for row, counted in zip(rows, counts):
            grams = (gram for offsets in spacings for gram in zip(*(row[i:] for i in offsets)))
            np.add.at(counted, [vocabulary[gram] for gram in grams if gram in vocabulary], 1)
        return counts.reshape(*tokens.shape[:-1], width)

    (counts,) = host(count, [x], (FLOAT32, (*x.shape[:-1], width)))
    counts = minimum(counts, 1) if mode == "IDF" else counts
    if mode == "TF" or not weights:
        return counts
    factors = np.ones(width, FLOAT32)
    factors[list(ngram_indexes)] = weights
    return counts * constant(factors)
