"""ONNX's attention operators, with sizes that change between runs."""

import numpy as np
import pytest
from harness import check, normal, one_node
from onnx.reference import ReferenceEvaluator

import onnxjit
from onnxjit.errors import OnnxJitError


def check_sizes(build, *sizes):
    """One session serves the feeds that `build` makes for each of `sizes`."""
    built = [build(*size) for size in sizes]
    reference = ReferenceEvaluator(built[0][0])
    feed_sets = (feeds for _, feeds in built)
    check(built[0][0], *feed_sets, expected=lambda **feeds: reference.run(None, feeds))


def qkv(batch, length, keys):
    shapes = (batch, 6, length, 8), (batch, 2, keys, 8), (batch, 2, keys, 5)
    return {name: normal(*shape) for name, shape in zip("qkv", shapes)}


@pytest.mark.parametrize("attributes", [{}, {"left_window_size": 2, "softcap": 1.5}])
def test_a_causal_cache_grows_from_empty(attributes):
    def build(length, past):
        cache = {"mask": None, "pk": normal(2, 2, past, 8), "pv": normal(2, 2, past, 5)}
        inputs = qkv(2, length, length) | cache
        return one_node("Attention", inputs, outputs=3, opset=25, is_causal=1, **attributes)

    check_sizes(build, (5, 0), (1, 5), (3, 20))


@pytest.mark.parametrize("boolean", [True, False])
def test_masks_broadcast_stop_short_and_hide_whole_rows(boolean):
    def build(*shape):
        visible = normal(*shape) > -0.3
        visible[0, 0, 0] = False
        mask = visible if boolean else np.where(visible, normal(*shape, seed=1), -np.inf)
        inputs = qkv(2, 3, 7) | {"mask": mask}
        return one_node("Attention", inputs, outputs=4, opset=24, qk_matmul_output_mode=3)

    check_sizes(build, (2, 6, 3, 7), (2, 1, 1, 7), (1, 6, 3, 4))


def test_each_entry_of_a_padded_cache_has_its_own_length():
    def build(*counts):
        unused = dict.fromkeys(["mask", "pk", "pv"])
        inputs = qkv(len(counts), 3, 9) | unused | {"counts": np.int64(counts)}
        return one_node("Attention", inputs, opset=24, is_causal=1)

    check_sizes(build, (9, 4, 2), (0,))


def test_query_heads_must_share_key_heads_evenly():
    model, feeds = one_node("Attention", qkv(1, 2, 2) | {"q": normal(1, 5, 2, 8)}, opset=23)
    with pytest.raises(OnnxJitError, match="5 query heads cannot share 2"):
        onnxjit.load(model).run(feeds)


def rotary(batch, length, first=0, **attributes):
    places = np.arange(batch * length).reshape(batch, length) + first
    caches = {"cos": normal(20, 3), "sin": normal(20, 3, seed=1)}
    inputs = {"x": normal(batch, length, 16), **caches, "places": places}
    attributes |= {"num_heads": 2, "rotary_embedding_dim": 6}
    return one_node("RotaryEmbedding", inputs, opset=23, **attributes)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_partial_rotation(interleaved):
    check_sizes(lambda *size: rotary(*size, interleaved=interleaved), (2, 5), (1, 1, 19))


def test_a_position_beyond_the_cache_is_an_error():
    model, feeds = rotary(1, 2, 19)
    with pytest.raises(OnnxJitError, match="index 20 is out of bounds"):
        onnxjit.load(model).run(feeds)


def test_linear_attention_serves_any_length():
    def build(batch, length):
        widths = {"q": 16, "k": 8, "v": 6}
        inputs = {name: normal(batch, length, width) / 2 for name, width in widths.items()}
        gates = {"decay": -abs(normal(batch, length, 2)), "beta": abs(normal(batch, length, 1))}
        inputs |= {"state": normal(batch, 2, 4, 3), **gates}
        return one_node(
            "LinearAttention", inputs, outputs=2, opset=29, q_num_heads=4, kv_num_heads=2
        )

    check_sizes(build, (2, 5), (1, 1), (3, 0))
