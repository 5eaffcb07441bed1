"""One step of each optimiser in ai.onnx.preview.training."""

from collections.abc import Callable, Sequence
from functools import partial

from onnxjit.errors import ModelError
from onnxjit.ir.dtypes import FLOAT64
from onnxjit.ir.elementwise import apply, cast, sqrt, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.views import reshape
from onnxjit.ops.registry import op

training_op = partial(op, domain="ai.onnx.preview.training")


def _update_each(
    update: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], roles: int
) -> list[Tensor]:
    """Inputs and outputs are grouped by role: the weights, then the gradients, and so on."""
    count, extra = divmod(len(inputs), roles)
    if extra:
        problem = f"it has {len(inputs)} tensors, but takes {roles} for each that it updates."
        raise ModelError(problem, "export the model again.")
    updated = [update(*inputs[position::count]) for position in range(count)]
    return [x for role in zip(*updated) for x in role]


def _scalar(x: Tensor) -> Tensor:
    return cast(reshape(x, ()), FLOAT64)


@training_op("Adagrad")
def adagrad(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    rate = _scalar(rate) / (1 + _scalar(step) * decay_factor)

    def update(x: Tensor, gradient: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient += norm_coefficient * x
        squares += gradient * gradient
        return x - cast(rate, x.dtype) * gradient / (sqrt(squares) + epsilon), squares

    return _update_each(update, inputs, 3)


@training_op("Adam")
def adam(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    step = _scalar(step)
    correction = sqrt(1 - apply("pow", beta, step)) / (1 - apply("pow", alpha, step))
    rate = _scalar(rate) * where(step > 0, correction, 1)

    def update(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient += norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x -= cast(rate, x.dtype) * mean / (sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _update_each(update, inputs, 4)


@training_op("Momentum")
def momentum(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    if mode not in ("standard", "nesterov"):
        raise ModelError(f"mode is {mode!r}.", "use 'standard' or 'nesterov'.")

    def update(x: Tensor, gradient: Tensor, velocity: Tensor) -> Sequence[Tensor]:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + where(_scalar(step) > 0, beta * gradient, gradient)
        direction = gradient + alpha * velocity if mode == "nesterov" else velocity
        return x - cast(_scalar(rate), x.dtype) * direction, velocity

    return _update_each(update, inputs, 3)
