"""Standard operators, fused with a bias, a scale or an activation."""

from collections.abc import Sequence

from onnxjit.ir import composites
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import matmul
from onnxjit.ir.views import move_axis
from onnxjit.ops.activations import swish
from onnxjit.ops.contrib import MICROSOFT
from onnxjit.ops.contrib.normalisation import add_bias
from onnxjit.ops.convolution import Ints, conv
from onnxjit.ops.linear_algebra import gemm
from onnxjit.ops.named_activations import named_activations
from onnxjit.ops.registry import op


@op("Gelu", domain=MICROSOFT)
@op("BiasGelu", domain=MICROSOFT)
def gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return cast(composites.gelu(add_bias(x, bias)), x.dtype)


@op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return cast(composites.gelu_tanh(add_bias(x, bias)), x.dtype)


@op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


def _arranged(x: Tensor, rows_first: int, transposed: int) -> Tensor:
    """With `rows_first`, the batch axes lie between the two axes of the matrices."""
    x = move_axis(x, 0, -2) if rows_first else x
    return move_axis(x, -1, -2) if transposed and x.rank > 1 else x


@op("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    product = matmul(_arranged(a, transBatchA, transA), _arranged(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha


def _activate(x: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    return named_activations([name], parameters[:1], parameters[1:])[0](x) if name else x


@op("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation_beta is None else activation_beta
    return _activate(y, activation, [activation_alpha, second])


@op("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    y = conv(
        x,
        weights,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _activate(y if residual is None else y + residual, activation, activation_params)
