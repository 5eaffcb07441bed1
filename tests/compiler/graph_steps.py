"""The steps that random graphs are made of. Each takes a builder and a value to work on."""

from dataclasses import replace

import numpy as np
from graph_builder import (
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    ONE,
    U8,
    Unsuitable,
    Value,
    broadcast,
    count,
    each,
    fixed,
    is_fixed,
    need,
    onnx_type,
    with_size,
)

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def grow(b, x):
    """Applies some step that suits `x`, and gives the last value made."""
    while True:
        try:
            b.pick(STEPS)(b, x)
        except Unsuitable:
            continue
        return b.values[-1]


def is_wide(x):
    return x.dtype.itemsize > 1


def scaled(b, x, factor):
    return b.add("Mul", [x, b.constant(factor, x.dtype)])


@step(5)
def unary(b, x):
    if x.dtype == BOOL:
        return b.add("Not", [x])
    need(is_wide(x))
    exact = ["Neg", "Abs", *["Relu"] * x.floating, *["Sign"] * x.exact]
    exact += ["Floor", "Ceil", "Round"] * (x.floating and x.exact)
    smooth = ["Tanh", "Sigmoid", "Erf", "Softplus", "Gelu", "LeakyRelu", "HardSwish", "Sin"]
    op = b.pick(exact + smooth * x.floating)
    return b.add(op, [x], exact=op in exact)


@step(7)
def binary(b, x):
    pair = b.random.sample([x, b.beside(x)], 2)
    if x.dtype == BOOL:
        return b.add(b.pick(["And", "Or", "Xor"]), pair, x.shape)
    op = b.pick(["Add", "Add", "Sub", "Mul", "Max", "Min", "Div"])
    if op == "Div":
        pair = [x, b.constant(b.pick([2, 3, 7]), x.dtype)]
    return b.add(op, pair, x.shape, exact=op not in ("Mul", "Div"))


@step(1)
def outer_sum(b, x):
    need(x.dtype != BOOL)
    y = b.operand(x.dtype, [b.size(), *[ONE] * x.rank])
    b.add("Add", [x, y], broadcast(x.shape, y.shape), exact=True)


@step(2)
def select(b, x):
    need(is_wide(x))
    other = b.beside(x)
    if x.exact and other.exact:
        mask = b.add(b.pick(["Less", "Equal", "GreaterOrEqual"]), [x, other], x.shape, BOOL)
    else:
        mask = b.beside(x, BOOL)
    return b.add("Where", [mask, x, b.beside(x)], x.shape, x.dtype, exact=True)


@step(2)
def cast(b, x):
    # Floats that are not finite or do not fit have no defined integer.
    whole = [I32, I64, BOOL] * (x.exact and not (x.floating and b.special))
    small = x.floating or x.dtype == BOOL
    choices = [F32, F64, F16][: 3 * small] + whole + [I8, U8] * (not x.floating)
    dtype = b.pick(choices)
    b.add("Cast", [x], None, dtype, exact=True, to=onnx_type(dtype))


@step(4)
def transpose(b, x):
    need(x.rank > 1)
    order = b.random.sample(range(x.rank), x.rank)
    b.add("Transpose", [x], [x.shape[a] for a in order], exact=True, perm=order)


