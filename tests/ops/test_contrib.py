"""onnxruntime's own operators, apart from attention, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same, check, normal, one_node, oracle

import onnxjit
from onnxjit.errors import RunError

i8, u8, f32 = np.int8, np.uint8, np.float32


def contrib(op_type, inputs, **options):
    return one_node(op_type, inputs, domain="com.microsoft", **options)


def numbered(*inputs):
    return {f"x{place}": x for place, x in enumerate(inputs)}


def integers(dtype, low, high, *shape):
    return np.random.default_rng([high, *shape]).integers(low, high, shape).astype(dtype)


def octets(*shape):
    return integers(u8, 0, 256, *shape)


def weights(*shape):
    """Within 7 bits, where onnxruntime's products cannot saturate."""
    return integers(i8, -64, 64, *shape)


def scales(*shape):
    return abs(normal(*shape)) / 100 + f32(0.01)


X, GAIN, BIAS = normal(2, 3, 8), normal(8), normal(8, seed=1)
A = octets(2, 4, 5, 6), f32(0.031), u8(120)
B = octets(4, 1, 6), f32(0.017), u8(77)
OUT = f32(0.043), u8(101)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {"alpha": 1.3}),
        ("FusedMatMul", [X, normal(2, 5, 8)], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [X, normal(2, 3, 4)], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
        (
            "FusedGemm",
            [X[0], normal(3, 8), normal(3)],
            {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2},
        ),
        (
            "FusedConv",
            [X, normal(4, 3, 3), normal(4), normal(2, 4, 8)],
            {"pads": [1, 1], "activation": "Clip", "activation_params": [-1.0, 2.0]},
        ),
        (
            "SkipLayerNormalization",
            [X, normal(3, 8), GAIN, BIAS, normal(8, seed=2)],
            {"outputs": 4},
        ),
        ("SkipSimplifiedLayerNormalization", [X, X[::-1], GAIN, BIAS], {"outputs": 4}),
        ("QuantizeLinear", [X, scales(3), weights(3)], {"axis": 1}),
        ("DequantizeLinear", A, {}),
        ("DynamicQuantizeMatMul", [X, weights(8, 5), scales(5), weights(5), normal(5)], {}),
        (
            "MatMulIntegerToFloat",
            [A[0], weights(6, 3), A[1], scales(3), A[2], weights(3), normal(3)],
            {},
        ),
        (
            "QGemm",
            [octets(6, 4), *A[1:], weights(3, 6), scales(3), weights(3), np.int32([5, -900, 70])],
            {"transA": 1, "transB": 1, "alpha": 0.5},
        ),
        ("QGemm", [octets(4, 6), *A[1:], weights(6, 3), f32(0.01), i8(0), None, *OUT], {}),
        ("QLinearAdd", [*A, *B, *OUT], {}),
        ("QLinearAdd", [weights(9), A[1], i8(0), weights(2, 9), B[1], i8(3), OUT[0], i8(-9)], {}),
        ("QLinearMul", [*A, *B, *OUT], {}),
        ("QLinearWhere", [normal(5, 6) > 0, *A, *B, *OUT], {}),
        ("QLinearConcat", [*OUT, *A, octets(2, 1, 5, 6), *B[1:]], {"axis": 1}),
        ("QLinearSigmoid", [*A, f32(1 / 256), u8(0)], {}),
        ("QLinearLeakyRelu", [*A, *OUT], {"alpha": 0.3}),
        ("QLinearAveragePool", [*A, *OUT], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("QLinearAveragePool", [*A, *OUT], {"kernel_shape": [2, 2], "channels_last": 1}),
        ("QLinearGlobalAveragePool", [*A, *OUT], {"channels_last": 1}),
    ],
)
def test_agrees_with_onnxruntime(op_type, inputs, options):
    check(*contrib(op_type, numbered(*inputs), **options))


@pytest.mark.parametrize("version", [11, 13])
def test_quantised_softmax_has_the_axes_of_the_opset_that_it_names(version):
    inputs = numbered(*A, f32(1 / 256), u8(0))
    model, feeds = contrib("QLinearSoftmax", inputs, constant=list(inputs)[1:], axis=2)
    model.graph.node[0].attribute.add(name="opset", i=version, type="INT")
    check(model, feeds)


def test_simplified_layer_normalisation_is_in_the_default_domain():
    check(*one_node("SimplifiedLayerNormalization", numbered(X, GAIN), outputs=2))


