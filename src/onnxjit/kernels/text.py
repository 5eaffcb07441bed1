"""Kernels and programs as text. Two kernels that print alike share their code."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields

from onnxjit.ir.dims import Symbol
from onnxjit.kernels import program as k
from onnxjit.kernels import scalar as s

_SIZE = re.compile(r"\b[A-Za-z_]\w*\.\d+\b")
_LOOP = re.compile(r"\b[ik]\d+[hl]*\b")


class Printer:
    """Numbers buffers as it meets them, so `buffers` lists a kernel's arguments in order."""

    def __init__(self) -> None:
        self.buffers: dict[s.Buffer, str] = {}
        self._lines: list[str] = []
        self._indent = ""

    def text(self) -> str:
        return "\n".join(self._lines)

    def signature(self) -> tuple[str, list[str]]:
        """The text with loops and run-time sizes numbered in order, and the sizes' names."""
        sizes: dict[str, str] = {}
        loops: dict[str, str] = {}
        text = _SIZE.sub(lambda found: sizes.setdefault(found[0], f"${len(sizes)}"), self.text())
        return _LOOP.sub(lambda found: loops.setdefault(found[0], f"#{len(loops)}"), text), list(
            sizes
        )

    def _say(self, line: str) -> None:
        self._lines.append(self._indent + line)

    def _block(self, heading: str) -> Iterator[None]:
        self._say(f"{heading}:")
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]

    def _buffer(self, buffer: s.Buffer) -> str:
        return self.buffers.setdefault(buffer, f"{buffer.dtype.name}_{len(self.buffers)}")

    def _declare(self, buffers: Iterable[s.Buffer]) -> str:
        return ", ".join(
            f"{self._buffer(x)}{[size for size in x.shape if size != 1]}" for x in buffers
        )

    def _scalar(self, *roots: s.Scalar) -> list[str]:
        """Each root as text. Operations get a line each, since their results may be shared."""
        names: dict[s.Scalar, str] = {}
        for x in s.walk(*roots):
            names[x] = self._operation(x, [names[operand] for operand in x.operands()])
            if x.operands() and x not in roots:
                self._say(f"v{len(names)} = {names[x]}")
                names[x] = f"v{len(names)}"
        return [names[root] for root in roots]

    def _operation(self, x: s.Scalar, operands: list[str]) -> str:
        match x:
            case s.Literal() | s.Position():
                return f"{x.dtype.name}({x.value!r})"
            case s.Packed():
                return f"{self._buffer(x.buffer)}[{x.offset}] as {x.layout}"
            case s.Load():
                moves = (
                    f" + clamp({i}, {y.extent})*{y.stride}" for i, y in zip(operands, x.lookups)
                )
                return f"{self._buffer(x.buffer)}[{x.offset}{''.join(moves)}]"
            case s.Apply():
                name = f"{x.function}_{x.dtype.name}" if "cast" in x.function else x.function
                return f"{name}({', '.join(operands)})"
            case s.Choose():
                return f"{operands[0]} if {x.condition} else {operands[1]}"
            case s.Fold():
                return f"fold {x.combiner} {operands[0]} over {_loops(x.loops)}"
        return "product"

    def _store(self, store: k.Store, operator: str = "=") -> None:
        for _ in self._block(
            f"for {_loops(store.loops)} into {self._declare([store.target.buffer])}"
        ):
            target, value = self._scalar(store.target, store.value)
            self._say(f"{target} {operator} {value}")

    def kernel(self, kernel: k.Kernel) -> None:
        match kernel:
            case k.Store():
                self._store(kernel)
            case k.Scatter() | k.Scan():
                self._store(kernel.store, f"{type(kernel).__name__.lower()} {kernel.combiner} =")
            case k.Rows():
                for _ in self._block(
                    f"rows {_loops([kernel.row])} keep {self._declare(kernel.private)}"
                ):
                    for stage in kernel.stages:
                        self._store(stage)
            case k.Gemm():
                outer = _loops([kernel.batch, kernel.row, kernel.column])
                for _ in self._block(f"gemm {outer} over {_loops([*kernel.taps, kernel.run])}"):
                    left, right = self._scalar(kernel.left, kernel.right)
                    self._say(f"product: {kernel.dtype.name} += ({left}) * ({right})")
                    if kernel.scales:
                        self._say(f"scaled by {self._scalar(*kernel.scales)}")
                    if kernel.window:
                        self._say(str(kernel.window))
                    self._store(kernel.epilogue)
            case k.Chain():
                for _ in self._block(f"chain keep {self._declare(kernel.private)}"):
                    for part in (kernel.scores, kernel.rows, kernel.mix):
                        self.kernel(part)
            case _:
                self._record(kernel)

    def _record(self, record: k.Sort | k.Descend | k.Step) -> None:
        values = (getattr(record, field.name) for field in fields(record))
        shown = (self._declare([x]) if isinstance(x, s.Buffer) else repr(x) for x in values)
        self._say(f"{type(record).__name__.lower()}({', '.join(shown)})")

    def steps(self, steps: list[k.Step]) -> None:
        for step in steps:
            match step:
                case k.Launch():
                    self._say(f"# {'; '.join(step.origins)!r}")
                    self.kernel(step.kernel)
                case k.Verify():
                    kind = step.node.primitive
                    self._say(f"{type(kind).__name__.lower()} {kind.expressions()[0]}")
                case k.CallHost():
                    verb = type(step.node.primitive).__name__.lower()
                    outputs, inputs = map(self._declare, (step.outputs, step.inputs))
                    self._say(f"{outputs} = {verb}({inputs})")
                case k.Branch():
                    for heading, body in zip((f"if {step.condition}", "else"), step.bodies()):
                        for _ in self._block(heading):
                            self.steps(body)
                case k.Repeat():
                    for _ in self._block(
                        f"while {step.trip} < {step.limit} and {self._buffer(step.going)}"
                    ):
                        self.steps(step.body)
                case _:
                    self._record(step)

    def program(self, program: k.Program) -> str:
        for _ in self._block(f"program({self._declare(program.inputs.values())})"):
            self.steps(program.steps)
            self._say(f"return {self._declare(buffer for buffer, _ in program.outputs)}")
        return self.text()


def _loops(loops: Iterable[Symbol]) -> str:
    return ", ".join(f"{loop} < {loop.extent}" for loop in loops) or "once"
