"""`IOBinding`: inputs and output buffers that are named once and serve many runs."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit.api.compat.errors import UsageError
from onnxjit.api.compat.values import OrtValue, numpy_type, require_cpu
from onnxjit.api.feeds import suggest
from onnxjit.api.outputs import is_worth_filling
from onnxjit.ir.dtypes import Array

if TYPE_CHECKING:
    from onnxjit.api.compat.options import RunOptions
    from onnxjit.api.compat.session import InferenceSession


def _at(name: str, address: int, element_type: Any, shape: Sequence[int] | None) -> OrtValue:
    if element_type is None or shape is None:
        raise UsageError(f"the buffer of {name!r} has no type or no shape.", "pass both.")
    dtype = numpy_type(element_type)
    if not (size := math.prod(shape) * dtype.itemsize):
        return OrtValue(np.empty(shape, dtype))
    if not address or dtype.hasobject:
        problem = f"the buffer of {name!r} is {dtype.name} at address {address}."
        raise UsageError(problem, "pass the address of an array of numbers.")
    return OrtValue(
        np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))
    )


class IOBinding:
    def __init__(self, session: "InferenceSession") -> None:
        declared = *session.get_inputs(), *session.get_overridable_initializers()
        self._names = [value.name for value in declared]
        self._feeds: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._buffered: set[str] = set()
        self._has_large_buffer = False

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        if name not in self._names:
            raise UsageError(f"the model has no input {name!r}.", suggest(name, self._names))
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.content)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_ortvalue_input(name, _at(name, buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without a buffer, each run makes a new array."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None)
            self._buffered.discard(name)
        else:
            self.bind_ortvalue_output(name, _at(name, buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._buffered.add(name)
        self._has_large_buffer |= ortvalue.is_tensor() and is_worth_filling([ortvalue.content])

    def run_on(self, session: "InferenceSession", run_options: "RunOptions | None") -> None:
        if not self._outputs:
            raise UsageError("no output is bound.", "call bind_output first.")
        names = list(self._outputs)
        if self._has_large_buffer:
            out = {name: self._outputs[name].numpy() for name in self._buffered}
            results = session.run_into(out, names, self._feeds, run_options)
        else:
            results = session.run_plainly(names, self._feeds, run_options)
        for name, result in zip(names, results):
            if name not in self._buffered:
                self._outputs[name] = OrtValue(result)
                continue
            try:
                self._outputs[name].update_inplace(result)
            except UsageError as error:
                error.node = f"Output {name!r}"
                raise

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._buffered.clear()
        self._has_large_buffer = False

    def synchronize_inputs(self) -> None:
        """The CPU has nothing in flight to wait for."""

    synchronize_outputs = synchronize_inputs
