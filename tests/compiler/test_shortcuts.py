"""The faster methods that depend on shapes or weights: where each is used, and where it is not."""

import itertools

import numpy as np
import onnxruntime
import pytest
from harness import assert_same, normal, one_node, oracle, parse
from inspection import checked, levels

import onnxjit
from onnxjit.cpu import dots, nibbles, shorts
from onnxjit.cpu.winograd import method as winograd
from onnxjit.cpu.winograd.matrices import Transform
from onnxjit.ir.dtypes import INT8, UINT8
from onnxjit.kernels import program as k
from onnxjit.native.target import host_target

RNG = np.random.default_rng(0)


def layouts(found):
    gemms = (gemm for step in found.launches for gemm in k.products(step.kernel))
    return [getattr(gemm.right, "layout", None) for gemm in gemms]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("outputs", "taps"), [(2, 3), (4, 3), (6, 3), (4, 5), (2, 7), (3, 2)])
def test_winograds_matrices_convolve(outputs, taps):
    spread, filters, recombine = Transform(outputs, taps).matrices()
    x, g = RNG.standard_normal(outputs + taps - 1), RNG.standard_normal(taps)
    np.testing.assert_allclose(recombine @ (filters @ g * (spread @ x)), np.correlate(x, g), 1e-6)


@pytest.mark.parametrize(
    ("weights", "attributes", "used"),
    [
        ((64, 64, 3, 3), {"pads": [1] * 4}, True),
        ((64, 64, 3, 3), {"dilations": [2, 3]}, True),
        ((96, 96, 5), {"pads": [3, 1]}, True),
        ((64, 64, 3, 3), {"strides": [2, 2]}, False),
        ((64, 64, 1, 1), {}, False),
        ((64, 4, 3, 3), {}, False),
    ],
)
def test_winograd_is_for_unit_strides_and_many_channels(weights, attributes, used):
    x = normal(2, weights[1], *[13, 18][: len(weights) - 2])
    model, feeds = one_node("Conv", {"x": x, "w": normal(*weights)}, constant=["w"], **attributes)
    found = levels(model)
    assert any(isinstance(layout, winograd.Plan) for layout in layouts(found)) == used
    assert distance(found.session(x), oracle(model, feeds)[0]) < 5e-6


@pytest.mark.parametrize(
    ("depth", "columns", "used"),
    [(200, 100, True), (63, 100, False), (70, 100, False), (200, 90, False)],
)
def test_bytes_are_summed_in_16_bits_where_testing_the_rows_pays(depth, columns, used):
    b = RNG.integers(-128, 128, (depth, columns), np.int8)
    a = np.zeros((1, depth), np.uint8)
    found = levels(one_node("MatMulInteger", {"a": a, "b": b}, constant=["b"])[0])
    (layout,) = layouts(found)
    assert isinstance(layout, shorts.Plan) == (used and dots.has_only_short_sums(host_target()))
    for rows, centre, spread in itertools.product((1, 5, 100), (0, 90, 255), (2, 10, 30, 200)):
        a = RNG.normal(centre, spread, (rows, depth)).clip(0, 255).astype(np.uint8)
        assert_same(found.session(a), a.astype(np.int32) @ b)


@pytest.mark.parametrize("weight", [-128, 32, 127])
def test_sums_of_bytes_stay_exact_on_both_sides_of_each_limit(weight):
    """Deviations in line with the weights meet the bound on norms. One pair can saturate."""
    b = np.full((128, 96), weight, np.int8)
    session = onnxjit.load(parse("g (uint8[n, 128] a) => (y) { y = MatMulInteger(a, b) }", b=b))
    for centre, code in itertools.product((0, 128, 255), range(256)):
        for places in (slice(64, None), slice(70, 72), slice(71, 72)):
            a = np.full((1, 128), centre, np.uint8)
            a[:, places] = code
            assert_same(session(a), a.astype(np.int32) @ b)


