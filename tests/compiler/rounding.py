"""Tells a wrong answer from one that rounding explains, by evaluating a graph with other roundings.

A softmax of large scores magnifies their last bits. An infinity times a tiny weight is infinite or
NaN, as the weight happens to be rounded.
"""

from unittest import mock

import numpy as np

from onnxjit.ir import evaluate
from onnxjit.ir import primitives as p
from onnxjit.ir.scalars import FLOAT_FUNCTIONS

_TRIALS = 6
_MARGIN = 8


def _is_rounded(primitive, inputs, result):
    match primitive:
        case p.Contract() | p.Reduce("add") | p.Scan():
            return True
        case p.Map("cast"):
            return result.dtype == np.float16 and (result != inputs[0]).any()
        case p.Map("mul" | "div"):
            return result.dtype == np.float16
        case p.Map(function):
            return function in FLOAT_FUNCTIONS.keys() - {"floor", "ceil", "round"}
    return False


def _with_other_rounding(session, feeds, trial):
    random, compute = np.random.default_rng(trial), evaluate.compute

    def jittered(primitive, inputs, *rest):
        result = np.asarray(compute(primitive, inputs, *rest))
        if result.dtype.kind != "f" or not _is_rounded(primitive, inputs, result):
            return result
        limits = np.finfo(result.dtype)
        moved = result * (1 + float(limits.eps) * random.uniform(-2, 2, result.shape))
        tiny = np.copysign(float(limits.smallest_normal) * 1000 ** (limits.bits > 16), moved)
        return np.where(abs(moved) < abs(tiny), tiny * (trial % 2), moved).astype(result.dtype)

    with mock.patch.object(evaluate, "compute", jittered), np.errstate(all="ignore"):
        return session.run_in_order(feeds, None)


def without_rounding(actual, expected, evaluator, feeds):
    """`actual`, with `expected`'s value wherever other roundings move that about as far."""
    trials = [_with_other_rounding(evaluator, feeds, trial) for trial in range(_TRIALS)]
    for a, e, *others in zip(actual, expected, *trials, strict=True):
        if e.dtype.kind != "f" or (a.dtype, a.shape) != (e.dtype, e.shape):
            yield a
            continue
        with np.errstate(all="ignore"):
            moves = abs(np.array(others, float) - e)
            explained = abs(a - e) <= _MARGIN * moves[np.isfinite(moves)].max(initial=0)
        for other in others:
            changed = (other != e) & ~(np.isnan(other) & np.isnan(e))
            explained |= changed & ~(np.isfinite(other) & np.isfinite(e))
        yield np.where(explained, e, a)
