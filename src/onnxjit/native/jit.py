"""Loads object code into this process."""

import ctypes
import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import llvmlite.binding as llvm

from onnxjit.native.target import Target

if TYPE_CHECKING:  # Loading code must not wait for the modules that write it.
    from onnxjit.native.function import Function
    from onnxjit.native.values import Value


def bundle(objects: Iterable[bytes]) -> bytes:
    """Object files that refer to each other, as the one string of bytes that `Library` takes."""
    return b"".join(len(code).to_bytes(4) + code for code in objects)


def _unbundle(code: bytes) -> Iterator[bytes]:
    stream = io.BytesIO(code)
    while length := int.from_bytes(stream.read(4)):
        yield stream.read(length)


def _new_linker() -> Any:
    """A shared one would keep 10 KB for each library that it had ever loaded."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker may put an object's code and data further apart than instructions can reach.
    return llvm.create_lljit_compiler(use_jit_link=True)


def python_symbols(names: Iterable[str]) -> dict[str, int]:
    """The addresses of those names that are functions of CPython's C API."""
    found = {name: getattr(ctypes.pythonapi, name) for name in names if name.startswith("Py")}
    return {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in found.items()}


class Library:
    """Loaded code, which is unloaded with this object."""

    def __init__(self, code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for part in _unbundle(code):
            builder.add_object_img(part)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._linker = _new_linker()
        self._tracker = builder.link(self._linker, "onnxjit")

    def __getitem__(self, name: str) -> int:
        address: int = self._tracker[name]
        return address


def clock(f: "Function", target: Target) -> "Value":
    """A count of ticks, which come at a steady rate."""
    from onnxjit.native.values import I64

    return f.call(f"llvm.read{'cycle' if target.is_x86 else 'steady'}counter", I64)


YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
"""The system's function for letting another thread run."""
