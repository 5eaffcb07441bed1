"""An image, loaded and ready to run."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxjit.errors import OnnxJitError
from onnxjit.ir.dims import Symbol
from onnxjit.ir.dtypes import INT64, OBJECT, Array
from onnxjit.ir.evaluate import concrete
from onnxjit.ir.primitives import GuardFailed
from onnxjit.native.jit import Library, python_symbols
from onnxjit.native.target import host_target
from onnxjit.runtime import image as layout
from onnxjit.runtime.budget import Budget
from onnxjit.runtime.image import Image
from onnxjit.runtime.memory import pack_together
from onnxjit.runtime.service import Service
from onnxjit.runtime.stop import Stop
from onnxjit.runtime.workers import SHARE, Pool, shared_pool

NEW_ARRAY, CAST_ARRAY, SET_BASE = "numpy_new_array", "numpy_cast_array", "numpy_set_base"
"""Generated code's names for PyArray_NewFromDescr, PyArray_CastToType, PyArray_SetBaseObject."""

Targets = list[Array | None]

_METH_O = 0x8

_ORDERLY = OnnxJitError, GuardFailed
"""These leave a frame fit for another run. What a signal handler raises may come at any line."""


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_open_capsule = ctypes.PYFUNCTYPE(
    ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _imports(image: Image, pool: Pool | None) -> dict[str, int]:
    # The positions in NumPy's table of functions are part of its stable binary interface.
    numpy_api = _open_capsule(np._core._multiarray_umath._ARRAY_API, None)  # type: ignore[attr-defined]
    of_numpy = {NEW_ARRAY: numpy_api[94], CAST_ARRAY: numpy_api[49], SET_BASE: numpy_api[282]}
    found = python_symbols(image.imports) | of_numpy
    return found | {SHARE: pool.library[SHARE]} if pool else found


def _complete(image: Image) -> None:
    """Packs the constants of an image that comes straight from the backend."""
    from onnxjit.runtime.pool import compile_pool

    groups: dict[str, dict[int, Array]] = {layout.WEIGHTS: {}}
    for word, array in image.constants.items():
        if array.dtype != OBJECT:
            kind = layout.TABLES if word in image.tables else layout.WEIGHTS
            groups.setdefault(kind, {})[word] = array
    for kind, arrays in groups.items():
        image.blocks[kind], image.offsets[kind] = pack_together(arrays, image.threads)
    image.constants = {word: x for word, x in image.constants.items() if x.dtype == OBJECT}
    image.pool = compile_pool(host_target()) if SHARE in image.imports else None


@dataclass(slots=True)
class _Frame:
    entry: Callable[[object], list[Array] | None]
    service: Service


class Executable:
    """Each run in progress has a frame of its own. Frames and their arenas are reused."""

    def __init__(self, image: Image) -> None:
        self.image = image
        if not image.blocks:
            _complete(image)
        pool = shared_pool(*image.pool, image.threads) if image.pool else None
        self._library = Library(image.code, _imports(image, pool), ["entry"])
        self._definition = _MethodDef(b"run", self._library["entry"], _METH_O, None)
        self._blank = np.zeros(image.words, np.int64)
        # The addresses of strings differ from process to process.
        addresses = {word: np.frombuffer(x.tobytes(), INT64) for word, x in image.constants.items()}
        self._strings = pack_together(addresses, 1)
        packed = [(block, image.offsets[kind]) for kind, block in image.blocks.items()]
        for block, offsets in (*packed, self._strings):
            self._blank[list(offsets)] = np.add(list(offsets.values()), block.ctypes.data)
        self._blank[list(image.objects)] = list(map(id, image.objects.values()))
        self._blank[layout.POOL] = pool.address if pool else 0
        self.charge_to(Budget())

    def charge_to(self, budget: Budget) -> None:
        """Starts afresh, with arenas that count against `budget`."""
        self._budget = budget
        self._idle = [self._new_frame()]

    def _new_frame(self) -> _Frame:
        words = self._blank.copy()
        service = Service(self.image, words, self._budget)
        return _Frame(_new_builtin(self._definition, words, None), service)

    def run(self, feeds: Mapping[str, Array]) -> list[Array] | None:
        """The outputs, or None unless `feeds` is a dict of exactly the right arrays."""
        # `_borrow`, spelled out: a call is a tenth of the run of a small model.
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            results = frame.entry(feeds)
        except _ORDERLY:
            self._idle.append(frame)
            raise
        self._idle.append(frame)
        return results

    def run_until(
        self, stop: Stop | None, feeds: Mapping[str, Array], targets: Targets | None = None
    ) -> list[Array] | None:
        """As `run`, but raises before the next kernel once `stop` is requested.

        An output is made in its entry of `targets`, if that is a dense array that fits it.
        """
        service = (frame := self._borrow()).service
        try:
            service.stop, service.frame[layout.STOP] = stop, stop.address if stop else 0
            if targets:
                service.frame[layout.TARGETS] = id(targets)
            results = frame.entry(feeds)
        except _ORDERLY:
            self._give_back(frame)
            raise
        self._give_back(frame)
        return results

    def run_timed(self, feeds: Mapping[str, Array]) -> tuple[Array, dict[Symbol, int]]:
        """The clock ticks and the calls of each of `launches`, and the sizes at the run's end."""
        ticks, frame = np.zeros((len(self.launches), 2), np.int64), self._borrow()
        frame.service.frame[layout.CLOCKS] = ticks.ctypes.data
        frame.entry(feeds)
        frame.service.frame[layout.CLOCKS], sizes = 0, frame.service.sizes()
        self._give_back(frame)
        return ticks, sizes

    def _give_back(self, frame: _Frame) -> None:
        service = frame.service
        service.stop = None
        service.frame[layout.STOP] = service.frame[layout.TARGETS] = 0
        self._idle.append(frame)

    def _borrow(self) -> _Frame:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_frame()

    @property
    def launches(self) -> list[layout.LaunchInfo]:
        return self.image.launches

    @property
    def checks_feeds(self) -> bool:
        """Whether `run` may be given anything at all."""
        return all(x.shape or x.dtype != OBJECT for x in self.image.inputs.values())

    def last_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the inputs in the run that finished last."""
        frames = self._idle[-1:]
        sizes = frames[0].service.sizes() if frames else {}
        return {name: concrete(x.shape, sizes) for name, x in self.image.inputs.items() if frames}
