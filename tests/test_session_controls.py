"""Fixed shapes, foreign arrays, pickling, cancelling and the memory limit."""

import array
import asyncio
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from harness import assert_same, normal, oracle, parse

import onnxjit
from onnxjit.api.feeds import prepare

ADD = parse("g (float[n, m] a, float[n, 2] b) => (float[n, m] y) { y = Add(a, b) }")
FEEDS = {"a": normal(3, 2), "b": normal(3, 2, seed=1)}
SUM = FEEDS["a"] + FEEDS["b"]


@pytest.mark.parametrize("optimize", ["none", "all"])
@pytest.mark.parametrize("shapes", [{"a": [3, None]}, {"b": (3, 2)}, {"n": 3}])
def test_input_shapes_fix_a_dimension_wherever_it_is_named(shapes, optimize):
    session = onnxjit.load(ADD, optimize=optimize, input_shapes=shapes)
    declared = [value.shape for value in session.inputs + session.outputs]
    assert declared == [(3, "m"), (3, 2), (3, "m")]
    assert_same(session.run(FEEDS)["y"], SUM)
    for name in FEEDS:
        with pytest.raises(onnxjit.InputError, match="static dim 0 must be 3, not 1"):
            session.run(FEEDS | {name: normal(1, 2)})


def test_input_shapes_give_a_rank_to_an_input_without_one():
    session = onnxjit.load(parse("g (float[] x) => (y) { y = Neg(x) }"), input_shapes={"x": [2]})
    assert session([1, 2]).tolist() == [-1, -2]
    with pytest.raises(onnxjit.InputError):
        session([1, 2, 3])


@pytest.mark.parametrize(
    "options",
    [
        {"input_shapes": {"c": [1, 2]}},
        {"input_shapes": {"k": 1}},
        {"input_shapes": {"a": [1]}},
        {"input_shapes": {"b": [1, 3]}},
        {"input_shapes": {"a": [-1, 2]}},
        {"input_shapes": {"n": 1.5}},
        {"input_shapes": {"a": [1, 2], "b": [2, 2]}},
        {"memory_limit": -1},
        {"memory_limit": 1000, "optimize": "none"},
    ],
)
def test_an_option_that_cannot_hold_is_refused(options):
    with pytest.raises(onnxjit.OptionError, match=next(iter(options))):
        onnxjit.load(ADD, **options)


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


@pytest.mark.parametrize("wrap", [OnlyDLPack, memoryview, onnxjit.OrtValue.ortvalue_from_numpy])
def test_a_foreign_array_is_read_in_place(wrap):
    session, feeds = onnxjit.load(ADD), {name: wrap(x) for name, x in FEEDS.items()}
    assert_same(session.run(feeds)["y"], SUM)
    assert np.shares_memory(prepare(session._model, feeds)["a"], FEEDS["a"])
    assert_same(session(wrap(FEEDS["a"][::-1]), FEEDS["b"]), FEEDS["a"][::-1] + FEEDS["b"])


@pytest.mark.parametrize("buffer", [b"\1\2", bytearray([1, 2]), array.array("B", [1, 2])])
def test_a_buffer_of_bytes_is_a_tensor(buffer):
    session = onnxjit.load(parse("g (uint8[n] x) => (y) { y = Add(x, x) }"))
    assert session(buffer).tolist() == [2, 4]


def test_a_pickle_keeps_the_options_and_outlives_a_change_of_folder(tmp_path, monkeypatch):
    (tmp_path / "add.onnx").write_bytes(ADD.SerializeToString())
    monkeypatch.chdir(tmp_path)
    session = onnxjit.load("add.onnx", threads=1, input_shapes={"n": 3}, memory_limit=1 << 20)
    monkeypatch.chdir(tmp_path.parent)
    copy = pickle.loads(pickle.dumps(session))
    assert (copy.threads, copy.inputs, copy.memory.limit) == (1, session.inputs, 1 << 20)
    assert_same(copy.run(FEEDS)["y"], SUM)


def test_sessions_run_in_another_process():
    plain, compatible = onnxjit.load(ADD), onnxjit.InferenceSession(ADD.SerializeToString())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(pool.submit(plain.run, FEEDS).result()["y"], SUM)
        assert_same(pool.submit(compatible.run, None, FEEDS).result(), [SUM])


STARTED, RELEASED, REACHED = threading.Event(), threading.Event(), []


@onnxjit.host_op("Gate", domain="controls", results=lambda x: (x.dtype, x.shape))
def gate(x):
    REACHED.append(x.tolist())
    STARTED.set()
    assert RELEASED.wait(60)
    return x


@pytest.fixture
def gated():
    """One kernel, between two steps that say when they are reached and wait to be let go."""
    STARTED.clear(), RELEASED.clear(), REACHED.clear()
    model = parse("g (float[n] x) => (y) { a = controls.Gate(x) b = Neg(a) y = controls.Gate(b) }")
    if all(opset.domain != "controls" for opset in model.opset_import):
        model.opset_import.add(domain="controls", version=1)
    return model


