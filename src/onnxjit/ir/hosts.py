"""Host functions that are plain data, which the cache can store. Others have to be traced again."""

from dataclasses import dataclass
from itertools import repeat

import numpy as np

from onnxjit.ir.dtypes import UINT64, Array, box

_FEWEST_BY_COLUMN = 16


@dataclass(eq=False)
class RandomKeys:
    """Gives a new key in each run. With a seed, each session draws the same series."""

    seed: int | None

    def __post_init__(self) -> None:
        self._stream = np.random.default_rng(self.seed)

    def __call__(self) -> object:
        return np.array(self._stream.bit_generator.random_raw(), UINT64)


@dataclass(eq=False)
class ZipRows:
    """Gives a list with a dict for each row of scores."""

    labels: list[object]

    def __call__(self, scores: Array) -> Array:
        if len(scores) < _FEWEST_BY_COLUMN:
            return box([dict(zip(self.labels, row)) for row in scores.tolist()])
        # Copying a dict and filling it in takes half as long as building one.
        rows = list(map(dict.copy, repeat(dict.fromkeys(self.labels), len(scores))))
        for label, column in zip(self.labels, scores.T):
            for row, score in zip(rows, column.tolist()):
                row[label] = score
        return box(rows)
