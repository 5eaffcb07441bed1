"""Activation functions that another operator's attributes name."""

from collections.abc import Callable, Sequence
from functools import partial

from onnxjit.errors import UnsupportedError
from onnxjit.ir.elementwise import clip, tanh
from onnxjit.ir.graph import Tensor
from onnxjit.ops import activations

Activation = Callable[[Tensor], Tensor]

_ALPHA, _BOTH = ("alpha",), ("alpha", "beta")
_FUNCTIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, _BOTH),
    "clip": (lambda x, alpha, beta: clip(x, alpha, beta), _BOTH),
    "elu": (activations.elu, _ALPHA),
    "hardsigmoid": (activations.hard_sigmoid, _BOTH),
    "hardswish": (activations.hard_swish, ()),
    "leakyrelu": (activations.leaky_relu, _ALPHA),
    "parametricsoftplus": (lambda x, alpha, beta: activations.softplus(x * beta) * alpha, _BOTH),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: tanh(x * beta) * alpha, _BOTH),
    "selu": (activations.selu, ("alpha", "gamma")),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (tanh, ()),
    "thresholdedrelu": (activations.thresholded_relu, _ALPHA),
}


def named_activations(
    names: Sequence[str], alphas: Sequence[float | None], betas: Sequence[float | None]
) -> list[partial[Tensor]]:
    """Each function that has a first or second parameter takes the next alpha or beta, if any."""
    supplies = iter(alphas), iter(betas)

    def build(name: str) -> partial[Tensor]:
        if name.lower() not in _FUNCTIONS:
            fix = f"use one of {', '.join(_FUNCTIONS)}."
            raise UnsupportedError(f"the activation {name!r} is not supported.", fix)
        function, parameters = _FUNCTIONS[name.lower()]
        values = {key: next(supply, None) for key, supply in zip(parameters, supplies)}
        return partial(function, **{k: value for k, value in values.items() if value is not None})

    return list(map(build, names))
