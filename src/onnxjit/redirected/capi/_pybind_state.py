"""Another name for `onnxruntime_pybind11_state`."""

from . import onnxruntime_pybind11_state


def __getattr__(name: str) -> object:
    return getattr(onnxruntime_pybind11_state, name)
