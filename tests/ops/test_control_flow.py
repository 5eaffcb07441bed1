"""If, Loop, Scan and optionals."""

import numpy as np
import pytest
from harness import check, normal, parse

import onnxjit
from onnxjit.ir import primitives
from onnxjit.loader.read import read_model
from onnxjit.loader.variant import Variant, trace_variant

YES, NO = np.array(True), np.array(False)


def each_way(**feeds):
    return [{"c": c, **feeds} for c in (YES, NO, YES)]


def counts(*trips, **feeds):
    return [{"n": np.array(n), **feeds} for n in trips]


def branching(then, otherwise, inputs="float[a, b] x", result="float[?, ?] y", **initializers):
    return parse(
        f"""g (bool c, {inputs}) => ({result}) {{
            y = If(c) <then_branch = yes () => (t) {{ {then} }},
                       else_branch = no () => (e) {{ {otherwise} }}>
        }}""",
        **initializers,
    )


def traced(model):
    loaded = read_model(model)
    ranks = tuple((info.name, len(info.shape)) for info in loaded.graph.inputs)
    outputs = tuple(info.name for info in loaded.graph.outputs)
    return trace_variant(loaded, Variant(outputs, ranks), set()).graph


def test_branches_may_differ_in_size():
    model = branching("t = Concat<axis=0>(x, x)", "e = Transpose(x)")
    check(model, *each_way(x=normal(2, 3)), *each_way(x=normal(0, 5)))


@pytest.mark.parametrize(
    ("otherwise", "other"),
    [
        ("e = ReduceSum<keepdims=0>(x)", np.sum),
        ("e = Cast<to=11>(x)", lambda x: x.astype(np.float64)),
        ("e = SequenceConstruct(x, x)", lambda x: [x, x]),
        ("e = Optional()", lambda x: None),
    ],
    ids=["rank", "type", "kind", "empty"],
)
def test_branches_may_differ_in_form(otherwise, other):
    model = branching("t = Neg(x)", otherwise)
    check(model, *each_way(x=normal(2, 3)), expected=lambda c, x: [-x if c else other(x)])


def test_branches_may_give_sequences_of_different_lengths():
    model = branching("t = SequenceConstruct(x, x)", "e = SequenceEmpty()")
    check(model, *each_way(x=normal(2, 3)), expected=lambda c, x: [[x, x] if c else []])


def test_a_known_condition_leaves_no_branch():
    model = parse("""g (float[3, b] x) => (y) {
        rows = Shape<end=1>(x)
        c = Cast<to=9>(rows)
        y = If(c) <then_branch = yes () => (t) { t = Neg(x) },
                   else_branch = no () => (e) { e = Softmax<axis=7>(x) }>
    }""")
    assert not any(isinstance(node.primitive, primitives.Effect) for node in traced(model).nodes)


@pytest.mark.parametrize("level", ["none", "all"])
def test_a_branch_that_cannot_be_traced_fails_only_when_taken(level):
    model = branching('t = Gelu<approximate="{odd}">(x)', "e = Neg(x)")
    session, x = onnxjit.load(model, optimize=level), normal(2, 3)
    np.testing.assert_array_equal(session(NO, x), -x)
    with pytest.raises(onnxjit.ModelError, match=r"Gelu.*approximate is '\{odd\}'"):
        session(YES, x)


def test_two_branches_that_cannot_be_traced_fail_the_load():
    with pytest.raises(onnxjit.ModelError, match="axis 7"):
        onnxjit.load(branching("t = Softmax<axis=7>(x)", "e = Softmax<axis=7>(x)"))


def test_later_nodes_may_suit_only_one_branch():
    model = parse("""g (bool c, float[a, b] x) => (y) {
        z = If(c) <then_branch = yes () => (t) { t = ReduceSum<keepdims=0>(x) },
                   else_branch = no () => (e) { e = Neg(x) }>
        y = Transpose<perm=[1, 0]>(z)
    }""")
    x = normal(2, 3)
    check(model, {"c": NO, "x": x}, expected=[-x.T])
    with pytest.raises(onnxjit.ModelError, match="Transpose"):
        onnxjit.load(model)(YES, x)


GROWING = """g (int64 n, float[a, 2] x) => (float[?, ?] y, float[?] sums) {
    y, sums = Loop(n, "", x) <body = b (int64 i, bool on, float[?, ?] v) => (bool go, w, float s) {
        go = Identity(on)
        w = Concat<axis=0>(v, x)
        s = ReduceSum<keepdims=0>(w)
    }>
}"""


def test_a_state_may_grow_on_each_trip():
    check(parse(GROWING), *counts(3, 0, 1, -2, x=normal(3, 2)), *counts(9, x=normal(0, 2)))


def test_a_counted_loop_knows_the_length_of_its_stack():
    graph = traced(parse(GROWING))
    (loop,) = (n.primitive for n in graph.nodes if isinstance(n.primitive, primitives.Loop))
    assert graph.results[1].shape == (loop.limit,)


def test_a_loop_stops_on_its_condition():
    model = parse(
        """g (bool c, float x) => (float y, int64[?] trips) {
            y, trips = Loop("", c, x) <body = b (int64 i, bool on, float v)
                    => (bool go, float w, int64 row) {
                w = Add(v, v)
                go = Less(w, top)
                row = Identity(i)
            }>
        }""",
        top=np.float32(1e30),
    )
    check(model, *each_way(x=np.array(1, np.float32)), *each_way(x=np.array(1e31, np.float32)))


