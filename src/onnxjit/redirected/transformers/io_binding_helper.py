"""Converts between the names that onnxruntime, ONNX and NumPy have for types."""

import sys
from typing import Any

from onnx import TensorProto

from onnxjit.api.compat.session import InferenceSession, NodeArg
from onnxjit.api.compat.values import numpy_type
from onnxjit.api.feeds import suggest
from onnxjit.errors import OptionError

_NUMBERS = {f"tensor({name.lower()})": n for name, n in TensorProto.DataType.items() if n}


def _find(table: dict[str, Any], what: str, name: str) -> Any:
    if name not in table:
        raise OptionError(f"there is no {what} {name!r}.", suggest(name, list(table)))
    return table[name]


def _types(values: list[NodeArg]) -> dict[str, str]:
    return {value.name: value.type for value in values}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return str(_find(_types(ort_session.get_inputs()), "input", name))

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return str(_find(_types(ort_session.get_outputs()), "output", name))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return int(_find(_NUMBERS, "tensor type", ort_type))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return numpy_type(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        """For callers that have imported torch, whose types have NumPy's names."""
        name = numpy_type(TypeHelper.ort_type_to_onnx_type(ort_type)).name
        return getattr(sys.modules["torch"], name)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        types = _types(ort_session.get_inputs() + ort_session.get_outputs())
        return {name: TypeHelper.ort_type_to_numpy_type(kind) for name, kind in types.items()}
