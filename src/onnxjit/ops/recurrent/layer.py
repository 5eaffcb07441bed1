"""Runs a recurrent cell along sequences, in one direction or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from onnxjit.errors import ModelError
from onnxjit.ir import elementwise
from onnxjit.ir.composites import widen
from onnxjit.ir.control import loop
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import INT64, widened
from onnxjit.ir.elementwise import cast, full, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import holds
from onnxjit.ir.trace import require
from onnxjit.ir.views import (
    iota,
    move_axis,
    positions,
    reindex,
    reshape,
    select,
    unsqueeze,
    with_shape,
)
from onnxjit.ops.arguments import one_of
from onnxjit.ops.named_activations import Activation, named_activations

Floats = Sequence[float]
Linear = Callable[[Tensor], Tensor]

_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}


@dataclass(frozen=True)
class Cell:
    """`project` does all that needs no state, for all steps at once.

    `advance` takes one step of that and the states to the next states. The first is the output.
    Tensors are `[direction, batch, unit]`, so that two directions run side by side.
    """

    project: Linear
    advance: Callable[[Tensor, list[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class Layer:
    """What the three operators' attributes have in common."""

    direction: str
    hidden: Dim
    layout: int
    clip: float | None

    @property
    def count(self) -> int:
        """The number of directions."""
        one_of("direction", self.direction, tuple(_DIRECTIONS))
        return _DIRECTIONS[self.direction]

    def directed(self, x: Tensor, shape: Sequence[Dim], what: str) -> Tensor:
        """`x`, which must have a part of this shape for each direction."""
        return widen(with_shape(x, [self.count, *shape], what))

    def row(self, x: Tensor | None, parts: int, what: str) -> Tensor | None:
        """An optional input of so many `parts` for each unit, ready to be added to a batch."""
        return None if x is None else unsqueeze(self.directed(x, [parts * self.hidden], what), 1)

    def activations(
        self, names: Sequence[str], defaults: Sequence[str], alphas: Floats, betas: Floats
    ) -> list[Activation]:
        """A function for each of `defaults`, which gives each direction its own."""
        each, names = len(defaults), names or [*defaults] * self.count
        if len(names) < each * self.count:
            problem = f"it names {len(names)} activations, but needs {each * self.count}."
            raise ModelError(problem, f"name {each} for each direction.")
        functions = named_activations(names, alphas, betas)[: each * self.count]
        return list(map(_by_direction, functions[:each], functions[-each:]))

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else elementwise.clip(x, -self.clip, self.clip)

    def run(
        self,
        cell: Cell,
        x: Tensor,
        lengths: Tensor | None,
        *initial: Tensor | None,
    ) -> list[Tensor]:
        """The outputs of all steps, then each last state."""
        steps = move_axis(widen(x), self.layout, 0)
        total, batch, features = steps.shape
        if lengths is not None:
            lengths = cast(with_shape(lengths, [batch], "sequence_lens"), INT64)
            problem = "sequence_lens has a value outside 0 to {}."
            fix = "give each sequence a length that is no more than the input's."
            require(holds((lengths >= 0) & (lengths <= total)), problem, total, fix=fix)
            lengths = unsqueeze(lengths, -1)
        zeros = full([self.count, batch, self.hidden], 0, widened(x.dtype))
        firsts = [zeros if state is None else move_axis(state, self.layout, 0) for state in initial]
        states = [self.directed(s, [batch, self.hidden], "an initial state") for s in firsts]
        projected = cell.project(reshape(steps, [1, total * batch, features]))
        projected = reshape(projected, [self.count, total, batch, projected.shape[-1]])
        y, *lasts = self._recur(cell, move_axis(projected, 0, 1), states, lengths)
        if self.layout:
            y, lasts = move_axis(y, 2, 0), [move_axis(last, 0, 1) for last in lasts]
        return [cast(part, x.dtype) for part in (y, *lasts)]

    def _time(self, trip: Dim, direction: Dim, total: Dim) -> Dim:
        """The step that a direction takes on a trip. The same gives the trip for a step."""
        backwards = 1 if self.direction == "reverse" else direction
        return trip + backwards * (total - 1 - 2 * trip)

    def _recur(
        self, cell: Cell, projected: Tensor, states: list[Tensor], lengths: Tensor | None
    ) -> list[Tensor]:
        total = projected.shape[0]

        def reordered(x: Tensor) -> Tensor:
            return reindex(x, x.shape, lambda t, d, *rest: (self._time(t, d, total), d, *rest))

        def step(trip: Dim, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            following = cell.advance(select(reordered(projected), 0, trip), states)
            if lengths is None:
                return following, following[:1]
            # Past its end a sequence keeps its state, so going backwards it starts from the first.
            going = lengths > iota([self.count, 1, 1], lambda d, *_: self._time(trip, d, total))
            kept = [where(going, new, old) for new, old in zip(following, states)]
            return kept, [where(going, following[0], 0)]

        if total == 1:
            states, (row,) = step(0, states)
            outputs = unsqueeze(row, 0)
        else:
            states, (outputs,) = loop(total, states, step)
        if lengths is not None:
            states = [where(lengths > 0, state, 0) for state in states]
        return [reordered(outputs), *states]


def _by_direction(first: partial[Tensor], second: partial[Tensor]) -> Activation:
    if (first.func, first.keywords) == (second.func, second.keywords):
        return first
    return lambda x: where(positions(x.shape, 0) < 1, first(x), second(x))