def test_terminate_ends_a_run_before_its_next_kernel(gated):
    session, options = onnxjit.InferenceSession(gated), onnxjit.RunOptions()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(session.run, None, {"x": [1]}, options)
        assert STARTED.wait(60)
        options.terminate = True
        RELEASED.set()
        with pytest.raises(onnxjit.RunError, match="terminate"):
            run.result()
    assert REACHED == [[1]]
    assert session.run(None, {"x": [2]})[0].tolist() == [-2]
    options.terminate = False
    assert session.run(None, {"x": [3]}, options)[0].tolist() == [-3]


def test_cancelling_an_awaited_run_ends_it(gated):
    session = onnxjit.load(gated)

    async def cancel():
        task = asyncio.create_task(session.run_async({"x": [1]}))
        assert await asyncio.to_thread(STARTED.wait, 60)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        RELEASED.set()

    asyncio.run(cancel())
    assert REACHED == [[1]]
    assert asyncio.run(session.run_async({"x": [2]}, ["b"]))["b"].tolist() == [-2]


def test_the_memory_limit_refuses_a_large_run_and_spares_the_next():
    model = parse(
        "g (float[n, 64] x) => (y) { a = MatMul(x, w) b = MatMul(a, a2) y = Softmax(b) }",
        w=normal(64, 512),
        a2=normal(512, 8, seed=1),
    )
    small, large = normal(4, 64) / 64, normal(8192, 64)
    free = onnxjit.load(model, threads=1, optimize="basic")
    free(large)
    assert free.memory.arena == free.memory.peak_arena >= 8192 * 512 * 4
    assert free.memory.weights >= 4 * (64 * 512 + 512 * 8)
    limited = onnxjit.load(model, threads=1, optimize="basic", memory_limit=4 << 20)
    assert_same(limited(small), free(small))
    with pytest.raises(onnxjit.RunError, match="memory_limit is 4,194,304"):
        limited(large)
    assert limited.memory.arena == 0
    assert_same(limited(small), free(small))
    assert 0 < limited.memory.arena <= limited.memory.peak_arena <= 4 << 20


def test_terminate_ends_an_endless_loop():
    model = parse("""g (float[2] x, bool going) => (y) {
        y = Loop("", going, x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Identity(c) w = Neg(v) }>
    }""")
    session, options = onnxjit.InferenceSession(model), onnxjit.RunOptions()
    assert session.run(None, {"x": [1, 2], "going": False}, options)[0].tolist() == [1, 2]
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(onnxjit.RunError, match="terminate"):
        session.run(None, {"x": [1, 2], "going": True}, options)


def test_small_values_leave_the_large_slots_to_large_ones():
    layers = " ".join(
        f"wide{i} = MatMul(x{i}, up) narrow{i} = MatMul(wide{i}, down) "
        f"turned{i} = Softmax<axis=0>(narrow{i}) x{i + 1} = Add(turned{i}, x{i})"
        for i in range(4)
    )
    up, down, x = normal(64, 512) / 8, normal(512, 64) / 20, normal(100, 64)
    model = parse(f"g (float[n, 64] x0) => (x4) {{ {layers} }}", up=up, down=down)
    session = onnxjit.load(model, threads=1, optimize="basic")
    assert_same([session(x)], oracle(model, {"x0": x}))
    assert session.memory.arena < 2 * 100 * 512 * 4


TWO = parse("g (float[n, m] x) => (y, z) { h = Neg(x) y = Add(h, h) z = Transpose(x) }")


@pytest.mark.parametrize("optimize", ["none", "all"])
@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, memoryview])
@pytest.mark.parametrize("size", [3, 300])
def test_an_output_goes_into_the_callers_buffer(optimize, wrap, size):
    session, x = onnxjit.load(TWO, optimize=optimize), normal(size, 100)
    for scale in (1, 2):
        room = np.full((size + 2, 100), 7, np.float32)
        results = session.run({"x": scale * x}, out={"y": wrap(room[1:-1])})
        assert np.shares_memory(results["y"], room)
        assert_same(room[1:-1], -2 * scale * x)
        assert_same(results["z"], scale * x.T)
        assert (room[[0, -1]] == 7).all()
    assert not np.shares_memory(session.run({"x": 3 * x})["y"], room)
    assert_same(room[1:-1], -4 * x)


