"""Which feeds are converted, which are refused, and what the refusals say."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same, normal, parse

import onnxjit

RELU = parse("g (float[batch, 3] x) => (y) { y = Relu(x) }")
PAIR = "g (float[{0}, 3] a, float[{0}, 5] b) => (p, q) {{ p = Neg(a) q = Neg(b) }}"
UNEVEN = {"a": normal(2, 3), "b": normal(4, 5)}


@pytest.fixture(params=["none", "all"])
def load(request):
    return lambda model, **options: onnxjit.load(model, optimize=request.param, **options)


def echo(declared):
    return parse(f"g ({declared} x) => (y) {{ y = Identity(x) }}")


def refusal(call, *arguments):
    with pytest.raises(onnxjit.InputError, match=r"\nTo fix: \S[^\n]*$") as caught:
        call(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [
        ("float[n]", [0.5, -2], np.float32([0.5, -2])),
        ("float[n]", np.float64([0.1]), np.float32([0.1])),
        ("float[n]", np.int64([3, -4]), np.float32([3, -4])),
        ("float[n]", np.array([1, 2], ">f4"), np.float32([1, 2])),
        ("double[n]", np.float16([1.5]), np.float64([1.5])),
        ("int32[n]", [-(2**31), 2**31 - 1], np.int32([-(2**31), 2**31 - 1])),
        ("int64[n]", np.uint64([2**63 - 1]), np.int64([2**63 - 1])),
        ("int4[n]", [-8, 7], np.array([-8, 7], ml_dtypes.int4)),
        ("int64[n]", [], np.int64([])),
        ("int64", 7, np.int64(7)),
        ("uint8[n, m]", [[0], [255]], np.uint8([[0], [255]])),
        ("bool[n]", [True, False], np.array([True, False])),
        ("string[n]", np.array(["a", "é"]), np.array(["a", "é"], object)),
        ("string[n]", ["é".encode(), "b\0"], np.array(["é", "b\0"], object)),
    ],
)
def test_values_of_the_declared_kind_are_converted(load, declared, given, expected):
    assert_same(load(echo(declared))(given), expected)


@pytest.mark.parametrize(
    ("declared", "given", "phrase"),
    [
        ("int64[n]", [1.0, 2.0], "is float64, but the model takes int64"),
        ("int64[n]", np.float32([1]), "is float32, but the model takes int64"),
        ("int32[n]", [0, 2**31], "from 0 to 2147483648, which do not fit int32"),
        ("uint8[n]", np.int8([-1, 5]), "from -1 to 5, which do not fit uint8"),
        ("int64[n]", np.uint64([2**63]), "do not fit int64"),
        ("int4[n]", [8], "do not fit int4"),
        ("bool[n]", [0, 2], "is int64, but the model takes bool"),
        ("float[n]", ["1.5"], "but the model takes float32"),
        ("float[n]", [1j], "is complex128"),
        ("float[n, m]", [[1, 2], [3]], "is not an array"),
        ("string[n]", np.float32([1]), "not strings"),
        ("string[n]", ["a", 1], "not strings"),
        ("string[n]", [b"\xff"], "not UTF-8"),
    ],
)
def test_values_of_another_kind_are_refused(load, declared, given, phrase):
    text = refusal(load(echo(declared)), given)
    assert "input 'x'" in text
    assert phrase in text


def test_strided_unaligned_and_read_only_arrays_are_read_rightly(load):
    x = normal(4, 3)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 3)
    session = load(RELU)
    for view in (x[::-2], np.asfortranarray(x), np.broadcast_to(x[0], (5, 3)), unaligned):
        assert_same(session(view), np.maximum(view, 0))


def test_a_flat_vector_fills_a_static_shape_in_row_major_order(load):
    assert_same(load(echo("float[2, 3]"))(range(6)), np.float32([[0, 1, 2], [3, 4, 5]]))
    assert_same(load(echo("int64"))([7]), np.int64(7))


@pytest.mark.parametrize(
    ("declared", "shape"), [("float[2, 3]", [5]), ("float[n, 3]", [3]), ("float[2, 3]", [3, 2])]
)
def test_nothing_else_is_reshaped(load, declared, shape):
    assert f"has shape {shape}" in refusal(load(echo(declared)), normal(*shape))


def test_a_wrong_rank_is_named(load):
    text = refusal(load(RELU), normal(1, 2, 3))
    assert "input 'x' has shape [1, 2, 3] of rank 3, but the model takes rank 2" in text


def test_a_wrong_static_dim_is_named(load):
    text = refusal(load(RELU), normal(2, 5))
    assert "input 'x' has shape [2, 5], but static dim 1 must be 3, not 5" in text


def test_one_name_with_two_sizes_is_inconsistent(load):
    session = load(parse(PAIR.format("batch")))
    for call in (session.run, session.resolve_dims):
        text = refusal(call, UNEVEN)
        assert "'batch' is inconsistent: 2 in input 'a', but 4 in input 'b'" in text


def test_a_name_also_ties_the_axes_of_one_input(load):
    assert "inconsistent" in refusal(load(echo("float[n, n]")), normal(2, 3))


def test_check_dims_false_lifts_the_name_check_and_no_other(load):
    session = load(parse(PAIR.format("batch")), check_dims=False)
    for feeds in (UNEVEN, {"a": normal(3, 3), "b": normal(3, 5)}, UNEVEN):
        assert_same(session.run(feeds), {"p": -feeds["a"], "q": -feeds["b"]})
    assert "static dim" in refusal(session, normal(2, 4), normal(2, 5))


@pytest.mark.parametrize("name", ["?", "past + 1", "2"])
def test_a_name_that_is_no_identifier_binds_nothing(load, name):
    model = parse(PAIR.format("batch"))
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = name
    session = load(model)
    assert_same(session(*UNEVEN.values()), [-x for x in UNEVEN.values()])
    assert session.dynamic_dims == {}


def test_an_undeclared_rank_may_change_between_runs(load):
    session = load(echo("float[]"))
    for x in (normal(2), normal(2, 3, 4), np.float32(1)):
        assert_same(session(x), x)


@pytest.mark.parametrize(
    ("feeds", "phrase"),
    [
        ({"a": normal(2, 3)}, "missing: ['b'].\nTo fix: feed 'b' as float32[batch, 5]"),
        ({"a": normal(2, 3), "b": None}, "missing: ['b']"),
        ({"a": normal(2, 3), "b": normal(2, 5), "bb": 0}, "no input 'bb'.\nTo fix: did you mean"),
        ([normal(2, 3), normal(2, 5)], "the feeds are a list"),
    ],
)
def test_missing_and_unknown_inputs_are_named(load, feeds, phrase):
    assert phrase in refusal(load(parse(PAIR.format("batch"))).run, feeds)


def test_a_feed_overrides_an_initializer_for_one_run(load):
    x, w, other = (normal(3, seed=seed) for seed in range(3))
    session = load(parse("g (float[3] x, float[3] w) => (y) { e = Exp(w) y = Mul(x, e) }", w=w))
    assert [[i.name for i in group] for group in (session.inputs, session.defaulted_inputs)] == [
        ["x"],
        ["w"],
    ]
    for feeds in ({"x": x}, {"x": x, "w": other}, {"x": x}):
        assert_same(session.run(feeds)["y"], x * np.exp(feeds.get("w", w)))


def test_an_initializer_that_is_no_input_cannot_be_fed(load):
    session = load(parse("g (float[3] x) => (y) { y = Mul(x, w) }", w=normal(3)))
    assert "no input 'w'" in refusal(session.run, {"x": normal(3), "w": normal(3)})


def test_a_sequence_is_a_list_whose_items_are_converted(load):
    session = load(parse("g (seq(float[n]) s) => (y) { y = ConcatFromSequence<axis=0>(s) }"))
    assert_same(session([[1, 2], np.float64([3])]), np.float32([1, 2, 3]))
    assert "takes seq(tensor(float))" in refusal(session, normal(2, 2))


def test_an_optional_input_may_be_left_out(load):
    session = load(parse("g (optional(float[n]) x) => (y) { y = OptionalHasElement(x) }"))
    answers = [session.run(feeds)["y"].item() for feeds in ({}, {"x": [1]}, {"x": None})]
    assert answers == [False, True, False]


def test_strings_are_still_checked_after_a_first_run():
    session = onnxjit.load(parse("g (string[n] x) => (y) { y = Identity(x) }"))
    for words in (np.array(["a", "b"], object), ["a", "b"], np.array([b"a", b"b"], object)):
        assert session(words).tolist() == ["a", "b"]
    for wrong in (np.array([0, 1]), np.array(["a", 1], object)):
        with pytest.raises(onnxjit.InputError, match="not strings"):
            session(wrong)
