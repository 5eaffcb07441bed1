"""Stored tensors as arrays, whether inside the model or in files beside it."""

import math
import os

import numpy as np
import onnx
from onnx import numpy_helper

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir.dtypes import Array, is_narrow
from onnxjit.loader.files import Files
from onnxjit.ops.arguments import dtype_of

LARGEST_SPARSE = 1 << 31
_SMALLEST_VIEW = 64 << 10
_FIX_FILE = "download or export the model again, with all its files."


def read_tensor(tensor: onnx.TensorProto, files: Files) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data = _read_external(tensor, math.prod(shape) * dtype.itemsize, files)
        if not is_narrow(dtype):
            return np.require(data.view(dtype), requirements="A").reshape(shape)
        inline = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
        return numpy_helper.to_array(inline)
    except (ValueError, TypeError) as error:
        problem = f"the data of {tensor.name!r} does not fill {dtype.name}{list(shape)} ({error})."
        raise ModelError(problem, _FIX_FILE) from error


def read_sparse(tensor: onnx.SparseTensorProto, files: Files) -> Array:
    values, indices = (read_tensor(part, files) for part in (tensor.values, tensor.indices))
    shape = list(tensor.dims)
    if math.prod(map(abs, shape)) * values.itemsize > LARGEST_SPARSE:
        problem = (
            f"the sparse tensor {tensor.values.name!r} of shape {shape} is over 2 GB when dense."
        )
        raise UnsupportedError(problem, "store it as a dense tensor in external data.")
    try:
        dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
        places = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.reshape(-1)[places] = values
    except (ValueError, IndexError, TypeError) as error:
        problem = f"the indices of {tensor.values.name!r} do not fit its shape ({error})."
        raise ModelError(problem, _FIX_FILE) from error
    return dense


def _read_external(tensor: onnx.TensorProto, most: int, files: Files) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = os.fsdecode(entries.get("location", ""))
    data = files.external(location, repr(tensor.name))
    size, offset = data.size, int(entries.get("offset", 0))
    length = int(entries.get("length", min(most, size - offset)))
    if min(offset, length) < 0 or offset + length > size:
        problem = f"{tensor.name!r} needs {length} bytes at {offset}, but {location!r} has {size}."
        raise ModelError(problem, _FIX_FILE)
    # A view keeps the whole file in memory, and small constants are apt to outlive the model.
    part = data[offset : offset + length]
    return part.copy() if length < _SMALLEST_VIEW else part
