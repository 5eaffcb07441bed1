"""Matrix products and an LSTM on 8-bit weights, and QuantizeLinear under its second name."""

from collections.abc import Sequence

from onnxjit.ir.dtypes import FLOAT32
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.views import move_axis, select, stack
from onnxjit.ops.contrib import MICROSOFT
from onnxjit.ops.contrib.normalisation import add_bias
from onnxjit.ops.quantisation.linear import (
    dequantize_linear,
    dynamic_quantize,
    encode,
    quantize_linear,
)
from onnxjit.ops.quantisation.products import integer_matmul, scaled_matmul
from onnxjit.ops.recurrent.cells import LSTM_ACTIVATIONS, lstm_cell
from onnxjit.ops.recurrent.layer import Floats, Layer, Linear
from onnxjit.ops.registry import op

op("QuantizeLinear", domain=MICROSOFT)(quantize_linear)
op("DequantizeLinear", domain=MICROSOFT)(dequantize_linear)


@op("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    product = scaled_matmul(a, a_scale, a_zero, b, b_scale, b_zero)
    return cast(add_bias(product, bias), a_scale.dtype)


@op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    return add_bias(scaled_matmul(*dynamic_quantize(a), b, b_scale, b_zero), bias)


@op("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None,
    y_scale: Tensor | None,
    y_zero: Tensor | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = move_axis(a, 0, 1) if transA else a, move_axis(b, 0, 1) if transB else b
    sums = integer_matmul(a, b, a_zero, b_zero)
    values, scale = cast(sums if bias is None else sums + bias, FLOAT32), alpha * a_scale * b_scale
    if y_scale is None:
        return values * scale
    return encode(values * (scale / y_scale), y_zero, a.dtype if y_zero is None else y_zero.dtype)


@op("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Tensor]:
    layer = Layer(direction, hidden_size or r.shape[1], 0, clip)

    def linear(what: str, *inputs: Tensor) -> Linear:
        """Each direction quantises its own state."""
        weights = [layer.directed(x, x.shape[1:], what) for x in inputs]

        def one(x: Tensor, direction: int) -> Tensor:
            codes, scale, zero = (select(y, 0, direction) for y in weights)
            own = select(x, 0, 0 if x.shape[0] == 1 else direction)
            return dynamic_quantize_matmul(own, codes, scale, zero, None)

        return lambda x: stack([one(x, direction) for direction in range(layer.count)], 0)

    linears = linear("W", w, w_scale, w_zero), linear("R", r, r_scale, r_zero)
    functions = layer.activations(activations, LSTM_ACTIVATIONS, activation_alpha, activation_beta)
    b, peepholes = layer.row(b, 8, "B"), layer.row(peepholes, 3, "P")
    cell = lstm_cell(layer, linears, b, peepholes, functions, bool(input_forget))
    return layer.run(cell, x, lengths, initial_h, initial_c)
