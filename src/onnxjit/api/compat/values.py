"""`OrtValue`: a NumPy array under onnxruntime's names."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.api.compat.errors import UsageError
from onnxjit.ir.dtypes import Array, DType
from onnxjit.loader.model import ValueInfo


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UsageError(f"the device is {device_type!r}, but only 'cpu' serves.", "pass 'cpu'.")


def numpy_type(element_type: Any) -> DType:
    """From a NumPy type, or the number that ONNX gives it."""
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        element_type = tensor_dtype_to_np_dtype(element_type)
    dtype: DType = np.dtype(element_type)
    return dtype


def onnx_type(dtype: DType) -> int:
    from onnx.helper import np_dtype_to_tensor_dtype

    return int(np_dtype_to_tensor_dtype(dtype))


class OrtValue:
    """Shares the memory of the array that it is made from. An output may be a sequence too."""

    def __init__(self, content: Any) -> None:
        self.content = content

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        return cls.ortvalue_from_numpy(np.zeros(shape, numpy_type(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        if not isinstance(self.content, np.ndarray):
            problem = f"the value is a {type(self.content).__name__}, not a tensor."
            raise UsageError(problem, "get it from session.run.")
        return self.content

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.numpy().__dlpack__(**kwargs)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: "Array | OrtValue") -> None:
        source, target = np.asarray(data), self.numpy()
        if (source.dtype, source.shape) != (target.dtype, target.shape):
            raise UsageError(
                f"a buffer of {target.dtype}{list(target.shape)} "
                f"cannot take {source.dtype}{list(source.shape)}.",
                "give both one type and shape.",
            )
        target[...] = source

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return ValueInfo("", "tensor", self.numpy().dtype).type

    def element_type(self) -> int:
        return onnx_type(self.numpy().dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self.content is not None

    def is_tensor(self) -> bool:
        return isinstance(self.content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.content, list)

    def is_sparse_tensor(self) -> bool:
        return False
