"""Compiles a program for a processor."""

from itertools import takewhile

from onnxjit.cpu.driver import Driver
from onnxjit.cpu.entry import Entry
from onnxjit.cpu.frame import Frame, define_service
from onnxjit.cpu.launch import Launchers
from onnxjit.cpu.loops import work
from onnxjit.cpu.polling import guard_pieces
from onnxjit.cpu.schedule import Machine
from onnxjit.cpu.weights import Weights
from onnxjit.ir import dims
from onnxjit.ir.dims import Symbol
from onnxjit.ir.primitives import Find, Guard
from onnxjit.kernels import program as k
from onnxjit.kernels.tables import lookup_tables
from onnxjit.native.emit import compile_module
from onnxjit.native.function import Module
from onnxjit.runtime.image import Image, Place

_SLIGHT_WORK = 1000
"""So little runs without releasing the GIL."""


def compile_program(program: k.Program, machine: Machine) -> Image:
    weights = Weights(machine)
    for step in k.every_step(program.steps):
        if isinstance(step, k.Launch):
            step.kernel = weights.arrange(step.kernel)
    given = dims.symbols_in(size for buffer in program.inputs.values() for size in buffer.shape)
    opening = _opening(program.steps)
    given |= {symbol for step in opening if isinstance(step, k.Read) for symbol in step.symbols}
    checks, steps, all_checked = _hoist_checks(program.steps[len(opening) :], given)
    checks = opening + checks
    launched = {x for step in steps if isinstance(step, k.Launch) for x in step.writes()}
    launched -= {x for step in opening for x in step.writes()}
    early = [
        buffer
        for buffer, shape in program.outputs
        if all_checked and buffer in launched and dims.symbols_in(shape) <= given
    ]

    if machine.brief:
        checks += guard_pieces(steps, given)

    image = Image(threads=machine.threads)
    frame = Frame(image)
    frame.share_slots(program.steps, [*program.inputs.values(), *(x for x, _ in program.outputs)])
    for symbol in sorted(given, key=str):
        frame.symbol(symbol)

    def define(module: Module) -> None:
        define_service(module)
        driver = Driver(module, frame, Launchers(module, frame, machine), machine.target)
        entry = Entry(module, frame, machine.target, program, early)
        held = _through_lookups(steps)
        entry.define(*map(driver.define, (checks, steps[:held], steps[held:])))

    image.code, image.imports = compile_module(define, machine.target, machine.threads)
    image.tables = frozenset(map(frame.slot, lookup_tables(program.steps)))
    image.inputs = {n: Place(frame.slot(x), x.dtype, x.shape) for n, x in program.inputs.items()}
    image.outputs = [Place(frame.slot(x), x.dtype, shape) for x, shape in program.outputs]
    return image


def _opening(steps: list[k.Step]) -> list[k.Step]:
    """The first steps, as far as they only read sizes from small inputs, such as a fed shape."""

    def is_slight(step: k.Step) -> bool:
        if isinstance(step, k.Launch) and isinstance(step.kernel, k.Store):
            return dims.at_most(work(step.kernel), _SLIGHT_WORK) == 1
        return isinstance(step, k.Read | k.Verify)

    opening = list(takewhile(is_slight, steps))
    while opening and not isinstance(opening[-1], k.Read):
        opening.pop()
    return opening


def _through_lookups(steps: list[k.Step]) -> int:
    """How many steps run before the GIL is released: the lookups of strings, if they come early.

    Each would otherwise wait for it afresh, which takes 5 ms beside a busy thread.
    """
    count = 0
    for position, step in enumerate(steps, 1):
        if step.bodies() or (isinstance(step, k.Launch) and not isinstance(step.kernel, k.Store)):
            break
        if isinstance(step, k.CallHost) and isinstance(step.node.primitive, Find):
            count = position
    return count


def _hoist_checks(
    steps: list[k.Step], given: frozenset[Symbol]
) -> tuple[list[k.Step], list[k.Step], bool]:
    """The checks on the inputs' sizes, the other steps, and whether no such check is among those.

    A check that follows a guard on data has to stay there, since it relies on that guard.
    """
    checks: list[k.Step] = []
    rest: list[k.Step] = []
    guarded, all_checked = False, True
    for step in steps:
        on_inputs = isinstance(step, k.Verify) and step.node.symbols() <= given
        (checks if on_inputs and not guarded else rest).append(step)
        all_checked &= not (on_inputs and guarded)
        if isinstance(step, k.Verify) and not on_inputs:
            guarded |= isinstance(step.node.primitive, Guard)
    return checks, rest, all_checked