def embedding(length, place_ids=None):
    ids, segment_ids = integers(np.int32, 0, 30, 2, length), integers(np.int32, 0, 2, 2, length)
    mask = np.int32(np.arange(length) < [[length], [2]])
    tables = normal(30, 8), normal(6, 8), normal(2, 8)
    inputs = numbered(ids, segment_ids, *tables, GAIN, BIAS, mask, place_ids)
    return contrib("EmbedLayerNormalization", inputs, outputs=3, constant=list(inputs)[2:7])


@pytest.mark.parametrize("place_ids", [None, np.int32([[5, 0, 3, 3]])])
def test_embedding(place_ids):
    check(*embedding(4, place_ids))


def test_more_tokens_than_positions_is_an_error():
    model, feeds = embedding(7)
    with pytest.raises(RunError, match="7 tokens, but embeddings for only 6"):
        onnxjit.load(model).run(feeds)


@pytest.mark.parametrize(
    ("bits", "depth", "zero_points", "groups"),
    [
        (4, 96, None, None),
        (4, 70, octets(10, 2), None),
        (4, 96, normal(10, 3) + 8, None),
        (4, 96, None, integers(np.int32, 0, 3, 96)),
        (2, 96, octets(10, 1), None),
        (8, 90, octets(10, 3), None),
        (8, 96, None, None),
    ],
)
def test_products_with_packed_weights(bits, depth, zero_points, groups):
    packed = octets(10, 3, 4 * bits), scales(10, 3) / 2**bits, zero_points, groups, normal(10)
    inputs = numbered(normal(2, 5, depth), *packed)
    sizes = {"K": depth, "N": 10, "bits": bits, "block_size": 32}
    model, feeds = contrib("MatMulNBits", inputs, constant=list(inputs)[1:], **sizes)
    check(model, feeds, {"x0": normal(1, 1, depth)})


def test_g_idx_also_chooses_the_zero_point():
    groups, steps = np.int32([1, 0] * 16), f32([[2, 10]])
    inputs = numbered(np.eye(32, dtype=f32), np.zeros((1, 2, 8), u8), steps, u8([[0x53]]), groups)
    model, feeds = contrib("MatMulNBits", inputs, K=32, N=1, block_size=16)
    check(model, feeds, expected=[f32([[-50], [-6]] * 16)])


def test_empty_packed_weights_leave_only_the_bias():
    inputs = numbered(normal(2, 32), octets(0, 1, 16), scales(0, 1), None, None, normal(3))
    model, feeds = contrib("MatMulNBits", inputs, K=32, N=3, block_size=32)
    check(model, feeds, expected=[np.tile(normal(3), (2, 1))])


@pytest.mark.parametrize(
    ("data", "scale_shape", "zero_points", "attributes"),
    [
        (octets(7, 24), (7, 3), None, {}),
        (octets(7, 24), (7, 3), octets(7, 2), {}),
        (octets(7, 40), (7, 3), octets(7, 3), {"bits": 8}),
        (integers(ml_dtypes.int4, -8, 8, 7, 32), (7, 2), None, {}),
        (
            integers(ml_dtypes.uint4, 0, 16, 4, 40),
            (4, 3),
            integers(ml_dtypes.uint4, 0, 16, 4, 3),
            {"gather_axis": 1},
        ),
    ],
)
def test_gathering_quantised_rows(data, scale_shape, zero_points, attributes):
    inputs = numbered(data, np.int64([[6, -1, 30], [0, 2, -99]]), scales(*scale_shape), zero_points)
    options = {"constant": ["x0", "x2", "x3"], "block_size": 16, **attributes}
    check(*contrib("GatherBlockQuantized", inputs, **options))


def test_gathering_quantised_rows_decodes_no_others():
    table = np.random.default_rng(0).integers(0, 256, (40_000, 128), np.uint8)
    inputs = numbered(table, np.int64([[7, -1]]), scales(40_000, 16), table[:, :8].copy())
    options = {"constant": ["x0", "x2", "x3"], "block_size": 16}
    model, feeds = contrib("GatherBlockQuantized", inputs, **options)
    assert_same(
        onnxjit.load(model, memory_limit=100_000).run_in_order(feeds, None), oracle(model, feeds)
    )


@pytest.mark.parametrize("shape", [(2,), (2, 16)])
def test_quantised_lstm(shape):
    matrices = weights(2, 8, 16), weights(2, 4, 16), normal(2, 32)
    parameters = [scales(*shape), np.zeros(shape, i8)] * 2
    inputs = numbered(X, *matrices, None, normal(2, 3, 4), None, None, *parameters)
    options = {"outputs": 3, "hidden_size": 4, "direction": "bidirectional"}
    check(*contrib("DynamicQuantizeLSTM", inputs, constant=list(inputs)[1:], **options))
