"""The same client code, on onnxjit and on onnxruntime."""

import json
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import assert_same, normal, parse

import onnxjit

MODEL = parse(
    """net (float[batch, 3] x, int64[batch, ?] ids, float[3] gain)
        => (float[batch, 3] y, int64[batch, ?] negated) { y = Mul(x, gain) negated = Neg(ids) }""",
    gain=normal(3),
)
MODEL.producer_name, MODEL.domain, MODEL.model_version = "maker", "org.example", 4
MODEL.doc_string, MODEL.graph.doc_string = "Of the model.", "Of the graph."
onnx.helper.set_model_props(MODEL, {"sample_rate": "16000"})
DATA = MODEL.SerializeToString()
FEEDS = {"x": normal(2, 3), "ids": np.int64([[1], [2]])}
ENGINES = (onnxjit, onnxruntime)


@pytest.fixture(scope="module")
def sessions():
    return [engine.InferenceSession(DATA) for engine in ENGINES]


def described(values):
    return [(value.name, value.type, value.shape) for value in values]


@pytest.mark.parametrize("names", [None, [], ["negated"], ["negated", "y"], ("y",)])
def test_run_gives_a_list_in_the_order_asked_for(sessions, names):
    ours, theirs = (session.run(names, FEEDS) for session in sessions)
    assert type(ours) is list
    assert_same(ours, theirs)
    assert all(result.flags.writeable for result in ours)


@pytest.mark.parametrize(
    "changes",
    [
        {"x": [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], "ids": [[1], [2]]},
        {"x": normal(3, 2).T},
        {"x": normal(0, 3), "ids": np.zeros((0, 4), np.int64)},
        {"x": normal(5, 3)},
        {"gain": normal(3, seed=1)},
    ],
    ids=["lists", "strided", "empty", "one name with two sizes", "overridden initializer"],
)
def test_feeds_that_onnxruntime_takes_give_its_results(sessions, changes):
    assert_same(*(session.run(None, FEEDS | changes) for session in sessions))


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        (None, FEEDS | {"extra": normal(1)}),
        (None, FEEDS | {"x": normal(2, 3, 1)}),
        (None, FEEDS | {"x": normal(2, 4)}),
        (None, FEEDS | {"ids": normal(2, 1)}),
        (["absent"], FEEDS),
    ],
)
def test_an_invalid_argument_is_an_input_error(sessions, names, feeds):
    invalid = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument
    for session, error in zip(sessions, (onnxjit.InputError, invalid)):
        with pytest.raises(error):
            session.run(names, feeds)


def test_a_missing_input_is_a_value_error(sessions):
    for session in sessions:
        with pytest.raises(ValueError, match="ids"):
            session.run(None, {"x": FEEDS["x"]})


@pytest.mark.parametrize("getter", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_values_are_described_alike(sessions, getter):
    ours, theirs = (described(getattr(session, getter)()) for session in sessions)
    assert ours == theirs != []


@pytest.mark.parametrize(
    "declared",
    ["double", "float16[-1, 2]", "bool[]", "string[n]", "seq(int32[n])", "optional(float[2])"],
)
def test_every_kind_of_input_is_described_alike(declared):
    data = parse(f"g ({declared} x) => (y) {{ y = Identity(x) }}").SerializeToString()
    ours, theirs = (described(engine.InferenceSession(data).get_inputs()) for engine in ENGINES)
    assert ours == theirs


def test_metadata_is_alike(sessions):
    ours, theirs = (session.get_modelmeta() for session in sessions)
    for field in (name for name in dir(theirs) if not name.startswith("_")):
        assert getattr(ours, field) == getattr(theirs, field)


def test_the_optimisation_levels_are_numbered_alike():
    theirs = onnxruntime.GraphOptimizationLevel.__members__
    assert {level.name: level.value for level in onnxjit.GraphOptimizationLevel} == {
        name: int(level) for name, level in theirs.items()
    }


@pytest.mark.parametrize("level", onnxjit.GraphOptimizationLevel.__members__)
def test_a_subclass_opens_a_path_with_options_and_odd_keywords(tmp_path, level):
    (path := tmp_path / "model.onnx").write_bytes(DATA)

    def client(engine):
        class Model(engine.InferenceSession):
            pass

        options = engine.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = getattr(engine.GraphOptimizationLevel, level)
        model = Model(path, sess_options=options, providers=["CPUExecutionProvider"], odd=True)
        assert model.get_session_options().intra_op_num_threads == 1
        return model.run(output_names=None, input_feed=FEEDS)

    assert_same(*map(client, ENGINES))


@pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.__name__)
def test_a_missing_provider_warns_and_the_next_serves(engine):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = engine.InferenceSession(DATA, providers=providers)
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert "CPUExecutionProvider" in engine.get_available_providers()


