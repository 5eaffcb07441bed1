"""Generated code that touches Python objects: arrays, and the strings or boxes in them.

Kernels move such elements as bare addresses. What keeps them alive is the frame's list `KEPT`,
which has a private copy of each array that came from Python, until the run ends.
"""

from onnxjit.cpu.frame import fail_if, word
from onnxjit.native.function import Function, Module
from onnxjit.native.values import BIT, I32, I64, PTR, Kind, Value
from onnxjit.runtime import image as layout
from onnxjit.runtime.executable import CAST_ARRAY

# Offsets in PyObject and in NumPy's PyArrayObject, whose layout is part of its binary interface.
TYPE = object.__basicsize__ - 8
DATA, RANK, SHAPE, DTYPE, FLAGS = (object.__basicsize__ + at for at in (0, 8, 16, 40, 48))

_STR_SUBCLASS = 1 << 28


def field(thing: Value, offset: int, kind: Kind = PTR) -> Value:
    return thing.function.load(thing.moved(offset), kind)


def dense_copy(array: Value, dtype: Value) -> Value:
    """A new array of that type, which owns a reference to each element, or null."""
    f = array.function
    f.run("Py_IncRef", dtype)
    return f.call(CAST_ARRAY, PTR, array, dtype, f.constant(0, I32))


def _kept(frame: Value) -> Value:
    return frame.function.load(word(frame, layout.KEPT), PTR)


def kept_copy(frame: Value, array: Value, dtype: Value) -> Value:
    """A copy that lasts until `let_go`, whatever other threads do to `array`, or else null."""
    if f := _once(frame.function.module, "kept_copy", PTR, PTR, PTR, PTR):
        copy = dense_copy(*f.parameters[1:])
        with f.when(copy.differs(0)):
            appended = f.call("PyList_Append", I32, _kept(f.parameters[0]), copy).equals(0)
            f.run("Py_DecRef", copy)
            with f.when(appended):
                f.ret(copy)
        f.run("PyErr_Clear")
        f.ret(0)
    return frame.function.call("kept_copy", PTR, frame, array, dtype)


def let_go(frame: Value) -> None:
    f = frame.function
    f.call("PyList_SetSlice", I32, _kept(frame), 0, 2**62, f.constant(0, PTR))


def _once(module: Module, name: str, result: Kind | None, *parameters: Kind) -> Function | None:
    """A new function to fill in, unless the module has it already."""
    if name in module.functions:
        return None
    return module.function(name, result, *parameters, attributes="noinline")


def are_strings(items: Value, count: Value) -> Value:
    if f := _once(items.function.module, "are_strings", BIT, PTR, I64):
        with f.loop(0, f.parameters[1]) as position:
            item = f.load(f.parameters[0].moved(position, PTR), PTR)
            fail_if(item.equals(0))
            fail_if((f.call("PyType_GetFlags", I32, field(item, TYPE)) & _STR_SUBCLASS).equals(0))
        f.ret(1)
    return items.function.call("are_strings", BIT, items, count)


def find(numbers: Value, items: Value, found: Value, count: Value) -> None:
    """Stores what the dict `numbers` has for each item, or -1."""
    if f := _once(items.function.module, "find", None, PTR, PTR, PTR, I64):
        table, source, target, length = f.parameters
        state = f.call("PyGILState_Ensure", I32)
        with f.loop(0, length) as position:
            number = f.call("PyDict_GetItem", PTR, table, f.load(source.moved(position, PTR), PTR))
            for present in f.either(number.differs(0)):
                value = f.call("PyLong_AsLongLong", I64, number) if present else f.constant(-1)
                f.store(value, target.moved(position, I64))
        f.run("PyGILState_Release", state)
        f.ret()
    items.function.run("find", numbers, items, found, count)
