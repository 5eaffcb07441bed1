"""Integer expressions over symbols: tensor sizes, indices into tensors, and conditions on both.

A `Dim` is a plain int or an interned `Expr` in normal form, so `==` means "provably equal". The
normal form is a polynomial over symbols and a few calls. A remainder is stored as `a - b * (a //
b)`, so that taking an index apart and putting it together again cancels by plain algebra.
A condition is a `Dim` that is 0 or 1: `&` of two conditions is their product.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, Literal, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from onnxjit.locks import new_lock

Function = Literal["div", "min", "max", "nonnegative", "group"]

LARGEST = 2**60
"""No size or run-time value used as one goes beyond this, so sums of a few cannot overflow."""

MOST_ELEMENTS = LARGEST // 2
"""No tensor has more. It is below `LARGEST`, so a size that was clamped to that is too large."""

_REMEMBERED = 8192
_interned: WeakValueDictionary[object, Any] = WeakValueDictionary()
_interning = new_lock()
_E = TypeVar("_E", bound="Expr")


def _intern(key: object, finished: _E) -> _E:
    """`finished`, unless another thread has just made the same expression."""
    with _interning:
        first: _E = _interned.setdefault(key, finished)
    return first


class Expr:
    """An integer that is known only at run time, and lies within `low` and `high`."""

    low: int
    high: int
    symbols: frozenset[Symbol]
    terms: Terms
    __array_ufunc__ = None

    @cached_property
    def text(self) -> str:
        return " + ".join(_term_text(*term) for term in self.terms.items()).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time")

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, _DIMS) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, _DIMS) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, other, -1) if isinstance(other, _DIMS) else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Expr, ...]
Terms: TypeAlias = dict[Monomial, int]
_DIMS = (int, Expr)


class Symbol(Expr):
    """A named unknown. An index has an `extent`, and takes every value below it."""

    extent: Dim | None

    def __new__(
        cls, name: str, low: int = 0, high: int = LARGEST, extent: Dim | None = None
    ) -> Symbol:
        key = (name, low, high, extent)
        self: Symbol | None = _interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.text, self.low, self.high, self.extent = key
            self.symbols = frozenset([self])
            self.terms = {(self,): 1}
            self = _intern(key, self)
        return self


class Call(Expr):
    """A function that polynomials cannot express. A "div" rounds down, and its divisor is positive.

    "group" is a pair of brackets: it keeps a sum of sizes from being multiplied out.
    """

    function: Function
    args: Shape

    def __new__(cls, function: Function, args: Shape, low: int, high: int) -> Call:
        self: Call | None = _interned.get((function, args))
        if self is None:
            self = super().__new__(cls)
            self.function, self.args, self.low, self.high = function, args, low, high
            self.text = f"{'' if function == 'group' else function}({', '.join(map(str, args))})"
            self.symbols = symbols_in(args)
            self.terms = {(self,): 1}
            self = _intern((function, args), self)
        return self


def index(name: str, extent: Dim) -> Symbol:
    """A symbol that counts from 0 to below `extent`."""
    return Symbol(name, 0, max(bounds(extent)[1] - 1, 0), extent)


def bounds(dim: Dim) -> tuple[int, int]:
    return (dim, dim) if isinstance(dim, int) else (dim.low, dim.high)


def symbols_in(dims: Iterable[Dim]) -> frozenset[Symbol]:
    return frozenset().union(*(dim.symbols for dim in dims if isinstance(dim, Expr)))


def is_from_data(dim: Dim) -> bool:
    """Whether `dim` rests on a tensor's elements, which unlike its sizes may be anything."""
    return any(symbol.low < 0 for symbol in symbols_in([dim]))


def depends(dim: Dim, symbol: Symbol) -> bool:
    return isinstance(dim, Expr) and symbol in dim.symbols


def terms(dim: Dim) -> Terms:
    if isinstance(dim, Expr):
        return dim.terms
    return {(): dim} if dim else {}


