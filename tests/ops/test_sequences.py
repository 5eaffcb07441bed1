"""Sequences, both those whose length is known when compiling and those in boxes."""

import tracemalloc

import numpy as np
import pytest
from harness import assert_same, check, normal, parse

import onnxjit

A, B, C = normal(2), normal(3), normal(4)
GRID = normal(4, 6)
LEVELS = ("none", "all")


@pytest.fixture(params=["built", "fed"])
def over(request):
    """Makes a model in which `s` is the sequence of `items`, and gives it with its feeds."""

    def make(items, nodes, **constants):
        if request.param == "fed":
            model = parse(f"g (seq(float) s) => (y) {{ {nodes} }}", **constants)
            return model, {"s": list(items)}
        feeds = {f"x{i}": x for i, x in enumerate(items)}
        inputs = ", ".join(f"float[{', '.join('?' * x.ndim)}] {name}" for name, x in feeds.items())
        start = f"SequenceConstruct({', '.join(feeds)})" if items else "SequenceEmpty()"
        return parse(f"g ({inputs}) => (y) {{ s = {start} {nodes} }}", **constants), feeds

    return make


def splitting(x, sizes, attributes="", then="y = Identity(s)", *, symbolic):
    shape = ", ".join("?" if symbolic else str(size) for size in x.shape)
    inputs, constants = ("x", {}) if sizes is None else ("x, sizes", {"sizes": sizes})
    text = f"g (float[{shape}] x) => (y) {{ s = SplitToSequence{attributes}({inputs}) {then} }}"
    return parse(text, **constants), {"x": x}


def fails_in_run(model, feeds, *phrases):
    for level in LEVELS:
        session = onnxjit.load(model, optimize=level)
        with pytest.raises(onnxjit.SequenceError) as caught:
            session.run(feeds)
        for phrase in (*phrases, "To fix:"):
            assert phrase in str(caught.value)


def test_a_tensor_comes_back_from_its_position(over):
    check(*over([A, B, C], "y = SequenceAt(s, i)", i=1), expected=[B])


def test_a_negative_position_counts_from_the_end(over):
    check(*over([A, B, C], "y = SequenceAt(s, i)", i=-1), expected=[C])


@pytest.mark.parametrize(
    ("position", "after"), [(0, [C, A, B]), (-1, [A, C, B]), (2, [A, B, C])], ids=str
)
def test_inserting_goes_before_the_position(over, position, after):
    check(*over([A, B], "y = SequenceInsert(s, c, i)", c=C, i=position), expected=[after])


def test_inserting_without_a_position_appends(over):
    check(*over([A, B], "y = SequenceInsert(s, c)", c=C), expected=[[A, B, C]])


def test_length_is_an_int64_scalar(over):
    model, feeds = over([A, B], "t = SequenceInsert(s, c) y = SequenceLength(t)", c=C)
    check(model, feeds, expected=[np.int64(3)])


def test_erasing_without_a_position_drops_the_last(over):
    check(*over([A, B, C], "y = SequenceErase(s)"), expected=[[A, B]])


def test_erasing_takes_a_negative_position(over):
    check(*over([A, B, C], "y = SequenceErase(s, i)", i=-3), expected=[[B, C]])


def test_a_tensor_survives_changes_around_it(over):
    nodes = (
        "t = SequenceInsert(s, c, i) u = SequenceErase(t, i) v = SequenceAt(u, i) y = Identity(v)"
    )
    check(*over([A], nodes, c=C, i=0), expected=[A])


def test_changing_a_sequence_leaves_the_original_alone(over):
    nodes = """t = SequenceErase(s) u = SequenceInsert(s, c) p = ConcatFromSequence<axis=0>(t)
        q = ConcatFromSequence<axis=0>(u) r = ConcatFromSequence<axis=0>(s)
        y = Concat<axis=0>(p, q, r)"""
    check(*over([A, B], nodes, c=C), expected=[np.concatenate([A, A, B, C, A, B])])


def test_an_empty_sequence_takes_a_first_tensor(over):
    check(*over([], "t = SequenceInsert(s, c) y = SequenceAt(t, i)", c=C, i=0), expected=[C])


def test_tensors_of_different_ranks_share_a_sequence(over):
    check(*over([A, GRID], "y = SequenceAt(s, i)", i=1), expected=[GRID])


@pytest.mark.parametrize("axis", [0, -1])
def test_a_new_axis_stacks(over, axis):
    model, feeds = over([A, -A, A], f"y = ConcatFromSequence<axis={axis}, new_axis=1>(s)")
    check(model, feeds, expected=[np.stack([A, -A, A], axis)])


@pytest.mark.parametrize("others", [(-A, 2 * A), (B, C), (GRID, B)], ids=["same", "sizes", "ranks"])
def test_a_position_may_come_from_data(others):
    text = "g (int32 i) => (y) { s = SequenceConstruct(a, b, c) y = SequenceAt(s, i) }"
    model = parse(text, a=A, b=others[0], c=others[1])
    feeds = [{"i": np.array(i, np.int32)} for i in (1, -1, 0)]
    check(model, *feeds, expected=lambda i: [(A, *others)[i]])
    fails_in_run(model, {"i": 3}, "position 3 is out of bounds")


symbolic_or_not = pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])


@symbolic_or_not
def test_joining_undoes_splitting(symbolic):
    then = "y = ConcatFromSequence<axis=0>(s)"
    check(*splitting(GRID, None, then=then, symbolic=symbolic), expected=[GRID])


