"""Steps that make what the compiler has a rewrite or a schedule for, or narrowly miss doing so."""

from dataclasses import replace

import numpy as np
from graph_builder import (
    BOOL,
    F16,
    F32,
    I8,
    I32,
    I64,
    ONE,
    U8,
    count,
    each,
    fixed,
    is_fixed,
    need,
    onnx_type,
    with_size,
)
from graph_steps import indices, is_wide, reduced, scaled, step, window


def weights(b, shape, dtype, depth):
    return b.constant(b.numbers.standard_normal(shape) / max(depth, 1) ** 0.5, dtype)


def codes(b, dtype, shape):
    """Bytes over their whole range, or over the reduced one that some files keep to."""
    low, high = b.pick([(-128, 128), (-64, 64)]) if dtype == I8 else (0, 256)
    return b.constant(b.numbers.integers(low, high, shape), dtype)


def dequantised(b, x, axis=None):
    """Scales are powers of 2, so that nothing is rounded."""
    shape = [] if axis is None else [x.shape[axis][0]]
    scale = b.constant(2.0 ** b.numbers.integers(-8, -5, shape), F32)
    zero = [codes(b, x.dtype, shape)] * b.between(0, 1)
    return b.add("DequantizeLinear", [x, scale, *zero], None, F32, exact=True, axis=axis or 0)


def as_bytes(b, x):
    if x.dtype in (I8, U8):
        return x
    need(x.dtype == F32 and x.exact and not b.special)
    zero = codes(b, b.pick([I8, U8]), [])
    return b.add("QuantizeLinear", [x, b.constant(2.0**-5, F32), zero], None, zero.dtype)


@step(4)
def quantised_product(b, x):
    """A scale along the depth is the near miss."""
    need(x.rank > 1 and is_fixed(x.shape[-1]) and min(x.shape[-1]))
    left = x if x.dtype == F32 and b.chance(0.3) else dequantised(b, as_bytes(b, x))
    columns = b.pick([1, 3, 4, 16, 17, 48, 70])
    right = dequantised(
        b, codes(b, b.pick([I8, U8]), [x.shape[-1][0], columns]), b.pick([None, 1, 0])
    )
    b.add("MatMul", [left, right], (*x.shape[:-1], fixed(columns)))


@step(1)
def quantised_activation(b, x):
    """Steps from bytes to bytes. Too few, or a scale for each channel, is the near miss."""
    x = as_bytes(b, x)
    for _ in range(b.between(1, 3)):
        by_channel = x.rank > 0 and is_fixed(x.shape[-1]) and min(x.shape[-1]) and b.chance(0.15)
        real = dequantised(b, x, x.rank - 1 if by_channel else None)
        x = as_bytes(b, b.add(b.pick(["Abs", "Neg", "Relu"]), [real], exact=True))