@pytest.mark.parametrize(
    ("weights", "used"),
    [((20, 18, 3, 3), True), ((16, 1830, 3, 3), False), ((20, 18, 3, 5), False)],
)
def test_winograd_on_bytes_is_exact_and_never_overflows(weights, used):
    w = RNG.choice([-128, 127], weights).astype(np.int8)
    w[:2] = -128
    x = RNG.choice([0, 255], (2, weights[1], 7, 8)).astype(np.uint8)
    x[0] = 255
    inputs = {"x": x, "w": w, "zero": np.uint8(200)}
    model, _ = one_node("ConvInteger", inputs, constant=["w", "zero"], pads=[1] * 4)
    found = levels(model)
    exact = dots.byte_instruction(host_target(), UINT8, INT8) is None
    exact &= dots.fastest_bytes(host_target()) == UINT8
    assert isinstance(layouts(found)[0], winograd.Plan) == (used and exact)
    padded = np.pad(x.astype(np.int32) - 200, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, weights[2:], (2, 3))
    assert_same(found.session(x), np.einsum("nchwij,fcij->nfhw", windows, w))


@pytest.mark.parametrize(
    ("weights", "attributes", "columns"),
    [
        ((3, 16, 5, 5), {"pads": [2, 1, 0, 3], "dilations": [1, 2], "strides": [2, 1]}, 15),
        ((1, 8, 3, 3), {"pads": [1] * 4}, 9),
        ((1, 32, 7), {"auto_pad": "SAME_LOWER"}, 7),
        ((5, 16, 3, 3), {}, 5),
        ((4, 16, 3, 3), {"strides": [1, 2]}, 4),
        ((4, 7, 3, 3), {}, 4),
    ],
)
def test_taps_become_columns_where_filters_are_few(weights, attributes, columns):
    x = normal(2, weights[1], *[13, 18][: len(weights) - 2])
    model, feeds = one_node("Conv", {"x": x, "w": normal(*weights)}, constant=["w"], **attributes)
    launches = checked(model, **feeds).launches
    assert [k.extent(g.column) for x in launches for g in k.products(x.kernel)] == [columns]


def test_an_infinite_weight_still_meets_the_padding():
    w = np.ones((1, 8, 7), np.float32)
    w[0, 0, 0] = np.inf
    x = np.ones((1, 8, 9), np.float32)
    model, _ = one_node("Conv", {"x": x, "w": w}, constant=["w"], pads=[1, 0])
    assert_same(onnxjit.load(model)(x), np.float32([[[np.nan, np.inf, np.inf, np.inf]]]))


@pytest.mark.parametrize(
    ("shape", "kept"), [([0, 4, -1], True), ([0, 32, -1], False), ([1, 4, -1], False)]
)
def test_a_group_norm_keeps_the_axes_that_pytorch_flattens(shape, kept):
    model = parse(
        """g (float[n, 16, h, 10] x) => (y) {
            flat = Reshape(x, shape) y = InstanceNormalization(flat, gain, gain)
        }""",
        shape=shape,
        gain=normal(shape[1]),
    )
    nodes = checked(model, x=normal(2, 16, 6, 10)).graph.nodes
    assert any(y.rank == 5 for node in nodes for y in node.outputs) == kept


def four_bit_product(depth, columns, block, *, zero_points, accuracy_level=4):
    """The model, and the real numbers that its weights stand for."""
    blocks = -(-depth // block)
    codes = RNG.integers(0, 16, (columns, blocks, block), np.uint8)
    zeros = RNG.integers(0, 16, (columns, blocks + blocks % 2), np.uint8)
    scales = normal(columns, blocks)
    inputs = {
        "a": normal(1, depth),
        "b": codes[..., ::2] | codes[..., 1::2] << 4,
        "s": scales,
        "z": zeros[:, ::2] | zeros[:, 1::2] << 4 if zero_points else None,
    }
    attributes = {"K": depth, "N": columns, "block_size": block, "accuracy_level": accuracy_level}
    model, _ = one_node("MatMulNBits", inputs, constant="bsz", domain="com.microsoft", **attributes)
    centred = codes - (zeros[:, :blocks, None] if zero_points else 8) * 1.0
    return model, (centred * scales[..., None]).reshape(columns, -1)[:, :depth].T


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("depth", "columns", "block"), [(64, 16, 16), (96, 70, 32), (300, 5, 128)])
def test_four_bit_products_are_exact_on_activations_that_fit_a_byte(
    depth, columns, block, zero_points
):
    model, weights = four_bit_product(depth, columns, block, zero_points=zero_points)
    found = levels(model)
    assert [type(layout) for layout in layouts(found)] == [nibbles.Plan]
    for rows in (1, 3, 4, 5, 131):
        a = RNG.integers(-127, 128, (rows, depth)).astype(np.float32)
        a[:, ::block] = 127
        assert distance(found.session(a), a @ weights) < 1e-6


