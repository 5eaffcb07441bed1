"""onnxruntime's attention operators, against onnxruntime."""

import numpy as np
import pytest
from harness import assert_same, check, normal, one_node, oracle, parse

import onnxjit
from onnxjit.errors import RunError, UnsupportedError

i32 = np.int32
FLAGS = i32([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]])
CACHES = {"cos": normal(12, 8), "sin": normal(12, 8, seed=1)}


def contrib(op_type, inputs, **options):
    return one_node(op_type, inputs, domain="com.microsoft", **options)


@pytest.mark.parametrize(
    ("given", "attributes"),
    [
        ({"mask": i32([5, 2])}, {"scale": 0.3}),
        ({"mask": i32([5, 4, 1, 2])}, {}),
        ({"mask": FLAGS}, {"mask_filter_value": -3.0}),
        ({"mask": FLAGS}, {"mask_filter_value": -3.0, "unidirectional": 1}),
        ({"mask": i32(normal(2, 5, 5) > -1), "score_bias": normal(1, 2, 5, 5)}, {}),
        ({"past": normal(2, 2, 2, 3, 4)}, {"unidirectional": 1, "outputs": 2}),
        ({}, {"qkv_hidden_sizes": [6, 6, 12]}),
    ],
)
def test_attention_with_its_projection(given, attributes):
    inputs = {"x": normal(2, 5, 7), "w": normal(7, 24) / 2, "b": normal(24)}
    inputs |= dict.fromkeys(["mask", "past", "score_bias"]) | given
    check(*contrib("Attention", inputs, constant=["w", "b"], num_heads=2, **attributes))


def test_quantised_attention():
    inputs = {
        "x": np.uint8(normal(2, 5, 7) * 30 + 128),
        "w": np.int8(normal(7, 24) * 15),
        "b": normal(24),
        "x_scale": np.float32(0.03),
        "w_scale": abs(normal(24)) / 40,
        "mask": i32([5, 3]),
        "x_zero": np.uint8(128),
        "w_zero": np.int8(normal(24) * 3),
    }
    check(*contrib("QAttention", inputs, constant=["w", "b"], num_heads=2))


@pytest.mark.parametrize(
    ("given", "attributes"),
    [
        ({"bias": normal(24), "mask": i32([4, 5])}, {}),
        ({"v": normal(2, 5, 6), "mask": FLAGS}, {"mask_filter_value": -2.0}),
        ({"k": normal(2, 2, 5, 4), "v": normal(2, 2, 5, 4, seed=1), "bias": normal(24)}, {}),
        ({"score_bias": normal(2, 1, 5, 5)}, {"unidirectional": 1}),
        ({"pk": normal(2, 2, 3, 4), "pv": normal(2, 2, 3, 4, seed=1)}, {"outputs": 4}),
        ({"pk": normal(2, 2, 3, 4), "pv": normal(2, 2, 3, 4)}, {"outputs": 3, "unidirectional": 1}),
    ],
)
def test_multi_head_attention(given, attributes):
    inputs = {name: normal(2, 5, 8, seed=seed) for seed, name in enumerate("qkv")}
    inputs |= dict.fromkeys(["bias", "mask", "score_bias", "pk", "pv"]) | given
    model, feeds = contrib("MultiHeadAttention", inputs, num_heads=2, **attributes)
    # onnxruntime cannot infer the type of the scores.
    model.graph.output[-1].type.tensor_type.elem_type = model.graph.input[
        0
    ].type.tensor_type.elem_type
    check(model, feeds)


def test_packed_heads_are_the_same_as_separate_ones():
    packed = normal(2, 5, 2, 3, 4)
    apart = {name: packed[:, :, :, place].reshape(2, 5, 8) for place, name in enumerate("qkv")}
    expected = oracle(*contrib("MultiHeadAttention", apart, num_heads=2))
    for inputs in ({"q": packed}, {"q": apart["q"], "k": packed[:, :, :, 1:]}):
        check(*contrib("MultiHeadAttention", inputs, num_heads=2), expected=expected)


def grouped(length, room, ends, given=(), **attributes):
    batch = len(ends)
    inputs = {
        "q": normal(batch, length, 64),
        **{name: normal(batch, length, 32, seed=seed) for seed, name in enumerate("kv")},
        **{name: normal(batch, 2, room, 16, seed=seed) for seed, name in enumerate(["pk", "pv"])},
        "last": i32(ends) - 1,
        "total": i32(max(ends)),
        **dict.fromkeys(["cos", "sin", "places", "bias", "sink"]),
        **dict(given),
    }
    attributes = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2} | attributes
    return contrib("GroupQueryAttention", inputs, **attributes)


