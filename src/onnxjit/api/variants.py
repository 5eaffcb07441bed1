"""Finds, or compiles, the variant of a model that suits the feeds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from onnxjit.api.runner import Runner
from onnxjit.errors import UnsupportedError
from onnxjit.ir.dtypes import OBJECT, Array
from onnxjit.ir.primitives import BRIEF, FINITE, USUAL, GuardFailed
from onnxjit.loader.interface import Axis, Forms, NeedsFeeds, Variant, assemble
from onnxjit.locks import new_lock
from onnxjit.runtime.budget import Budget
from onnxjit.runtime.executable import Executable, Targets
from onnxjit.runtime.stop import Stop

MOST_VARIANTS = 32
"""How many compiled variants a session keeps. The one unused for longest goes first."""

LARGEST_COMPILED_INPUT = 4096
"""The most elements that an input may have if its value has to be compiled in."""


@dataclass(frozen=True)
class Compiled:
    variant: Variant
    runner: Runner
    forms: Forms
    gives_only_tensors: bool

    @property
    def is_direct(self) -> bool:
        """Whether the runner may be offered any feeds as they come, and is the best for them."""
        usual = (
            self.variant.tied
            and not self.variant.values
            and self.variant.refuted.isdisjoint({USUAL, FINITE, BRIEF})
        )
        return usual and self.runner.checks_feeds

    def arguments(self, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        """The feeds, without those that are compiled in."""
        if not self.variant.values:
            return arrays
        compiled_in = {name for name, _, _ in self.variant.values}
        return {name: array for name, array in arrays.items() if name not in compiled_in}

    def run(
        self, arrays: Mapping[str, Array], stop: Stop | None, targets: Targets | None = None
    ) -> list[Array] | None:
        if stop:
            stop.check()
        if (stop or targets) and isinstance(self.runner, Executable):
            return self.runner.run_until(stop, self.arguments(arrays), targets)
        return self.runner.run(self.arguments(arrays))


class Variants:
    def __init__(
        self,
        build: Callable[[Variant], tuple[Runner, Forms]],
        fixed: Iterable[Axis] = (),
        budget: Budget | None = None,
    ) -> None:
        self._build, self._budget = build, budget or Budget()
        self._compiled: dict[Variant, Compiled] = {}
        self._needed_values: set[str] = set()
        self._needed_axes: set[Axis] = set(fixed)
        self._lock = new_lock(outer=True)

    def get(self, variant: Variant) -> Compiled:
        with self._lock:
            compiled = self._compiled.pop(variant, None)
            if compiled is None:
                runner, forms = self._build(variant)
                if isinstance(runner, Executable):
                    runner.charge_to(self._budget)
                compiled = Compiled(variant, runner, forms, all(form == "tensor" for form in forms))
            self._compiled[variant] = compiled
            if len(self._compiled) > MOST_VARIANTS:
                del self._compiled[next(iter(self._compiled))]
            return compiled

    def latest(self) -> Compiled | None:
        with self._lock:
            return next(reversed(self._compiled.values()), None)

    def weight_bytes(self) -> int:
        with self._lock:
            runners = [compiled.runner for compiled in self._compiled.values()]
        images = (x.image for x in runners if isinstance(x, Executable))
        return sum(block.nbytes for image in images for block in image.blocks.values())

    def run(
        self,
        arrays: Mapping[str, Array],
        outputs: tuple[str, ...],
        *,
        tied: bool,
        stop: Stop | None = None,
    ) -> tuple[Compiled, list[Any]]:
        refuted: frozenset[str] = frozenset()
        tried = {refuted}
        while True:
            compiled = self._suited(arrays, Variant(outputs, (), tied=tied, refuted=refuted))
            try:
                results = compiled.run(arrays, stop)
            except GuardFailed as failure:
                refuted ^= {failure.assumption}
                if refuted in tried:
                    problem = "the rank or the type of a value changes within one run."
                    fix = "give If branches one rank and type, and Squeeze its axes, inside loops."
                    raise UnsupportedError(problem, fix) from None
                tried.add(refuted)
            else:
                assert results is not None, "prepared feeds always suit their variant"
                return compiled, assemble(compiled.forms, results)

    def _suited(self, arrays: Mapping[str, Array], base: Variant) -> Compiled:
        while True:
            variant = replace(
                base,
                inputs=tuple((name, _rank(array)) for name, array in arrays.items()),
                values=tuple(
                    (name, array.shape, array.tobytes())
                    for name, array in arrays.items()
                    if name in self._needed_values
                ),
                sizes=tuple(
                    ((name, axis), size)
                    for name, array in arrays.items()
                    for axis, size in enumerate(array.shape)
                    if (name, axis) in self._needed_axes
                ),
            )
            try:
                return self.get(variant)
            except NeedsFeeds as needs:
                self._learn(needs, arrays)

    def _learn(self, needs: NeedsFeeds, arrays: Mapping[str, Array]) -> None:
        values = {
            name
            for name in needs.inputs - self._needed_values
            if arrays[name].size <= LARGEST_COMPILED_INPUT and arrays[name].dtype != OBJECT
        }
        if not values and needs.axes <= self._needed_axes:
            problem = (
                f"{needs.what} must be known when compiling, but the model computes it from data."
            )
            raise UnsupportedError(
                problem, "make it a constant, or an input.", needs.node
            ) from None
        self._needed_values |= values
        self._needed_axes |= needs.axes


def _rank(array: Array) -> int | None:
    if array.dtype == OBJECT and array.ndim == 0 and isinstance(items := array.item(), list):
        ranks = {item.ndim for item in items}
        return ranks.pop() if len(ranks) == 1 else None
    return array.ndim