@pytest.mark.parametrize("accuracy_level", [0, 1, 3])
def test_activations_are_rounded_only_where_the_model_allows(accuracy_level):
    model, weights = four_bit_product(96, 70, 32, zero_points=True, accuracy_level=accuracy_level)
    assert distance(onnxjit.load(model)(normal(5, 96)), normal(5, 96) @ weights) < 1e-6


def test_bfloat16_is_used_only_when_asked_for():
    x, w = normal(9, 200), normal(200, 50)
    model, _ = one_node("MatMul", {"x": x, "w": w}, constant=["w"])
    exact = x.astype(float) @ w
    assert distance(onnxjit.load(model)(x), exact) < 1e-6
    assert 1e-4 < distance(onnxjit.load(model, precision="bf16")(x), exact) < 2**-8


@pytest.mark.parametrize(("hidden", "chains"), [(64, 1), (4096, 0)])
def test_two_products_are_chained_only_if_their_weights_fit_the_cache(hidden, chains):
    model = parse(
        "g (float[n, 32] x) => (float[] y) { a = MatMul(x, v) h = Relu(a) y = MatMul(h, w) }",
        v=normal(32, hidden) / 8,
        w=normal(hidden, 32) / 64,
    )
    assert checked(model, x=normal(53, 32)).kernels["Chain"] == chains


@pytest.mark.parametrize(("axis", "launches"), [(1, 1), (0, 2)])
def test_reductions_share_a_pass_only_over_the_same_rows(axis, launches):
    model = parse(
        """g (float[n, 40] x) => (float[] low, float[] high) {
            low = ReduceMin(x, last) high = ReduceMax(x, other) }""",
        last=[1],
        other=[axis],
    )
    assert len(checked(model, x=normal(40, 40)).launches) == launches


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_forest_breaks_ties_as_onnxruntime_does_on_as_many_threads(threads):
    trees, classes = 100, 4
    nodes = np.tile(np.arange(3), trees)
    leaves = np.flatnonzero(nodes)
    model, _ = one_node(
        "TreeEnsembleClassifier",
        {"x": normal(1, 16)},
        outputs=2,
        domain="ai.onnx.ml",
        classlabels_int64s=range(classes),
        nodes_treeids=np.repeat(range(trees), 3),
        nodes_nodeids=nodes,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * trees,
        nodes_featureids=RNG.integers(0, 16, 3 * trees),
        nodes_values=normal(3 * trees).tolist(),
        nodes_truenodeids=[1, 0, 0] * trees,
        nodes_falsenodeids=[2, 0, 0] * trees,
        class_treeids=leaves // 3,
        class_nodeids=nodes[leaves],
        class_ids=RNG.integers(0, classes, len(leaves)),
        class_weights=[1 / trees] * len(leaves),
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), options)
    ours = onnxjit.load(model, threads=threads)
    for rows in (1, 50, 51, 500):
        feeds = {"x": normal(rows, 16)}
        assert_same(ours.run_in_order(feeds, None), theirs.run(None, feeds), rtol=0, atol=0)


def test_the_profile_gives_each_kernel_its_nodes_and_its_arithmetic():
    model = parse(
        "g (float[n, 64] x) => (float[] y) { m = MatMul(x, w) y = Softmax(m) }", w=normal(64, 32)
    )
    profile = onnxjit.load(model).profile({"x": normal(10, 64)}, runs=3)
    product, softmax = profile.kernels
    assert (product.operations, softmax.operations) == (2 * 10 * 64 * 32, 0)
    assert (product.bytes, softmax.bytes) == (4 * (640 + 2048 + 320), 4 * 640)
    assert "MatMul" in product.nodes[0] and "Softmax" in str(profile)


@pytest.mark.parametrize(("last_bit", "itemsize"), [(0, 2), (1, 4)])
def test_weights_are_kept_as_bfloat16_only_if_that_loses_nothing(last_bit, itemsize):
    bits = normal(240, 384).view(np.uint32) & 0xFFFF0000
    bits[-1, -1] |= last_bit
    w = bits.view(np.float32)
    found = checked(parse("g (float[n, 240] x) => (y) { y = MatMul(x, w) }", w=w), x=normal(9, 240))
    assert found.weight_bytes == w.size * itemsize
    assert (found.session(np.eye(240, dtype=np.float32)) == w).all()
