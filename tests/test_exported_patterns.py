"""Chains of nodes as exporters write them: attention masks, and sizes that flow as values."""

import numpy as np
import pytest
from harness import LEVELS, check, normal, parse

import onnxjit
from onnxjit.errors import ModelWarning, RunError


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def check_every_level(model, *feed_sets, expected=None):
    check(model, *feed_sets, expected=expected, levels=LEVELS)


@pytest.mark.parametrize("factor", [0.25, 0.0], ids=["scaled", "zeroed"])
def test_scores_are_scaled_by_a_one_element_default_before_exp(factor):
    text = """g (float[5] scores, float[1] factor) => (float[5] weights) {
        scaled = Mul(scores, factor)
        weights = Exp(scaled)
    }"""
    scores = floats(-120, -2, 0, 3, 120)
    model = parse(text, 13, factor=floats(factor))
    check_every_level(model, {"scores": scores}, expected=[np.exp(scores * factor)])


MASKED_WEIGHTS = """g (float[n] mask, float[n] scores) => (float[1] total, float[n] shares) {
    padding = Equal(mask, zero)
    masked = Where(padding, floor, scores)
    weights = Exp(masked)
    total = ReduceSum(weights)
    shares = Div(weights, total)
}"""


@pytest.mark.parametrize("floor", [-1e9, -np.inf])
def test_padding_adds_nothing_to_a_spelled_out_softmax(floor):
    def expected(mask, scores):
        weights = np.exp(scores) * mask
        return [weights.sum(keepdims=True), weights / weights.sum()]

    masks = [floats(1, 1, 1, 0, 0), floats(1), floats(*[0, 1] * 20)]
    feeds = [{"mask": mask, "scores": normal(len(mask))} for mask in masks]
    model = parse(MASKED_WEIGHTS, 13, zero=floats(0), floor=floats(floor))
    check_every_level(model, *feeds, expected=expected)


def test_a_row_of_nothing_but_padding_sums_to_zero():
    model = parse(MASKED_WEIGHTS, 13, zero=floats(0), floor=floats(-1e9))
    feeds = {"mask": floats(0, 0), "scores": floats(3, 4)}
    check_every_level(model, feeds, expected=[floats(0), floats(np.nan, np.nan)])


def test_a_causal_mask_is_built_from_the_length_and_joined_with_padding():
    text = """g (int64[batch, length] mask) => (float[batch, 1, length, length] bias) {
        sizes = Shape(mask)
        count = Gather(sizes, one)
        steps = Range(zero, count, one)
        queries = Unsqueeze(steps, last)
        causal = LessOrEqual(steps, queries)
        present = Cast<to = 9>(mask)
        keys = Unsqueeze(present, middle)
        visible = And(causal, keys)
        bias = Where(visible, nothing, lowest)
    }"""
    limits = {"nothing": np.float32(0), "lowest": np.finfo(np.float32).min}
    model = parse(text, zero=0, one=1, last=ints(-1), middle=ints(1, 2), **limits)
    masks = [np.tri(3, 5, 2, np.int64), np.ones((1, 1), np.int64)]
    check_every_level(model, *({"mask": mask} for mask in masks))


@pytest.mark.parametrize(("declared", "lengths"), [(6, [6]), (1, [1]), ("n", [5, 1, 0, 70])])
def test_the_non_zero_of_ones_counts_the_positions(declared, lengths):
    # The output is declared as floats, but what is computed wins.
    text = f"""g (float[{declared}] tokens) => (float[1, {declared}] places) {{
        sizes = Shape(tokens)
        ones = ConstantOfShape<value = float[1] {{1}}>(sizes)
        places = NonZero(ones)
    }}"""
    feeds = [{"tokens": normal(length)} for length in lengths]
    check_every_level(
        parse(text, 13), *feeds, expected=lambda tokens: [np.arange(len(tokens))[None]]
    )


def test_the_non_zero_of_zeros_is_empty():
    text = """g (float[n] tokens) => (int64[1, 0] places) {
        sizes = Shape(tokens)
        zeros = ConstantOfShape(sizes)
        places = NonZero(zeros)
    }"""
    check_every_level(parse(text), {"tokens": normal(3)})


def position_lookup(declared, offset):
    text = f"""g (float[{declared}] tokens) => (float[rows, 3] embedded) {{
        sizes = Shape(tokens)
        longer = Add(sizes, offset)
        ones = ConstantOfShape<value = float[1] {{1}}>(longer)
        places = NonZero(ones)
        embedded = Gather<axis = 0>(table, places)
    }}"""
    return parse(text, 13, offset=offset, table=normal(7, 3))


def leading_rows(tokens):
    return [normal(7, 3)[None, : len(tokens) + 2]]


def test_an_offset_length_picks_the_position_embeddings():
    feeds = [{"tokens": normal(length)} for length in (5, 1, 3)]
    check_every_level(position_lookup("n", ints(2)), *feeds, expected=leading_rows)


@pytest.mark.parametrize("declared", [4, "n"])
def test_a_float_offset_on_a_length_works_with_a_warning(declared):
    with pytest.warns(ModelWarning) as caught:
        model = position_lookup(declared, floats(2))
        check_every_level(model, {"tokens": normal(4)}, expected=leading_rows)
    for node in ("Add", "ConstantOfShape"):
        assert any(node in str(warning.message) for warning in caught)


def test_a_fractional_length_is_refused():
    with pytest.warns(ModelWarning), pytest.raises(RunError, match="not whole numbers"):
        onnxjit.load(position_lookup("n", floats(0.5)))(normal(2))


def test_a_sequence_longer_than_the_position_table_is_refused():
    session = onnxjit.load(position_lookup("n", ints(2)))
    with pytest.raises(RunError, match="index 7 is out of bounds for an axis of size 7"):
        session(normal(6))


