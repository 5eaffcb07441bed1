"""Compiles LLVM IR to object code, and loads object code into this process."""

import ctypes
import itertools
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from onnxjit import debug
from onnxjit.native.function import Function, Module
from onnxjit.native.target import Target
from onnxjit.native.values import I64, Value

_library_numbers = itertools.count()

# Virtual machines hide features that their processor's name implies.
_IMPLIED_BY_NAME = ("avx512f", "avxvnni", "avx2", "fma", "f16c", "gfni", "bmi2", "sse4a")


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{name}" for name in sorted(target.features)]
    if target.is_x86:
        features += [f"-{name}" for name in _IMPLIED_BY_NAME if name not in target.features]
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small", jit=True
    )


def compile_module(module: Module, target: Target) -> bytes:
    machine = _machine(target)
    bits = target.vector_bytes * 8
    attributes = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    text = f'target triple = "{target.triple}"\n{module}\nattributes #0 = {{ {attributes} }}'
    debug.show("llvm", text)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        with (
            llvm.create_pipeline_tuning_options(0) as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.run(parsed, builder)
        if debug.is_on("assembly"):
            debug.show("assembly", machine.emit_assembly(parsed.clone()))
        code: bytes = machine.emit_object(parsed)
    return code


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def python_symbols(names: Iterable[str]) -> dict[str, int]:
    """The addresses of those names that are functions of CPython's C API."""
    found = {name: getattr(ctypes.pythonapi, name) for name in names if name.startswith("Py")}
    return {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in found.items()}


class Library:
    """Loaded code, which is unloaded with this object."""

    def __init__(self, code: bytes, imports: Mapping[str, int], exports: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        self._tracker = builder.link(_linker(), f"onnxjit{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        address: int = self._tracker[name]
        return address


def clock(f: Function, target: Target) -> Value:
    """A count of ticks, which come at a steady rate."""
    return f.call(f"llvm.read{'cycle' if target.is_x86 else 'steady'}counter", I64)


YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
"""The system's function for letting another thread run."""
