"""Quantisation. NumPy is the oracle for integer products, since onnxruntime's may saturate."""

import ml_dtypes
import numpy as np
import pytest
from harness import check, normal, one_node
from onnx.reference import ReferenceEvaluator

import onnxjit
from onnxjit.errors import ModelError, OnnxJitError, UnsupportedError

i8, u8, f32 = np.int8, np.uint8, np.float32


def codes(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def scales(*shape):
    return np.asarray(abs(normal(*shape)) / 50 + 0.01, f32)


def check_by_reference(model, feeds):
    check(model, feeds, expected=ReferenceEvaluator(model).run(None, feeds), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [
        (u8, (), {"opset": 10}),
        (i8, (1,), {"opset": 13}),
        (i8, (7,), {"axis": -1}),
        (np.uint16, (3, 2, 7), {"opset": 21, "block_size": 3}),
    ],
)
def test_each_granularity_quantises_and_dequantises(dtype, shape, attributes):
    parameters = {"scale": scales(*shape), "zero": codes(dtype, *shape)}
    check(*one_node("QuantizeLinear", {"x": normal(3, 5, 7) * 3, **parameters}, **attributes))
    check(*one_node("DequantizeLinear", {"x": codes(dtype, 3, 5, 7), **parameters}, **attributes))


def test_ties_round_to_even_before_the_zero_point_is_added():
    inputs = {"x": f32([0.5, 1.5, -0.5, 2.5, np.inf, -1e20]), "scale": f32(1), "zero": u8(3)}
    check(*one_node("QuantizeLinear", inputs), expected=[u8([3, 5, 3, 5, 255, 0])])


def test_scales_must_cover_the_blocks():
    inputs = {"x": codes(i8, 2, 8), "scale": scales(2, 3)}
    model, feeds = one_node("DequantizeLinear", inputs, opset=21, block_size=2)
    with pytest.raises(OnnxJitError, match=r"\[2, 3\], but needs \[2, 4\]"):
        onnxjit.load(model).run(feeds)


def test_dynamic_quantisation_follows_the_range_of_each_run():
    model, feeds = one_node("DynamicQuantizeLinear", {"x": normal(4, 9)}, outputs=3)
    others = [abs(normal(2, 40)), -abs(normal(1, 3)), np.zeros((2, 2), f32)]
    check(model, feeds, *({"x": x} for x in others))


@pytest.mark.parametrize("constant", [(), ("b", "b_zero")])
@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        (codes(u8, 2, 5, 70), codes(i8, 70, 19), u8(131), codes(i8, 19)),
        (codes(i8, 5, 33), codes(u8, 33, 5), codes(i8, 5), u8(200)),
        (codes(u8, 2, 3, 8), codes(u8, 2, 8, 4), codes(u8, 2, 3, 1), codes(u8, 2, 1, 4)),
        (codes(i8, 9), codes(i8, 2, 9, 4), i8(-128), i8(0)),
        (codes(u8, 3, 9), codes(i8, 9), u8(0), i8(5)),
        (codes(u8, 0, 4), codes(i8, 4, 3), u8(1), i8(1)),
        (np.full((2, 600), 255, u8), np.full((600, 3), -128, i8), u8(0), i8(127)),
    ],
)
def test_integer_matrix_products_are_exact(a, b, a_zero, b_zero, constant):
    per_row = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    product = (a.astype(np.int32) - per_row) @ (b.astype(np.int32) - b_zero)
    inputs = {"a": a, "b": b, "a_zero": a_zero, "b_zero": b_zero}
    check(*one_node("MatMulInteger", inputs, constant=constant), expected=[product])


