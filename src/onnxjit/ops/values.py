"""What flows along the edges of an ONNX graph: tensors, sequences, maps and empty optionals."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import DType
from onnxjit.ir.graph import Tensor

Outline: TypeAlias = tuple[Dim | None, ...] | None
"""What is known of the shapes of some tensors. None stands for an unknown size, or rank."""


@dataclass(frozen=True)
class TensorList:
    """A sequence whose length is known while tracing. It costs nothing at run time."""

    dtype: DType
    items: tuple[Tensor, ...]


@dataclass(frozen=True)
class Boxed:
    """A Python list or dict that only host steps can open. `handle` is a scalar that holds it.

    `dtype` and `outline` describe a sequence's tensors, or a map's values.
    """

    handle: Tensor
    dtype: DType
    outline: Outline


Value: TypeAlias = Tensor | TensorList | Boxed | None
"""None is an empty optional, or an input that the node leaves out. A full optional is its value."""


class Body(ABC):
    """A graph attribute. Calling it traces its nodes, which may read the names around them."""

    input_types: tuple[Any, ...]
    output_types: tuple[Any, ...]
    """The declared `ValueInfo` of each value. They are hints, and often absent or wrong."""

    @abstractmethod
    def __call__(self, *inputs: Value) -> list[Value]: ...
