"""The parts of onnxruntime's inner package that libraries import."""

from . import _pybind_state, build_and_package_info, onnxruntime_pybind11_state

__all__ = ["_pybind_state", "build_and_package_info", "onnxruntime_pybind11_state"]
