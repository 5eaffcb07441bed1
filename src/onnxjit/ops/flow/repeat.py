"""A loop over values of every kind, whose forms may change from trip to trip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.errors import ModelError, OnnxJitError, UnsupportedError
from onnxjit.ir import control, dims, trace
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import BOOL, FLOAT32, DType
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dim
from onnxjit.ir.views import concat, reshape, unsqueeze
from onnxjit.ops.flow.forms import Form, common_forms, flatten, form_of, rebuild
from onnxjit.ops.values import Value

MOST_UNROLLED = 8
"""How many trips may change the rank, the type or the kind of a state."""

Step = Callable[[Dim, list[Value]], Sequence[Value]]
"""From the trip number and the states: whether to go on, the next states, and the rows to stack."""

Outcome = tuple[list[Value], list[Tensor]]
"""The last states, and each row stacked."""


class _Reformed(Exception):
    """A trip changed the states' forms. `forms` holds them before and after, if any can."""

    def __init__(self, forms: list[Form] | None, rows: list[Tensor]) -> None:
        self.forms, self.rows = forms, rows


def repeat(limit: Dim, states: Sequence[Value], step: Step, row_types: Sequence[Any]) -> Outcome:
    """Runs `step` up to `limit` times. `row_types` are the `ValueInfo` that the rows declare."""
    return _Repetition(step, row_types).run(0, limit, list(states))


def _no_rows(dtype: DType | None, shape: Sequence[object] | None) -> Tensor:
    sizes = [size if isinstance(size, int) else 0 for size in shape or ()]
    return trace.constant(np.empty((0, *sizes), dtype or FLOAT32))


@dataclass(frozen=True)
class _Repetition:
    step: Step
    row_types: Sequence[Any]

    def run(self, first: int, limit: Dim, states: list[Value]) -> Outcome:
        """Up to `limit` trips, which count from `first`."""
        forms = list(map(form_of, states))
        while True:
            try:
                with trace.subgraph() as attempt:
                    outcome, error = self._compiled(first, limit, states, forms)
            except _Reformed as change:
                if change.forms is None:
                    return self._unrolled(first, limit, states, change.rows)
                forms = change.forms
                continue
            control.inline(attempt)
            if error is None:
                return outcome
            if trace.decide(dims.below(0, limit), guess=False):
                raise error
            return states, [_no_rows(info.dtype, info.shape) for info in self.row_types]

    def _trip(self, trip: Dim, states: list[Value]) -> tuple[Tensor, list[Value], list[Tensor]]:
        going, *results = self.step(trip, states)
        following, rest = results[: len(states)], results[len(states) :]
        rows = [row for row in rest if isinstance(row, Tensor)]
        if not isinstance(going, Tensor) or len(following) < len(states) or len(rows) < len(rest):
            problem = "its body must give a condition, each state, and then only tensors."
            raise ModelError(problem, "export the model again.")
        return cast(going, BOOL), following, rows

    def _compiled(
        self, first: int, limit: Dim, states: list[Value], forms: list[Form]
    ) -> tuple[Outcome, OnnxJitError | None]:
        """One native loop. A body that cannot be traced fails only when a trip reaches it."""
        errors = []

        def body(trip: Symbol, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            before = rebuild(tensors[1:], forms)
            try:
                going, after, rows = self._trip(first + trip, before)
            except OnnxJitError as error:
                errors.append(error)
                control.fail(error)
                return tensors, []
            if (common := common_forms(before, after)) != forms:
                raise _Reformed(common, rows)
            return [going, *flatten(after, forms)], rows

        start = [trace.constant(True, BOOL), *flatten(states, forms)]
        last, stacks = control.loop_while(limit, start, body)
        return (rebuild(last[1:], forms), stacks), next(iter(errors), None)

    def _unrolled(self, first: int, limit: Dim, states: list[Value], like: list[Tensor]) -> Outcome:
        """One trip outside the loop, as when an optional fills or a scalar sum becomes a vector."""
        if not trace.decide(dims.below(0, limit)):
            return states, [_no_rows(*row.type) for row in like]
        if first == MOST_UNROLLED:
            problem = f"a state changes its rank or its type on more than {MOST_UNROLLED} trips."
            raise UnsupportedError(problem, "keep the type and the rank of each carried value.")
        going, states, rows = self._trip(first, states)
        states, stacks = self.run(first + 1, to_dim(going) * (limit - 1), states)
        # A stack without rows may not know their sizes.
        later = (reshape(stack, (stack.shape[0], *row.shape)) for stack, row in zip(stacks, rows))
        return states, [concat([unsqueeze(row, 0), rest], 0) for row, rest in zip(rows, later)]