on_both = pytest.mark.parametrize("engine", ENGINES, ids=lambda engine: engine.__name__)
GAIN = onnx.numpy_helper.to_array(MODEL.graph.initializer[0])


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_fields_and_defaults(kind):
    ours, theirs = (getattr(engine, kind)() for engine in ENGINES)
    for name in (name for name in dir(theirs) if not name.startswith("_")):
        if not callable(default := getattr(theirs, name)):
            assert getattr(ours, name) == getattr(default, "value", default), name


@on_both
def test_configuration_entries_are_kept(engine):
    options, run = engine.SessionOptions(), engine.RunOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run.add_run_config_entry("disable_synchronize_execution_providers", "1")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert run.get_run_config_entry("disable_synchronize_execution_providers") == "1"
    with pytest.raises(RuntimeError, match="absent"):
        run.get_run_config_entry("absent")


def test_options_that_cannot_be_served_say_so():
    options = onnxjit.SessionOptions()
    with pytest.warns(UserWarning, match="set_denormal_as_zero"):
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.optimized_model_filepath = "optimized.onnx"
    with pytest.raises(onnxjit.OptionError, match="optimized_model_filepath"):
        onnxjit.InferenceSession(DATA, options)


@on_both
def test_a_free_dimension_is_overridden(engine):
    options = engine.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_name("absent", 5)
    session = engine.InferenceSession(DATA, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
    assert_same(session.run(["y"], FEEDS), [FEEDS["x"] * GAIN])
    with pytest.raises(engine.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, FEEDS | {"x": normal(4, 3)})


@on_both
def test_loading_errors_are_told_apart(engine, tmp_path):
    state = engine.capi.onnxruntime_pybind11_state
    with pytest.raises(state.NoSuchFile):
        engine.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(state.InvalidProtobuf):
        engine.InferenceSession(DATA[:-3])


@on_both
def test_values_share_memory_and_can_be_fed(engine):
    x = FEEDS["x"].copy()
    for value in engine.OrtValue.ortvalue_from_numpy(x), engine.OrtValue.from_dlpack(x):
        facts = value.shape(), value.data_type(), value.element_type(), value.data_ptr()
        assert facts == ([2, 3], "tensor(float)", 1, x.ctypes.data)
        assert_same(engine.InferenceSession(DATA).run(["y"], FEEDS | {"x": value}), [x * GAIN])


@on_both
def test_a_binding_reads_and_fills_the_callers_buffers(engine):
    session, x, y = engine.InferenceSession(DATA), FEEDS["x"].copy(), np.zeros((2, 3), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("ids", FEEDS["ids"])
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    binding.bind_output("negated")
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_same(y, x * GAIN)
        assert_same(binding.copy_outputs_to_cpu(), [-FEEDS["ids"], y])
    empty = engine.OrtValue.ortvalue_from_numpy(np.zeros((0, 3), np.float32))
    binding.bind_ortvalue_input("x", empty)
    with pytest.raises(RuntimeError, match="'y'"):
        session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert [value.shape() for value in binding.get_outputs()] == [[0, 3]]


@on_both
def test_terminate_refuses_a_run(engine):
    options = engine.RunOptions()
    options.terminate = True
    with pytest.raises(engine.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        engine.InferenceSession(DATA).run(None, FEEDS, options)


def test_run_async_reports_results_and_errors():
    session, options, calls = onnxjit.InferenceSession(DATA), onnxjit.RunOptions(), queue.Queue()
    session.run_async(["y"], FEEDS, lambda *call: calls.put(call), 7)
    results, *rest = calls.get(timeout=60)
    assert_same(results, [FEEDS["x"] * GAIN])
    assert rest == [7, ""]
    options.terminate = True
    session.run_async(["y"], FEEDS, lambda *call: calls.put(call), 8, options)
    results, data, problem = calls.get(timeout=60)
    assert (results, data, "terminate" in problem) == ([], 8, True)


@on_both
def test_profiling_writes_an_event_for_each_run(engine, tmp_path):
    options = engine.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = engine.InferenceSession(DATA, options)
    session.run(None, FEEDS), session.run(None, FEEDS, engine.RunOptions())
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events].count("model_run") == 2
    assert engine.InferenceSession(DATA).end_profiling() == ""


def test_private_attributes_that_libraries_read_are_alike(sessions):
    for name in "_model_path", "_providers", "_provider_options":
        assert getattr(sessions[0], name) == getattr(sessions[1], name)


@pytest.mark.parametrize("linger", [0, 0.05])
def test_callbacks_may_wait_for_each_other_and_none_is_lost(monkeypatch, linger):
    monkeypatch.setattr("onnxjit.api.compat.callers._LINGER_SECONDS", linger)
    session = onnxjit.InferenceSession(parse("g (float[n] x) => (y) { y = Neg(x) }"))
    together, answers = threading.Barrier(4, timeout=60), queue.SimpleQueue()

    def callback(results, number, error):
        together.wait()
        answers.put((number, results[0].item(), error))

    for start in range(0, 200, 4):
        for number in range(start, start + 4):
            session.run_async(None, {"x": [number]}, callback, number)
        found = sorted(answers.get(timeout=60) for _ in range(4))
        assert found == [(number, -number, "") for number in range(start, start + 4)]
