"""Looks a long function of one byte up in a table, as for an activation in a quantised model."""

from dataclasses import dataclass

import numpy as np

from onnxjit.ir import primitives as p
from onnxjit.ir.dtypes import INT8, INT32, UINT8, Array
from onnxjit.ir.elementwise import bitcast, cast
from onnxjit.ir.graph import Node, Tensor
from onnxjit.ir.indexing import gather
from onnxjit.ir.scalars import LAID_OUT, compute
from onnxjit.ir.trace import constant
from onnxjit.passes.algebra import stored

_BYTES = (INT8, UINT8)

_LEAST_STEPS = 16
"""Fewer steps, as in requantising or a Relu, are quicker than the lookup."""


@dataclass(frozen=True)
class _Table:
    """A tensor's value for each bit pattern of `source`, and about how many steps it takes."""

    source: Tensor
    values: Array
    steps: int = 0


class ByteTables:
    """A rule. It tabulates each step from a byte, and replaces a long way back to a byte."""

    def __init__(self) -> None:
        self._tables: dict[Tensor, _Table] = {}

    def _table(self, x: Tensor) -> _Table | None:
        if x not in self._tables and x.dtype in _BYTES:
            return _Table(x, np.arange(256, dtype=UINT8).view(x.dtype))
        return self._tables.get(x)

    def __call__(self, node: Node) -> Tensor | None:
        if not isinstance(kind := node.primitive, p.Map) or kind.function == LAID_OUT:
            return None
        (result,), operands, tables = node.outputs, [], []
        for x in node.inputs:
            if (number := stored(x)) is not None and number.size == 1:
                operands.append(number.ravel())
            elif (table := self._table(x)) and x.shape == result.shape:
                operands.append(table.values)
                tables.append(table)
            else:
                return None
        if len({table.source for table in tables}) != 1:
            return None
        steps = min(1 + sum(table.steps for table in tables), _LEAST_STEPS)
        table = _Table(tables[0].source, compute(kind.function, operands, result.dtype), steps)
        if result.dtype not in _BYTES or steps < _LEAST_STEPS:
            self._tables[result] = table
            return None
        # Processors gather words, not bytes.
        words = gather(constant(table.values.astype(INT32)), [bitcast(table.source, UINT8)])
        self._tables[found := cast(words, result.dtype)] = table
        return found