def polynomial(parts: Mapping[Monomial, int]) -> Dim:
    """The normal form of a sum of coefficients times monomials."""
    kept = {monomial: factor for monomial, factor in parts.items() if factor}
    if not kept:
        return 0
    if len(kept) == 1:
        ((monomial, factor),) = kept.items()
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    key = frozenset(kept.items())
    self: Expr | None = _interned.get(key)
    if self is None:
        self = Expr()
        self.terms, self.low, self.high, self.symbols = {}, 0, 0, frozenset()
        for _, monomial, low, high, symbols in sorted(map(_facts, kept), key=itemgetter(0)):
            factor = self.terms[monomial] = kept[monomial]
            self.low += factor * (low if factor > 0 else high)
            self.high += factor * (high if factor > 0 else low)
            self.symbols |= symbols
        self = _intern(key, self)
    return self


def _term_text(monomial: Monomial, factor: int) -> str:
    names = "*".join(atom.text for atom in monomial)
    if not names:
        return str(factor)
    return {1: "", -1: "-"}.get(factor, f"{factor}*") + names


@lru_cache(maxsize=_REMEMBERED)
def _facts(monomial: Monomial) -> tuple[tuple[bool, str], Monomial, int, int, frozenset[Symbol]]:
    """Its place among the terms of a polynomial, itself, its bounds and its symbols."""
    low = high = 1
    for atom in monomial:
        corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
        low, high = min(corners), max(corners)
    return (not monomial, str(monomial)), monomial, low, high, symbols_in(monomial)


@lru_cache(maxsize=_REMEMBERED)
def _add(a: Expr, b: Dim, sign: int = 1) -> Dim:
    parts = a.terms.copy()
    for monomial, factor in terms(b).items():
        parts[monomial] = parts.get(monomial, 0) + sign * factor
    return polynomial(parts)


def total(dims: Iterable[Dim]) -> Dim:
    parts: Terms = {}
    for dim in dims:
        for monomial, factor in terms(dim).items():
            parts[monomial] = parts.get(monomial, 0) + factor
    return polynomial(parts)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