def test_heads_are_split_by_a_shape_that_the_graph_computes():
    text = """g (float[batch, length, 12] x) => (float[batch, 3, length, 4] y) {
        sizes = Shape(x)
        rows = Gather(sizes, zero)
        steps = Gather(sizes, one)
        a = Unsqueeze<axes = [0]>(rows)
        b = Unsqueeze<axes = [0]>(steps)
        target = Concat<axis = 0>(a, b, heads)
        parts = Reshape(x, target)
        y = Transpose<perm = [0, 2, 1, 3]>(parts)
    }"""
    model = parse(text, 11, zero=0, one=1, heads=ints(3, -1))
    check_every_level(model, {"x": normal(2, 5, 12)}, {"x": normal(1, 1, 12)})


def test_minus_one_in_an_expansion_is_replaced_through_where():
    text = """g (float[1, n] x, float[batch] like) => (float[batch, n] y) {
        rows = Shape(like)
        asked = Concat<axis = 0>(rows, keep)
        rank = Shape(asked)
        ones = ConstantOfShape<value = int64[1] {1}>(rank)
        marks = Mul(ones, keep)
        kept = Equal(asked, marks)
        target = Where(kept, ones, asked)
        y = Expand(x, target)
    }"""
    feeds = [{"x": normal(1, n), "like": normal(batch)} for batch, n in [(3, 4), (1, 1), (2, 1)]]
    check_every_level(parse(text, keep=ints(-1)), *feeds)


# Each row: the input's shape, the nodes, their integer operands, and the result in NumPy.
REARRANGEMENTS = {
    "reshape keeps row-major order": (
        (3, 4),
        "y = Reshape(x, a)",
        [[2, 6]],
        lambda x: x.reshape(2, 6),
    ),
    "reshape flattens with -1": ((3, 4), "y = Reshape(x, a)", [[-1]], np.ravel),
    "reshape infers one size": (
        (3, 2, 5),
        "y = Reshape(x, a)",
        [[3, -1]],
        lambda x: x.reshape(3, 10),
    ),
    "reshape copies a size for 0": ((3, 4), "y = Reshape(x, a)", [[0, -1]], np.copy),
    "transpose reverses by default": ((3, 4), "y = Transpose(x)", [], np.transpose),
    "transpose swaps the last axes": (
        (3, 2, 5),
        "y = Transpose<perm = [0, 2, 1]>(x)",
        [],
        lambda x: x.swapaxes(1, 2),
    ),
    "transpose moves channels last": (
        (1, 3, 2, 5),
        "y = Transpose<perm = [0, 2, 3, 1]>(x)",
        [],
        lambda x: np.moveaxis(x, 1, 3),
    ),
    "transpose in order changes nothing": ((3, 4), "y = Transpose<perm = [0, 1]>(x)", [], np.copy),
    "flatten gives a matrix": ((3, 4), "y = Flatten(x)", [], np.copy),
    "unsqueeze takes an axes attribute": (
        (3, 4),
        "t = Unsqueeze<axes = [0]>(x) y = Relu(t)",
        [],
        lambda x: x[None].clip(0),
    ),
    "squeeze takes an axes attribute": (
        (1, 3, 1),
        "t = Squeeze<axes = [0]>(x) y = Relu(t)",
        [],
        lambda x: x[0].clip(0),
    ),
    "squeeze drops every 1 by default": (
        (1, 5, 1),
        "t = Squeeze(x) y = Relu(t)",
        [],
        lambda x: x.ravel().clip(0),
    ),
    "split halves by default": (
        (8,),
        "p, q = Split<axis = 0>(x) y = Add(p, q)",
        [],
        lambda x: x[:4] + x[4:],
    ),
    "split follows given sizes": (
        (8,),
        "p, q = Split<axis = 0>(x, a) y = Relu(q)",
        [[3, 5]],
        lambda x: x[3:].clip(0),
    ),
    "expand adds an axis": (
        (4,),
        "t = Expand(x, a) y = Relu(t)",
        [[3, 4]],
        lambda x: np.tile(x.clip(0), (3, 1)),
    ),
    "expand repeats one element": ((1,), "y = Expand(x, a)", [[5]], lambda x: x.repeat(5)),
    "slice cuts a vector": ((8,), "y = Slice(x, a, b)", [[2], [7]], lambda x: x[2:7]),
    "slice cuts the named axis": (
        (3, 5),
        "y = Slice(x, a, b, c)",
        [[2], [4], [1]],
        lambda x: x[:, 2:4],
    ),
}


@pytest.mark.parametrize("case", REARRANGEMENTS)
def test_shape_operators_work_with_operands_listed_as_inputs(case):
    shape, nodes, operands, expected = REARRANGEMENTS[case]
    defaults = {name: ints(*values) for name, values in zip("abc", operands)}
    inputs = [f"float{list(shape)} x", *(f"int64[{len(v)}] {n}" for n, v in defaults.items())]
    # The declared output is wrong on purpose: it is only a hint.
    model = parse(f"g ({', '.join(inputs)}) => (float[12] y) {{ {nodes} }}", 13, **defaults)
    x = normal(*shape)
    check(model, {"x": x}, {"x": x.ravel().tolist()}, expected=[expected(x)])


@pytest.mark.parametrize(("first", "second", "axis"), [([4], [1], 0), ([3, 1], [3, 4], 1)])
def test_concat_joins_parts_of_different_sizes(first, second, axis):
    text = (
        f"g (float{first} a, float{second} b) => (float[5] y) {{ y = Concat<axis = {axis}>(a, b) }}"
    )
    feeds = {"a": normal(*first), "b": normal(*second)}
    check(parse(text, 13), feeds, expected=lambda a, b: [np.concatenate([a, b], axis)])
