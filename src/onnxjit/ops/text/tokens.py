"""Cutting text into tokens, and counting their n-grams."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import FLOAT32, INT64, OBJECT
from onnxjit.ir.elementwise import full, minimum, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import gather, scatter, take
from onnxjit.ir.texts import Tokenize
from onnxjit.ir.trace import constant, decide
from onnxjit.ir.views import expand, narrow, positions, reshape
from onnxjit.ops.ml.encoders import look_up
from onnxjit.ops.registry import op
from onnxjit.ops.text.patterns import compile_re2
from onnxjit.ops.text.strings import cut_up, need_strings

_FIX = "convert the model to ONNX again."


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
    by_character = tuple(separators) == ("",) or tokenexp == "."
    token = compile_re2(tokenexp) if tokenexp and not by_character else None
    between = [] if by_character else list(map(compile_re2, separators))
    tokenize = Tokenize(token, between, mincharnum, bool(mark))
    return cut_up(x, tokenize, pad_value)[0]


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


def _find_grams(
    tokens: Tensor, places: dict[tuple[int, ...], int], words: int, skips: Dim, nowhere: int
) -> Tensor:
    """`[rows, skips + 1, tokens]`: the place of the n-gram that starts at each token."""
    (rows, count), grams = tokens.shape, np.array(list(places), INT64)
    shape = rows, dims.larger(skips, 0) + 1, count
    found, starts = constant(0, INT64), np.zeros(len(grams), INT64)
    for step, column in enumerate(grams.T):
        at = positions(shape, 2) + (positions(shape, 1) + 1) * step
        token = where(at < count, gather(tokens, [positions(shape, 0), at]), -1)
        keys, starts = np.unique(starts * words + column, return_inverse=True)
        key = where((found >= 0) & (token >= 0), found * words + token, -1)
        found = look_up(key, keys, np.arange(len(keys)), -1)
    table = np.full(len(grams) + 1, nowhere, INT64)
    table[starts + 1] = list(places.values())
    return expand(take(constant(table), found + 1), shape)


@op("TfIdfVectorizer")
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

    # Tokens are numbered, and then each n-gram from the numbers of its start and its last token.
    words = list(dict.fromkeys(pool_strings or pool_int64s))
    numbers = {word: number for number, word in enumerate(words)}
    rows = reshape(x, [dims.product(x.shape[:-1]), *(x.shape[-1:] or [1])])
    keys = np.array(words, OBJECT if pool_strings else INT64)
    tokens = look_up(rows, keys, np.arange(len(words)), -1)
    places = {tuple(map(numbers.__getitem__, gram)): at for gram, at in vocabulary.items()}
    counts = full([rows.shape[0], width + 1], 0, FLOAT32)
    for length in lengths:
        if wanted := {gram: at for gram, at in places.items() if len(gram) == length}:
            skips = dims.smaller(max_skip_count, rows.shape[1]) if length > 1 else 0
            found = _find_grams(tokens, wanted, len(words), skips, width)
            counts = scatter(
                counts, [positions(found.shape, 0), found], constant(1, FLOAT32), "add"
            )
    counts = reshape(narrow(counts, 1, 0, width), [*x.shape[:-1], width])
    counts = minimum(counts, 1) if mode == "IDF" else counts
    if mode == "TF" or not weights:
        return counts
    factors = np.ones(width, FLOAT32)
    factors[list(ngram_indexes)] = weights
    return counts * constant(factors)
