"""Reading arguments: type codes, and those that are an attribute or an input by opset."""

from collections.abc import Collection, Sequence

import onnx

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir.dims import Shape
from onnxjit.ir.dtypes import DType
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dims
from onnxjit.ir.trace import static


def dtype_of(code: int) -> DType:
    """The type for a value of `TensorProto.DataType`."""
    known = code in onnx.helper.get_all_tensor_dtypes()
    dtype: DType | None = onnx.helper.tensor_dtype_to_np_dtype(code) if known else None
    if dtype is None or dtype.kind == "c":
        problem = f"element type {code if dtype is None else dtype.name} is not supported."
        raise UnsupportedError(problem, "use one of ONNX's real, integer, bool or string types.")
    return dtype


def static_ints(
    given: Tensor | None, attribute: Sequence[int] | None, what: str
) -> list[int] | None:
    """Integers that decide a rank. Exporters use the attribute at any opset, so it counts."""
    if given is not None:
        return [int(value) for value in static(given, what).ravel()]
    return None if attribute is None else list(attribute)


def sizes(given: Tensor | None, attribute: Sequence[int] | None, what: str) -> Shape:
    """Required integers that may change from run to run."""
    if given is not None:
        return to_dims(given)
    if attribute is None:
        raise ModelError(f"it lacks {what}.", "export the model again.")
    return tuple(attribute)


def one_of(name: str, value: object, allowed: Collection[object]) -> None:
    """Refuses an attribute whose value is not among those that the operator defines."""
    if value not in allowed:
        raise ModelError(f"{name} is {value!r}.", f"use one of {', '.join(map(repr, allowed))}.")


def matrix_shape(x: Tensor, what: str) -> Shape:
    """The rows and columns of a tensor that must have rank 2."""
    if x.rank != 2:
        raise ModelError(f"{what} has rank {x.rank}, but needs rank 2.", "Reshape it to a matrix.")
    return x.shape
