"""Decides which elementwise values get a buffer. The rest are computed where they are used."""

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dtypes import is_float, widened
from onnxjit.ir.graph import Graph, Node, Tensor
from onnxjit.ir.scalars import LAID_OUT

_DEEPEST = 40
"""The longest chain of nodes in one expression, which bounds recursion and the size of kernels."""

_MOST_INLINE_PARTS = 2
_MOST_LITERALS = 48
_REPEATEDLY = "repeatedly"

Site = object
"""Where a value is computed: in which kernel, and through which views."""

VIEWS = (p.Reshape, p.Reindex)
INLINABLE = (p.Map, p.Concat, p.Gather, p.Iota, p.Sizes, *VIEWS)


def stored_values(graph: Graph, *, fuse: bool) -> set[Tensor]:
    """Those that would otherwise be computed more than once for some element.

    Without `fuse`, every step that computes or copies is stored.
    """
    sites: dict[Tensor, Site] = {}
    depths: dict[Tensor, int] = {}
    stored = set()
    free = _free_values(graph) | _scaled_right_operands(graph)

    rereads: set[Tensor] = set()

    def use(x: Tensor, site: Site, depth: int) -> None:
        sites[x] = site if sites.setdefault(x, site) == site else _REPEATEDLY
        depths[x] = max(depths.get(x, 0), depth)

    for position, result in enumerate(graph.results):
        use(result, _REPEATEDLY if isinstance(result.node.primitive, p.Concat) else position, 0)
    for node in reversed(graph.nodes):
        site: Site = node
        depth = 0
        if isinstance(node.primitive, INLINABLE):
            (x,) = node.outputs
            cheap = x in free or (fuse and _centres(node) and x not in rereads)
            costly = not isinstance(node.primitive, VIEWS) and not cheap
            wide = isinstance(node.primitive, p.Concat) and len(node.inputs) > _MOST_INLINE_PARTS
            forced = depths[x] >= _DEEPEST or wide or node.primitive == p.Map(LAID_OUT)
            if forced or (costly and (sites[x] == _REPEATEDLY or not fuse)):
                stored.add(x)
            else:
                site, depth = sites[x], depths[x] + 1
        for position, operand in enumerate(node.inputs):
            use(operand, _site_of_operand(node, position, site), depth)
            stays_inline = site is not node and node.outputs[0] in rereads
            if stays_inline or _repeats(node, position):
                rereads.add(operand)
    return stored


def _centres(node: Node) -> bool:
    """Whether it takes a tensor's own mean or peak from it, which is quicker than a store."""
    if node.primitive != p.Map("sub"):
        return False
    x, centre = node.inputs
    while isinstance(centre.node.primitive, p.Map | p.Reshape | p.Reduce) and centre is not x:
        centre = centre.node.inputs[0]
    return centre is x and node.inputs[1].shape != x.shape


def _site_of_operand(node: Node, position: int, site: Site) -> Site:
    if site == _REPEATEDLY or _repeats(node, position):
        return _REPEATEDLY
    same_index = node.outputs and node.inputs[position].shape == node.outputs[0].shape
    return (
        site
        if same_index and isinstance(node.primitive, p.Map | p.Gather)
        else (site, node, position)
    )


def _repeats(node: Node, position: int) -> bool:
    """Whether `node` reads the elements of an operand more than once each."""
    operand = node.inputs[position]
    match node.primitive:
        case p.Map():
            return operand.shape != node.outputs[0].shape
        case p.Gather():
            # An index that is the same along the last axes is computed outside their loops.
            last = max(
                (axis + 1 for axis, size in enumerate(operand.shape) if size != 1), default=0
            )
            return position == 0 or operand.shape[:last] != node.outputs[0].shape[:last]
        case p.Reindex():
            return position == 1 or expands(node)
        case p.Scatter():
            return position > 1 and operand.shape != node.inputs[1].shape
        case p.Loop(body=body):
            return position >= len(body.parameters)
    return isinstance(node.primitive, p.Contract | p.BlockProduct | p.If)


def expands(view: Node) -> bool:
    """Whether a view shows some elements several times, as broadcasts and windows do."""
    if not isinstance(view.primitive, p.Reindex):
        return False
    shape = view.outputs[0].shape
    axes = {axis for axis, size in zip(p.axes_of(shape), shape) if size != 1}
    alone = set()
    for index in view.primitive.source:
        moving = axes & dims.symbols_in([index])
        if len(moving) == 1 and isinstance(dims.stride(index, *moving), int):
            alone |= moving
    return alone != axes


def scalars_to_load(graph: Graph) -> set[Tensor]:
    """Scalars that differ from layer to layer, as a quantised model's scales do.

    Written into the code, they would keep layers from sharing it.
    """
    arithmetic = {p.Map(function) for function in ("add", "sub", "mul", "div")}
    steps = (node for node in graph.nodes if node.primitive in arithmetic)
    found = {x for node in steps for x in node.inputs if _is_constant(x) and x.size == 1}
    return found if len(found) > _MOST_LITERALS else set()


def _scaled_right_operands(graph: Graph) -> set[Tensor]:
    """Attention's scaled or widened keys. A product can do that as it reads its right operand."""
    scaled = set()
    for node in graph.nodes:
        if isinstance(node.primitive, p.Contract) and not _is_constant(node.inputs[0]):
            x = _behind_views(node.inputs[1])
            if x.node.primitive == p.Map("mul") and any(y.size == 1 for y in x.node.inputs):
                scaled.add(x)
                x = _behind_views(x.node.inputs[x.node.inputs[0].size == 1])
            if x.node.primitive == p.Map("cast") and widened(x.node.inputs[0].dtype) == x.dtype:
                scaled.add(x)
    return scaled


def _behind_views(x: Tensor) -> Tensor:
    while isinstance(x.node.primitive, VIEWS):
        x = x.node.inputs[0]
    return x


def _is_constant(x: Tensor) -> bool:
    return isinstance(x.node.primitive, p.Constant)


def _looks_up_code(node: Node) -> bool:
    """Whether it reads a table small enough for a byte to index, as in decoding weights."""
    if not isinstance(node.primitive, p.Gather):
        return False
    return _is_constant(node.inputs[0]) and dims.within(node.inputs[0].size, 2, 257) == 1


def _free_values(graph: Graph) -> set[Tensor]:
    """Those cheaper to compute again than to store: simple functions of indices, and weights.

    A function of constants is still in the graph only if it is much larger than they are.
    """
    index_depths: dict[Tensor, int] = {}
    decoded: set[Tensor] = set()

    for node in graph.nodes:
        is_pointwise = isinstance(node.primitive, (p.Map, p.Iota, p.Sizes, *VIEWS))
        if not is_pointwise and not _looks_up_code(node):
            continue
        (x,) = node.outputs
        varying = [y for y in node.inputs if not (_is_constant(y) and y.size == 1)]
        if all(y in index_depths for y in varying):
            depth = max((index_depths[y] for y in varying), default=0)
            if not isinstance(node.primitive, p.Map):
                index_depths[x] = depth
            elif depth < 3 and (x.size == 1 or not is_float(x.dtype)):
                index_depths[x] = depth + 1
        elif not node.symbols() and all(y in decoded or _is_constant(y) for y in varying):
            decoded.add(x)
    return decoded.union(index_depths)