@lru_cache(maxsize=_REMEMBERED)
def _multiply(a: Expr, b: Dim) -> Dim:
    parts: Terms = {}
    for left, m in a.terms.items():
        for right, n in terms(b).items():
            # A condition times itself is that condition.
            fresh = (x for x in right if not (x in left and x.low >= 0 and x.high <= 1))
            monomial = tuple(sorted((*left, *fresh), key=str)) if right else left
            parts[monomial] = parts.get(monomial, 0) + m * n
    return polynomial(parts)


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _split_multiples(dim: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """`quotient, rest` with `dim == quotient * divisor + rest`, moving whole terms only."""
    leading, scale = max(terms(divisor).items(), key=lambda term: len(term[0]))
    parts: Terms = {}
    for monomial, factor in terms(dim).items():
        if factor % scale == 0 and (rest := _without(monomial, leading)) is not None:
            parts[rest] = factor // scale
    quotient = polynomial(parts)
    return quotient, dim - quotient * divisor


def exact_quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """`dim / divisor`, if the division provably leaves nothing."""
    if divisor == 0:
        return None
    quotient: Dim = 0
    for _ in range(len(terms(dim)) + 1):
        if dim == 0:
            return quotient
        leading, scale = max(terms(divisor).items(), key=_graded)
        monomial, factor = max(terms(dim).items(), key=_graded)
        if factor % scale or (rest := _without(monomial, leading)) is None:
            return None
        step = polynomial({rest: factor // scale})
        quotient, dim = quotient + step, dim - step * divisor
    return None


def _graded(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), [atom.text for atom in term[0]]


def _common_factor(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    monomials, factors = zip(*parts)
    shared = Counter(monomials[0])
    for monomial in monomials[1:]:
        shared &= Counter(monomial)
    atoms = (atom for atom in shared.elements() if atom.low >= 0)
    return polynomial({tuple(atoms): math.gcd(*factors)})


def _is_below(dim: Dim, limit: Dim) -> bool:
    """Whether `0 <= dim < limit` is provable."""
    return bounds(dim)[0] >= 0 and bounds(limit - 1 - _ceiling(dim))[0] >= 0


@lru_cache(maxsize=_REMEMBERED, typed=True)
def _ceiling(dim: Dim) -> Dim:
    """An upper bound on `dim`, with each index that raises it at the end of its extent."""

    def last(atom: Expr) -> Dim:
        if isinstance(atom, Symbol) and atom.extent is not None:
            return atom.extent - 1
        return atom

    if not any(symbol.extent is not None for symbol in symbols_in([dim])):
        return dim
    return total(
        factor * product(map(last, monomial))
        if factor > 0 and all(atom.low >= 0 for atom in monomial)
        else polynomial({monomial: factor})
        for monomial, factor in terms(dim).items()
    )


def _coarsenings(dim: Dim, steps: Iterable[Dim]) -> Iterator[tuple[Dim, Dim]]:
    """Each `step, dim // step` for which the division needs no call."""
    for step in steps:
        if step == 1:
            continue
        quotient, rest = _split_multiples(dim, step)
        if isinstance(step, int):
            carry = terms(rest).get((), 0) // step
            quotient, rest = quotient + carry, rest - carry * step
        if _is_below(rest, step):
            yield step, quotient


@lru_cache(maxsize=_REMEMBERED)
def _divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if len(terms(b)) > 1:
        whole = exact_quotient(a, b)
        return _division(a, b) if whole is None else whole
    quotient, rest = _split_multiples(a, b)
    if isinstance(b, int):
        carry = terms(rest).get((), 0) // b
        quotient, rest = quotient + carry, rest - carry * b
    if rest == 0 or _is_below(rest, b):
        return quotient
    (unit,) = terms(b).items()
    steps = (_common_factor((term, unit)) for term in terms(rest).items() if term[0])
    for step, coarse in _coarsenings(rest, steps):
        return quotient + coarse // (b // step)
    for monomial, factor in terms(rest).items():
        match monomial:
            case (Call(function="div", args=(top, bottom)) as inner,) if factor == 1:
                return quotient + (top + (rest - inner) * bottom) // (bottom * b)
    return quotient + _division(rest, b)


def _division(a: Dim, b: Dim) -> Dim:
    corners = [top // max(bottom, 1) for top in bounds(a) for bottom in bounds(b)]
    return _call("div", (a, b), min(corners), max(corners))


def _call(function: Function, args: Shape, low: int, high: int) -> Dim:
    return low if low == high else Call(function, args, low, high)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


@lru_cache(maxsize=_REMEMBERED)
def _never_negative(dim: Dim, splits: int = 3) -> bool:
    """Each split on a min or a max doubles the work, so there are only a few."""
    if bounds(dim)[0] >= 0 or bounds(_ceiling(-dim))[1] <= 0:
        return True
    for monomial, factor in terms(dim).items() if splits else ():
        match monomial:
            case (Call(function="min" | "max" as function, args=args) as call,):
                helps = (function == "max") == (factor > 0)
                cases = (_never_negative(dim + factor * (arg - call), splits - 1) for arg in args)
                return any(cases) if helps else all(cases)
    return False


@lru_cache(maxsize=_REMEMBERED)
def _nonnegative(dim: Dim) -> Dim:
    if isinstance(dim, int):
        return int(dim >= 0)
    if _never_negative(dim):
        return 1
    if _never_negative(-dim - 1):
        return 0
    steps = sorted({abs(factor) for monomial, factor in dim.terms.items() if monomial})
    for _, coarse in _coarsenings(dim, reversed(steps)):
        return _nonnegative(coarse)
    if next(iter(dim.terms.values())) < 0:
        return 1 - _nonnegative(-dim - 1)
    return Call("nonnegative", (dim,), 0, 1)


def at_most(a: Dim, b: Dim) -> Dim:
    return _nonnegative(b - a)


def below(a: Dim, b: Dim) -> Dim:
    return _nonnegative(b - a - 1)


def same(a: Dim, b: Dim) -> Dim:
    return at_most(a, b) * at_most(b, a)


def within(dim: Dim, start: Dim, stop: Dim) -> Dim:
    return at_most(start, dim) * below(dim, stop)


def divides(count: Dim, size: Dim) -> Dim:
    """Whether `size` can be cut into `count` equal parts, of which there is at least one."""
    return 0 if count == 0 else below(0, count) * same(size % count, 0)


def either(a: Dim, b: Dim) -> Dim:
    return a + b - a * b


def choose(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    return if_false + condition * (if_true - if_false)


def smaller(a: Dim, b: Dim) -> Dim:
    return _extreme("min", a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b)


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return smaller(larger(dim, low), high)


@lru_cache(maxsize=_REMEMBERED, typed=True)
def _extreme(function: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
    for first, second in ((a, b), (b, a)):
        if at_most(first, second) == 1:
            return first if function == "min" else second
    pick = min if function == "min" else max
    low, high = map(pick, bounds(a), bounds(b))
    return _call(function, tuple(sorted((a, b), key=str)), low, high)


def grouped(size: Dim) -> Dim:
    """`size` as a single term, so that it can be a stride or a divisor of an index."""
    if len(terms(size)) <= 1:
        return size
    factor = _common_factor(terms(size).items())
    rest = size // factor
    low, high = bounds(rest)
    return factor * _call("group", (rest,), max(low, 0), high)


_FUNCTIONS: Mapping[Function, Any] = {
    "div": _divide,
    "min": smaller,
    "max": larger,
    "nonnegative": _nonnegative,
    "group": grouped,
}


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """`dim` with symbols replaced. With a number for every symbol, this evaluates it."""
    if isinstance(dim, int) or dim.symbols.isdisjoint(values):
        return dim
    if isinstance(dim, Symbol):
        return values[dim]
    if isinstance(dim, Call):
        result: Dim = _FUNCTIONS[dim.function](*(substitute(arg, values) for arg in dim.args))
        return result
    parts: Terms = {}
    for monomial, factor in dim.terms.items():
        replaced: Dim = 1
        for atom in monomial:
            replaced = replaced * substitute(atom, values)
        for new, scale in terms(replaced).items():
            parts[new] = parts.get(new, 0) + factor * scale
    return polynomial(parts)


def with_calls(dim: Dim, symbol: Symbol, change: Callable[[Call], Dim]) -> Dim:
    """`dim` after `change` to each call that depends on `symbol`, from the innermost out."""

    def changed(atom: Expr) -> Dim:
        if not isinstance(atom, Call) or symbol not in atom.symbols:
            return atom
        args = tuple(with_calls(arg, symbol, change) for arg in atom.args)
        call = atom if args == atom.args else _FUNCTIONS[atom.function](*args)
        if isinstance(call, Call) and symbol in call.symbols:
            return change(call)
        return with_calls(call, symbol, change)

    return total(factor * product(map(changed, atoms)) for atoms, factor in terms(dim).items())


def evaluate(dim: Dim, values: Mapping[Symbol, Dim]) -> int:
    result = substitute(dim, values)
    assert isinstance(result, int), f"{result} has no value yet"
    return result


def stride(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows when `symbol` does, or None if that is not the same everywhere."""
    if not depends(dim, symbol):
        return 0
    parts: Terms = {}
    for monomial, factor in terms(dim).items():
        rest = _without(monomial, (symbol,))
        if any(symbol in atom.symbols for atom in (monomial if rest is None else rest)):
            return None
        if rest is not None:
            parts[rest] = factor
    return polynomial(parts)


def calls_in(dim: Dim) -> Iterator[Call]:
    for monomial in terms(dim):
        for atom in monomial:
            if isinstance(atom, Call):
                yield atom
                for arg in atom.args:
                    yield from calls_in(arg)


def typical(dim: Dim) -> int:
    """A plausible value, for ranking sizes and strides. No result may depend on it."""
    return evaluate(dim, dict.fromkeys(symbols_in([dim]), 128))


def flatten(indices: Iterable[Dim], extents: Iterable[Dim]) -> Dim:
    """The row-major position of `indices`."""
    position: Dim = 0
    for value, extent in zip(indices, extents, strict=True):
        position = position * grouped(extent) + value
    return position


def unflatten(position: Dim, extents: Iterable[Dim]) -> Shape:
    """The inverse of `flatten`."""
    sizes = [grouped(extent) for extent in extents]
    if not sizes:
        return ()
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(position % size if size != 0 else 0)
        position = position // size if size != 0 else 0
    return (position if sizes[0] != 1 else 0, *reversed(indices))