@pytest.mark.parametrize(
    ("w_zero", "attributes"),
    [
        (np.zeros(6, i8), {"pads": [1, 2, 0, 1], "strides": [2, 1]}),
        (codes(i8, 6), {"group": 2, "auto_pad": "SAME_UPPER"}),
        (i8([-7]), {"group": 2, "dilations": [2, 1], "pads": [2, 1, 2, 1]}),
    ],
)
def test_integer_convolution_pads_with_the_zero_point(w_zero, attributes):
    x, w = codes(u8, 2, 4, 7, 6), codes(i8, 6, 4 // attributes.get("group", 1), 3, 3)
    centred = {"x": x - 99.0, "w": w - w_zero.reshape(-1, 1, 1, 1).astype(float)}
    plain, feeds = one_node("Conv", centred, **attributes)
    (sums,) = ReferenceEvaluator(plain).run(None, feeds)
    inputs = {"x": x, "w": w, "x_zero": u8(99), "w_zero": w_zero}
    model, feeds = one_node("ConvInteger", inputs, constant=["w", "w_zero"], **attributes)
    check(model, feeds, expected=[sums.astype(np.int32)])


@pytest.mark.parametrize(("left", "right"), [(i8, i8), (i8, u8), (u8, i8), (u8, u8)])
@pytest.mark.parametrize(
    ("filters", "attributes"),
    [
        ((20, 18, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((18, 1, 3, 2), {"group": 18, "strides": [1, 2], "pads": [0, 1, 2, 1]}),
        ((17, 18, 1, 1), {}),
    ],
    ids=["dense", "depthwise", "pointwise"],
)
def test_integer_convolution_is_exact_for_each_pair_of_signs(left, right, filters, attributes):
    x, w, x_zero, w_zero = codes(left, 2, 18, 7, 6), codes(right, *filters), left(99), right(5)
    plain, feeds = one_node("Conv", {"x": x - 99.0, "w": w - 5.0}, **attributes)
    (sums,) = ReferenceEvaluator(plain).run(None, feeds)
    inputs = {"x": x, "w": w, "x_zero": x_zero, "w_zero": w_zero}
    model, feeds = one_node("ConvInteger", inputs, constant=list(inputs)[1:], **attributes)
    check(model, feeds, expected=[sums.astype(np.int32)])


def test_quantised_convolution_with_a_bias_and_a_scale_for_each_filter():
    inputs = {
        "x": codes(u8, 2, 3, 9),
        "x_scale": f32(0.02),
        "x_zero": u8(120),
        "w": codes(u8, 4, 3, 3),
        "w_scale": scales(4),
        "w_zero": np.full(4, 128, u8),
        "y_scale": f32(0.1),
        "y_zero": u8(100),
        "bias": np.int32([900, -4000, 0, 77]),
    }
    check(*one_node("QLinearConv", inputs, constant=list(inputs)[1:], pads=[1, 1]))


@pytest.mark.parametrize("word", [2, 12])
@pytest.mark.parametrize(
    "packing",
    [{"bits": 2}, {"bits": 7}, {"radix": 5, "group_size": 3}, {"radix": 3, "group_size": 39}],
)
def test_unpack_undoes_pack(packing, word):
    x = codes(u8, 83, 3) % (packing.get("radix") or 2 ** packing["bits"])
    model, feeds = one_node("Pack", {"x": x}, opset=29, axis=0, output_type=word, **packing)
    (packed,) = ReferenceEvaluator(model).run(None, feeds)
    inputs = {"x": packed, "count": np.int64(83)}
    check(*one_node("Unpack", inputs, opset=29, axis=0, **packing), expected=[x])


GGUF_BLOCKS = {
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}


@pytest.mark.parametrize("name", GGUF_BLOCKS)
def test_gguf_formats_decode_any_bytes(name):
    count, size = GGUF_BLOCKS[name]
    attributes = {"format": f"gguf:{name}", "shape": [20, 2 * count]}
    model, feeds = one_node("DequantizePacked", {"x": codes(u8, 40 * size)}, opset=29, **attributes)
    with np.errstate(all="ignore"):
        check_by_reference(model, feeds)


@pytest.mark.parametrize(
    ("name", "shape", "error", "phrase"),
    [("iq1_s", [256], UnsupportedError, "iq1_s"), ("q4_0", [2, 16], ModelError, "blocks of 32")],
)
def test_gguf_payloads_that_cannot_be_decoded(name, shape, error, phrase):
    attributes = {"format": f"gguf:{name}", "shape": shape}
    model, feeds = one_node("DequantizePacked", {"x": codes(u8, 18)}, opset=29, **attributes)
    with pytest.raises(error, match=phrase):
        onnxjit.load(model).run(feeds)
