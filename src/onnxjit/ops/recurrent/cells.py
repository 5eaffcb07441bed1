"""RNN, GRU and LSTM."""

from collections.abc import Sequence

from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import matmul
from onnxjit.ir.views import move_axis, narrow, split
from onnxjit.ops.named_activations import Activation
from onnxjit.ops.recurrent.layer import Cell, Floats, Layer, Linear
from onnxjit.ops.registry import op


def _times(weights: Tensor) -> Linear:
    transposed = move_axis(weights, 1, 2)
    return lambda x: matmul(x, transposed)


def _plus(linear: Linear, bias: Tensor | None) -> Linear:
    return linear if bias is None else lambda x: linear(x) + bias


def _summed(bias: Tensor | None) -> Tensor | None:
    """The input's and the state's biases, which lie end to end, as one."""
    if bias is None:
        return None
    own, recurrent = split(bias, -1, [bias.shape[-1] // 2] * 2)
    return own + recurrent


def _weights(
    layer: Layer, gates: int, w: Tensor, r: Tensor, b: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows = gates * layer.hidden
    inner = layer.directed(r, [rows, layer.hidden], "R")
    return layer.directed(w, [rows, w.shape[-1]], "W"), inner, layer.row(b, 2 * gates, "B")


@op("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    layer = Layer(direction, hidden_size or r.shape[-1], layout, clip)
    (activate,) = layer.activations(activations, ["Tanh"], activation_alpha, activation_beta)
    w, r, b = _weights(layer, 1, w, r, b)
    recur = _times(r)
    cell = Cell(
        _plus(_times(w), _summed(b)),
        lambda given, states: [activate(layer.clipped(recur(states[0]) + given))],
    )
    return layer.run(cell, x, lengths, initial_h)


def _gru_cell(
    layer: Layer,
    weights: tuple[Tensor, Tensor, Tensor | None],
    functions: Sequence[Activation],
    linear_before_reset: bool,
) -> Cell:
    (w, r, bias), (gate, activate), hidden = weights, functions, layer.hidden
    if linear_before_reset:
        own, recurrent = (None, None) if bias is None else split(bias, -1, [3 * hidden] * 2)
        project, recur = _plus(_times(w), own), _plus(_times(r), recurrent)
    else:
        project = _plus(_times(w), _summed(bias))
        recur, recur_after_reset = map(_times, split(r, 1, [2 * hidden, hidden]))

    def advance(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (state,), given = states, split(projected, -1, [hidden] * 3)
        fed_back = recur(state)
        update, reset = (
            gate(layer.clipped(given[i] + narrow(fed_back, -1, i * hidden, hidden))) for i in (0, 1)
        )
        if linear_before_reset:
            remembered = reset * narrow(fed_back, -1, 2 * hidden, hidden)
        else:
            remembered = recur_after_reset(reset * state)
        return [(1 - update) * activate(layer.clipped(remembered + given[2])) + update * state]

    return Cell(project, advance)


@op("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    layer = Layer(direction, hidden_size or r.shape[-1], layout, clip)
    defaults = ["Sigmoid", "Tanh"]
    functions = layer.activations(activations, defaults, activation_alpha, activation_beta)
    cell = _gru_cell(layer, _weights(layer, 3, w, r, b), functions, bool(linear_before_reset))
    return layer.run(cell, x, lengths, initial_h)


LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


def lstm_cell(
    layer: Layer,
    linears: tuple[Linear, Linear],
    bias: Tensor | None,
    peepholes: Tensor | None,
    functions: Sequence[Activation],
    input_forget: bool,
) -> Cell:
    """`linears` multiply by the input's weights and by the state's."""
    (project, recur), (activate_gate, activate, squash) = linears, functions
    peeps = None if peepholes is None else split(peepholes, -1, [layer.hidden] * 3)

    def advance(projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        output, memory = states
        sums = split(recur(output) + projected, -1, [layer.hidden] * 4)

        def gate(place: int, memory: Tensor) -> Tensor:
            total = sums[place] if peeps is None else sums[place] + peeps[place] * memory
            return activate_gate(layer.clipped(total))

        admit = gate(0, memory)
        keep = 1 - admit if input_forget else gate(2, memory)
        memory = keep * memory + admit * activate(layer.clipped(sums[3]))
        return [gate(1, memory) * squash(memory), memory]

    return Cell(_plus(project, _summed(bias)), advance)


@op("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    layer = Layer(direction, hidden_size or r.shape[-1], layout, clip)
    w, r, b = _weights(layer, 4, w, r, b)
    functions = layer.activations(activations, LSTM_ACTIVATIONS, activation_alpha, activation_beta)
    peepholes = layer.row(peepholes, 3, "P")
    cell = lstm_cell(layer, (_times(w), _times(r)), b, peepholes, functions, bool(input_forget))
    return layer.run(cell, x, lengths, initial_h, initial_c)
