"""Products of quantised tensors run on their bytes, and near misses stay as they are."""

import itertools

import numpy as np
import pytest
from harness import assert_same, normal, parse
from inspection import checked, levels

from onnxjit.ir import primitives as p

ON_BYTES, ON_FLOATS = [("uint8", "int8")], [("float32", "float32")]
SIGNS = list(itertools.product(["uint8", "int8"], repeat=2))


def codes(*shape, dtype="int8", seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def scales(*shape):
    return np.asarray(np.abs(normal(*shape)) / 300 + 0.001, np.float32)


def products(found):
    contractions = (n for n in found.graph.nodes if isinstance(n.primitive, p.Contract))
    return [tuple(x.dtype.name for x in node.inputs) for node in contractions]


def qdq(body, x, w, *, axis=None, x_axis=None, **more):
    """`body` makes y from a and b, the dequantised input and weights."""
    x_shape, w_shape = (() if i is None else (y.shape[i],) for y, i in ((x, x_axis), (w, axis)))
    sizes = ", ".join(["n", str(x.shape[1]), "h", "v"][: x.ndim])
    model = parse(
        f"""g ({x.dtype}[{sizes}] x) => (float[] y) {{
            a = DequantizeLinear<axis={x_axis or 0}>(x, xs, xz)
            b = DequantizeLinear<axis={axis or 0}>(w, ws, wz)
            {body} }}""",
        xs=scales(*x_shape),
        xz=codes(*x_shape, dtype=x.dtype, seed=1),
        w=w,
        ws=scales(*w_shape),
        wz=codes(*w_shape, dtype=w.dtype, seed=2),
        **more,
    )
    return products(checked(model, x=x))


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize("axis", [None, 1])
def test_a_dequantised_matrix_product_runs_on_bytes(left, right, axis):
    x, w = codes(7, 37, dtype=left), codes(37, 19, dtype=right)
    assert qdq("y = MatMul(a, b)", x, w, axis=axis) == ON_BYTES


def test_a_transposed_gemm_keeps_a_scale_for_each_column():
    body = "y = Gemm<transB=1, alpha=0.5>(a, b, c)"
    assert qdq(body, codes(7, 37), codes(19, 37), axis=0, c=normal(19)) == ON_BYTES


def test_weights_on_the_left_are_still_the_signed_operand():
    assert qdq("y = Gemm<transB=1>(b, a)", codes(7, 37), codes(19, 37), axis=0) == ON_BYTES


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize("groups", [1, 2])
def test_a_dequantised_convolution_pads_with_the_zero_point(left, right, groups):
    body = f"y = Conv<pads=[1, 2, 0, 1], strides=[2, 1], group={groups}>(a, b)"
    x, w = codes(2, 16, 7, 5, dtype=left), codes(10, 16 // groups, 3, 3, dtype=right)
    assert qdq(body, x, w, axis=0) == ON_BYTES


def test_two_activations_may_have_scales_and_zero_points_that_are_fed():
    model = parse(
        """g (int8[n, 24] x, uint8[m, 24] w, float s, int8 z) => (float[] y) {
            a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, s) y = Gemm<transB=1>(a, b) }"""
    )
    feeds = {"x": codes(5, 24), "w": codes(9, 24, dtype="uint8"), "s": scales(), "z": codes()}
    assert products(checked(model, **feeds)) == ON_BYTES


@pytest.mark.parametrize("axes", [{"axis": 0}, {"x_axis": 1}])
def test_a_scale_that_changes_along_the_sum_stays_inside_it(axes):
    assert qdq("y = MatMul(a, b)", codes(7, 37), codes(37, 19), **axes) == ON_FLOATS


def test_a_reshape_that_spreads_scales_along_the_sum_is_left():
    body = "c = Reshape(b, shape) y = MatMul(a, c)"
    assert qdq(body, codes(7, 20), codes(10, 16), axis=1, shape=[20, 8]) == ON_FLOATS


def test_padding_with_another_value_is_left():
    body = "c = Pad(a, pads, one) y = MatMul(c, b)"
    more = {"pads": [0, 0, 0, 3], "one": np.float32(1)}
    assert qdq(body, codes(7, 34), codes(37, 19), **more) == ON_FLOATS


def test_a_depthwise_convolution_is_left():
    body = "y = Conv<group=16>(a, b)"
    assert qdq(body, codes(1, 16, 5, 5), codes(16, 1, 3, 3)) == ON_FLOATS


def test_weights_alone_being_quantised_is_not_enough():
    assert qdq("c = Tanh(a) y = MatMul(c, b)", codes(7, 37), codes(37, 19)) == ON_FLOATS


@pytest.mark.parametrize(
    ("offset", "expected"), [(127, ON_BYTES), (127.5, ON_FLOATS), (300, ON_FLOATS)]
)
def test_a_spelled_out_zero_point_must_be_a_code(offset, expected):
    model = parse(
        """g (uint8[n, 37] x) => (float[] y) {
            wide = Cast<to=1>(x) centred = Sub(wide, z) a = Mul(centred, s)
            b = DequantizeLinear(w, s) y = MatMul(a, b) }""",
        z=np.float32(offset),
        s=scales(),
        w=codes(37, 19),
    )
    assert products(checked(model, x=codes(7, 37, dtype="uint8"))) == expected


@pytest.mark.parametrize(("depth", "expected"), [(33025, ON_BYTES), (33026, ON_FLOATS)])
def test_a_sum_that_could_overflow_stays_in_floats(depth, expected):
    model = parse(
        f"""g (uint8[n, {depth}] x) => (float[] y) {{
            a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = MatMul(a, b) }}""",
        s=np.float32(1),
        w=np.full((depth, 4), 255, np.uint8),
    )
    found = levels(model)
    truth = np.full((2, 4), depth * 255**2, np.float32)
    # Adding equal terms one by one in float32 rounds the same way each time.
    assert_same(found.session(np.full((2, depth), 255, np.uint8)), truth, rtol=1e-3)
    assert products(found) == expected


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_an_integer_matrix_product_is_unsigned_times_signed(left, right):
    x, w = codes(7, 37, dtype=left), codes(37, 19, dtype=right)
    z, v = codes(dtype=left), codes(19, dtype=right)
    text = f"g ({left}[n, 37] x) => (int32[] y) {{ y = MatMulInteger(x, w, z, v) }}"
    found = levels(parse(text, w=w, z=z, v=v))
    assert_same(found.session(x), (np.int32(x) - z) @ (np.int32(w) - v))
    assert products(found) == ON_BYTES


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_an_integer_convolution_shifts_its_padding_too(left, right):
    x, w = codes(2, 16, 9, dtype=left), codes(10, 16, 3, dtype=right)
    z = codes(dtype=left)
    text = f"g ({left}[n, 16, t] x) => (int32[] y) {{ y = ConvInteger<pads=[2, 1]>(x, w, z) }}"
    found = levels(parse(text, w=w, z=z))
    padded = np.pad(np.int32(x) - z, [(0, 0), (0, 0), (2, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=2)
    assert_same(found.session(x), np.einsum("nctk,fck->nft", windows, np.int32(w)))
    assert products(found) == ON_BYTES


def test_weights_that_are_fed_keep_their_sign():
    model = parse("g (int8[n, 37] x, int8[37, 19] w) => (int32[] y) { y = MatMulInteger(x, w) }")
    assert products(checked(model, x=codes(7, 37), w=codes(37, 19))) == [("int8", "int8")]


def test_wider_integers_keep_their_type():
    model = parse(
        "g (int32[n, 37] x) => (int32[] y) { y = MatMul(x, w) }", w=np.int32(codes(37, 19))
    )
    assert products(checked(model, x=np.int32(codes(7, 37)))) == [("int32", "int32")]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("body", "lookups"),
    [
        (
            "s = Sigmoid(a) q = QuantizeLinear(s, e) d = DequantizeLinear(q, e) f = Mul(a, d)",
            1,
        ),
        ("f = Relu(a)", 0),
        ("s = Sigmoid(a) t = Mul(a, s) f = Mul(t, each)", 0),
        ("b = DequantizeLinear(other, scale, zero) s = Sigmoid(a) t = Mul(a, s) f = Mul(t, b)", 0),
    ],
    ids=["silu", "short", "per channel", "two bytes"],
)
def test_a_long_function_of_one_byte_is_looked_up(dtype, body, lookups):
    model = parse(
        f"""g ({dtype}[n, 16] x, {dtype}[n, 16] other) => (y) {{
            a = DequantizeLinear(x, scale, zero) {body} y = QuantizeLinear(f, scale, zero)
        }}""",
        scale=np.float32(0.047),
        e=np.float32(0.0041),
        zero=np.array(99, dtype),
        each=normal(16),
    )
    every = np.arange(256).astype(dtype).reshape(16, 16)
    assert checked(model, x=every, other=codes(16, 16, dtype=dtype)).steps["Gather"] == lookups
