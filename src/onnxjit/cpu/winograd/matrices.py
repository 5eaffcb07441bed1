"""The matrices of Winograd's fast convolution, and a model of when it pays.

Along one axis, `outputs` results of a filter with `taps` taps take `outputs + taps - 1` products:

    y = recombine @ ((filters @ g) * (spread @ x))

That is polynomial multiplication by evaluation at so many points, transposed.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.ir.dtypes import Array

# With infinity. Pairs of opposite points share work, and these keep float32 errors near 1e-6.
_POINTS = {
    4: (0, 1, -1),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}

_ROWS_PER_READ = 13
"""Multiplying so many rows by a weight takes about as long as reading it from memory."""

_TRANSFORM_COST = 7
"""Transforming a value along one axis takes about as long as this many multiplications."""

_LEAST_GAIN = 1.2


@dataclass(frozen=True)
class Transform:
    outputs: int
    taps: int

    @property
    def size(self) -> int:
        return self.outputs + self.taps - 1

    def _powers(self, count: int) -> Array:
        finite = np.vander(np.array(_POINTS[self.size], float), count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])

    def matrices(self) -> tuple[Array, Array, Array]:
        """`spread`, `filters` and `recombine`."""
        spread = np.linalg.inv(self._powers(self.size)).T.round(12)
        # A leading 1 in each row saves a multiplication.
        scales = np.array([[row[np.flatnonzero(row)[-1]]] for row in spread])
        return (
            (spread / scales).round(9),
            self._powers(self.taps) * scales,
            self._powers(self.outputs).T,
        )


def cheapest(
    extents: Sequence[int], taps: Sequence[int], channels: int, filters: int
) -> tuple[Transform, ...]:
    """A transform for each axis of an image's result, or none if direct convolution is as fast."""
    # Errors multiply across axes, so the most points go to one axis only.
    sizes = [size for size in _POINTS if size <= (8 if len(taps) == 1 else 6)]
    choices = (
        [Transform(size - count + 1, count) for size in sizes if size > count] for count in taps
    )

    def time(transforms: Sequence[Transform]) -> float:
        patches = math.prod(-(-n // t.outputs) for n, t in zip(extents, transforms))
        transforming = patches * _TRANSFORM_COST * len(taps) * (1 / channels + 1 / filters)
        return math.prod(t.size for t in transforms) * (max(patches, _ROWS_PER_READ) + transforming)

    best = min(itertools.product(*choices), key=time, default=())
    direct = math.prod(taps) * max(math.prod(extents), _ROWS_PER_READ)
    return best if best and time(best) * _LEAST_GAIN < direct else ()