def test_kernels_fill_a_large_buffer_themselves_only_if_it_fits_and_overlaps_nothing():
    session, x = onnxjit.load(TWO), normal(200, 100)
    room = np.zeros(60000, np.float32)
    room[:20000] = x.ravel()

    def filled(y, z=None):
        out = {"y": y} if z is None else {"y": y, "z": z}
        results = session.run_until(None, {"x": room[:20000].reshape(x.shape)}, None, out)
        assert_same(results, [-2 * x, x.T])
        return results[0] is y

    assert filled(room[20000:40000].reshape(x.shape))
    assert not filled(room[19999:39999].reshape(x.shape))
    assert not filled(room[20000:40000].reshape(x.shape), room[39999:59999].reshape(100, 200))
    assert not filled(room[20000:40000].reshape(100, 200))
    assert not filled(room[20000:40000].reshape(100, 200).T)
    assert not filled(room[20000:40000].reshape(x.shape).view(np.int32))
    assert not filled(np.broadcast_to(room[20000:40000].reshape(x.shape), x.shape))


def test_a_binding_fills_a_large_buffer():
    session, x = onnxjit.InferenceSession(TWO), normal(200, 200)
    binding, y, both = session.io_binding(), np.empty_like(x), x.copy()
    binding.bind_cpu_input("x", both)
    for name, buffer in (("y", y), ("z", both)):
        binding.bind_ortvalue_output(name, onnxjit.OrtValue.ortvalue_from_numpy(buffer))
    session.run_with_iobinding(binding)
    assert_same([y, both], [-2 * x, x.T])


def test_a_buffer_may_be_strided_or_an_input_or_hold_an_intermediate_value():
    session, x = onnxjit.load(TWO), normal(200, 200)
    strided, inner, both = np.empty_like(x).T, np.empty_like(x), x.copy()
    session.run({"x": x}, out={"y": strided})
    session.run({"x": x}, ["h"], out={"h": inner})
    results = session.run({"x": both}, out={"z": both})
    assert_same([strided, inner, both, results["y"]], [-2 * x, -x, x.T, -2 * x])


@pytest.mark.parametrize(
    ("out", "text"),
    [
        ({"y": np.zeros((2, 3), np.float32)}, r"is float32\[2, 3\], but .* is float32\[3, 2\]"),
        ({"y": np.zeros(6, np.float32)}, r"is float32\[6\]"),
        ({"y": np.zeros((3, 2), np.int32)}, "is int32"),
        ({"y": [[0.0] * 2] * 3}, "does not share its memory"),
        ({"y": bytes(24)}, "read-only"),
        ({"h": np.zeros((3, 2), np.float32)}, "not among this run's outputs"),
        ([np.zeros((3, 2), np.float32)], "out is a list"),
    ],
)
def test_a_buffer_that_does_not_fit_is_refused_and_left_alone(out, text):
    with pytest.raises(onnxjit.InputError, match=text):
        onnxjit.load(TWO).run({"x": normal(3, 2)}, out=out)
    if isinstance(out, dict) and isinstance(out.get("y"), np.ndarray):
        assert not out["y"].any()


def test_repeated_runs_skip_the_checks_in_python_and_still_refuse_bad_feeds(monkeypatch):
    session, x = onnxjit.InferenceSession(TWO), normal(3, 2)
    session.run(["h", "y"], {"x": x})
    with monkeypatch.context() as patched:
        patched.setattr("onnxjit.api.variants.Variants.run", None)
        assert_same(session.run(["h", "y"], {"x": x}), [-x, -2 * x])
        assert_same(session.run(["z"], {"x": x}, onnxjit.RunOptions()), [x.T])
        assert_same(session.run(["z", "y"], {"x": x.tolist()}), [x.T, -2 * x])
    assert_same(session.run(["y", "h"], {"x": x}), [-2 * x, -x])
    with pytest.raises(onnxjit.InputError, match="rank"):
        session.run(["y", "h"], {"x": x[0]}, onnxjit.RunOptions())


MIXED = parse("""g (float[n] x) => (y) {
    [negate] a = Neg(x) [draw] b = Bernoulli(a) [unused] c = Abs(b) [raise] y = Exp(b)
}""")


def test_the_placement_says_what_runs_where():
    placement = onnxjit.load(MIXED).placement()
    assert sorted(placement.compiled) == ["Node 'negate' (Neg)", "Node 'raise' (Exp)"]
    assert placement.host == ("Node 'draw' (Bernoulli)",)
    assert placement.device == "cpu"
    assert "2 nodes in 1 kernel\nhost      1 node\n" in str(placement)
    interpreted = onnxjit.load(MIXED, optimize="none").placement()
    assert interpreted.compiled == ()
    assert set(interpreted.host) >= {*placement.compiled, *placement.host}


def test_a_placement_may_need_feeds():
    session = onnxjit.load(parse("g (float[] x) => (y) { [negate] y = Neg(x) }"))
    with pytest.raises(onnxjit.InputError, match="depends on its feeds"):
        session.placement()
    assert session.placement({"x": [1, 2]}).compiled == ("Node 'negate' (Neg)",)
    assert session.placement().host == ()