def test_loops_and_branches_nest_and_read_outer_names():
    model = parse(
        """g (int64 n, float[a] x) => (float[?] y) {
            y = Loop(n, "", x) <body = outer (int64 i, bool on, float[?] v) => (bool go, w) {
                go = Identity(on)
                w = Loop(i, "", v) <body = inner (int64 j, bool in, float[?] p) => (bool more, q) {
                    more = Identity(in)
                    odd = Mod(j, two)
                    c = Cast<to=9>(odd)
                    q = If(c) <then_branch = yes () => (float[?] t) { t = Add(p, x) },
                               else_branch = no () => (float[?] e) { e = Sub(v, p) }>
                }>
            }>
        }""",
        two=np.int64(2),
    )
    check(model, *counts(5, 0, x=normal(3)), *counts(4, x=normal(40)))


def test_the_first_trip_may_change_the_rank_of_a_state():
    model = parse(
        """g (int64 n, float[a] x) => (y, rows) {
            y, rows = Loop(n, "", zero) <body = b (int64 i, bool on, v) => (go, w, row) {
                go = Identity(on)
                w = Add(v, x)
                row = Neg(w)
            }>
        }""",
        zero=np.float32(0),
    )

    def expected(n, x):
        sums = np.arange(1, n + 1, dtype=np.float32)[:, None] * x
        return [sums[-1] if n else np.float32(0), -sums]

    check(model, *counts(3, 1, x=normal(4)), expected=expected)
    assert onnxjit.load(model)(0, normal(4))[0].shape == ()


def test_a_body_that_cannot_be_traced_fails_only_when_run():
    session = onnxjit.load(
        parse("""g (int64 n, float[a] x) => (y, rows) {
            y, rows = Loop(n, "", x) <body = b (int64 i, bool on, v) => (go, w, float[2] w) {
                go = Identity(on)
                w = Softmax<axis=7>(v)
            }>
        }""")
    )
    assert [y.shape for y in session(0, normal(2))] == [(2,), (0, 2)]
    with pytest.raises(onnxjit.ModelError, match="axis 7"):
        session(1, normal(2))


@pytest.mark.parametrize("level", ["none", "all"])
def test_rows_of_different_shapes_cannot_be_stacked(level):
    model = parse(GROWING.replace("ReduceSum<keepdims=0>", "Identity"))
    with pytest.raises(onnxjit.RunError, match="changed its shape"):
        onnxjit.load(model, optimize=level)(2, normal(1, 2))


SCAN_BODY = """num_scan_inputs = 2, body = b (float[?] v, float[?] p, float[?] q)
        => (float[?] w, float[?] r, float[?] s) {
    m = Mul(p, q)
    w = Add(v, m)
    r = Neg(w)
    s = Sub(p, v)
}"""


def test_scan_follows_its_axes_and_directions():
    model = parse(f"""g (float[k] h, float[n, k] x, float[k, n] z)
            => (float[?] y, float[?, ?] rs, float[?, ?] ss) {{
        y, rs, ss = Scan(h, x, z) <scan_input_axes = [0, -1], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1], {SCAN_BODY}>
    }}""")

    def feeds(n, k):
        return {"h": normal(k), "x": normal(n, k), "z": normal(k, n, seed=1)}

    check(model, feeds(4, 3), feeds(1, 20))
    check(model, feeds(0, 3), expected=[normal(3), normal(3, 0), normal(0, 3)])


def test_scan_of_opset_8_scans_each_entry_to_its_own_length():
    text = f"""g (int64[b] lengths, float[b, k] h, float[b, n, k] x, float[b, n, k] z)
            => (float[?, ?] y, float[?, ?, ?] rs, float[?, ?, ?] ss) {{
        y, rs, ss = Scan(lengths, h, x, z) <directions = [1, 0], {SCAN_BODY}>
    }}"""
    model = parse(text, opset=8)
    feeds = {"h": normal(3, 2), "x": normal(3, 4, 2), "z": normal(3, 4, 2, seed=1)}
    check(model, {"lengths": np.array([4, 1, 3]), **feeds})
    with pytest.raises(onnxjit.RunError, match="a length is 5, of 4 steps"):
        onnxjit.load(model).run({"lengths": [4, 5, 3], **feeds})


def test_an_optional_input_may_be_left_out():
    model = parse("""g (float[a] x, optional(float[a]) bias) => (float[?] y) {
        c = OptionalHasElement(bias)
        y = If(c) <then_branch = yes () => (t) { b = OptionalGetElement(bias) t = Add(x, b) },
                   else_branch = no () => (e) { e = Identity(x) }>
    }""")
    x = normal(3)
    check(model, {"x": x}, {"x": x, "bias": x}, expected=lambda x, bias=0: [x + bias])


def test_an_empty_optional_has_no_element_to_get():
    session = onnxjit.load(parse("g (optional(float[a]) x) => (y) { y = OptionalGetElement(x) }"))
    with pytest.raises(onnxjit.RunError, match="the optional is empty"):
        session.run({})
