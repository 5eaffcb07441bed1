"""Stored tensors as arrays, whether inside the model or in files beside it."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from onnxjit.errors import ModelError
from onnxjit.ir.dtypes import Array, is_narrow
from onnxjit.ops.arguments import dtype_of

_FIX_FILE = "download or export the model again, with all its files."


def read_tensor(tensor: onnx.TensorProto, model_path: Path | None) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data = _read_external(tensor, math.prod(shape) * dtype.itemsize, model_path)
        if not is_narrow(dtype):
            return data.view(dtype).reshape(shape)
        inline = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
        return numpy_helper.to_array(inline)
    except (ValueError, TypeError) as error:
        problem = f"the data of {tensor.name!r} does not fill {dtype.name}{list(shape)} ({error})."
        raise ModelError(problem, _FIX_FILE) from error


def read_sparse(tensor: onnx.SparseTensorProto, model_path: Path | None) -> Array:
    values, indices = (read_tensor(part, model_path) for part in (tensor.values, tensor.indices))
    dense = np.full(tuple(tensor.dims), "" if values.dtype == object else 0, values.dtype)
    try:
        places = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.reshape(-1)[places] = values
    except (ValueError, IndexError) as error:
        problem = f"the indices of {tensor.values.name!r} do not fit its shape ({error})."
        raise ModelError(problem, _FIX_FILE) from error
    return dense


def _read_external(tensor: onnx.TensorProto, most: int, model_path: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model_path is None:
        problem = f"{tensor.name!r} is stored in the file {location!r}, beside the model."
        raise ModelError(problem, "load the model by its path, so that the file can be found.")
    path = (model_path.parent / location).resolve()
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    beside_target = ".." not in Path(location).parts and path.parent == model_path.resolve().parent
    if Path(location).is_absolute() or not (
        path.is_relative_to(model_path.parent.resolve()) or beside_target
    ):
        problem = f"{tensor.name!r} is stored in {location!r}, outside the model's folder."
        raise ModelError(problem, "keep external data in the folder that holds the model.")
    if not path.is_file():
        problem = f"{tensor.name!r} is stored in {location!r}, which is not beside the model."
        raise ModelError(problem, f"copy {location!r} into {str(model_path.parent)!r}.")
    size, offset = path.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", min(most, size - offset)))
    if min(offset, length) < 0 or offset + length > size:
        problem = f"{tensor.name!r} needs {length} bytes at {offset}, but {location!r} has {size}."
        raise ModelError(problem, _FIX_FILE)
    return np.fromfile(path, np.uint8, length, offset=offset)
