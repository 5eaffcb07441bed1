"""Sizes and numbers near the ends of int64 give the right answer or an error, and never wrap."""

import numpy as np
import pytest
from harness import LEVELS, check, normal, one_node, parse

import onnxjit
from onnxjit.errors import RunError

END = 2**63 - 1


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("stored", [False, True], ids=["fed", "stored"])
@pytest.mark.parametrize(
    ("node", "shape", "sizes"),
    [
        ("Reshape(x, s)", (0, 4), [2**32, 2**32]),
        ("Reshape(x, s)", (2, 4), [2**59 + 1, 2**59 - 1, 2**59 - 1, 2**59 + 1, 8]),
        ("Expand(x, s)", (1, 1), [2**32, 2**32]),
        ("Expand(x, s)", (1, 1), [0, 2**62]),
        ("Expand(x, s)", (1, 1), [2**40, 2**16]),
        ("ConstantOfShape(s)", (1, 1), [2**32, 2**32]),
        ("Tile(x, s)", (1, 16), [1, 2**60]),
        ("Pad(x, s)", (2, 4), [END, 0, END, 0]),
        ('Pad<mode = "reflect">(x, s)', (2, 4), [END, 0, END, 0]),
        ("Pad(x, s)", (2, 4), [0, -(2**62), 0, 2**62 + 1]),
        ("Resize(x, , , s)", (2, 4), [2**32, 2**32]),
        ("CenterCropPad(x, s)", (2, 4), [0, END]),
        ("Pad(x, s)", (2, 4), [2**32 - 2, 2**32 - 4, 0, 0]),
    ],
)
def test_absurd_sizes_are_refused(node, shape, sizes, stored, level):
    fed = {} if stored else {"s": np.array(sizes)}
    model = parse(
        f"""g (float[a, b] x {"" if stored else f", int64[{len(sizes)}] s"}) => (float[n] y) {{
            big = {node}
            y = Reshape(big, flat)
        }}""",
        flat=[-1],
        **({"s": sizes} if stored else {}),
    )
    with pytest.raises(RunError, match=r"(?s)memory.*To fix:"):
        onnxjit.load(model, optimize=level).run({"x": normal(*shape), **fed})


@pytest.mark.parametrize("node", ["Flatten<axis = 0>(big)", "Reshape(big, flat)"])
def test_input_sizes_whose_product_wraps_to_0_are_refused(node):
    model = parse(
        f"""g (float[n] x) => (y) {{
            n = Shape(x) sizes = Concat<axis = 0>(n, n, n, n) big = Expand(x, sizes) y = {node}
        }}""",
        flat=[1, -1],
    )
    session = onnxjit.load(model)
    with pytest.raises(RunError, match=r"\[65536, 65536, 65536, 65536\].*more elements"):
        session(normal(2**16))
    assert session(normal(2)).shape == (1, 16)


def test_a_split_into_more_parts_than_it_has_outputs_is_refused():
    model, _ = one_node("Split", {"x": normal(7)}, outputs=3, num_outputs=2**40)
    with pytest.raises(onnxjit.ModelError, match="num_outputs is 1099511627776, but it has 3"):
        onnxjit.load(model)


def test_n_grams_may_skip_any_distance_but_must_lie_in_their_pool():
    sizes = {"min_gram_length": 2, "max_gram_length": 2, "max_skip_count": END}
    options = {"mode": "TF", "pool_int64s": [1, 2], "ngram_indexes": [0], **sizes}
    model, feeds = one_node("TfIdfVectorizer", {"x": [1, 1, 0, 2]}, ngram_counts=[0, 0], **options)
    check(model, feeds, expected=[np.float32([2])])
    model, _ = one_node("TfIdfVectorizer", feeds, ngram_counts=[0, END], **options)
    with pytest.raises(onnxjit.ModelError, match="but the pool has 2"):
        onnxjit.load(model)


def test_range_is_exact_for_every_int64():
    cases = [
        (1, 9, 2),
        (2**62, 2**62 + 5, 2),
        (-END - 1, END, 2**62),
        (END, -END - 1, -END - 1),
        (END, 0, 1),
    ]
    feeds = [dict(zip("abc", map(np.array, case))) for case in cases]
    model, _ = one_node("Range", feeds[0])
    check(model, *feeds, expected=lambda a, b, c: [np.array(range(a, b, c), np.int64)])


def test_a_size_too_large_for_int32_wraps_when_cast():
    model = parse(
        """g (float[n] x) => (int64[1] y) {
            length = Shape(x)
            scaled = Mul(length, factor)
            narrow = Cast<to = 6>(scaled)
            y = Cast<to = 7>(narrow)
        }""",
        factor=[2**30],
    )
    for length, wrapped in ((1, 2**30), (3, -(2**30))):
        check(model, {"x": normal(length)}, expected=[np.array([wrapped])], levels=LEVELS)


@pytest.mark.parametrize("stored", [(), ("k",)])
@pytest.mark.parametrize("k", [END, -END - 1])
def test_a_diagonal_may_be_any_distance_away(k, stored):
    model, feeds = one_node("Trilu", {"x": normal(3, 4), "k": k}, constant=stored)
    check(model, feeds, expected=[feeds["x"] * (k < 0)])


@pytest.mark.parametrize("stored", [(), ("depth",)])
def test_an_absurd_depth_is_refused_even_for_no_indices(stored):
    inputs = {"x": np.zeros(0, np.int64), "depth": END, "values": normal(2)}
    model, feeds = one_node("OneHot", inputs, constant=stored)
    with pytest.raises(RunError, match="more elements"):
        onnxjit.load(model).run(feeds)
