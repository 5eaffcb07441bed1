"""Ctrl-C ends any run, and the session then works as before."""

import sys
import threading
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from harness import assert_same, normal, oracle, parse
from inspection import whole
from test_runtime import POSIX, in_a_process

import onnxjit
from onnxjit.api import pipeline
from onnxjit.cpu import polling
from onnxjit.runtime import image
from onnxjit.runtime.service import Service


@POSIX
def test_ctrl_c_stops_an_endless_loop_of_short_or_long_trips():
    printed = in_a_process('''
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        session = onnxjit.load(parse("""g (int64 limit, float[n] x) => (float[] y) {
            y = Loop(limit, , x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
                d = Identity(c) t = Neg(s)
            }>
        }"""))
        for size in (3, 5_000_000):
            x = np.ones(size, np.float32)
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                session(np.array(2**62), x)
            except KeyboardInterrupt:
                print(session(np.array(3), x)[0])
    ''')
    assert printed == ["-1.0"] * 2


@POSIX
def test_ctrl_c_stops_one_kernel_that_would_take_an_hour():
    printed = in_a_process('''
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = parse("""g (float[n, 1] a, float[m] b) => (y) {
            d = Sub(a, b) t = Tanh(d) y = ReduceSum(t, last)
        }""", last=[1])
        for threads in (1, 2):
            session, small = onnxjit.load(model, threads=threads), (whole(9, 1), whole(40))
            before, large = session(*small), np.ones((20_000_000, 1), np.float32)
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                session(large, large[:200_000, 0])
            except KeyboardInterrupt:
                print((session(*small) == before).all())
    ''')
    assert printed == ["True"] * 2


@POSIX
def test_ctrl_c_stops_sums_that_would_take_a_day_each_on_whichever_thread_has_them():
    printed = in_a_process("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        text = "g (float[k, n, 1] a, float[m] b) => (y) { d = Sub(a, b) y = ReduceSum(d, axes) }"
        session, side = onnxjit.load(parse(text, axes=[1, 2]), threads=2), np.ones(10**7, "f")
        for sums in (1, 2):
            threading.Timer(0.7, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                session(np.ones((sums, 10**7, 1), "f"), side)
            except KeyboardInterrupt:
                print(*session(np.ones((2, 3, 1), "f"), np.zeros(5, "f")).flat)
    """)
    assert printed == ["15.0"] * 4


PIECES = {
    "a sum": "y = ReduceSum(x)",
    "a dot product": "f = Reshape(x, flat) y = MatMul(f, f)",
    "a fold down columns": "y = ReduceMax(x, first)",
    "a row": "f = Reshape(x, flat) y = Softmax(f)",
    "a scan": "f = Reshape(x, flat) y = CumSum(f, zero)",
    "a sort": "f = Reshape(x, flat) k = Shape(f) v, y = TopK(f, k)",
    "a scatter": 'i = Cast<to = 7>(x) y = ScatterElements<reduction = "add">(x, i, x)',
    "a product": "t = Transpose(x) y = MatMul(t, x)",
    "attention": "t = Transpose(x) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, x)",
    "a size from data": "b = Greater(x, half) j = NonZero(b) f = Cast<to = 1>(j) y = ReduceMax(f)",
}


def with_piece(name, rows="n"):
    constants = {"flat": [-1], "first": [0], "zero": 0, "half": np.float32(0.5), "q": normal(6, 8)}
    return parse(f"g (float[{rows}, 8] x) => (y) {{ {PIECES[name]} }}", **constants)


@pytest.fixture
def compiles(monkeypatch):
    """Makes a few thousand operations a long piece, and every look at the clock a visit."""
    monkeypatch.setenv("ONNXJIT_CACHE", "off")
    monkeypatch.setattr(polling, "_LONGEST_PIECE", 10_000)
    monkeypatch.setattr(polling, "_TRIPS_PER_LOOK", 8)
    monkeypatch.setattr(polling, "_PERIOD", 1)
    with mock.patch.object(pipeline, "build", wraps=pipeline.build) as build:
        yield build


def visits(session, x, interrupt=None):
    """How often a run lets Python handle signals. The visit numbered `interrupt` finds Ctrl-C."""
    call, made = Service.__call__, 0

    def visit(service, request, *rest):
        nonlocal made
        made += request == image.POLL
        if made == interrupt:
            raise KeyboardInterrupt
        call(service, request, *rest)

    with mock.patch.object(Service, "__call__", visit):
        session(x)
    return made


@pytest.mark.parametrize("name", PIECES)
def test_a_long_piece_can_be_stopped_midway_and_a_short_one_pays_nothing(compiles, name):
    session = onnxjit.load(model := with_piece(name), threads=1)
    short, long = whole(3, 8).clip(-2, 2), whole(20_000, 8)
    assert (visits(session, short), compiles.call_count) == (0, 1)
    most = visits(session, long)
    assert most > 10
    for interrupt in (1, most // 2, most):
        with pytest.raises(KeyboardInterrupt):
            visits(session, long, interrupt)
        assert_same(session(long), oracle(model, {"x": long})[0], atol=1e-4)
    assert (visits(session, short), compiles.call_count) == (0, 2)


def test_a_piece_that_is_known_to_be_long_needs_no_second_compile(compiles):
    assert visits(onnxjit.load(with_piece("a sum", 20_000), threads=1), whole(20_000, 8)) > 10
    assert compiles.call_count == 1


def interrupted(line, action):
    """Runs `action` with Ctrl-C before this line of our code. False if it has fewer lines."""
    package, lines = str(Path(onnxjit.__file__).parent), count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(package) else None

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(usual)
    return False


def test_ctrl_c_at_any_line_of_a_run_leaves_the_session_sound():
    text = """g (string[n] s, float[m] x) => (t, y) {
        t = StringConcat(s, s) c = CumSum(x, zero) y = Neg(c)
    }"""
    model = parse(text, opset=20, zero=0)
    session, x = onnxjit.load(model, threads=1), np.ones(20_000, np.float32)
    first, second = np.array(["a", "b"], object), np.array(["c", "a"], object)
    session(first, x)
    arena = session.memory.arena
    for line in count():
        # Each attempt starts with no memory, and so goes through the same lines.
        session._direct.runner.charge_to(session._budget)
        if not interrupted(line, partial(session, first, x)):
            break
        assert_same(session(second, x), [second + second, -x.cumsum()])
        assert session.memory.arena == arena
    assert line > 50


def test_ctrl_c_as_a_load_starts_its_threads_is_not_turned_into_another_error():
    interrupt = mock.patch.object(threading.Thread, "start", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        onnxjit.load(with_piece("a sum"), threads=2)
