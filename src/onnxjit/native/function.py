"""Builds LLVM functions from structured control flow, so a generator reads like the code it emits.

An instruction without side effects is placed outside every loop that its operands allow, and
only once. That is all the hoisting and merging that kernels need, so LLVM's slow middle end is
skipped.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from onnxjit.native.values import BIT, I32, I64, PTR, U8, Kind, Number, Value, matched

_LINES_PER_PART = 1000


@dataclass(eq=False)
class Scope:
    """`fence` is the innermost conditional scope around this one: no load may leave that."""

    depth: int = 0
    fence: Scope | None = None
    repeats: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Module:
    """Hands its functions to `sink` as they are finished, in texts that can be compiled apart."""

    def __init__(self, sink: Callable[[str], None]) -> None:
        self._sink = sink
        self._unfinished: list[Function] = []
        self._finished: list[Function] = []
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self._data: dict[str, str] = {}
        self._data_names: dict[str, str] = {}

    def function(
        self, name: str, result: Kind | None, *parameters: Kind, attributes: str = ""
    ) -> Function:
        self.functions[name] = Function(self, name, result, parameters, attributes)
        self._unfinished.append(self.functions[name])
        return self.functions[name]

    def data(self, initializer: str) -> str:
        """The name of a read-only global, given as its type and value."""
        name = self._data_names.setdefault(initializer, f"data{len(self._data_names)}")
        self._data[name] = f"@{name} = private constant {initializer}, align 64"
        return name

    @contextmanager
    def unit(self) -> Iterator[None]:
        """The functions that are begun inside this are finished at its end."""
        outer, self._unfinished = self._unfinished, []
        yield
        for function in self._unfinished:
            self._finished.append(function)
            if sum(len(f.entry.lines) for f in self._finished) > _LINES_PER_PART:
                self.flush()
        self._unfinished = outer

    def flush(self) -> None:
        if self._finished:
            self._sink(self._with_what_it_uses(self._finished))
        self._finished = []

    def _with_what_it_uses(self, functions: list[Function]) -> str:
        text = "\n".join(map(str, functions))
        used = dict.fromkeys(re.findall(r"@([\w.]+)", text)).keys() - {f.name for f in functions}
        outside = (
            self.functions[n].declaration
            if n in self.functions
            else self._data.get(n) or self.declarations[n]
            for n in sorted(used)
        )
        return "\n".join((*outside, text))


class Variable:
    """A mutable local. LLVM turns it into registers."""

    def __init__(self, initial: Value) -> None:
        self.kind, self.lanes, self.function = initial.kind, initial.lanes, initial.function
        self.address = self.function.stack(initial.type)
        self.set(initial)

    def get(self) -> Value:
        text = f"load {self.kind.spelled(self.lanes)}, {self.address}"
        return self.function.effect(text, self.kind, self.lanes)

    def set(self, value: Number) -> None:
        _, new = matched(self.function.constant(0, self.kind, self.lanes), value)
        self.function.statement(f"store {new}, {self.address}")


class Function:
    def __init__(
        self, module: Module, name: str, result: Kind | None, kinds: Sequence[Kind], attributes: str
    ) -> None:
        self.module, self.name, self.result, self.attributes = module, name, result, attributes
        self.entry = self.scope = Scope()
        self._open = [self.entry]
        self.parameters = [Value(self, f"%p{i}", k, 1, self.entry) for i, k in enumerate(kinds)]
        self._allocations: list[str] = []
        self._count = 0
        self.after_trip: Callable[[], None] = lambda: None
        """Adds to the end of the body of each `loop`."""

    @property
    def _signature(self) -> str:
        result = self.result.name if self.result else "void"
        return f"{result} @{self.name}({', '.join(map(str, self.parameters))})"

    @property
    def declaration(self) -> str:
        return f"declare {self._signature} nounwind {self.attributes}"

    def __str__(self) -> str:
        end = "unreachable" if self.result else "ret void"
        body = "\n  ".join((*self._allocations, *self.entry.lines, end))
        return f"define {self._signature} nounwind {self.attributes} #0 {{\n  {body}\n}}"

    def _fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def constant(self, number: float, kind: Kind = I64, lanes: int = 1) -> Value:
        text = kind.literal(number)
        name = text if lanes == 1 else f"splat ({kind.name} {text})"
        return Value(self, name, kind, lanes, self.entry, number)

    def vector(self, numbers: Sequence[float], kind: Kind = I64) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], kind)
        text = ", ".join(f"{kind.name} {kind.literal(number)}" for number in numbers)
        return Value(self, f"<{text}>", kind, len(numbers), self.entry)

    def address_of(self, name: str) -> Value:
        return Value(self, f"@{name}", PTR, 1, self.entry)

    def table(self, numbers: Sequence[float], kind: Kind) -> Value:
        """A pointer to read-only data."""
        listed = ", ".join(f"{kind.name} {kind.literal(number)}" for number in numbers)
        content = (
            f"[{listed}]" if any(n or str(n) == "-0.0" for n in numbers) else "zeroinitializer"
        )
        return self.address_of(self.module.data(f"[{len(numbers)} x {kind.name}] {content}"))

    def stack(self, spelled: str) -> Value:
        name = self._fresh()
        self._allocations.append(f"{name} = alloca {spelled}")
        return Value(self, name, PTR, 1, self.entry)

    def pure(
        self, text: str, kind: Kind, lanes: int, *operands: Value, inside: Scope | None = None
    ) -> Value:
        scope = inside or self.entry
        for operand in operands:
            if operand.scope.depth > scope.depth:
                scope = operand.scope
        value = scope.known.get(text)
        # Leaving a branch gains nothing unless it also leaves a loop.
        while value is None and scope is not self.scope and not self._open[scope.depth + 1].repeats:
            scope = self._open[scope.depth + 1]
            value = scope.known.get(text)
        if value is None:
            value = scope.known[text] = Value(self, self._fresh(), kind, lanes, scope)
            scope.lines.append(f"{value.name} = {text}")
        return value if value.kind is kind else Value(self, value.name, kind, lanes, scope)

    def effect(self, text: str, kind: Kind, lanes: int = 1) -> Value:
        value = Value(self, self._fresh(), kind, lanes, self.scope)
        self.scope.lines.append(f"{value.name} = {text}")
        return value

    def statement(self, text: str) -> None:
        self.scope.lines.append(text)

    def pinned(self, value: Value) -> Value:
        """The same value, such that nothing computed from it moves out of the current scope."""
        return self.effect(f"bitcast {value} to {value.type}", value.kind, value.lanes)

    def _call(self, callee: str | Value, result: str, arguments: Sequence[Number]) -> str:
        values = [x if isinstance(x, Value) else self.constant(x) for x in arguments]
        if isinstance(callee, str):
            types = ", ".join(x.type for x in values)
            self.module.declarations.setdefault(callee, f"declare {result} @{callee}({types})")
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        return f"call {result} {name}({', '.join(map(str, values))})"

    def call(self, callee: str | Value, result: Kind, *arguments: Number) -> Value:
        return self.effect(self._call(callee, result.name, arguments), result)

    def run(self, callee: str | Value, *arguments: Number) -> None:
        """Calls a function that returns nothing."""
        self.statement(self._call(callee, "void", arguments))

    def call_pure(self, callee: str, kind: Kind, lanes: int, *arguments: Value) -> Value:
        return self.pure(
            self._call(callee, kind.spelled(lanes), arguments), kind, lanes, *arguments
        )

    def load(
        self,
        pointer: Value,
        kind: Kind,
        lanes: int = 1,
        mask: Value | None = None,
        *,
        steady: bool = False,
    ) -> Value:
        """Reads neighbouring elements, or gathers if `pointer` is a vector. Masked lanes give 0.

        A `steady` load may move out of loops: the caller knows that its memory will not change.
        """
        spelled = kind.spelled(lanes)
        operands = [pointer]
        if mask is None and pointer.lanes == 1:
            text = f"load {spelled}, {pointer}, align 1"
        else:
            operands.append(self._lanes_on(mask, lanes))
            name = self._masked("load" if pointer.lanes == 1 else "gather", pointer, kind, lanes)
            text = self._call(name, spelled, [*operands, self.constant(0, kind, lanes)])
        if steady:
            return self.pure(text, kind, lanes, *operands, inside=self.scope.fence)
        return self.effect(text, kind, lanes)

    def store(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        if mask is None and pointer.lanes == 1:
            self.statement(f"store {value}, {pointer}, align 1")
            return
        verb = "store" if pointer.lanes == 1 else "scatter"
        name = self._masked(verb, pointer, value.kind, value.lanes)
        self.run(name, value, pointer, self._lanes_on(mask, value.lanes))

    def _lanes_on(self, mask: Value | None, lanes: int) -> Value:
        return self.constant(1, BIT, lanes) if mask is None else mask

    @staticmethod
    def _masked(verb: str, pointer: Value, kind: Kind, lanes: int) -> str:
        return f"llvm.masked.{verb}.{kind.mangled(lanes)}.{PTR.mangled(pointer.lanes)}"

    def prefetch(self, pointer: Value, *, locality: int = 3, write: bool = False) -> None:
        settings = (self.constant(n, I32) for n in (write, locality, 1))
        self.run("llvm.prefetch.p0", pointer, *settings)

    def copy(self, target: Value, source: Value, count: Value) -> None:
        self.run("llvm.memcpy.p0.p0.i64", target, source, count, self.constant(0, BIT))

    def clear(self, target: Value, count: Value) -> None:
        self.run("llvm.memset.p0.i64", target, self.constant(0, U8), count, self.constant(0, BIT))

    def ret(self, value: Number | None = None) -> None:
        if self.result is None:
            self.statement("ret void")
        else:
            assert value is not None
            self.statement(f"ret {matched(self.constant(0, self.result), value)[1]}")
        self.statement(f"{self._fresh('dead')}:")

    @contextmanager
    def _nested(self, *, fenced: bool, repeats: bool = False) -> Iterator[list[str]]:
        outer = self.scope
        self.scope = inner = Scope(outer.depth + 1, outer.fence, repeats)
        self._open.append(inner)
        if fenced:
            inner.fence = inner
        yield inner.lines
        self.scope = outer
        self._open.pop()

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._fresh("then"), self._fresh("after")
        with self._nested(fenced=True) as lines:
            yield
        opening = f"br {condition}, label %{body}, label %{after}", f"{body}:"
        self.scope.lines += [*opening, *lines, f"br label %{after}", f"{after}:"]

    def either(self, condition: Value) -> Iterator[bool]:
        """`for taken in f.either(c)` builds the side where `c` is true, then the other."""
        labels, after = (self._fresh("then"), self._fresh("else")), self._fresh("after")
        text = [f"br {condition}, label %{labels[0]}, label %{labels[1]}"]
        for taken, label in zip((True, False), labels):
            with self._nested(fenced=True) as lines:
                yield taken
            text += [f"{label}:", *lines, f"br label %{after}"]
        self.scope.lines += [*text, f"{after}:"]

    @contextmanager
    def forever(self) -> Iterator[Exit]:
        """Repeats its body until that leaves through the `Exit`."""
        top, leave = self._fresh("loop"), Exit(self, self._fresh("after"))
        with self._nested(fenced=True, repeats=True) as lines:
            yield leave
        again = f"br label %{top}"
        self.scope.lines += [again, f"{top}:", *lines, again, f"{leave.label}:"]

    @contextmanager
    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        """Counts from `start` to below `stop`."""
        first, last = matched(self.constant(0), start, stop)[1:]
        counter = Variable(first)
        top, after = self._fresh("loop"), self._fresh("after")
        opening = f"br {first < last}, label %{top}, label %{after}", f"{top}:"
        with self._nested(fenced=False, repeats=True) as lines:
            index = counter.get()
            yield index
            self.after_trip()
            # Freezing hides the count from LLVM's strength reduction, which would otherwise take
            # a third of the time of compiling, and makes these loops no faster.
            counter.set((index + step).frozen())
            self.statement(f"br {index + step < last}, label %{top}, label %{after}")
        self.scope.lines += [*opening, *lines, f"{after}:"]


@dataclass(frozen=True)
class Exit:
    function: Function
    label: str

    def when(self, condition: Value) -> None:
        onward = self.function._fresh("onward")
        self.function.statement(f"br {condition}, label %{self.label}, label %{onward}")
        self.function.statement(f"{onward}:")
