"""A place in a kernel's loop nest, where dims and scalar expressions become instructions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Protocol

from onnxjit.cpu import arithmetic
from onnxjit.cpu.arithmetic import memory_kind, register_kind
from onnxjit.ir import dims
from onnxjit.ir.dims import Call, Dim, Expr, Symbol
from onnxjit.ir.primitives import neutral
from onnxjit.kernels import scalar as s
from onnxjit.kernels.program import Loops, extent
from onnxjit.native.function import Function, Variable
from onnxjit.native.target import Target
from onnxjit.native.values import (
    BIT,
    I32,
    I64,
    U64,
    Kind,
    Number,
    Value,
    from_lanes,
    matched,
    multiply_add,
)

_LONGEST_UNROLLED_FOLD = 9
_WIDE_ROW_BYTES = 512
_ROWS_AHEAD = 8


class Arguments(Protocol):
    """Where a function finds what no loop of its own defines."""

    def size(self, symbol: Symbol) -> Value: ...

    def pointer(self, buffer: s.Buffer) -> Value: ...


@lru_cache(maxsize=64)
def _lane(lanes: int) -> Symbol:
    return dims.index("lane", lanes)


def _by_blocks(loop: Symbol, lanes: int) -> tuple[Symbol, Dim]:
    """A symbol that counts whole vectors of `loop`, and `loop` in terms of it and the lane."""
    block = Symbol(f"{loop}/{lanes}", 0, loop.high // lanes)
    return block, block * lanes + _lane(lanes)


def widest_regular(loop: Symbol, used: Sequence[Dim], choices: Sequence[int]) -> int:
    """The first number of lanes that keeps each vector of `loop` contiguous, or else the last."""
    for lanes in choices[:-1]:
        values = {loop: _by_blocks(loop, lanes)[1]}
        if all(dims.stride(dims.substitute(dim, values), _lane(lanes)) in (0, 1) for dim in used):
            return lanes
    return choices[-1]


@dataclass(frozen=True)
class Site:
    """Inside a vector loop, values that vary from lane to lane have `lanes` lanes, and others one.

    `renamed` gives loops in terms of other symbols, and `mask` says which lanes are in bounds.
    """

    f: Function
    target: Target
    arguments: Arguments
    indices: Mapping[Symbol, Value] = field(default_factory=dict)
    renamed: Mapping[Symbol, Dim] = field(default_factory=dict)
    pointers: Mapping[s.Buffer, Value] = field(default_factory=dict)
    lanes: int = 1
    mask: Value | None = None

    def at(self, loop: Symbol, index: Value | Dim) -> Site:
        if not isinstance(index, Value):
            return replace(self, renamed={**self.renamed, loop: index})
        return replace(self, indices={**self.indices, loop: index})

    def at_position(self, loops: Loops, position: Value) -> Site:
        """With `loops` at the indices that have this row-major position."""
        site = self
        for loop in reversed(loops[1:]):
            size = self.dim(extent(loop))
            quotient = unsigned_quotient(position, size)
            site, position = site.at(loop, position - quotient * size), quotient
        return site.at(loops[0], position) if loops else site

    def using(self, pointers: Mapping[s.Buffer, Value]) -> Site:
        return replace(self, pointers={**self.pointers, **pointers})

    def pointer(self, buffer: s.Buffer) -> Value:
        return self.pointers[buffer] if buffer in self.pointers else self.arguments.pointer(buffer)

    def _unless_empty(self, loop: Symbol) -> AbstractContextManager[None]:
        """No load may be hoisted out of a loop without trips: its memory may not exist."""
        size = extent(loop)
        return nullcontext() if dims.bounds(size)[0] > 0 else self.f.when(self.dim(size) > 0)

    def nest(self, loops: Loops) -> Iterator[Site]:
        """`for inner in site.nest(loops)` builds its body once, inside those loops."""
        if not loops:
            yield self
            return
        with self._unless_empty(loops[0]), self.f.loop(0, self.dim(extent(loops[0]))) as index:
            yield from self.at(loops[0], index).nest(loops[1:])

    def either(self, condition: Dim) -> Iterator[bool]:
        """As `Function.either`, but builds only the sides that can be taken."""
        if isinstance(condition, int):
            yield bool(condition)
        else:
            yield from self.f.either(self.condition(condition))

    def vectors(
        self,
        loop: Symbol,
        widths: Sequence[int],
        start: Number = 0,
        stop: Value | None = None,
        *,
        masked_tail: bool = False,
    ) -> Iterator[Site]:
        """Covers `loop` with vectors of each width in turn, then a partial one.

        Each width divides those before it and `start`. So it does `stop`, unless that is the end.
        A partial vector of known length is just that narrow, unless `masked_tail` is asked for.
        """
        f, size = self.f, extent(loop)
        end = self.dim(size) if stop is None else stop
        done = matched(end, start)[1]
        left = size
        for lanes in dict.fromkeys(widths):
            if isinstance(left, int) and left < lanes:
                continue
            block, position = _by_blocks(loop, lanes)
            blocks = unsigned_quotient(done, lanes), unsigned_quotient(end, lanes)
            with self._unless_empty(loop), f.loop(*blocks) as index:
                yield self.at(block, index)._across(loop, position, lanes)
            done = unsigned_quotient(end, lanes) * lanes
            left = left % lanes if isinstance(left, int) else left
        if left == 0 or widths[-1] == 1:
            return
        with f.when(done < end):
            lanes = widths[-1]
            if isinstance(left, int) and not masked_tail:
                yield self._across(loop, size - left + (_lane(left) if left > 1 else 0), left)
                return
            block, position = _by_blocks(loop, lanes)
            inner = self.at(block, unsigned_quotient(done, lanes))._across(loop, position, lanes)
            remaining = (end - done).to(I32)
            yield replace(inner, mask=f.vector(range(lanes), I32) < remaining)

    def vector(self, loop: Symbol, start: Value, lanes: int) -> Site:
        """One whole vector of `loop`. `start` is a multiple of `lanes`."""
        block, position = _by_blocks(loop, lanes)
        return self.at(block, unsigned_quotient(start, lanes))._across(loop, position, lanes)

    def _across(self, loop: Symbol, position: Dim, lanes: int) -> Site:
        indices = {**self.indices, _lane(lanes): self.f.vector(range(lanes))}
        return replace(self, indices=indices, renamed={**self.renamed, loop: position}, lanes=lanes)

    def dim(self, dim: Dim) -> Value:
        return self._dim(dims.substitute(dim, self.renamed))

    def _dim(self, dim: Dim, known: dict[Call, Value] | None = None) -> Value:
        if isinstance(dim, int):
            return self.f.constant(dim)
        if isinstance(dim, Symbol):
            return self.indices[dim] if dim in self.indices else self.arguments.size(dim)
        known = {} if known is None else known
        if isinstance(dim, Call):
            if dim not in known:
                known[dim] = self._call(dim, [self._dim(x, known) for x in dim.args])
            return known[dim]
        terms = []
        for monomial, factor in dim.terms.items():
            if not monomial:
                terms.append(self.f.constant(factor))
                continue
            first, *rest = _outermost_first([self._dim(x, known) for x in monomial])
            term = first * factor
            for value in rest:
                term *= value
            terms.append(term)
        first, *rest = _outermost_first(terms)
        return sum(rest, first)

    def _call(self, call: Call, arguments: list[Value]) -> Value:
        a, b = arguments[0], arguments[-1]
        match call.function:
            case "min":
                return a.at_most(b)
            case "max":
                return a.at_least(b)
            case "nonnegative":
                return (a >= 0).to(I64)
            case "div" if dims.bounds(call.args[0])[0] >= 0:
                return unsigned_quotient(a, b)
            case "div":
                sign = a >> 63
                return unsigned_quotient(a ^ sign, b) ^ sign
        return a

    def condition(self, dim: Dim) -> Value:
        return self._condition(dims.substitute(dim, self.renamed))

    def _condition(self, dim: Dim) -> Value:
        """Takes a product of comparisons apart again, so that each can be hoisted."""
        if isinstance(dim, int):
            return self.f.constant(dim, BIT)
        atoms = {atom: 0 for monomial in dim.terms for atom in monomial}
        if len(atoms) > 8 or not all(_is_comparison(atom) for atom in atoms):
            return self._dim(dim).differs(0)
        tests = {atom: self._nonnegative(atom.args[0]) for atom in atoms if isinstance(atom, Call)}
        last = max(tests, key=lambda atom: tests[atom].scope.depth)
        if_false = dims.polynomial({m: c for m, c in dim.terms.items() if last not in m})
        extra = {tuple(x for x in m if x is not last): c for m, c in dim.terms.items() if last in m}
        if_true = if_false + dims.polynomial(extra)
        return tests[last].select(self._condition(if_true), self._condition(if_false))

    def _nonnegative(self, dim: Dim) -> Value:
        lane = _lane(self.lanes)
        step = dims.stride(dim, lane)
        if not isinstance(step, int) or not 0 < abs(step) < 2**20:
            return self._dim(dim) >= 0
        # Comparing lanes takes half the work in 32 bits.
        first = self._dim(dim - step * lane).at_least(-(2**30)).at_most(2**30).to(I32)
        return self.f.vector([-step * i for i in range(self.lanes)], I32) <= first

    def value(self, x: s.Scalar, known: dict[s.Scalar, Value] | None = None) -> Value:
        known = {} if known is None else known
        if x not in known:
            known[x] = self._value(x, known)
        return known[x]

    def _value(self, x: s.Scalar, known: dict[s.Scalar, Value]) -> Value:
        kind = register_kind(x.dtype)
        match x:
            case s.Literal():
                return self.f.constant(x.value, kind)
            case s.Position():
                return self.condition(x.value) if kind is BIT else self.dim(x.value).to(kind)
            case s.Load():
                return self.load(x, known)
            case s.Choose():
                return self._choose(x, known)
            case s.Fold():
                return self._fold_in_lanes(x)
        assert isinstance(x, s.Apply)
        operands = [self.value(operand, known) for operand in x.arguments]
        if x.function == "cast":
            return arithmetic.cast(operands[0], x.dtype, self.target)
        if x.function == "bitcast":
            return arithmetic.bitcast(operands[0], x.arguments[0].dtype, x.dtype, self.target)
        return arithmetic.apply(x.function, *operands)

    def _choose(self, x: s.Choose, known: dict[s.Scalar, Value]) -> Value:
        condition = self.condition(x.condition)
        if condition.lanes > 1:
            masks = [m if self.mask is None else m & self.mask for m in (condition, ~condition)]
            sides = [
                replace(self, mask=mask).value(y, dict(known))
                for mask, y in zip(masks, x.operands())
            ]
            return condition.select(*sides)
        if (padded := self._load_or_fill(x, condition)) is not None:
            return padded
        result = Variable(self.f.constant(0, register_kind(x.dtype), self.lanes))
        for taken in self.f.either(condition):
            result.set(self.value(x.if_true if taken else x.if_false, dict(known)))
        return result.get()

    def _load_or_fill(self, x: s.Choose, condition: Value) -> Value | None:
        """Padding without a branch: outside, the load is pointed at a vector of the fill."""
        load, fill, kind = x.if_true, x.if_false, memory_kind(x.dtype)
        if not isinstance(load, s.Load) or not isinstance(fill, s.Literal) or load.lookups:
            return None
        pointer, step = self.address(load, {})
        if step is None or step.number != 1 or kind is not register_kind(x.dtype):
            return None
        source = condition.select(pointer, self.f.table([fill.value] * self.lanes, kind))
        return self.f.load(source, kind, self.lanes, self.mask, steady=True)

    def _fold_in_lanes(self, fold: s.Fold) -> Value:
        """Each lane folds on its own."""
        total = self.new_total(fold, self.lanes)
        loops, unrolled = fold.loops, [self]
        while loops and isinstance(count := extent(loops[-1]), int):
            if not 0 < count * len(unrolled) <= _LONGEST_UNROLLED_FOLD:
                break
            unrolled = [site.at(loops[-1], i) for i in range(count) for site in unrolled]
            loops = loops[:-1]
        for outer in self.nest(loops):
            if loops == fold.loops and loops:
                outer._prefetch_down(fold)
            for site in unrolled:
                replace(outer, renamed=site.renamed).accumulate(fold, total, masked=False)
        return total.get()

    def _prefetch_down(self, fold: s.Fold) -> None:
        """Processors do not follow a column of a wide matrix by themselves."""
        for load in s.loads(fold.body) if self.lanes > 1 else ():
            down, size = dims.stride(load.offset, fold.loops[-1]), load.dtype.itemsize
            if load.lookups or down is None or dims.typical(down) * size < _WIDE_ROW_BYTES:
                continue
            pointer, step = self.address(load, {})
            if step is not None and step.number == 1:
                ahead = pointer.moved(self.dim(down * (_ROWS_AHEAD * size)))
                for line in range(0, self.lanes * size, 64):
                    self.f.prefetch(ahead.moved(line))

    def new_total(self, fold: s.Fold, lanes: int) -> Variable:
        first = neutral(fold.combiner, fold.dtype)
        return Variable(self.f.constant(first, register_kind(fold.dtype), lanes))

    def accumulate(
        self,
        fold: s.Fold,
        total: Variable,
        *,
        masked: bool,
        known: dict[s.Scalar, Value] | None = None,
    ) -> None:
        """Joins this site's term to `total`. If `masked`, lanes out of bounds add nothing."""
        before, known = total.get(), known or {}
        if fold.factors:
            a, b = (self.value(factor, known) for factor in fold.factors)
            after = multiply_add(a, b, before)
        else:
            after = arithmetic.join(fold.combiner, before, self.value(fold.body, known))
        total.set(self.mask.select(after, before) if masked and self.mask is not None else after)

    def address(self, x: s.Load, known: dict[s.Scalar, Value]) -> tuple[Value, Value | None]:
        """The first lane's pointer and the step to the next lane's, or else a pointer per lane."""
        kind, lane = memory_kind(x.dtype), _lane(self.lanes)
        offset = dims.substitute(x.offset, self.renamed)
        step = dims.stride(offset, lane)
        moves = [
            self.value(y.index, known).at_most(self.dim(y.extent - 1)).at_least(0)
            * self.dim(y.stride)
            for y in x.lookups
        ]
        regular = step is not None and all(move.lanes == 1 for move in moves)
        base = dims.substitute(offset, {lane: 0}) if regular else offset
        pointer = self.pointer(x.buffer)
        # One step for each depth of loop leaves the least to do in the innermost.
        parts = [self._dim(dims.polynomial({m: c})) for m, c in dims.terms(base).items() if m]
        for part in _outermost_first(parts + moves):
            pointer = pointer.moved(part, kind)
        pointer = pointer.moved(dims.terms(base).get((), 0), kind)
        return pointer, self._dim(step) if step is not None and regular else None

    def load(self, x: s.Load, known: dict[s.Scalar, Value], *, steady: bool = True) -> Value:
        f, kind, lanes = self.f, memory_kind(x.dtype), self.lanes
        pointer, step = self.address(x, known)
        if step is None:
            raw = f.load(pointer, kind, lanes, self.mask, steady=steady)
        elif step.number == 0 and self.mask is None:
            raw = f.load(pointer, kind, steady=steady)
        elif step.number == 0 and self.mask is not None:
            # With every lane off, the address may be out of bounds.
            safe = self.mask.anywhere().select(pointer, f.table([0], I64))
            raw = f.load(safe, kind, steady=steady)
        elif step.number == 1:
            raw = f.load(pointer, kind, lanes, self.mask, steady=steady)
        elif step.number in (-1, 2) and lanes > 1:
            raw = self._load_shuffled(pointer, kind, int(step.number), steady)
        elif self.mask is None:
            places = (pointer.moved(step * lane, kind) for lane in range(lanes))
            raw = from_lanes([f.load(place, kind, steady=steady) for place in places])
        else:
            places_ = pointer.moved(f.vector(range(lanes)) * step, kind)
            raw = f.load(places_, kind, lanes, self.mask, steady=steady)
        return arithmetic.from_memory(raw, x.dtype, self.target)

    def _load_shuffled(self, pointer: Value, kind: Kind, step: int, steady: bool) -> Value:
        """Lanes that lie close together, from whole vectors that reach no further than they do."""
        lanes = self.lanes
        places = [lane * step for lane in range(lanes)]
        starts = dict.fromkeys((min(places), max(places) - lanes + 1))
        read = [start + i for start in starts for i in range(lanes)]
        halves = []
        for start in starts:
            wanted = [
                places.index(at) if at in places else lanes for at in range(start, start + lanes)
            ]
            mask = None if self.mask is None else self.mask.shuffled(wanted, self.mask.like(0))
            halves.append(self.f.load(pointer.moved(start, kind), kind, lanes, mask, steady=steady))
        return halves[0].shuffled([read.index(place) for place in places], halves[-1])

    def store(self, target: s.Load, value: Value) -> None:
        f, kind = self.f, memory_kind(target.dtype)
        raw = arithmetic.to_memory(value, target.dtype, self.target).spread(self.lanes)
        pointer, step = self.address(target, {})
        if step is None or step.number == 1 or self.lanes == 1:
            f.store(raw, pointer, self.mask)
        elif self.mask is None:
            for lane in range(self.lanes):
                f.store(raw.lane(lane), pointer.moved(step * lane, kind))
        else:
            f.store(raw, pointer.moved(f.vector(range(self.lanes)) * step, kind), self.mask)


def _is_comparison(atom: Expr) -> bool:
    return isinstance(atom, Call) and atom.function == "nonnegative"


def _outermost_first(values: list[Value]) -> list[Value]:
    return sorted(values, key=lambda value: (value.lanes, value.scope.depth))


def unsigned_quotient(a: Value, b: Value | int) -> Value:
    """`a // b` for an `a` that is not negative. A `b` of 0 counts as 1, so this cannot trap."""
    if isinstance(b, Value) and b.number is None:
        return (a.to(U64) / b.at_least(1).to(U64)).to(I64)
    divisor = max(int(b if isinstance(b, int) else b.number or 0), 1)
    if a.number is not None:
        return a.like(int(a.number) // divisor)
    return (a.to(U64) / divisor).to(I64)
