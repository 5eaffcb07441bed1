"""Compiles a module to object code, in parts, while the rest of it is still being built."""

import ctypes
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from onnxjit import debug
from onnxjit.native.crew import Crew
from onnxjit.native.function import Module
from onnxjit.native.jit import bundle
from onnxjit.native.target import Target

# Virtual machines hide features that their processor's name implies.
_IMPLIED_BY_NAME = ("avx512f", "avxvnni", "avx2", "fma", "f16c", "gfni", "bmi2", "sse4a")


def compile_module(
    define: Callable[[Module], None], target: Target, threads: int = 1
) -> tuple[bytes, tuple[str, ...]]:
    """The object code for what `define` builds, and the names of the functions that it calls."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with Crew[bytes](threads) as crew:
        module = Module(lambda text: crew.add(_prepared(target, text)))
        with module.unit():
            define(module)
        module.flush()
    return bundle(crew.results), tuple(module.declarations)


def _machine(target: Target) -> Any:
    features = [f"+{name}" for name in sorted(target.features)]
    if target.is_x86:
        features += [f"-{name}" for name in _IMPLIED_BY_NAME if name not in target.features]
    # The higher levels take a quarter longer, and make these kernels no faster.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(features), opt=1, reloc="pic", codemodel="small", jit=True
    )


def _prepared(target: Target, functions: str) -> Callable[[], bytes]:
    """Does the quick steps, each of which would wait for the GIL on another thread.

    Gives the slow one, which makes the object code.
    """
    debug.show("llvm", functions)
    bits = target.vector_bytes * 8
    attributes = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    text = f'target triple = "{target.triple}"\n{functions}\nattributes #0 = {{ {attributes} }}'
    machine, context = _machine(target), llvm.create_context()
    parsed = llvm.parse_assembly(text, context)
    with (
        llvm.create_pipeline_tuning_options(0) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        passes.add_sroa_pass()
        passes.add_sccp_pass()
        passes.add_simplify_cfg_pass()
        passes.add_dead_code_elimination_pass()
        passes.run(parsed, builder)
    if debug.is_on("assembly"):
        with parsed.clone() as twin:
            debug.show("assembly", machine.emit_assembly(twin))

    def finish() -> bytes:
        with machine, context, parsed:
            return _object_code(machine, parsed)

    return finish


def _object_code(machine: Any, parsed: Any) -> bytes:
    """`machine.emit_object`, without the lock that llvmlite holds round every call.

    LLVM needs no lock here, since each part has a context and a machine of its own.
    """
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        code = getattr(locked, "_cfn", locked)(machine, parsed, 1, error)
        assert code, str(error)
    try:
        return ctypes.string_at(
            ffi.lib.LLVMPY_GetBufferStart(code), ffi.lib.LLVMPY_GetBufferSize(code)
        )
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(code)