@symbolic_or_not
@pytest.mark.parametrize(
    ("sizes", "attributes", "parts"),
    [
        pytest.param(None, "<keepdims=0>", list(GRID), id="slices lose their axis"),
        pytest.param([1, 0, 5], "<axis=1>", np.split(GRID, [1, 1], 1), id="uneven sizes"),
        pytest.param([4], "", [GRID], id="one size for the whole axis"),
        pytest.param(2, "<axis=-1>", np.split(GRID, 3, 1), id="a scalar gives equal chunks"),
        pytest.param(3, "<keepdims=0>", [GRID[:3], GRID[3:]], id="the last chunk is shorter"),
    ],
)
def test_splitting(sizes, attributes, parts, symbolic):
    check(*splitting(GRID, sizes, attributes, symbolic=symbolic), expected=[parts])


def test_the_number_of_parts_may_come_from_data():
    model = parse(
        "g (float[n] x, int64[k] sizes) => (seq(float) y) { y = SplitToSequence(x, sizes) }"
    )
    check(model, {"x": C, "sizes": np.array([1, 3])}, {"x": B, "sizes": np.array([1, 1, 0, 1])})
    fails_in_run(model, {"x": C, "sizes": [1, 1]}, "sum to 2 but axis 0 has extent 4")
    fails_in_run(model, {"x": C, "sizes": [5, -1]}, "negative")


@symbolic_or_not
def test_a_vector_of_one_size_is_not_a_chunk_size(symbolic):
    model, feeds = splitting(C, [2], then="y = SequenceLength(s)", symbolic=symbolic)
    fails_in_run(model, feeds, "sum to 2 but axis 0 has extent 4")


def test_an_empty_sequence_keeps_its_type():
    text = "g () => (y) { s = SequenceEmpty<dtype=7>() y = SequenceInsert(s, a) }"
    fails_in_run(parse(text, a=A), {}, "does not match", "int64", "float32")


def test_a_position_out_of_bounds_states_the_valid_range(over):
    model, feeds = over([A, B], "y = SequenceAt(s, i)", i=7)
    fails_in_run(model, feeds, "out of bounds", "valid range is [-2, 1]")


def test_nothing_can_be_erased_from_an_empty_sequence(over):
    fails_in_run(*over([], "y = SequenceErase(s)"), "out of bounds")


def test_an_empty_sequence_cannot_be_joined(over):
    fails_in_run(*over([], "y = ConcatFromSequence<axis=0>(s)"), "empty")


def test_tensors_that_do_not_fit_cannot_be_joined(over):
    model, feeds = over([A, B], "y = ConcatFromSequence<axis=0, new_axis=1>(s)")
    fails_in_run(model, feeds, "cannot join [2] and [3]")


def test_run_gives_a_list_where_the_tensor_call_refuses():
    session = onnxjit.load(parse("g (float[n] x) => (y) { y = SequenceConstruct(x) }"))
    result = session.run({"x": A})["y"]
    assert isinstance(result, list)
    assert_same(result, [A])
    with pytest.raises(onnxjit.RunError, match=r"(?s)Sequence value.*ConcatFromSequence"):
        session(A)


@pytest.mark.parametrize("items", [[A, B], []], ids=["two", "none"])
def test_a_body_maps_over_a_sequence(over, items):
    nodes = "y = SequenceMap(s, s, k) <body = b (p, q, r) => (w) { v = Add(p, q) w = Mul(v, r) }>"
    check(*over(items, nodes, k=np.float32(3)), expected=[[(x + x) * 3 for x in items]])


COLLECTING = """g (int64 n, float[a] x) => (float[?] y) {
    none = SequenceEmpty()
    all, z = Loop(n, "", none, x) <body = b (int64 i, bool on, seq(float) s, float[?] v)
            => (bool go, seq(float) t, float[?] w) {
        go = Identity(on)
        t = SequenceInsert(s, v)
        w = Add(v, x)
    }>
    y = ConcatFromSequence<axis=0>(all)
}"""


def test_a_loop_collects_a_sequence():
    check(parse(COLLECTING), {"n": np.array(5), "x": B}, {"n": np.array(1), "x": C})


@pytest.mark.parametrize("level", LEVELS)
def test_sequences_share_their_tensors(level):
    """Every version of the sequence is alive at the end, yet memory stays that of a few copies."""
    versions = 30
    nodes = " ".join(f"s{i + 1} = SequenceInsert(s{i}, a)" for i in range(versions))
    lengths = " ".join(f"n{i} = SequenceLength(s{i + 1})" for i in range(versions))
    total = f"y = Max({', '.join(f'n{i}' for i in range(versions))})"
    model = parse(f"g (seq(float) s0) => (y) {{ {nodes} {lengths} {total} }}", a=A)
    session, large = onnxjit.load(model, optimize=level), np.zeros(2**20, np.float32)
    session.run({"s0": [A]})
    tracemalloc.start()
    try:
        assert session.run({"s0": [large]})["y"] == versions + 1
        assert tracemalloc.get_traced_memory()[1] < large.nbytes
    finally:
        tracemalloc.stop()


def test_appending_in_a_loop_shares_its_list_yet_forks_stay_apart():
    model = parse("""g (int64 n, float[a] x) => (all, left, right) {
        none = SequenceEmpty()
        all = Loop(n, , none) <body = b (int64 i, bool on, seq(float) s) => (on, t) {
            t = SequenceInsert(s, x)
        }>
        left = SequenceInsert(all, x) minus = Neg(x) right = SequenceInsert(all, minus)
    }""")
    session, x = onnxjit.load(model), np.float32([1, 2])
    assert_same(session.run_in_order({"n": 2, "x": x}, None), [[x, x], [x, x, x], [x, x, -x]])
    tracemalloc.start()
    try:
        assert len(session.run({"n": 3000, "x": x})["all"]) == 3000
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
