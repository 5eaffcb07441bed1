"""ONNX's standard backend interface."""

import numpy as np
import pytest
from harness import assert_same, normal, parse
from onnx.helper import make_node

import onnxjit
from onnxjit import backend

A, B = normal(2, 3), normal(2, 3, seed=1)
MODEL = parse("g (float[n, 3] a, float[n, 3] b) => (d, s) { d = Sub(a, b) s = Add(a, b) }")


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_inputs_come_in_order_or_by_name_and_so_do_outputs(inputs):
    outputs = backend.run_model(MODEL, inputs)
    assert_same(outputs, [A - B, A + B])
    assert_same(outputs["s"], A + B)


def test_a_wrong_count_of_inputs_is_refused():
    with pytest.raises(onnxjit.InputError, match="1 inputs were given, but the model takes 2"):
        backend.prepare(MODEL).run(A)


def test_options_reach_the_session():
    assert backend.prepare(MODEL, optimize="none").session.optimize == "none"
    with pytest.raises(onnxjit.OptionError, match="pass options to prepare"):
        backend.prepare(MODEL).run([A, B], optimize="none")


def test_only_the_cpu_is_a_device():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:1")
    assert not backend.is_compatible(MODEL, "CUDA")
    with pytest.raises(onnxjit.OptionError, match="device is 'CUDA'"):
        backend.prepare(MODEL, "CUDA")


def test_a_model_is_compatible_if_all_its_operators_are_known():
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parse("g (float[3] x) => (y) { y = Frobnicate(x) }"))


def test_a_node_runs_without_its_omitted_inputs():
    node = make_node("Clip", ["x", "", "high"], ["y"])
    assert_same(backend.run_node(node, [A, np.float32(0.25)]), [np.minimum(A, 0.25)])


@pytest.mark.parametrize(("options", "axes"), [({}, 2), ({"opset_version": 11}, (1, 2))])
def test_a_node_has_the_meaning_of_its_opset(options, axes):
    x = normal(2, 3, 4)
    actual = backend.run_node(make_node("Softmax", ["x"], ["y"]), x, **options)
    assert_same(actual, [np.exp(x) / np.exp(x).sum(axes, keepdims=True)])


def test_a_node_may_take_a_sequence():
    node = make_node("ConcatFromSequence", ["parts"], ["y"], axis=0)
    assert_same(backend.run_node(node, [[A, B[:1]]]), [np.concatenate([A, B[:1]])])
