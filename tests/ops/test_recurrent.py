"""RNN, GRU and LSTM."""

import numpy as np
import pytest
from harness import check, normal, one_node, oracle

import onnxjit
from onnxjit.errors import RunError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, FEATURES = 5, 3


def layer_inputs(kind, steps=4, batch=3, directions=1, lengths=None):
    rows = GATES[kind] * HIDDEN
    inputs = {
        "x": normal(steps, batch, FEATURES),
        "w": normal(directions, rows, FEATURES) / 2,
        "r": normal(directions, rows, HIDDEN) / 2,
        "b": normal(directions, 2 * rows) / 2,
        "lengths": None if lengths is None else np.int32(lengths),
        "h": normal(directions, batch, HIDDEN, seed=1),
    }
    if kind == "LSTM":
        inputs |= {"c": normal(directions, batch, HIDDEN), "p": normal(directions, 3 * HIDDEN)}
    return inputs


def layer(kind, inputs, constant=("w", "r", "b", "p"), **attributes):
    outputs = 3 if kind == "LSTM" else 2
    return one_node(
        kind, inputs, outputs=outputs, constant=constant, hidden_size=HIDDEN, **attributes
    )


@pytest.mark.parametrize("kind", GATES)
def test_both_directions_stop_at_each_sequences_length(kind):
    sizes = [(4, 3, 2, [4, 1, 2]), (1, 1, 2, [1]), (6, 3, 2, [3, 0, 5])]
    built = [layer(kind, layer_inputs(kind, *size), direction="bidirectional") for size in sizes]
    check(built[0][0], *(feeds for _, feeds in built))


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"clip": 0.4, "direction": "reverse", "opset": 7}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.3], "activation_beta": [0.1]}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.5}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.2]}),
        ("LSTM", {"clip": 0.5, "input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "ScaledTanh"],
                "activation_alpha": [0.3, 1.5],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
)
def test_attributes(kind, attributes):
    check(*layer(kind, layer_inputs(kind), **attributes))


def test_each_direction_has_its_own_activations():
    names = ["Sigmoid", "LeakyRelu", "HardSigmoid", "LeakyRelu"]
    attributes = {"activation_alpha": [0.2, 0.3, 0.9], "activation_beta": [0.4]}
    inputs = layer_inputs("GRU", directions=2)
    check(*layer("GRU", inputs, direction="bidirectional", activations=names, **attributes))


@pytest.mark.parametrize("kind", GATES)
def test_weights_may_be_fed_and_the_rest_left_out(kind):
    check(*layer(kind, dict(list(layer_inputs(kind).items())[:3]), constant=()))


def test_a_single_step_of_fixed_size():
    check(*layer("LSTM", layer_inputs("LSTM", steps=1), constant=["x"]))


def test_batch_first_layout():
    inputs = layer_inputs("LSTM", directions=2, lengths=[2, 4, 3])
    y, *states = oracle(*layer("LSTM", inputs, direction="bidirectional"))
    inputs |= {name: inputs[name].swapaxes(0, 1) for name in "xhc"}
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    check(*layer("LSTM", inputs, direction="bidirectional", layout=1), expected=expected)


def test_no_steps_leave_the_state_as_it_was():
    inputs = layer_inputs("GRU", steps=0)
    check(*layer("GRU", inputs), expected=[np.zeros((0, 1, 3, HIDDEN), np.float32), inputs["h"]])


def test_float16_keeps_its_state_in_float32():
    given = {n: x.astype(np.float16) for n, x in layer_inputs("GRU").items() if x is not None}
    half = layer_inputs("GRU") | given
    wide = half | {name: x.astype(np.float32) for name, x in given.items()}
    expected = [y.astype(np.float16) for y in oracle(*layer("GRU", wide))]
    check(*layer("GRU", half), expected=expected, rtol=1e-3)


def test_a_length_beyond_the_input_is_an_error():
    model, feeds = layer("RNN", layer_inputs("RNN", lengths=[4, 5, 1]))
    with pytest.raises(RunError, match="outside 0 to 4"):
        onnxjit.load(model).run(feeds)
