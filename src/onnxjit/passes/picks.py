"""Computes only the slice of a value that is used, such as the last position's logits.

A pick moves up through every node that works on each slice alone, until it meets a value that
something else needs in full.
"""

from typing import NamedTuple

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim
from onnxjit.ir.graph import Graph, Node, Tensor
from onnxjit.ir.trace import emit, varies
from onnxjit.ir.views import narrow, replaced


class Pick(NamedTuple):
    """One position along an axis."""

    axis: int
    position: Dim


def _pick_of(node: Node) -> Pick | None:
    """What the node takes, if it is a view of exactly one slice."""
    if not isinstance(view := node.primitive, p.Reindex) or view.valid != 1:
        return None
    before, after = node.inputs[0].shape, node.outputs[0].shape
    changed = [axis for axis, sizes in enumerate(zip(before, after)) if sizes[0] != sizes[1]]
    if len(before) != len(after) or len(changed) != 1 or after[axis := changed[0]] != 1:
        return None
    own = [0 if size == 1 else index for index, size in zip(p.axes_of(after), after)]
    position = view.source[axis]
    steady = all(symbol.extent is None for symbol in dims.symbols_in([position]))
    return Pick(axis, position) if steady and view.source == replaced(own, axis, position) else None


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    """For each operand, the axis that `axis` runs along, if any. None if slices are not apart."""
    shape = node.outputs[0].shape
    moving = [axis if x.rank > axis and x.shape[axis] != 1 else None for x in node.inputs]
    match node.primitive:
        case p.Map() | p.Reduce():
            return moving
        case p.Concat(joined) if joined != axis:
            return moving
        # Only with weights: attention would lose more by leaving its fused kernel than it saves.
        case p.Contract() if any(
            at is None and not varies(x) for x, at in zip(node.inputs, moving)
        ):
            return moving
        case p.BlockProduct() if axis == 0:
            return [0, 0, None, None]
        case p.Reshape():
            source, outer = node.inputs[0].shape, dims.product(shape[:axis])
            for at, size in enumerate(source):
                if size == shape[axis] and dims.product(source[:at]) == outer:
                    return [at]
    return None


class PickedOnly:
    """A rule, for the graph that it was made from."""

    def __init__(self, graph: Graph) -> None:
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._operand_picks: dict[tuple[Tensor, Pick], list[Pick | None]] = {}
        self._slices: dict[tuple[Tensor, Pick], Tensor] = {}
        wanted: dict[Tensor, Pick | None] = dict.fromkeys(graph.results)
        for node in reversed(graph.nodes):
            picks: list[Pick | None] = [None] * len(node.inputs)
            if own := _pick_of(node):
                picks = [own]
            elif (
                not isinstance(node.primitive, p.Effect)
                and (pick := wanted.get(node.outputs[0]))
                and (axes := _operand_axes(node, pick.axis))
            ):
                picks = [None if axis is None else Pick(axis, pick.position) for axis in axes]
                self._operand_picks[node.outputs[0], pick] = picks
            for x, used in zip(node.inputs, picks):
                wanted[x] = used if wanted.get(x, used) == used else None

    def __call__(self, node: Node) -> Tensor | None:
        """The slices are computed here, after the checks that the position is in bounds."""
        if not (pick := _pick_of(node)):
            return None
        needed = self._behind(node.inputs[0], pick)
        # Without a product, the views already keep the other slices from being computed.
        if not any(isinstance(x.node.primitive, p.Contract | p.BlockProduct) for x, _ in needed):
            return None
        for x, at in sorted(needed - self._slices.keys(), key=lambda y: self._order[y[0].node]):
            inputs = list(map(self._slice, x.node.inputs, self._operand_picks[x, at]))
            y = emit(x.node.primitive, inputs, x.dtype, replaced(x.shape, at.axis, 1))
            self._slices[x, at], y.node.origin = y, x.node.origin
        return self._slices[node.inputs[0], pick]

    def _behind(self, x: Tensor, pick: Pick) -> set[tuple[Tensor, Pick]]:
        found, pending = set(), [(x, pick)]
        while pending:
            if (key := pending.pop()) in self._operand_picks and key not in found:
                found.add(key)
                operands = zip(key[0].node.inputs, self._operand_picks[key])
                pending += ((y, at) for y, at in operands if at)
        return found

    def _slice(self, x: Tensor, pick: Pick | None) -> Tensor:
        if pick is None:
            return x
        return self._slices[x, pick] if (x, pick) in self._slices else narrow(x, *pick, 1)
