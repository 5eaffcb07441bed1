"""Traces a decoder as one step of generation: new tokens in, the next token's logits out.

The mask and the positions follow from sizes, so they are made here and not fed. A cache that the
model joins its new rows to is extended where it lies.
"""

from collections.abc import Sequence

from onnxjit.errors import UnsupportedError
from onnxjit.ir import dims, trace
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import FLOAT32, INT64
from onnxjit.ir.elementwise import cast, full
from onnxjit.ir.graph import Tensor
from onnxjit.ir.views import iota, narrow, replaced, reshape
from onnxjit.loader.interface import PAST, Decoding, Role, State, element_type
from onnxjit.loader.interpret import Scope
from onnxjit.loader.model import Model, ValueInfo
from onnxjit.ops.values import Value

LONGEST = 2**29
"""No run has more tokens, so a model may hold their count in 32 bits."""


def trace_step(model: Model, decoding: Decoding, outputs: Sequence[str]) -> list[Value]:
    """The logits, then each state's present. That is None if the feed itself now holds it."""
    declared = {info.name: info for info in model.graph.inputs}
    length, past = trace.new_symbol("length", 1, LONGEST), dims.total(())
    if decoding.states:
        past = trace.new_symbol("past", 0, LONGEST)
        trace.parameter(PAST, INT64, (past, 0))
    inputs: dict[str, Value] = dict.fromkeys(declared.keys() - model.graph.initializers.keys())
    for name, role in decoding.roles:
        inputs[name] = _input(declared[name], role, past, length, bool(decoding.states))
    room = trace.new_symbol("room")
    pasts = [_past(state, past, room) for state in decoding.states]
    inputs |= {state.past: x for state, x in zip(decoding.states, pasts)}

    logits, *presents = Scope(model, model.opsets).run(model.graph, inputs, outputs)
    for position, (state, x) in enumerate(zip(decoding.states, pasts)):
        if _extend_in_place(x, presents[position], state.axis):
            presents[position] = None
    return [_last_row(outputs[0], logits), *presents]


def _input(info: ValueInfo, role: Role, past: Dim, length: Dim, has_past: bool) -> Tensor:
    dtype, rank = element_type(info), 2 if info.shape is None else len(info.shape)
    # Positions of a higher rank have a row for each axis of a picture, and in text those agree.
    leading = [n if isinstance(n, int) else 1 for n in (info.shape or [1] * rank)[:-1]]
    match role:
        case "tokens":
            return cast(trace.parameter(info.name, INT64, (*leading, length)), dtype)
        case "mask":
            return full([*leading, past + length], 1, dtype)
        case "positions":
            return cast(iota([*leading, length], lambda *at: past + at[-1]), dtype)
        case "zeros":
            return full([*leading, length], 0, dtype)
    return full([1] * len(info.shape or ()), role == "last only" or has_past, dtype)


def _past(state: State, past: Dim, room: Dim) -> Tensor:
    if state.axis is None:
        return trace.parameter(state.past, state.dtype, state.shape)
    whole = trace.parameter(state.past, state.dtype, replaced(state.shape, state.axis, room))
    _require_room(past, room)
    return narrow(whole, state.axis, 0, past)


def _require_room(needed: Dim, room: Dim) -> None:
    problem = "the cache has room for {} tokens, and needs {}."
    trace.require(dims.at_most(needed, room), problem, room, needed, fix="feed a larger one.")


def _extend_in_place(past: Tensor, present: Value, axis: int | None) -> bool:
    """Turns `present`'s own node into an `Extend`, if it just adds rows to `past`."""
    if axis is None or not isinstance(present, Tensor):
        return False
    node, nodes = present.node, trace.current().graph.nodes
    if node.primitive != p.Concat(axis) or node.inputs[:-1] != (past,):
        return False
    (whole,) = past.node.inputs
    with trace.subgraph() as check:
        _require_room(present.shape[axis], whole.shape[axis])
    at = nodes.index(node)
    nodes[at:at] = check.nodes
    node.primitive, node.inputs = p.Extend(axis), (whole, node.inputs[1])
    return True


def _last_row(name: str, logits: Value) -> Tensor:
    if not isinstance(logits, Tensor) or logits.rank not in (2, 3):
        problem = f"the output {name!r} is {logits}, not logits of [batch, length, vocabulary]."
        raise UnsupportedError(problem, "export the model with its language-modelling head.")
    *_, rows, vocabulary = logits.shape
    trace.require(dims.below(0, rows), "there are no logits.", fix="check the model's export.")
    return cast(reshape(narrow(logits, -2, rows - 1, 1), [vocabulary]), FLOAT32)