@pytest.mark.parametrize(
    ("given", "attributes"),
    [
        ({}, {}),
        ({}, {"local_window_size": 2, "softcap": 1.5, "scale": 0.4}),
        ({}, {"causal": 0, "smooth_softmax": 1}),
        (CACHES | {"sink": normal(4)}, {"do_rotary": 1}),
        (CACHES, {"do_rotary": 1, "rotary_interleaved": 1}),
    ],
)
def test_grouped_attention_over_growing_and_fixed_caches(given, attributes):
    steps = [(4, 0, [4, 4]), (1, 4, [5, 5]), (3, 5, [8]), (4, 10, [4]), (1, 10, [7, 3, 1])]
    built = [grouped(*step, given, **attributes) for step in steps]
    check(built[0][0], *(feeds for _, feeds in built))


@pytest.mark.parametrize(
    ("step", "given", "attributes"),
    [
        ((4, 0, [4, 2]), {"pk": None, "pv": None}, {}),
        ((2, 3, [5]), {"q": normal(1, 2, 128), "k": None, "v": None}, {}),
        ((2, 5, [5]), CACHES | dict.fromkeys("kv", normal(1, 0, 32)), {"do_rotary": 1}),
        ((2, 3, [5]), CACHES | {"places": np.int64([[9, 2]])}, {"do_rotary": 1}),
        ((2, 3, [5]), {"bias": normal(1, 4, 2, 5)}, {"outputs": 4, "qk_output": 1}),
        ((2, 3, [5]), {"bias": normal(1, 1, 2, 5)}, {"outputs": 4, "qk_output": 2}),
    ],
)
def test_grouped_attention_inputs(step, given, attributes):
    check(*grouped(*step, given, **attributes))


def test_a_windowed_cache_evicts_in_batches():
    steps = [(1, 5, [8, 11]), (4, 5, [11]), (8, 5, [8])]
    attributes = {"sliding_window_cache": 1, "local_window_size": 3, "do_rotary": 1}
    built = [
        grouped(
            length, room, ends, CACHES | {"bias": normal(1, 4, length, max(ends))}, **attributes
        )
        for length, room, ends in steps
    ]
    check(built[0][0], *(feeds for _, feeds in built))


def test_padded_chunks_start_where_each_entrys_cache_ends():
    given = dict.fromkeys(["k_scale", "v_scale", "q_gain", "k_gain"]) | {"own": i32([3, 1])}
    model, feeds = grouped(3, 8, [6, 5], CACHES | given, do_rotary=1)
    valid = np.arange(3) < feeds["own"][:, None]
    assert_same(onnxjit.load(model).run(feeds)["y0"][valid], oracle(model, feeds)[0][valid])


def test_lengths_beyond_the_cache_are_an_error():
    model, feeds = grouped(1, 3, [9])
    with pytest.raises(RunError, match="total length of 9 with 3 cached"):
        onnxjit.load(model).run(feeds)


def test_a_quantised_cache_is_refused():
    model, feeds = grouped(1, 3, [4], k_quant_type="PER_TENSOR")
    with pytest.raises(UnsupportedError, match="k_quant_type"):
        onnxjit.load(model).run(feeds)


@pytest.mark.parametrize(
    ("shape", "places", "attributes"),
    [
        ((2, 3, 32), [4], {}),
        ((2, 3, 40), [[1, 5, 0], [2, 2, 11]], {"num_heads": 2, "rotary_embedding_dim": 16}),
        ((2, 2, 3, 16), [7], {"interleaved": 1}),
    ],
)
def test_rotary_embedding(shape, places, attributes):
    inputs = {"x": normal(*shape), "places": np.int64(places), **CACHES}
    check(*contrib("RotaryEmbedding", inputs, **attributes))


@pytest.mark.parametrize(
    ("inputs", "node", "message"),
    [
        ("float[1, 2, 8] x, float[4, 0] a", "RotaryEmbedding(x, p, a, a)", "rotate 0 of 8"),
        ("float[1, 2, 8] x, float[4, 8] a", "RotaryEmbedding(x, p, a, a)", "rotate 16 of 8"),
        ("float[1, 2, 8] x", "MultiHeadAttention<num_heads = 0>(x, x, x)", "into 0 heads"),
        ("float[1, 2, 0, 3, 4] x", "MultiHeadAttention<num_heads = 2>(x)", "share 0 key heads"),
    ],
)
def test_sizes_that_leave_no_head_are_named(inputs, node, message):
    model = parse(f"g ({inputs}) => (y) {{ y = com.microsoft.{node} }}", p=[0])
    with pytest.raises(RunError, match=message):
        onnxjit.load(model)
