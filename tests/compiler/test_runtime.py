"""Sessions in a real process: threads, forks, exits, memory and errors."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from harness import parse
from inspection import whole

import onnxjit
from onnxjit.errors import RunError
from onnxjit.runtime import service

W = whole(64, 64)
POSIX = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork and POSIX signals")


def two_layers(threads=3):
    text = "g (float[n, 64] x) => (float[] y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, w) }"
    return onnxjit.load(parse(text, w=W), threads=threads)


def assert_right(session, rows):
    x = whole(rows, 64)
    np.testing.assert_array_equal(session(x), np.maximum(x @ W, 0) @ W)


def in_a_process(script):
    """What a script prints, which must exit cleanly. It can use this module's names."""
    folder = Path(__file__).parent
    prelude = (
        f"import sys; sys.path += {[str(folder), str(folder.parent)]}\nfrom test_runtime import *"
    )
    command = [sys.executable, "-c", f"{prelude}\n{textwrap.dedent(script)}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_many_threads_share_one_session():
    session = two_layers()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda i: assert_right(session, i * 37 % 700), range(120)))


@POSIX
def test_a_child_forked_in_the_middle_of_a_run_can_use_the_session():
    statuses = in_a_process("""
        import os, threading
        session, x = two_layers(), whole(3000, 64)
        def keep_busy():
            while True:
                session(x)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            if not os.fork():
                assert_right(session, 900)
                os._exit(0)
            print(os.wait()[1])
            assert_right(session, 900)
    """)
    assert statuses == ["0"] * 5


def test_the_process_exits_cleanly_with_sessions_alive_and_running():
    printed = in_a_process("""
        import threading
        sessions, x = [two_layers(threads) for threads in (1, 2, 3)], whole(20_000, 64)
        def keep_busy(session):
            while True:
                session(x)
        for session in sessions:
            assert_right(session, 900)
            threading.Thread(target=keep_busy, args=[session], daemon=True).start()
        assert_right(two_layers(), 900)
        print("done")
    """)
    assert printed == ["done"]


@pytest.mark.parametrize("optimize", ["none", "basic", "all"])
def test_outputs_share_memory_with_nothing_and_inputs_are_never_written(optimize):
    model = parse(
        """g (float[n, 64] x, int64[1, 64] i, int64 trips)
            => (x, w, same, twin, flat, a, b, s, last) {
            same = Identity(x) twin = Identity(w) flat = Flatten<axis = 0>(x)
            a = Neg(x) b = Neg(x)
            s = ScatterElements(x, i, row)
            last = Loop(trips, , x) <body = l (int64 j, bool c, float[] u) => (bool d, float[] v) {
                d = Identity(c) v = Add(u, u)
            }>
        }""",
        w=W,
        row=W[:1] + 10,
    )
    session, x, earlier = onnxjit.load(model, optimize=optimize), whole(5, 64), []
    for trips in (0, 2, 0):
        results = session(x, np.zeros((1, 64), np.int64), np.array(trips))
        scattered, original = np.concatenate([W[:1] + 10, x[1:]]), whole(5, 64)
        expected = [x, W, x, W, x.reshape(1, -1), -x, -x, scattered, x * 2**trips]
        for result, truth in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, truth)
            result[...] = 77
        earlier += results
        np.testing.assert_array_equal(x, original)
    assert all((result == 77).all() for result in earlier)


def test_a_view_of_a_large_output_survives_later_runs_and_the_session():
    session = onnxjit.load(parse("g (float[n] x) => (float[] y) { y = Neg(x) }"))
    views = [session(np.full(100_000, i, np.float32))[5:9] for i in range(6)]
    del session
    assert [view[0] for view in views] == [-i for i in range(6)]


def test_read_only_strided_and_unaligned_inputs_are_read_rightly():
    session, x = two_layers(), whole(9, 64)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for same in (unaligned, np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4")):
        np.testing.assert_array_equal(session(same), np.maximum(x @ W, 0) @ W)


def test_the_arena_stops_growing_once_it_has_seen_the_largest_shape():
    session = two_layers()
    with mock.patch.object(service, "allocate", wraps=service.allocate) as allocate:
        assert_right(session, 250)
        assert allocate.called
        allocate.reset_mock()
        for rows in (1, 249, 0, 250, 193, 64):
            assert_right(session, rows)
        assert not allocate.called


def test_runs_leak_no_references():
    session, x = two_layers(), whole(4, 64)
    watched = x, x.dtype, session(x).dtype
    before = list(map(sys.getrefcount, watched))
    for _ in range(200):
        session(x)
    assert list(map(sys.getrefcount, watched)) == before


def assert_fails(session, match, *inputs):
    with pytest.raises(RunError, match=f"(?s){match}.*To fix:"):
        session(*inputs)


def test_an_index_out_of_range_leaves_the_session_usable():
    session = onnxjit.load(parse("g (int64[n] i) => (float[] y) { y = Gather(w, i) }", w=W))
    for index in (64, -65, 2**63 - 1, -(2**63)):
        assert_fails(session, "out of bounds", np.array([0, index]))
        np.testing.assert_array_equal(session(np.array([63, -64])), W[[63, 0]])


def test_sizes_that_do_not_broadcast_leave_the_session_usable():
    session = onnxjit.load(parse("g (float[n] a, float[m] b) => (float[] y) { y = Add(a, b) }"))
    for n, m in [(4, 4), (1, 5), (0, 1), (5, 1)]:
        assert_fails(session, r"broadcast \[3\] with \[4\]", whole(3), whole(4))
        np.testing.assert_array_equal(session(whole(n), whole(m)), whole(n) + whole(m))


@pytest.mark.parametrize("from_data", [True, False])
@pytest.mark.parametrize("last", ["y = Identity(c)", "y = CumSum(c, one)"])
def test_needing_too_much_memory_leaves_the_session_usable(from_data, last):
    declared = "int64[3] sizes" if from_data else "float[a, b, d, 0] sizes"
    shape = "s = Identity(sizes)" if from_data else "s = Shape<end = 3>(sizes)"
    model = parse(
        f"g ({declared}) => (float[] y) {{ {shape} c = ConstantOfShape(s) {last} }}",
        one=np.array(1),
    )
    session = onnxjit.load(model)

    def feed(*sizes):
        return np.array(sizes) if from_data else np.empty((*sizes, 0), np.float32)

    for sizes in [(2**20, 2**20, 2**15), *[(2**32, 2**32, 2**32)] * from_data]:
        assert_fails(session, "memory", feed(*sizes))
        np.testing.assert_array_equal(session(feed(2, 3, 4)), np.zeros((2, 3, 4)))