@step(6)
def quantised_convolution(b, x):
    attributes, stops = window(b, replace(x, dtype=F32), [1, 1, 2])
    need(is_fixed(x.shape[1]))
    channels, x = x.shape[1][0], as_bytes(b, x)
    groups = b.pick([1, 1, channels])
    filters = groups * (b.pick([2, 4, 16, 17]) if groups == 1 else 1)
    kernel = codes(b, b.pick([I8, U8]), [filters, channels // groups, *attributes["kernel_shape"]])
    shape = [x.shape[0], fixed(filters), *stops]
    if b.chance(0.3):
        b.may_saturate |= I8 in (x.dtype, kernel.dtype)
        zeros = [codes(b, x.dtype, []), codes(b, kernel.dtype, [])][: b.between(0, 2)]
        return b.add("ConvInteger", [x, kernel, *zeros], shape, I32, group=groups, **attributes)
    pair = [dequantised(b, x), dequantised(b, kernel, b.pick([None, 0, 1]))]
    return b.add("Conv", pair, shape, group=groups, **attributes)


@step(2)
def four_bit_product(b, x):
    """With 8-bit activations, whole numbers that reach 127 in every block lose nothing."""
    need(x.dtype == F32 and x.rank > 1 and is_fixed(x.shape[-1]) and min(x.shape[-1]))
    depth, size, columns = x.shape[-1][0], b.pick([16, 32, 64]), b.pick([1, 7, 16, 33, 64, 80])
    blocks, level = -(-depth // size), b.pick([0, 4]) if x.exact and not b.special else 0
    if level:
        peaks = b.constant(np.arange(depth) % size == 0, BOOL)
        bounded = b.add("Clip", [b.add("Round", [x]), *(b.constant(n, F32) for n in (-99, 99))])
        x = b.add("Where", [peaks, b.constant(127, F32), bounded], x.shape, F32)
    inputs = [
        x,
        codes(b, U8, [columns, blocks, size // 2]),
        weights(b, [columns, blocks], F32, 9e4),
    ]
    inputs += [codes(b, U8, [columns, -(-blocks // 2)])] * b.between(0, 1)
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": size, "accuracy_level": level}
    b.add("MatMulNBits", inputs, (*x.shape[:-1], fixed(columns)), domain="com.microsoft", **sizes)


@step(1)
def quantised_lookup(b, x):
    need(x.rank < 4)
    rows, columns = b.pick([(5, 8), (2100, 33)])
    table = dequantised(b, codes(b, I8, [rows, columns]), b.pick([None, 0, 1]))
    places = indices(b, fixed(rows), x.shape)
    b.add("Gather", [table, places], (*x.shape, fixed(columns)), exact=True)


@step(1)
def one_hot_product(b, x):
    """Near misses: labels out of order, and a table with an infinity."""
    need(x.rank < 4)
    count, columns = b.pick([3, 8, 17]), b.pick([1, 5, 32])
    chosen = b.input(b.pick([I32, I64]), (*x.shape, ONE))
    labels = b.constant(np.roll(np.arange(count), b.pick([0, 0, 0, 1])), chosen.dtype)
    flags = b.add("Equal", [chosen, labels], (*x.shape, fixed(count)), BOOL)
    table = b.numbers.standard_normal([count, columns])
    table[0, 0] = np.inf if b.special else 1
    hot = b.add("Cast", [flags], None, F32, to=onnx_type(F32))
    b.add("MatMul", [hot, b.constant(table, F32)], (*x.shape, fixed(columns)))


@step(2)
def spelled_gelu(b, x):
    need(x.floating)
    root, one = (b.constant(n, x.dtype) for n in (b.pick([2**0.5, 2**0.5, -3]), b.pick([1, 1, 2])))
    curve = b.add("Add", [b.add("Erf", [b.add("Div", [x, root])]), one])
    scaled(b, b.add("Mul", [b.pick([x, x, b.operand(x.dtype, x.shape)]), curve]), 0.5)


@step(2)
def spelled_softmax(b, x):
    """Near misses: a peak over more axes than the sum, and a sum that is of another tensor."""
    need(x.floating and x.exact and x.dtype != F16)
    axis, x = b.axis(x), b.add("Clip", [x, *(b.constant(n, x.dtype) for n in (-9, 9))])
    peak = reduced(b, "ReduceMax", x, sorted({axis, b.pick([axis, axis, b.axis(x)])}))
    shifted = b.add("Sub", [x, peak])
    powers = b.add("Exp", [shifted])
    total = reduced(b, "ReduceSum", b.pick([powers, powers, b.add("Exp", [x])]), [axis])
    b.add(*b.pick([("Div", [powers, total]), ("Sub", [shifted, b.add("Log", [total])])]))


@step(3)
def feed_forward(b, x):
    need(x.floating and x.rank > 1 and is_fixed(x.shape[-1]))
    depth, hidden = x.shape[-1][0], b.pick([1, 8, 24, 65, 256])
    add, wide = b.pick([b.node, b.node, b.add]), (*x.shape[:-1], fixed(hidden))
    y = add("MatMul", [x, weights(b, [depth, hidden], x.dtype, depth)], wide)
    y = add(b.pick(["Relu", "Gelu", "Tanh"]), [add("Add", [y, b.beside(y)])])
    b.add("Add", [add("MatMul", [y, weights(b, [hidden, depth], x.dtype, hidden)], x.shape), x])


@step(2)
def sibling_products(b, x):
    """As the queries, keys and values of attention are made."""
    need(x.floating and x.rank > 1 and is_fixed(x.shape[-1]))
    for columns in [b.pick([8, 16, 24, 33, 64]) for _ in range(b.between(2, 3))]:
        right = weights(b, [x.shape[-1][0], columns], x.dtype, x.shape[-1][0])
        y = b.add("MatMul", [x, right], (*x.shape[:-1], fixed(columns)))
        if b.chance(0.6):
            b.add("Add", [y, b.beside(y)])


@step(3)
def masked_attention(b, x):
    """Masks that hide whole stretches of keys. Every query still sees the first."""
    need(x.floating and x.rank > 1 and x.dtype != F16)
    *batch, rows, depth = x.shape
    keys = b.pick([rows, each(lambda n: n + 3, b.size())])
    k, v = (b.operand(x.dtype, [*batch, *sizes], 0.1) for sizes in ((depth, keys), (keys, depth)))
    scores = b.node("MatMul", [b.node("Tanh", [x]), k], [*batch, rows, keys])
    shape = b.pick([(rows, keys), (ONE, keys), (*batch, rows, keys), (*batch, ONE, keys)])

    def visible(_, sizes):
        causal = np.arange(sizes[-2])[:, None] + b.pick([0, 0, 2, 30])
        last = b.pick([causal, b.numbers.integers(0, sizes[-1] + 1, [*sizes[:-1], 1])])
        return np.broadcast_to(np.arange(sizes[-1]) <= last, sizes)

    hidden = b.constant(b.pick([-np.inf, np.finfo(F32).min, -1e4, -5]), x.dtype)
    mask = b.input(BOOL, shape, visible)
    if b.chance(0.5):
        scores = b.node("Where", [mask, scores, hidden], scores.shape, x.dtype)
    else:
        bias = b.node("Where", [mask, b.constant(0, x.dtype), hidden], shape, x.dtype)
        scores = b.node("Add", [scores, bias])
    b.add("MatMul", [b.node("Softmax", [scores], axis=-1), v], x.shape)


@step(2)
def gemm(b, x):
    need(x.floating and x.rank == 2)
    flips, columns = (b.between(0, 1), b.between(0, 1)), b.size()
    rows, depth = x.shape[:: 1 - 2 * flips[0]]
    right = b.operand(x.dtype, (depth, columns)[:: 1 - 2 * flips[1]], constant=0.7)
    bias = [b.operand(x.dtype, b.pick([[], [columns], [rows, ONE]]))] * b.between(0, 1)
    factors = {"alpha": 0.125, "beta": b.pick([1.0, -0.5])}
    b.add("Gemm", [x, right, *bias], (rows, columns), transA=flips[0], transB=flips[1], **factors)


@step(3)
def transposed_convolution(b, x):
    need(x.dtype == F32 and x.rank in (3, 4) and is_fixed(x.shape[1]))
    need(min(map(min, x.shape[1:])) > 0)
    channels, rank = x.shape[1][0], x.rank - 2
    strides, kernel = ([b.between(1, most) for _ in range(rank)] for most in (3, 5))
    pads = [b.between(0, (k - 1) // 2) for k in kernel * 2]
    groups = b.pick([1, 1, channels])
    filters = b.pick([1, 3, 16, 17]) if groups == 1 else 1
    stops = [
        tuple((n - 1) * s + k - before - after for n in size)
        for size, s, k, before, after in zip(x.shape[2:], strides, kernel, pads, pads[rank:])
    ]
    inputs = [x, weights(b, [channels, filters, *kernel], F32, channels // groups)]
    shape = [x.shape[0], fixed(filters * groups), *stops]
    b.add("ConvTranspose", inputs, shape, strides=strides, pads=pads, group=groups)


@step(3)
def per_channel(b, x):
    need(x.dtype == F32 and x.rank > 2 and is_fixed(x.shape[1]) and min(map(min, x.shape[1:])))
    vectors = [b.operand(F32, x.shape[1:2], constant=0.9) for _ in range(3)]
    match b.between(0, 3):
        case 0:
            variance = b.constant(b.numbers.uniform(0.5, 2, x.shape[1][0]), F32)
            b.add("BatchNormalization", [x, *vectors, variance])
        case 1:
            b.add("InstanceNormalization", [x, *vectors[:2]], epsilon=0.1)
        case 2:
            groups = b.pick([n for n in (1, 2, 4, 8) if x.shape[1][0] % n == 0])
            rest = each(lambda n: n // groups, count(x.shape[1:]))
            flat = b.node(
                "Reshape", [x, b.constant([0, groups, -1])], (x.shape[0], fixed(groups), rest)
            )
            gain, bias = (b.operand(F32, [fixed(groups)], constant=0.9) for _ in range(2))
            normal = b.node("InstanceNormalization", [flat, gain, bias], epsilon=0.1)
            b.add("Reshape", [normal, b.sizes(x.shape)], x.shape)
        case _:
            mean = b.add("GlobalAveragePool", [x], (*x.shape[:2], *[ONE] * (x.rank - 2)))
            b.add("Mul", [x, b.add("HardSigmoid", [mean])])


@step(2)
def resize(b, x):
    need(x.dtype == F32 and x.rank == 4 and min(map(min, x.shape)))
    factors, mode = [1, 1, b.pick([1, 2, 4]), b.pick([2, 3])], b.pick(["nearest", "linear"])
    need(mode == "nearest" or not b.special)
    shape = [tuple(n * factor for n in size) for size, factor in zip(x.shape, factors)]
    b.add("Resize", [x, None, b.constant(factors, F32)], shape, exact=mode == "nearest", mode=mode)


@step(1)
def recurrent(b, x):
    need(x.dtype == F32 and x.rank == 3 and is_fixed(x.shape[2]) and min(map(min, x.shape)))
    (op, gates), hidden = b.pick([("LSTM", 4), ("GRU", 3)]), b.pick([1, 7, 16, 33])
    way, ways = b.pick([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    need(max(x.shape[0]) < 70)
    inputs = [weights(b, [ways, gates * hidden, n], F32, 4 * n) for n in (x.shape[2][0], hidden)]
    shape = (x.shape[0], fixed(ways), x.shape[1], fixed(hidden))
    b.add(op, [b.node("Tanh", [x]), *inputs], shape, hidden_size=hidden, direction=way)


@step(1)
def compress(b, x):
    """The size of the result is known only from the data."""
    axis = b.axis(x)
    kept = each(lambda n: b.between(0, n), x.shape[axis])
    flags = b.input(BOOL, [x.shape[axis]], lambda case, n: b.numbers.permutation(n[0]) < kept[case])
    b.add("Compress", [x, flags], with_size(x.shape, axis, kept), exact=True, axis=axis)


@step(1)
def divide_integers(b, x):
    need(x.dtype.kind in "iu")
    divisors = [2, 3, 7, *[-2, -5] * (x.dtype != U8), 1]
    y = b.input(x.dtype, x.shape[-1:], lambda _, sizes: b.numbers.choice(divisors, sizes))
    b.add(b.pick(["Div", "Mod"]), [x, y])


@step(1)
def scatter_rows(b, x):
    need(x.rank and is_wide(x) and x.dtype != F16)
    count = b.size()
    inputs = [x, indices(b, x.shape[0], [count, ONE]), b.operand(x.dtype, [count, *x.shape[1:]])]
    b.add("ScatterND", inputs, reduction="add")


@step(3)
def wide_layer(b, _):
    """A new input as wide as a real model's, which the byte and 4-bit schedules wait for."""
    depth = fixed(b.pick([64, 96, 128, 130, 200, 256, 384]))
    x = b.input(b.pick([F32, F32, U8]), [*[b.size()] * b.between(0, 1), b.size(), depth])
    b.pick([quantised_product, four_bit_product])(b, x)


@step(3)
def wide_convolution(b, _):
    """Enough channels for Winograd's method, or for a stencil. A stride is the near miss."""
    rank, channels = b.between(1, 2), b.pick([16, 24, 32, 40, 64])
    sides = [each(lambda n: n + 8, b.size()) for _ in range(rank)]
    x = b.input(F32, [b.pick([ONE, (2, 1, 3)]), fixed(channels), *sides])
    taps = b.pick([3, 3, 5, *[7] * (rank == 1)])
    spacing, stride = (b.pick([1, 1, 1, 2]) for _ in range(2))
    groups, reach = b.pick([1, 1, 1, channels, channels // 4, channels // 8]), spacing * (taps - 1)
    filters = (
        b.pick([16, 33, 64]) if groups == 1 else b.pick([channels, groups * b.pick([4, 6, 16])])
    )
    pads = [b.pick([reach // 2, reach // 2, 0]) for _ in range(2 * rank)]
    stops = [
        tuple((n + before + after - reach - 1) // stride + 1 for n in size)
        for size, before, after in zip(sides, pads, pads[rank:])
    ]
    need(min(map(min, stops)) > 0)
    shape = [filters, channels // groups, *[taps] * rank]
    inputs = [x, weights(b, shape, F32, np.prod(shape[1:]))]
    attributes = {"strides": [stride] * rank, "dilations": [spacing] * rank, "pads": pads}
    b.add("Conv", inputs, [x.shape[0], fixed(filters), *stops], group=groups, **attributes)


@step(2)
def grouped_attention(b, _):
    """Several heads share each one's keys, and some runs have a single query, as in decoding."""
    batch, groups, share = b.pick([ONE, (2, 1, 3)]), fixed(b.between(1, 3)), b.pick([1, 2, 3, 4])
    rows, depth = b.pick([ONE, (1, 5, 1), (30, 1, 2)]), fixed(b.pick([8, 16, 24, 64]))
    keys, heads = each(lambda n: n + 1, b.size()), fixed(groups[0] * share)

    def repeated():
        x = b.input(F32, [batch, groups, ONE, keys, depth])
        x = b.node("Expand", [x, b.constant([share, 1, 1])], with_size(x.shape, 2, fixed(share)))
        shape = [batch, heads, keys, depth]
        return b.node("Reshape", [x, b.constant([0, heads[0], -1, depth[0]])], shape)

    q = b.input(F32, [batch, heads, rows, depth])
    k = b.node("Transpose", [repeated()], [batch, heads, depth, keys], perm=[0, 1, 3, 2])
    scores = b.node("MatMul", [q, k], [batch, heads, rows, keys])
    scores = b.node("Mul", [scores, b.constant(0.25, F32)])
    b.add("MatMul", [b.node("Softmax", [scores], axis=-1), repeated()], q.shape)