@step(4)
def reshape(b, x):
    axis, kind = b.axis(x), b.between(0, 3)
    size = x.shape[axis]
    if kind == 0:
        shape = count(x.shape[:axis]), count(x.shape[axis:])
        return b.add("Flatten", [x], shape, exact=True, axis=axis)
    if kind == 1:
        shape = with_size(x.shape, axis, ONE, size)
        return b.add("Unsqueeze", [x, b.constant([axis])], shape, exact=True)
    if kind == 2:
        factor = b.pick([f for f in (1, 2, 3, 4, 8, 16) if not any(n % f for n in size)])
        parts = b.random.sample([fixed(factor), each(lambda n: n // factor, size)], 2)
        shape = with_size(x.shape, axis, *parts)
    else:
        shape = b.random.sample(x.shape, x.rank)
    return b.add("Reshape", [x, b.sizes(shape)], shape, exact=True, allowzero=1)


@step(3)
def take_slice(b, x):
    axis, stride = b.axis(x), b.pick([1, 1, 1, 2, 3, -1, -2])
    starts, ends = ([0, 0, 1, 2, -3, -17], [2**63 - 1, 2**31, -1, 5, 16])
    start, end = (
        (b.pick(starts), b.pick(ends)) if stride > 0 else (b.pick([-1, 6]), b.pick([-999, 0]))
    )
    size = each(lambda n: len(range(n)[start:end:stride]), x.shape[axis])
    limits = [b.constant([n]) for n in (start, end, axis, stride)]
    if b.chance(0.1):
        limits[0] = b.input(I64, [ONE], lambda *_: [start])
    b.add("Slice", [x, *limits], with_size(x.shape, axis, size), exact=True)


@step(3)
def pad(b, x):
    need(x.rank and x.dtype != BOOL)
    mode = b.pick(["constant", "constant", "constant", "edge", "reflect", "wrap"])
    roomy = [mode == "constant" or min(size) > 2 for size in x.shape]
    widths = [b.pick([0, 0, 1, 2]) * fits for fits in roomy * 2]
    pairs = zip(x.shape, widths, widths[x.rank :])
    shape = [tuple(n + before + after for n in size) for size, before, after in pairs]
    fill = [b.operand(x.dtype, [])] * (mode == "constant" and b.chance(0.5))
    b.add("Pad", [x, b.constant(widths), *fill], shape, exact=True, mode=mode)


@step(3)
def concat(b, x):
    axis = b.axis(x)
    sizes = [b.pick([x.shape[axis], b.size()]) for _ in range(b.pick([1, 1, 2, 3]))]
    parts = [x, *(b.operand(x.dtype, with_size(x.shape, axis, size)) for size in sizes)]
    b.random.shuffle(parts)
    size = each(lambda *ns: sum(ns), *(part.shape[axis] for part in parts))
    b.add("Concat", parts, with_size(x.shape, axis, size), exact=True, axis=axis)


@step(1)
def split(b, x):
    axis = b.axis(x)
    need(min(x.shape[axis]) > 1)
    sizes = [each(lambda n: (n + 1) // 2, x.shape[axis]), each(lambda n: n // 2, x.shape[axis])]
    types = [(x.dtype, with_size(x.shape, axis, size), x.exact) for size in sizes]
    b.several("Split", [x], types, axis=axis, num_outputs=2)


@step(1)
def expand(b, x):
    if b.chance(0.5):
        shape = [b.size(), *(b.size() if size == ONE else size for size in x.shape)]
        return b.add("Expand", [x, b.sizes(shape)], shape, exact=True)
    need(x.rank)
    times = [b.pick([1, 1, 2, 3]) for _ in x.shape]
    shape = [tuple(n * t for n in size) for size, t in zip(x.shape, times)]
    return b.add("Tile", [x, b.constant(times)], shape, exact=True)


def indices(b, size, shape):
    need(min(size) > 0)
    if all(map(is_fixed, shape)) and b.chance(0.5):
        return b.constant(b.numbers.integers(-min(size), min(size), [n[0] for n in shape]))
    return b.input(
        I64, shape, lambda case, sizes: b.numbers.integers(-size[case], size[case], sizes)
    )


@step(3)
def gather(b, x):
    axis = b.axis(x)
    if b.chance(0.3):
        places = indices(b, x.shape[axis], with_size(x.shape, axis, b.size()))
        return b.add("GatherElements", [x, places], places.shape, exact=True, axis=axis)
    places = indices(b, x.shape[axis], [b.size() for _ in range(b.between(0, 2))])
    return b.add(
        "Gather", [x, places], with_size(x.shape, axis, *places.shape), exact=True, axis=axis
    )


@step(1)
def scatter(b, x):
    need(is_wide(x) and x.dtype != F16)
    axis = b.axis(x)
    places = indices(b, x.shape[axis], with_size(x.shape, axis, b.size()))
    inputs = [x, places, b.operand(x.dtype, places.shape)]
    return b.add("ScatterElements", inputs, axis=axis, reduction=b.pick(["add", "max", "min"]))


@step(1)
def triangle(b, x):
    need(x.rank > 1 and is_wide(x))
    return b.add("Trilu", [x, b.constant(b.between(-2, 2))], exact=True, upper=b.between(0, 1))


def reduced(b, op, x, axes, keep=1):
    shape = [ONE if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes]
    exact = op in ("ReduceMax", "ReduceMin")
    # ONNX leaves an overflow open. Here it wraps, as in NumPy.
    products = any(node.op_type.endswith("Integer") for node in b.nodes)
    b.may_saturate |= products and not exact and not x.floating
    return b.add(op, [x, b.constant(axes)], shape, exact=exact, keepdims=keep)


@step(5)
def reduce(b, x):
    need(x.rank and is_wide(x))
    axes = b.random.sample(range(x.rank), b.pick([1, 1, b.between(1, x.rank)]))
    ops = ["ReduceSum", "ReduceMax", "ReduceMin", *["ReduceMean", "ReduceL2"] * x.floating]
    y = reduced(b, b.pick(ops), x, axes, b.between(0, 1))
    if y.rank == x.rank and b.chance(0.6):
        b.add("Sub", [x, y], exact=True)


@step(2)
def order(b, x):
    axis = b.axis(x)
    need(x.exact and is_wide(x) and min(x.shape[axis]) > 0)
    if b.chance(0.5):
        op, shape = b.pick(["ArgMax", "ArgMin"]), with_size(x.shape, axis, ONE)
        b.add(op, [x], shape, I64, axis=axis, select_last_index=b.between(0, 1))
    else:
        k = b.between(1, min(x.shape[axis]))
        types = [(dtype, with_size(x.shape, axis, fixed(k)), True) for dtype in (x.dtype, I64)]
        b.several("TopK", [x, b.constant([k])], types, axis=axis, largest=b.between(0, 1))


@step(1)
def running_sum(b, x):
    need(is_wide(x) and x.dtype != F16)
    flags = {"reverse": b.between(0, 1), "exclusive": b.between(0, 1)}
    return b.add("CumSum", [x, b.constant(b.axis(x))], **flags)


@step(7)
def matmul(b, x):
    need(x.rank and x.dtype != BOOL)
    batch = b.pick([(), (), x.shape[:-2], [b.pick([ONE, n]) for n in x.shape[:-2]]])
    if x.rank > 1 and b.chance(0.2):
        size = b.size()
        pair = [b.operand(x.dtype, [*batch, size, x.shape[-2]]), x]
        shape = with_size(x.shape, x.rank - 2, size)
    else:
        size = b.size()
        pair = [x, b.operand(x.dtype, [*batch, x.shape[-1], size], constant=0.7)]
        shape = (*x.shape[:-1], size)
    if not is_wide(x):
        zeros = [b.constant(b.between(0, 100), x.dtype) for _ in range(b.pick([0, 2]))]
        return b.add("MatMulInteger", pair + zeros, shape, I32)
    y = b.add("MatMul", pair, shape)
    return scaled(b, y, 0.125) if x.floating else y


def window(b, x, dilations):
    """Attributes of a sliding window, and the spatial sizes of the result."""
    need(3 <= x.rank <= 5 and x.floating and x.dtype != F64)
    rank = x.rank - 2
    kernel, strides = ([b.pick(sizes) for _ in range(rank)] for sizes in ([1, 2, 3, 3], [1, 1, 2]))
    if b.chance(0.3):
        kernel, strides = [3] * rank, [1] * rank
    spacing = [b.pick(dilations) for _ in range(rank)]
    pads = [b.between(0, k - 1) for k in kernel * 2]
    stops = [
        tuple((n + before + after - (k - 1) * d - 1) // s + 1 for n in size)
        for size, k, s, d, before, after in zip(
            x.shape[2:], kernel, strides, spacing, pads, pads[rank:]
        )
    ]
    need(all(min(size) > 0 for size in (*stops, *x.shape[1:])))
    return {"kernel_shape": kernel, "strides": strides, "dilations": spacing, "pads": pads}, stops


@step(14)
def convolution(b, x):
    attributes, stops = window(b, x, [1, 1, 2])
    need(is_fixed(x.shape[1]))
    channels = x.shape[1][0]
    groups = b.pick([1, 1, 1, channels, 2 - channels % 2])
    filters = groups * b.pick([1, 2, 5, 8, 16, 17, 40] if groups < 3 else [1, 1, 2])
    shape = [filters, channels // groups, *attributes["kernel_shape"]]
    weights = b.constant(b.numbers.standard_normal(shape) / np.prod(shape[1:]) ** 0.5, x.dtype)
    bias = [b.operand(x.dtype, [fixed(filters)])] * b.between(0, 1)
    shape = [x.shape[0], fixed(filters), *stops]
    b.add("Conv", [x, weights, *bias], shape, group=groups, **attributes)


@step(6)
def pool(b, x):
    attributes, stops = window(b, x, [1])
    if b.chance(0.5):
        b.add("MaxPool", [x], [*x.shape[:2], *stops], exact=True, **attributes)
    else:
        counted = b.between(0, 1)
        b.add("AveragePool", [x], [*x.shape[:2], *stops], count_include_pad=counted, **attributes)


@step(3)
def softmax(b, x):
    need(x.floating)
    axis = b.pick([b.axis(x), -1])
    return b.add(b.pick(["Softmax", "Softmax", "LogSoftmax"]), [x], axis=axis)


@step(3)
def normalise(b, x):
    need(x.floating)
    axis = b.pick([b.axis(x), x.rank - 1])
    if b.chance(0.5):
        affine = [b.operand(x.dtype, x.shape[axis:]) for _ in range(b.between(1, 2))]
        return b.add("LayerNormalization", [x, *affine], axis=axis, epsilon=0.1)
    # The statistics are sometimes of different axes, which must not share rows.
    centred = b.add("Sub", [x, reduced(b, "ReduceMean", x, [axis])])
    spread = reduced(
        b, "ReduceMean", b.add("Mul", [centred, centred]), [b.pick([axis, axis, b.axis(x)])]
    )
    scale = b.add("Sqrt", [b.add("Add", [spread, b.constant(0.1, x.dtype)])])
    return b.add("Div", [centred, scale])


@step(5)
def attention(b, x):
    need(x.floating and x.rank > 1)
    *batch, rows, depth = x.shape
    keys, width = b.pick([rows, b.size()]), b.pick([depth, b.size()])
    shared = [b.pick([n, n, n, ONE]) for n in batch]
    k = b.operand(x.dtype, [*shared, keys, depth], constant=0.2)
    swap = [*range(len(batch)), x.rank - 1, x.rank - 2]
    k = b.node("Transpose", [k], [*shared, depth, keys], perm=swap)
    # Values made with `add` may be read again or exposed, which must keep them in memory.
    add = b.pick([b.node, b.node, b.add])
    scores = add("MatMul", [x, k], [*batch, rows, keys])
    scores = add(b.pick(["Div", "Mul"]), [scores, b.constant(b.pick([0.3, 1.5]), x.dtype)])
    if b.chance(0.5):
        scores = add("Add", [scores, b.beside(scores)])
    weights = add("Softmax", [scores], axis=b.pick([-1, -1, -1, -1, -2]))
    if rows == keys and b.chance(0.15):
        weights = add("Transpose", [weights], perm=swap)
    v = b.operand(x.dtype, [*shared, keys, width], constant=0.2)
    b.add("MatMul", [weights, v], [*batch, rows, width])


def same_shape(b, x):
    """A short chain of steps that keeps the type and the shape."""
    for _ in range(b.between(0, 3)):
        try:
            x = b.pick([unary, binary, binary, select, softmax, normalise, triangle, branch])(b, x)
        except Unsuitable:
            continue
    return x


@step(1)
def branch(b, x):
    axis = b.axis(x)
    flags = [b.chance(0.5) for _ in x.shape[axis]]
    doubled = with_size(x.shape, axis, each(lambda n: 2 * n, x.shape[axis]))
    first, (y, _) = b.subgraph([], lambda: [same_shape(b, x), x])
    second, (z, _) = b.subgraph(
        [], lambda: [same_shape(b, x), b.node("Concat", [x, x], doubled, axis=axis)]
    )
    size = each(lambda n, flag: n if flag else 2 * n, x.shape[axis], flags)
    types = [
        (x.dtype, x.shape, y.exact and z.exact),
        (x.dtype, with_size(x.shape, axis, size), x.exact),
    ]
    condition = b.input(BOOL, [], lambda case, _: flags[case])
    return b.several("If", [condition], types, then_branch=first, else_branch=second)[0]


@step(1)
def loop(b, x):
    trips = (b.between(1, 3), b.between(1, 2), b.between(1, 3))
    trip, going = Value(b.name(), I64, (), True), Value(b.name(), BOOL, (), True)
    # The two states change places on each trip.
    first, second = (replace(x, name=b.name(), exact=not x.floating) for _ in range(2))

    def body():
        b.values += [first, second]
        return [going, second, same_shape(b, first), same_shape(b, second)]

    graph, _ = b.subgraph([trip, going, first, second], body)
    inputs = [b.input(I64, [], lambda case, _: trips[case]), None, x, b.operand(x.dtype, x.shape)]
    types = [(x.dtype, shape, False) for shape in (x.shape, x.shape, (trips, *x.shape))]
    b.several("Loop", inputs, types, body=graph)
