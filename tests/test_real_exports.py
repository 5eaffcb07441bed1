"""What files from real exporters have in them: old opsets, local functions and awkward sizes."""

import numpy as np
import onnx
import pytest
from compiler.inspection import checked
from harness import assert_same, check, normal, parse

import onnxjit
from onnxjit.errors import UnsupportedError

X, B, W = normal(2, 3, 3, 3), normal(3), normal(5, 27)
PLANE = normal(3, 3)
OLD = {
    "per channel": (5, "y = Add<broadcast=1, axis=1>(x, b)", X + B[:, None, None]),
    "from the end": (6, "y = Mul<broadcast=1>(x, b)", X * B),
    "two middle axes": (6, "y = Sub<broadcast=1, axis=1>(x, p)", X - PLANE[:, :, None]),
    "comparison": (1, "y = Less<broadcast=1, axis=2>(x, b)", B[:, None] > X),
    "no broadcast": (
        1,
        "r = Relu<consumed_inputs=[0]>(x) y = Add<consumed_inputs=[0, 0]>(r, x)",
        X.clip(0) + X,
    ),
    "gemm": (
        6,
        "f = Flatten(x) y = Gemm<broadcast=1, transB=1>(f, w, c)",
        X.reshape(2, 27) @ W.T + W[:, 0],
    ),
    "slopes": (6, "y = PRelu(x, b)", np.where(X < 0, X * B[:, None, None], X)),
    "cast by name": (5, 'y = Cast<to="INT32">(x)', X.astype(np.int32)),
    "paddings": (
        1,
        "y = Pad<paddings=[0, 0, 1, 0, 0, 0, 0, 2]>(x)",
        np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)]),
    ),
    "converted after ours": (
        4,
        "s = Add(x, x) y = Reshape<shape=[0, -1]>(s)",
        (X + X).reshape(2, 27),
    ),
}


@pytest.mark.parametrize("case", OLD)
def test_an_old_opset_keeps_its_meaning_with_a_named_batch(case):
    opset, body, expected = OLD[case]
    text = f"g (float[n, 3, 3, 3] x) => (y) {{ {body} }}"
    model = parse(text, opset, b=B, p=PLANE, w=W, c=W[:, 0])
    before = model.SerializeToString()
    check(model, {"x": X}, expected=[expected])
    assert model.SerializeToString() == before


def test_an_old_model_that_cannot_be_upgraded_says_so():
    model = parse('g (float[n] x) => (y) { y = Cast<to="REAL">(x) }', 5)
    with pytest.raises(UnsupportedError, match=r"opset 5.*REAL"):
        onnxjit.load(model)


def test_local_functions_nest_and_have_their_own_attributes_and_names():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[n, 3] x) => (float[n, 3] y, float[n, 3] z) {
            t = local.Twice<slope=0.5>(x)
            y, z = local.Leak(t)
        }
        <domain: "local", opset_import: ["" : 18]>
        Leak <alpha: float = 0.25> (x) => (y, t) {
            y = LeakyRelu<alpha: float = @alpha>(x) t = Neg(x)
        }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Twice <slope> (x) => (y) {
            t = local.Leak<alpha: float = @slope>(x)
            y = local.Leak<alpha: float = @slope>(t)
        }""")
    expected = [np.where(PLANE < 0, PLANE / 16, PLANE), -np.where(PLANE < 0, PLANE / 4, PLANE)]
    check(model, {"x": PLANE}, expected=expected)


def test_attention_is_fused_after_strides_that_need_a_long_input():
    model = parse(
        """g (float[n, 1, samples] x) => (float[] y) {
            frames = Conv<strides=[320]>(x, w)
            rows = Transpose<perm=[0, 2, 1]>(frames)
            scores = MatMul(rows, frames) weights = Softmax(scores) y = MatMul(weights, rows) }""",
        w=normal(32, 1, 400) / 40,
    )
    assert checked(model, x=normal(2, 1, 7001)).kernels["Chain"] == 1


def test_a_chain_of_broadcasts_between_unknown_sizes_compiles():
    """Each result's size mentions the last one twice, so written out it would double each time."""
    names = [f"x{i}" for i in range(40)]
    inputs = ", ".join(f"float[n{i}] {name}" for i, name in enumerate(names))
    model = parse(f"g ({inputs}) => (float[] y) {{ y = Sum({', '.join(names)}) }}")
    feeds = {name: normal(5 if i % 3 else 1, seed=i) for i, name in enumerate(names)}
    assert_same(onnxjit.load(model).run(feeds)["y"], sum(feeds.values()))
