"""A program that runs for months: threads that load and run at once, idle workers, and memory."""

import os
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same, normal, parse
from test_runtime import POSIX, in_a_process

import onnxjit

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def rounding_layers():
    text = """g (float[n, 96] x) => (y, total) {
        a = MatMul(x, w) s = Softmax(a) y = MatMul(s, w) total = ReduceSum(y)
    }"""
    return parse(text, w=normal(96, 96))


def test_sessions_in_many_threads_repeat_their_lone_results_bit_for_bit():
    sessions = [onnxjit.load(rounding_layers(), threads=threads) for threads in (2, 2, 3)]
    jobs = [(session, normal(rows, 96)) for session in sessions for rows in (1, 130, 900)]
    alone = [session(x) for session, x in jobs]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda job: job[0](job[1]), jobs * 12))
    assert_same(together, alone * 12, rtol=0, atol=0)
    assert_same(alone[:3], alone[3:6], rtol=0, atol=0)


def test_threads_that_compile_at_once_share_their_sizes():
    def transposed(width):
        model = parse(f"g (float[n, {width}, m] x) => (y) {{ t = Transpose(x) y = Flatten(t) }}")
        x = normal(3, width, 4)
        assert_same(onnxjit.load(model, threads=1)(x), x.T.reshape(4, -1))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(transposed, np.repeat([37, 41, 43, 47], 4).tolist()))
    finally:
        sys.setswitchinterval(interval)


@POSIX
def test_a_child_forked_while_another_thread_compiles_can_use_the_session():
    statuses = in_a_process("""
        import os, signal, threading, time
        began = threading.Event()

        @onnxjit.op("Slow", domain="example")
        def slow(x):
            began.set()
            time.sleep(0.3)
            return -x

        model = parse("g (float[] x) => (y) { y = example.Slow(x) }", domains={"example": 1})
        session = onnxjit.load(model)
        threading.Thread(target=session, args=[whole(3)]).start()
        began.wait()
        if not os.fork():
            signal.alarm(100)
            os._exit(int((session(whole(2, 2)) != -whole(2, 2)).any()))
        print(os.wait()[1])
    """)
    assert statuses == ["0"]


def other_threads():
    """The state and the nanoseconds of processor time of each thread but the first."""
    tasks = (task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid()))
    return {
        task.name: (
            (task / "stat").read_text().rpartition(")")[2].split()[0],
            int((task / "schedstat").read_text().split()[0]),
        )
        for task in tasks
    }


@LINUX
def test_idle_workers_fall_asleep_and_wake_for_the_next_run():
    before = other_threads()
    session, x = onnxjit.load(rounding_layers(), threads=7), normal(2000, 96)
    for _ in range(2):
        assert_same(session(x)[0][:1], session(x[:1])[0])
        while True:
            workers = {name: state for name, state in other_threads().items() if name not in before}
            time.sleep(0.02)
            if workers.items() <= other_threads().items():
                break
        assert [state for state, _ in workers.values()] == ["S"] * 6


def resident_kilobytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024


@LINUX
def test_memory_is_flat_over_runs_of_changing_shapes_and_over_loads(tmp_path):
    growths = in_a_process(f"""
        import gc, os
        from test_long_lived import resident_kilobytes
        os.environ["ONNXJIT_CACHE"] = {str(tmp_path / "cache")!r}
        session, x = two_layers(threads=1), whole(40, 64)
        run, load = lambda i: session(x[: i % 41]), lambda i: two_layers()
        for step, count in [(run, 100_000), (load, 300)]:
            for rounds in (count // 5, count):
                gc.collect()
                before = resident_kilobytes()
                for i in range(rounds):
                    step(i)
            gc.collect()
            print(resident_kilobytes() - before)
    """)
    assert max(map(int, growths)) < 1000


def looped(start, body, end="y = Identity(z)"):
    text = f"""g (int64 k, string[n] x, float[m] v) => (y, rows) {{
        {start}
        z, rows = Loop(k, , first) <body = b (int64 i, bool c, s) => (c, t, row) {{
            row = Cast<to = 8>(i) {body}
        }}>
        {end}
    }}"""
    return parse(text, opset=20, zero=0, two=2)


JOINED = "y = ConcatFromSequence<axis = 0>(z)"
NESTED = """t = Loop(two, , s) <body = inner (int64 j, bool d, p) => (d, q) {
    w = StringConcat(p, row) q = StringConcat(w, x)
}>"""
LITTERING = {
    "a text that grows": looped("first = Identity(x)", "t = StringConcat(s, x)"),
    "a text in nested loops": looped("first = Identity(x)", NESTED),
    "a list that grows in front": looped(
        "first = SequenceEmpty()", "t = SequenceInsert(s, v, zero)", JOINED
    ),
    "a queue": looped(
        "first = SplitToSequence(v)", "u = SequenceInsert(s, v) t = SequenceErase(u, zero)", JOINED
    ),
}


@pytest.mark.parametrize("name", LITTERING)
def test_a_loop_keeps_only_the_strings_and_sequences_that_it_still_needs(name):
    session, reference = (onnxjit.load(LITTERING[name], optimize=x) for x in ("all", "none"))
    x, v = np.array(["abcdefghijklmnop", "é"], object), normal(1)
    for trips in (1, 2, 3, 40):
        assert_same(session(trips, x, v), reference(trips, x, v))
    tracemalloc.start()
    try:
        _, rows = session(1500, x, normal(600) if name == "a queue" else v)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows.tolist() == list(map(str, range(1500)))
    assert peak < 6_000_000
