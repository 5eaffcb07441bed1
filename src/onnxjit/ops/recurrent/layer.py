"""Runs a recurrent cell along sequences, in one direction or both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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
from onnxjit.ir.views import flip, move_axis, select, stack, unsqueeze, with_shape
from onnxjit.ops.arguments import one_of
from onnxjit.ops.named_activations import Activation, named_activations

Floats = Sequence[float]
Linear = Callable[[Tensor], Tensor]

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class Cell:
    """One direction of a layer. `project` does all that needs no state, for all steps at once.

    `advance` takes one step of that and the states to the next states. The first is the output.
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
        one_of("direction", self.direction, tuple(_BACKWARDS))
        return len(_BACKWARDS[self.direction])

    def each(self, x: Tensor | None, shape: Sequence[Dim], what: str) -> Sequence[Tensor | None]:
        """As `split`, for an optional input."""
        return [None] * self.count if x is None else self.split(x, shape, what)

    def split(self, x: Tensor, shape: Sequence[Dim], what: str) -> list[Tensor]:
        """Each direction's part of `x`, which must have `shape`."""
        x = widen(with_shape(x, [self.count, *shape], what))
        return [select(x, 0, direction) for direction in range(self.count)]

    def activations(
        self, names: Sequence[str], defaults: Sequence[str], alphas: Floats, betas: Floats
    ) -> list[list[Activation]]:
        """Each direction's functions."""
        each, names = len(defaults), names or [*defaults] * self.count
        if len(names) < each * self.count:
            problem = f"it names {len(names)} activations, but needs {each * self.count}."
            raise ModelError(problem, f"name {each} for each direction.")
        functions = named_activations(names, alphas, betas)
        return [functions[first : first + each] for first in range(0, each * self.count, each)]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else elementwise.clip(x, -self.clip, self.clip)

    def run(
        self,
        cells: Sequence[Cell],
        x: Tensor,
        lengths: Tensor | None,
        *initial: Tensor | None,
    ) -> list[Tensor]:
        """The outputs of all steps, then each last state."""
        steps = move_axis(widen(x), self.layout, 0)
        total, batch, _ = steps.shape
        if lengths is not None:
            lengths = cast(with_shape(lengths, [batch], "sequence_lens"), INT64)
            problem = "sequence_lens has a value outside 0 to {}."
            fix = "give each sequence a length that is no more than the input's."
            require(holds((lengths >= 0) & (lengths <= total)), problem, total, fix=fix)
            lengths = unsqueeze(lengths, -1)
        zeros = full([self.count, batch, self.hidden], 0, widened(x.dtype))
        firsts = [zeros if state is None else move_axis(state, self.layout, 0) for state in initial]
        states = zip(*(self.split(s, [batch, self.hidden], "an initial state") for s in firsts))
        outputs, *lasts = zip(
            *(
                _run_cell(cell, steps, list(own), lengths, backwards)
                for cell, own, backwards in zip(cells, states, _BACKWARDS[self.direction])
            )
        )
        y = move_axis(stack(outputs, 1), 2, 0) if self.layout else stack(outputs, 1)
        return [cast(part, x.dtype) for part in (y, *(stack(last, self.layout) for last in lasts))]


def _run_cell(
    cell: Cell, x: Tensor, states: list[Tensor], lengths: Tensor | None, backwards: bool
) -> list[Tensor]:
    total, projected = x.shape[0], cell.project(x)

    def step(trip: Dim, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        time = total - 1 - trip if backwards else trip
        following = cell.advance(select(projected, 0, time), states)
        if lengths is None:
            return following, following[:1]
        # Past its end a sequence keeps its state, so going backwards it starts from the first one.
        going = lengths > time
        kept = [where(going, new, old) for new, old in zip(following, states)]
        return kept, [where(going, following[0], 0)]

    if total == 1:
        states, (row,) = step(0, states)
        outputs = unsqueeze(row, 0)
    else:
        states, (outputs,) = loop(total, states, step)
    if lengths is not None:
        states = [where(lengths > 0, state, 0) for state in states]
    return [flip(outputs, 0) if backwards else outputs, *states]
