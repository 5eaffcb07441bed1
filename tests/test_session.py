"""What a session gives back, and how it follows sizes that change."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from harness import LEVELS, assert_same, normal, parse

import onnxjit
from onnxjit import debug

W = normal(3, 4)
LAYER = parse("g (float[batch, 3] x) => (float[batch, 4] y) { h = MatMul(x, w) y = Relu(h) }", w=W)
GRID = parse("g (float[batch, length] x) => (y) { y = Relu(x) }")
TWO_OUTPUTS = parse("g (float[n] a, float[n] b) => (d, s) { d = Sub(a, b) s = Add(a, b) }")


@pytest.fixture(params=LEVELS)
def load(request):
    return lambda model: onnxjit.load(model, optimize=request.param)


@pytest.mark.parametrize("batches", [(1, 4), (2, 1, 3), (1, 100, 1), (0, 20000, 0, 2)])
def test_one_session_serves_batches_that_grow_and_shrink(load, batches):
    session = load(LAYER)
    for batch in batches:
        x = normal(batch, 3)
        assert_same(session.run({"x": x}), {"y": np.maximum(x @ W, 0)})
        assert session.dynamic_dims == {"batch": batch}


def test_batch_and_length_change_independently(load):
    session = load(GRID)
    for batch, length in [(2, 2), (2, 5), (7, 1)]:
        x = normal(batch, length)
        assert_same(session(x), np.maximum(x, 0))
        assert session.dynamic_dims == {"batch": batch, "length": length}


def test_dynamic_dims_are_empty_before_the_first_run(load):
    assert load(GRID).dynamic_dims == {}


def test_dynamic_dims_follow_converted_feeds_too(load):
    session = load(GRID)
    for x in (normal(2, 3), [[1]], normal(4, 5)):
        session(x)
        assert tuple(session.dynamic_dims.values()) == np.shape(x)


def test_a_refused_feed_leaves_the_session_as_it_was(load):
    session = load(LAYER)
    session(normal(2, 3))
    with pytest.raises(onnxjit.InputError):
        session(normal(9, 5))
    assert session.dynamic_dims == {"batch": 2}
    assert_same(session(normal(5, 3)), np.maximum(normal(5, 3) @ W, 0))


def test_resolve_dims_binds_the_names_of_all_inputs_without_running(load):
    text = "g (float[batch, 768] x, float[batch, length] y) => (z) { z = Add(x, y) }"
    session = load(parse(text))
    # These do not broadcast, so a run would fail.
    feeds = {"x": normal(4, 768), "y": normal(4, 128)}
    assert session.resolve_dims(feeds) == {"batch": 4, "length": 128}
    assert session.dynamic_dims == {}
    with pytest.raises(onnxjit.RunError, match=r"(?s)Add.*128.*To fix:"):
        session.run(feeds)


def test_a_new_shape_compiles_nothing(monkeypatch, capsys):
    monkeypatch.setenv("ONNXJIT_DEBUG", "all")
    session = onnxjit.load(LAYER)
    assert "=== llvm ===" in capsys.readouterr().err
    for batch in (5, 1, 0, 300):
        assert session(normal(batch, 3)).shape == (batch, 4)
    session([[1, 2, 3]])
    assert capsys.readouterr().err == ""


def test_a_call_takes_tensors_in_order_and_gives_a_tuple_for_several(load):
    session, a, b = load(TWO_OUTPUTS), normal(3), normal(3, seed=1)
    results = session(a, b)
    assert isinstance(results, tuple)
    assert_same(results, [a - b, a + b])
    with pytest.raises(onnxjit.InputError, match=r"(?s)1 inputs were given.*\['a', 'b'\]"):
        session(a)


def test_run_gives_a_sequence_as_a_list_and_a_call_refuses_it(load):
    session, x = load(parse("g (float[n] x) => (s) { s = SequenceConstruct(x, x) }")), normal(2)
    items = session.run({"x": x})["s"]
    assert isinstance(items, list)
    assert_same(items, [x, x])
    with pytest.raises(onnxjit.RunError, match="output 's' is a Sequence value"):
        session(x)


def test_a_misused_sequence_fails_in_run_and_not_in_load(load):
    text = "g (float[2] x) => (y) { s = SequenceConstruct(x) y = SequenceAt(s, i) }"
    session = load(parse(text, i=3))
    with pytest.raises(onnxjit.SequenceError, match=r"(?s)SequenceAt.*To fix:"):
        session(normal(2))


def test_outputs_come_in_the_order_asked_for(load):
    a, b = normal(3), normal(3, seed=1)
    session = load(TWO_OUTPUTS)
    assert_same(session.run({"a": a, "b": b}, ["s", "d"]), {"s": a + b, "d": a - b})
    assert_same(session.run({"a": a, "b": b}, ("s",)), {"s": a + b})


def test_outputs_may_name_intermediate_values(load):
    session, x = load(LAYER), normal(2, 3)
    y = np.maximum(x @ W, 0)
    assert_same(session.run({"x": x}, ["h", "y", "w"]), {"h": x @ W, "y": y, "w": W})
    assert_same(session.run({"x": x}), {"y": y})


@pytest.mark.parametrize(
    ("outputs", "phrase"), [(["hh"], "no value 'hh'.\nTo fix: did you mean 'h'"), ("y", "a list")]
)
def test_outputs_that_name_nothing_are_refused(load, outputs, phrase):
    with pytest.raises(onnxjit.InputError, match=phrase):
        load(LAYER).run({"x": normal(2, 3)}, outputs)


def test_outputs_are_fresh_and_writable(load):
    text = "g (float[n, 4] x) => (x, same, w, a, b) { same = Identity(x) a = Neg(x) b = Neg(x) }"
    session, x = load(parse(text, w=W)), normal(2, 4)
    expected = [x.copy(), x.copy(), W.copy(), -x, -x]
    first, second = session(x), session(x)
    for position, result in enumerate(first):
        assert result.flags.c_contiguous
        assert_same(result, expected[position])
        result[...] = np.nan
    assert_same(second, expected)
    assert_same(session(x), expected)


def test_many_threads_may_run_one_session(load):
    session, feeds = load(LAYER), [normal(7 * n, 3) for n in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(session, feeds)), [np.maximum(x @ W, 0) for x in feeds])


@pytest.mark.parametrize("declared", ["int64[n, 3]", "float[7]", "float[3, n]", "seq(float[n])"])
def test_declared_outputs_are_hints(load, declared):
    model = parse(f"g (float[n, 3] x) => ({declared} y) <bool[9] h> {{ h = Neg(x) y = Abs(h) }}")
    assert_same(load(model)(normal(2, 3)), abs(normal(2, 3)))


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        ("Unsqueeze", lambda x: x[:, None]),
        ("Squeeze", lambda x: x[:, 0]),
        ("ReduceSum", lambda x: x),
    ],
)
def test_an_axes_attribute_is_honoured_at_opset_13(load, operator, expected):
    model = parse(f"g (float[2, 1, 1] x) => (y) {{ y = {operator}<axes=[1]>(x) }}", opset=13)
    assert_same(load(model)(normal(2, 1, 1)), expected(normal(2, 1, 1)))


@pytest.mark.parametrize(
    ("node", "k", "expected"),
    [
        ("Add(k, x)", np.int64([2]), lambda x: x + 2),
        ("Reshape(x, k)", np.float32([2, -1]), lambda x: x.reshape(2, -1)),
    ],
)
def test_a_bent_rule_warns_once_and_names_the_node(load, node, k, expected):
    model = parse(f"g (float[] x) => (y) {{ [bent] y = {node} }}", k=k)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = load(model)
        # Each rank is compiled apart, and the warning still comes once.
        for x in (normal(4), normal(6), normal(3, 2)):
            assert_same(session(x), expected(x))
    assert [warning.category for warning in caught] == [onnxjit.ModelWarning]
    assert "Node 'bent'" in str(caught[0].message)


def test_inputs_and_outputs_are_described_as_declared():
    session = onnxjit.load(LAYER, optimize="none")
    assert [(v.name, v.dtype, v.shape, v.type) for v in session.inputs + session.outputs] == [
        ("x", np.float32, ("batch", 3), "tensor(float)"),
        ("y", np.float32, ("batch", 4), "tensor(float)"),
    ]


def test_metadata_is_the_models_own():
    model = parse("tiny (float[1] x) => (y) { y = Neg(x) }")
    model.producer_name, model.model_version, model.doc_string = "maker", 3, "Negates."
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    found = onnxjit.load(model, optimize="none").metadata
    assert (found.producer_name, found.version, found.description) == ("maker", 3, "Negates.")
    assert (found.graph_name, found.custom_metadata_map) == ("tiny", {"labels": "cat,dog"})


def test_the_summary_lists_inputs_outputs_operators_and_options():
    summary = onnxjit.load(LAYER, threads=1).summary()
    for part in ("x: float32[batch, 3]", "y: float32[batch, 4]", "1 MatMul, 1 Relu", "threads=1"):
        assert part in summary


@pytest.mark.parametrize(
    ("setting", "shown"),
    [
        *((level, [level]) for level in debug.LEVELS),
        ("graph,llvm", ["graph", "llvm"]),
        ("all", list(debug.LEVELS)),
        ("", []),
    ],
)
def test_the_debug_variable_prints_the_levels_that_it_names(monkeypatch, capsys, setting, shown):
    monkeypatch.setenv("ONNXJIT_DEBUG", setting)
    onnxjit.load(GRID)
    printed = capsys.readouterr()
    assert [level for level in debug.LEVELS if f"=== {level} ===\n" in printed.err] == shown
    assert printed.out == ""


@pytest.mark.parametrize("variable", ["ONNXJIT_DEBUG", "ONNXJIT_ISA"])
def test_a_variable_with_an_unknown_value_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "banana")
    with pytest.raises(onnxjit.OptionError, match=rf"(?s){variable}.*banana.*To fix:"):
        onnxjit.load(GRID)
