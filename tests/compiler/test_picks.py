"""A value is computed only at the slice that is used: where that holds, and where it must not."""

import numpy as np
import pytest
from harness import check, normal, parse
from inspection import checked

import onnxjit
from onnxjit.errors import RunError
from onnxjit.ir import dims
from onnxjit.kernels import program as k

X = normal(2, 7, 16)


def model(body, outputs="float[] y", batch="b"):
    return parse(
        f"g (float[{batch}, n, 16] x) => ({outputs}) {{ h = MatMul(x, w) {body} }}",
        w=normal(16, 16),
        gain=normal(16),
        nibbles=np.random.default_rng(0).integers(0, 256, (16, 1, 8), np.uint8),
        last=[-1],
        first=[0],
        one=[1],
        two=[2],
        swapped=[0, 16, -1],
    )


def whole_products(found):
    """How many products still have a row for each position."""
    rows = (k.extent(x.row) for step in found.launches for x in k.products(step.kernel))
    return sum(any(s.text.startswith("n.") for s in dims.symbols_in([n])) for n in rows)


FOUR_BITS = "com.microsoft.MatMulNBits<K=16, N=16, bits=4, block_size=16, accuracy_level=4>"


@pytest.mark.parametrize(
    "body",
    [
        "z = Relu(h) y = Gather<axis=1>(z, first)",
        "z = Relu(h) y = Gather<axis=1>(z, last)",
        "a = LayerNormalization(h, gain) c = MatMul(a, w) z = Add(c, x) y = Gather<axis=1>(z, one)",
        "a = Softmax(h) z = Concat<axis=2>(a, h) y = Gather<axis=1>(z, first)",
    ],
)
def test_only_the_picked_position_is_computed(body):
    assert whole_products(checked(model(body), x=X)) == 0


def test_a_pick_goes_through_four_bit_weights():
    body = f"z = {FOUR_BITS}(h, nibbles, gain) y = Gather<axis=1>(z, first)"
    assert whole_products(checked(model(body, batch=1), x=X[:1])) == 0


@pytest.mark.parametrize(
    "body",
    [
        "z = Softmax<axis=1>(h) y = Gather<axis=1>(z, first)",
        "z = CumSum(h, one) y = Gather<axis=1>(z, last)",
        "z = Concat<axis=1>(x, h) y = Gather<axis=1>(z, two)",
        "z = Reshape(h, swapped) y = Gather<axis=2>(z, first)",
        "a = Gather<axis=1>(h, first) c = Gather<axis=1>(h, one) y = Add(a, c)",
        "a = Gather<axis=1>(h, first) y = Add(a, h)",
        "y = Slice(h, first, two, one)",
    ],
)
def test_positions_that_others_need_are_all_computed(body):
    assert whole_products(checked(model(body), x=X)) == 1


def test_an_output_stays_whole():
    both = model("y = Gather<axis=1>(h, first)", "float[] y, float[] h")
    assert whole_products(checked(both, x=X)) == 1


def test_the_position_is_checked_before_it_is_read():
    with pytest.raises(RunError, match="out of bounds"):
        onnxjit.load(model("y = Gather<axis=1>(h, two)"))(X[:, :2])


@pytest.mark.parametrize(
    ("value", "after", "reductions"),
    [
        ("int64[1] {3}", "Identity", 0),
        ("int64[1] {3}", "Neg", 1),
        ("float[1] {0.1}", "Identity", 1),
    ],
)
def test_a_repeated_integer_sums_to_a_size(value, after, reductions):
    text = f"""g (float[b, n, 16] x) => (y) {{
        s = Shape(x) c = ConstantOfShape<value={value}>(s) d = {after}(c) y = ReduceSum(d, one)
    }}"""
    assert checked(parse(text, one=[1]), x=X).steps["Reduce"] == reductions
    check(parse(text, one=[1]), {"x": X[:, :0]})
