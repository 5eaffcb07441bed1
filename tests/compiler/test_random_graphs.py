"""A slice of the random graphs, and the guards that they run under. `long_runs.py` checks more."""

import signal
from contextlib import nullcontext

import numpy as np
import pytest
import random_graphs
from guard_pages import guarded, literal_llvm
from harness import assert_same, normal, parse
from rounding import without_rounding
from test_runtime import POSIX, in_a_process

import onnxjit

pytestmark = POSIX


@pytest.mark.parametrize("seed", range(120))
def test_compiled_code_agrees_on_a_random_graph(seed):
    with literal_llvm() if seed % 2 else nullcontext():
        random_graphs.check(seed)


def test_the_guards_catch_a_step_outside_and_a_write_to_an_input():
    signals = in_a_process("""
        import ctypes, os
        from guard_pages import Guards
        for at_end, offset, write in [(1, 19, 0), (0, 0, 0), (1, 20, 0), (0, -1, 0), (1, 0, 1)]:
            x = Guards(at_end).read_only(np.zeros(5, np.float32))
            if not os.fork():
                address = x.ctypes.data + offset
                ctypes.memset(address, 0, 1) if write else ctypes.string_at(address, 1)
                os._exit(0)
            print(os.wait()[1] & 0x7F)
    """)
    assert list(map(int, signals)) == [0, 0, *[signal.SIGSEGV] * 3]


def test_rounding_explains_a_last_bit_but_not_a_wrong_term_or_a_nan():
    model = parse("g (float[8, 40] x) => (y) { y = MatMul(x, w) }", w=normal(40, 3))
    evaluator, feeds = onnxjit.load(model, optimize="none"), {"x": normal(8, 40)}
    expected = evaluator.run_in_order(feeds, None)
    actual = expected[0].copy()
    actual[0] += [1e-6, 1e-3, np.nan]
    (left,) = without_rounding([actual], expected, evaluator, feeds)
    assert np.argwhere(left != expected[0]).tolist() == [[0, 1], [0, 2]]


def test_a_transpose_reads_nothing_for_the_rows_that_a_short_strip_lacks():
    model = parse("g (float[16, 9] x, float[9, 1] b) => (y) { t = Transpose(x) y = Add(t, b) }")
    x, b = normal(16, 9), normal(9, 1)
    with literal_llvm(), guarded() as guards:
        assert_same(onnxjit.load(model).run(guards.feeds({"x": x, "b": b})), {"y": x.T + b})


def test_a_kernel_with_an_empty_loop_between_others_compiles():
    model = parse("""g (float[0, 8193, n] x, float[m, 1, 1, 1] b) => (y) {
        t = Transpose<perm = [2, 0, 1]>(x) y = Add(t, b)
    }""")
    assert onnxjit.load(model)(normal(0, 8193, 2), normal(3, 1, 1, 1)).shape == (3, 2, 0, 8193)
