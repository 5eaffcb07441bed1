"""Shape operators on symbolic sizes."""

import numpy as np
from harness import check, normal, parse
from tables import Fixed, ints, node, table

from onnxjit.errors import ModelError, RunError

X = normal(2, 3, 4)
SIZES = [normal(1, 1, 2)], [normal(3, 0, 2)], [normal(5, 7, 6)]
END = np.iinfo(np.int64).max


@table(
    "case",
    {
        "shape range": node("Shape", X, start=-2, end=9),
        "size": node("Size", X),
        "reshape copying a size": node("Reshape", X, Fixed([0, -1, 2])),
        "flatten at the end": node("Flatten", X, axis=3),
        "flatten from the back": node("Flatten", X, axis=-1),
        "unsqueeze from the back": node("Unsqueeze", X, Fixed([-1, 1])),
        "squeeze whichever sizes are 1": node("Squeeze", X),
        "expand by ones": node("Expand", X, Fixed([2, 1, 1, 1])),
        "split in half": node("Split", X, axis=-1, outputs=2, opset=11),
        "slice by attributes": node(
            "Slice", X, starts=[1, -3], ends=[END, -1], axes=[0, 2], opset=9
        ),
        "slice backwards": node("Slice", X, Fixed([-1]), Fixed([-END]), Fixed([1]), Fixed([-2])),
    },
)
def test_one_session_serves_all_sizes(case):
    case.check(*SIZES)


def test_a_fed_shape_may_change_between_runs():
    node("Reshape", X, ints(4, -1)).check([X, ints(0, 12)], [X, ints(-1, 8)], [X, ints(2, 2, 6)])


def test_allowzero_makes_an_empty_axis():
    node("Reshape", normal(3, 0), ints(0, 5), allowzero=1).check()


def test_a_fed_size_may_stand_beside_a_size_that_is_always_zero():
    text = """g (float[0, 6] x, int64[1] n) => (y) {
        s = Concat<axis = 0>(zero, n) y = Reshape<allowzero = 1>(x, s)
    }"""
    check(parse(text, zero=[0]), {"x": normal(0, 6), "n": ints(5)})


def test_fed_slice_bounds_are_clamped():
    x = normal(9)
    bounds = [(-99, 99, 4), (7, 2, -2), (2, 7, -1), (END, -END, -END), (4, 4, 1)]
    later = [[x, ints(start), ints(end), ints(step)] for start, end, step in bounds]
    case = node("Slice", x, ints(1), ints(5), Fixed([0]), ints(1))
    case.check(*later, expected=lambda x0, x1, x2, x4: [x0[x1[0] : x2[0] : x4[0]]])


def test_split_gives_the_last_part_what_is_left():
    node("Split", normal(7), num_outputs=3, outputs=3).check([normal(9)])


def test_concat_takes_empty_parts():
    node("Concat", normal(2, 0), normal(2, 3), axis=-1).check([normal(1, 4), normal(1, 0)])


@table(
    "case, error, message",
    {
        "reshape": (node("Reshape", X, Fixed([5, -1])), RunError, r"\[2, 3, 4\] to \[5, -1\]"),
        "two unknown sizes": (node("Reshape", X, ints(-1, -1)), RunError, "cannot reshape"),
        "squeeze": (node("Squeeze", X, Fixed([1])), RunError, "cannot squeeze axis 1"),
        "expand": (node("Expand", X, Fixed([5])), RunError, "cannot broadcast"),
        "concat": (node("Concat", X, normal(2, 1, 4), axis=0), RunError, r"needs \[2, 3, 4\]"),
        "split": (
            node("Split", X, ints(1, 2), outputs=2),
            RunError,
            "sum to 3 but axis 0 has extent 2",
        ),
        "step": (node("Slice", X, ints(0), ints(1), None, ints(0)), RunError, "a step is 0"),
        "permutation": (node("Transpose", X, perm=[0, 0, 1]), ModelError, "repeat"),
    },
)
def test_sizes_that_do_not_fit_are_refused(case, error, message):
    case.refused(error, message)
