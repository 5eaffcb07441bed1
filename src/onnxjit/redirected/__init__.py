"""The package that `replace_onnxruntime` loads under onnxruntime's name."""

import onnxjit

__version__ = "1.32.0"
"""The release whose interface this follows. Libraries compare it with the oldest they support."""

__all__ = onnxjit.__all__


def __getattr__(name: str) -> object:
    return getattr(onnxjit, name)


def __dir__() -> list[str]:
    return dir(onnxjit)
