"""The same client code, on onnxjit and on onnxruntime."""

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
