"""Compares two engines' values, and finds the node where they part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.ir.dtypes import is_float
from onnxjit.loader.model import NodeSpec


@dataclass(frozen=True)
class Comparison:
    largest_error: float = 0
    difference: str | None = None
    """None if the values agree."""


def compare(actual: Any, expected: Any, rtol: float, atol: float) -> Comparison:
    """Floats agree within `atol + rtol * abs(expected)`, or if both are NaN. All else is exact."""
    if _outline(actual) != _outline(expected):
        return Comparison(np.inf, f"it is {_outline(actual)}, not {_outline(expected)}")
    if isinstance(expected, dict):
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        parts = [compare(a, e, rtol, atol) for a, e in zip(actual, expected)]
        found = (f"item {i}: {x.difference}" for i, x in enumerate(parts) if x.difference)
        return Comparison(max((x.largest_error for x in parts), default=0), next(found, None))
    actual, expected = np.asarray(actual), np.asarray(expected)
    agree, largest = np.asarray(actual == expected), 0.0
    if expected.dtype.kind not in "OUc":
        a, e = actual.astype(np.float64), expected.astype(np.float64)
        with np.errstate(all="ignore"):
            errors = np.where(agree | (np.isnan(a) & np.isnan(e)), 0, np.abs(a - e))
            largest = float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
            if is_float(expected.dtype):
                agree = np.asarray(np.isclose(a, e, rtol, atol, equal_nan=True))
    if agree.all():
        return Comparison(largest)
    place = tuple(map(int, np.unravel_index(agree.argmin(), agree.shape)))
    return Comparison(
        largest,
        f"{agree.size - agree.sum()} of {agree.size} differ; "
        f"at {list(place)} it is {actual[place]!s}, not {expected[place]!s}",
    )


def _outline(value: Any) -> str:
    if isinstance(value, dict):
        return f"a map with the keys {sorted(value)}"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype.name}{list(value.shape)}"
    return "absent" if value is None else "a scalar"


def first_to_differ(nodes: Sequence[NodeSpec], differs: Callable[[NodeSpec], bool]) -> NodeSpec:
    """Bisects `nodes`, which are in running order and lead to the last, whose result differs.

    Asking for every value at once would stop them being fused, and so hide a fault in fusion.
    """
    # A set of nodes is an integer with a bit for each.
    leading_to: list[int] = []
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        ancestors = 1 << position
        for name in node.reads:
            ancestors |= makers.get(name, 0)
        leading_to.append(ancestors)
        makers |= dict.fromkeys(node.outputs, ancestors)
    suspects = leading_to[-1]
    while (count := suspects.bit_count()) > 1:
        middle = min(
            (i for i in range(suspects.bit_length() - 1) if suspects >> i & 1),
            key=lambda i: abs(2 * (leading_to[i] & suspects).bit_count() - count),
        )
        suspects &= leading_to[middle] if differs(nodes[middle]) else ~leading_to[middle]
    return nodes[suspects.bit_length() - 1]
