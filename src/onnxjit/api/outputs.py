"""The caller's own buffers for outputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from onnxjit.api.feeds import suggest, view
from onnxjit.errors import InputError
from onnxjit.ir.dtypes import Array

_SMALLEST_IN_PLACE = 64 << 10
"""Copying fewer bytes is quicker than proving that they overlap no input."""


def writable(out: Mapping[str, Any], names: Sequence[str]) -> dict[str, Array]:
    """Arrays that share the buffers' memory. `names` are the outputs that the run gives."""
    if not isinstance(out, Mapping):
        raise InputError(f"out is a {type(out).__name__}.", "pass a dict by output name.")
    for name in out:
        if name not in names:
            problem = f"out has {name!r}, which is not among this run's outputs."
            raise InputError(problem, suggest(name, list(names)))
    return {name: _shared(name, buffer) for name, buffer in out.items()}


def _shared(name: str, buffer: Any) -> Array:
    try:
        array = view(buffer, copy=False)
        if array.flags.writeable:
            return array
        reason = "it is read-only"
    except (BufferError, RuntimeError, TypeError, ValueError):
        reason = f"it is a {type(buffer).__name__} that does not share its memory"
    raise InputError(f"out[{name!r}] cannot be written: {reason}.", "pass a writable array.")


def is_worth_filling(buffers: Iterable[Array]) -> bool:
    return max([x.nbytes for x in buffers]) >= _SMALLEST_IN_PLACE


def in_place(out: Mapping[str, Array], arrays: Iterable[Array]) -> dict[str, Array]:
    """Those of `out` that kernels may fill while they read `arrays`, as they overlap nothing."""
    spans = sorted((*byte_bounds(x), id(x)) for x in (*out.values(), *arrays) if x.size)
    overlapping: set[int] = set()
    reach = furthest = 0
    for start, stop, identity in spans:
        if start < reach:
            overlapping |= {identity, furthest}
        if stop > reach:
            reach, furthest = stop, identity
    return {name: x for name, x in out.items() if id(x) not in overlapping}


def filled(name: str, target: Array, result: Any) -> Array:
    if not isinstance(result, np.ndarray):
        problem = f"output {name!r} is a {type(result).__name__}, not a tensor."
        raise InputError(problem, "leave it out of `out`.")
    if result.shape != target.shape or result.dtype != target.dtype:
        given, needed = (f"{x.dtype}{list(x.shape)}" for x in (target, result))
        raise InputError(
            f"out[{name!r}] is {given}, but the output is {needed}.", f"pass {needed}."
        )
    if result is not target:
        target[...] = result
    return target
