"""Picks the next token from the logits. Only values are ever sorted, and as few as can be."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxjit.errors import OptionError, RunError
from onnxjit.ir.dtypes import Array

_GROUP = 256


def check_option(name: str, value: Any, kind: type, fits: Callable[[Any], bool], want: str) -> None:
    if isinstance(value, bool) or not (isinstance(value, kind) and fits(value)):
        raise OptionError(f"{name} is {value!r}.", f"pass {want}.")


@dataclass(frozen=True)
class Sampling:
    """The steps apply in this order. A limit keeps the tokens that tie with its last one."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        for name, kind, fits, want in [
            ("repetition_penalty", Real, lambda x: 0 < x < math.inf, "a number above 0"),
            ("temperature", Real, lambda x: 0 <= x < math.inf, "a number from 0, which is greedy"),
            ("top_k", Integral, lambda x: x >= 0, "a count, or 0 for no limit"),
            ("top_p", Real, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
        ]:
            check_option(name, getattr(self, name), kind, fits, want)

    def pick(self, logits: Array, before: Sequence[int], random: np.random.Generator) -> int:
        """`logits` may be changed. `before` is the tokens so far, the prompt's included."""
        if (penalty := self.repetition_penalty) != 1:
            scores = logits[seen := np.minimum(before, len(logits) - 1)]
            logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
        best = int(logits.argmax())
        if not math.isfinite(peak := logits[best]):
            problem = f"the model's largest logit is {peak} after {len(before)} tokens."
            raise RunError(problem, "check the export, or use one of higher precision.")
        if self.temperature == 0:
            return best
        tokens = None
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - peak) / np.float32(min(max(self.temperature, 1e-30), 1e30)))
        if self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        drawn = _draw(weights, random)
        return drawn if tokens is None else int(tokens[drawn])


def _nucleus(weights: Array, share: float) -> Array:
    """Where the fewest, largest weights are that have this share of the sum."""
    total = float(weights.sum())
    # The few largest usually do. Those below the last bound all fit into what is left out.
    for least in (1e-3, 1e-4, (1 - share) / (2 * len(weights))):
        likely = weights[weights >= least * total]
        if likely.sum() >= share * total:
            break
    likely = np.sort(likely)[::-1]
    last = int(np.searchsorted(likely.cumsum(dtype=np.float64), share * total))
    return np.flatnonzero(weights >= likely[min(last, len(likely) - 1)])


def _draw(weights: Array, random: np.random.Generator) -> int:
    """A position, with odds in proportion to its weight. Running sums are slow, hence groups."""
    if len(weights) > _GROUP:
        start = _GROUP * _draw(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)), random)
        return start + _draw(weights[start : start + _GROUP], random)
    sums = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(sums, (1 - random.random()) * sums[-1]))
