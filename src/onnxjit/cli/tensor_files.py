"""Reads inputs from files, and writes outputs to them. Nothing is ever pickled or unpickled."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib.format import read_array, write_array

from onnxjit.cli.json_values import parse_json
from onnxjit.cli.terminal import to_json
from onnxjit.errors import InputError, OptionError
from onnxjit.ir.dtypes import OBJECT, Array

UNNAMED = ""


def _read_json(path: Path) -> dict[str, Any]:
    value = parse_json(path.read_bytes())
    return value if isinstance(value, dict) else {UNNAMED: value}


def _read_npy(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {UNNAMED: read_array(file, allow_pickle=False)}


def _read_npz(path: Path) -> dict[str, Any]:
    with ZipFile(path) as archive:
        return {
            name.removesuffix(".npy"): read_array(archive.open(name), allow_pickle=False)
            for name in archive.namelist()
        }


def _read_pb(path: Path) -> dict[str, Any]:
    import onnx
    from google.protobuf.message import DecodeError

    from onnxjit.loader.files import Files
    from onnxjit.loader.tensors import read_tensor

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ValueError(error) from error
    if not tensor.data_type:
        raise ValueError("it holds no tensor")
    return {tensor.name: read_tensor(tensor, Files(path))}


_READERS: dict[str, tuple[Callable[[Path], dict[str, Any]], str]] = {
    ".npy": (_read_npy, "save an array of numbers or str, not of objects, with np.save."),
    ".npz": (_read_npz, "save arrays of numbers or str, not of objects, with np.savez."),
    ".pb": (_read_pb, "save one TensorProto with onnx.save_tensor."),
    ".json": (_read_json, 'write one JSON value in UTF-8, such as {"x": [[1, 2.5]]}.'),
}


def read_values(path: Path) -> dict[str, Any]:
    """The values by name. One that the file does not name is under `UNNAMED`."""
    if path.suffix.lower() not in _READERS:
        problem = f"the input file {str(path)!r} is of no known kind."
        raise InputError(problem, f"give a file that ends in {', '.join(_READERS)}.")
    read, fix = _READERS[path.suffix.lower()]
    try:
        values = read(path)
    except (ValueError, EOFError, BadZipFile, zlib.error, RuntimeError) as error:
        raise InputError(f"cannot read {str(path)!r}: {error}.", fix) from error
    if not values:
        raise InputError(f"{str(path)!r} holds no values.", fix)
    return values


def _storable(name: str, value: object) -> Array:
    if not isinstance(value, np.ndarray):
        raise OptionError(f"output {name!r} is not a tensor.", "save to a .json file.")
    if value.dtype == OBJECT:
        return value.astype(str)
    # NumPy's format cannot name the types of ml_dtypes, and float32 holds all of them exactly.
    return value if value.dtype.type.__module__ == "numpy" else value.astype(np.float32)


def _write_npy(path: Path, values: Mapping[str, Any]) -> None:
    if len(values) != 1:
        problem = f"an .npy file holds one array, but there are {len(values)} outputs."
        raise OptionError(problem, "save to an .npz file, or pick one with --only.")
    array = _storable(*next(iter(values.items())))
    with path.open("wb") as file:
        write_array(file, array, allow_pickle=False)


def _write_npz(path: Path, values: Mapping[str, Any]) -> None:
    # np.savez would take an output named "file" for its own argument.
    arrays = {name: _storable(name, value) for name, value in values.items()}
    with ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                write_array(file, array, allow_pickle=False)


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(to_json(values) + "\n", encoding="utf-8")


def writer_for(path: Path) -> Callable[[Path, Mapping[str, Any]], None]:
    writers = {".npy": _write_npy, ".npz": _write_npz, ".json": _write_json}
    if path.suffix.lower() not in writers:
        problem = f"the output file {str(path)!r} is of no known kind."
        raise OptionError(problem, f"end its name in {', '.join(writers)}.")
    return writers[path.suffix.lower()]
