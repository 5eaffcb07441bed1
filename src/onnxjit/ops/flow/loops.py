"""Loop and Scan."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import control, dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import BOOL, OBJECT
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dim
from onnxjit.ir.trace import constant, from_dims, require
from onnxjit.ir.views import flip, move_axis, narrow, reindex, replaced, select, with_shape
from onnxjit.ops.flow.repeat import Outcome, repeat
from onnxjit.ops.registry import op
from onnxjit.ops.values import Body, Value


@op("Loop")
def loop(count: Tensor | None, cond: Tensor | None, *states: Value, body: Body) -> list[Value]:
    """As in onnxruntime, the body's condition ends the loop even if `cond` is left out."""
    limit = dims.LARGEST if count is None else dims.clamp(to_dim(count, low=0), 0, dims.LARGEST)
    if cond is not None:
        limit *= to_dim(cast(cond, BOOL))
    trip_shape, flag_shape = map(_single_element, body.input_types[:2])

    def step(trip: Dim, before: list[Value]) -> list[Value]:
        # The condition is true inside any trip. Saying so shows which loops run to their limit.
        return body(from_dims([trip], trip_shape), constant(np.ones(flag_shape, BOOL)), *before)

    last, stacks = repeat(limit, states, step, body.output_types[1 + len(states) :])
    return [*last, *stacks]


def _single_element(declared: Any) -> tuple[int, ...]:
    """Bodies take the trip number and the condition as scalars, or as vectors of one."""
    return (1,) * len(declared.shape or ())


def _divide(inputs: Sequence[Tensor], scanned: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if not 1 <= scanned <= len(inputs):
        problem = f"num_scan_inputs is {scanned}, but it has {len(inputs)} inputs."
        raise ModelError(problem, "export the model again.")
    return inputs[:-scanned], inputs[-scanned:]


def _directed(tensors: Sequence[Tensor], directions: Sequence[int]) -> list[Tensor]:
    pairs = zip(tensors, directions or [0] * len(tensors), strict=True)
    return [flip(x, 0) if backwards else x for x, backwards in pairs]


def _one_length(tensors: Sequence[Tensor], axis: int) -> list[Tensor]:
    size = tensors[0].shape[axis]
    return [with_shape(x, replaced(x.shape, axis, size), "a scan input") for x in tensors]


def _scan_rows(body: Body, states: Sequence[Tensor], scanned: Sequence[Tensor]) -> Outcome:
    def step(trip: Dim, before: list[Value]) -> list[Value]:
        return [constant(True, BOOL), *body(*before, *(select(x, 0, trip) for x in scanned))]

    return repeat(scanned[0].shape[0], states, step, body.output_types[len(states) :])


@op("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    states, scanned = _divide(inputs, num_scan_inputs)
    sources = zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)
    scanned = _one_length([move_axis(x, axis, 0) for x, axis in sources], 0)
    last, stacks = _scan_rows(body, states, _directed(scanned, scan_input_directions))
    stacks = _directed(stacks, scan_output_directions)
    targets = zip(stacks, scan_output_axes or [0] * len(stacks), strict=True)
    return [*last, *(move_axis(x, 0, axis) for x, axis in targets)]


@op("Scan")
def batched_scan(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """In opset 8 everything has a batch axis first, and each of its entries is scanned alone."""
    states, scanned = _divide(_one_length(inputs, 0), num_scan_inputs)
    scanned = _one_length(scanned, 1)
    batch, longest = scanned[0].shape[:2]
    if lengths is not None:
        lengths = with_shape(lengths, [batch], "sequence_lens")

    def entry(at: Dim, _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        length = longest if lengths is None else to_dim(select(lengths, 0, at))
        fits = dims.within(length, 0, longest + 1)
        require(fits, "a length is {}, of {} steps.", length, longest, fix="feed shorter lengths.")
        steps = [narrow(select(x, 0, at), 0, 0, dims.larger(length, 0)) for x in scanned]
        first = [select(x, 0, at) for x in states]
        last, stacks = _scan_rows(body, first, _directed(steps, directions))
        finals = [x for x in last if isinstance(x, Tensor)]
        return [], [*finals, *(_lengthened(x, longest) for x in stacks)]

    return control.loop(batch, [], entry)[1]


def _lengthened(x: Tensor, length: Dim) -> Tensor:
    fill = constant("" if x.dtype == OBJECT else 0, x.dtype)
    return reindex(x, replaced(x.shape, 0, length), lambda *at: at, fill)
