"""Values that a node cannot work on give an error that names it, and the session still works."""

import numpy as np
import pytest
from harness import assert_same, normal, oracle, parse

import onnxjit
from onnxjit.errors import RunError

W = normal(5, 3)
INDEXERS = {
    "Gather": "Gather(w, i)",
    "GatherElements": "GatherElements(w, i)",
    "GatherND": "GatherND(w, i)",
    "ScatterElements": "ScatterElements(w, i, column)",
    "ScatterND": "ScatterND(w, i, rows)",
}


def assert_refused(session, phrase, *inputs):
    with pytest.raises(RunError, match=rf"(?s)^Node 'culprit' .*{phrase}.*\nTo fix: [^\n]+$"):
        session(*inputs)


@pytest.mark.parametrize("level", ["none", "all"])
@pytest.mark.parametrize("name", INDEXERS)
def test_an_index_out_of_range_is_named_with_its_node(name, level):
    text = f"g (int64[2, 1] i) => (y) {{ [culprit] y = {INDEXERS[name]} }}"
    model = parse(text, w=W, column=normal(2, 1), rows=normal(2, 3))
    session, good = onnxjit.load(model, optimize=level), np.array([[4], [-5]])
    for index in (5, -6, 2**40):
        assert_refused(session, f"index {index} is out of bounds", np.array([[0], [index]]))
        assert_same(session(good), oracle(model, {"i": good})[0])


@pytest.mark.parametrize(
    ("node", "phrase", "bad", "good"),
    [
        ("Add(a, b)", r"broadcast \[2, 3\] with \[2, 4\]", (2, 4), (1, 3)),
        ("MatMul(a, b)", r"\b3\b.*\b4\b", (4, 2), (3, 2)),
        ("Concat<axis = 0>(a, b)", r"\[2, 4\].*\[2, 3\]", (2, 4), (1, 3)),
        ("Reshape(a, s)", r"reshape \[2, 3\] to \[2, 4\]", (2, 4), (3, 2)),
    ],
)
def test_sizes_that_do_not_fit_are_named_with_their_node(node, phrase, bad, good):
    text = f"g (float[n, m] a, float[p, q] b) => (y) {{ s = Shape(b) [culprit] y = {node} }}"
    session, a, b = onnxjit.load(model := parse(text)), normal(2, 3), normal(*good)
    assert_refused(session, phrase, a, normal(*bad))
    assert_same(session(a, b), oracle(model, {"a": a, "b": b})[0])


@pytest.mark.parametrize("kind", ["int8", "int32", "int64"])
def test_integer_division_raises_no_signal(kind):
    text = f"""g ({kind}[n] a, {kind}[n] b) => (q, r, m, p) {{
        [culprit] q = Div(a, b) r = Mod<fmod = 1>(a, b) m = Mod(a, b) p = Div(a, minus)
    }}"""
    session, lowest = onnxjit.load(parse(text, minus=np.array(-1, kind))), np.iinfo(kind).min
    for length in (1, 67):
        a, zeros = np.full(length, lowest, kind), np.zeros(length, kind)
        assert_refused(session, "by zero", a, zeros)
        assert_same(session(a, zeros - 1), [a, zeros, zeros, a])


def test_sizes_divide_by_zero_without_a_signal():
    text = "g (float[n] a, float[m] b) => (y) { n = Shape(a) m = Shape(b) [culprit] y = Div(n, m) }"
    session = onnxjit.load(parse(text))
    assert_refused(session, "by zero", normal(6), normal(0))
    assert_same(session(normal(6), normal(4)), np.array([1]))


def test_sampling_the_border_of_an_empty_image_is_refused():
    text = """g (float[1, 2, h, w] x, float[1, n, 3, 2] p) => (y) {
        [culprit] y = GridSample<padding_mode = "border">(x, p)
    }"""
    session, at = onnxjit.load(model := parse(text)), normal(1, 2, 3, 2)
    assert_refused(session, r"nothing to read in \[1, 2, 4, 0\]", normal(1, 2, 4, 0), at)
    assert session(normal(1, 2, 4, 0), at[:, :0]).shape == (1, 2, 0, 3)
    x = normal(1, 2, 4, 5)
    assert_same(session(x, at), oracle(model, {"x": x, "p": at})[0])
