"""Takes a tensor graph through the levels of the compiler, to something that runs."""

from collections.abc import Iterator, Mapping

import numpy as np

from onnxjit import debug
from onnxjit.api.runner import Optimize, Runner
from onnxjit.cpu.compile import compile_program
from onnxjit.cpu.dots import fastest_bytes
from onnxjit.cpu.schedule import Machine
from onnxjit.ir import evaluate
from onnxjit.ir.dtypes import Array
from onnxjit.ir.graph import Graph
from onnxjit.ir.primitives import BRIEF, FINITE, Parameter, subgraphs
from onnxjit.kernels.fusion import fuse
from onnxjit.kernels.lower import lower
from onnxjit.kernels.program import Program
from onnxjit.kernels.text import Printer
from onnxjit.native.target import host_target
from onnxjit.passes.optimize import optimize as simplify
from onnxjit.runtime.executable import Executable


class Interpreted:
    """Runs each primitive in NumPy."""

    checks_feeds = False

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        sources = (x.node.primitive for x in graph.parameters)
        self._names = [source.name for source in sources if isinstance(source, Parameter)]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        results = evaluate.run(self._graph, [feeds[name] for name in self._names])
        with evaluate.within_memory("the outputs"):
            return [np.array(result, order="C") for result in results]

    def origins(self) -> Iterator[str]:
        """The ONNX node that each primitive comes from."""
        graphs = [self._graph]
        for graph in graphs:
            for node in graph.nodes:
                graphs += subgraphs(node.primitive)
                yield node.origin


def to_kernels(graph: Graph, *, fused: bool) -> Program:
    simplify(graph, algebraic=fused, activations=fastest_bytes(host_target()))
    debug.show("optimized", graph)
    program = lower(graph, fuse=fused)
    if fused:
        fuse(program)
    if debug.is_on("kernels"):
        debug.show("kernels", Printer().program(program))
    return program


def build(
    graph: Graph,
    refuted: frozenset[str],
    optimize: Optimize,
    threads: int,
    precision: str | None = None,
) -> Runner:
    debug.show("graph", graph)
    if optimize == "none":
        return Interpreted(graph)
    program = to_kernels(graph, fused=optimize == "all")
    finite = optimize == "all" and FINITE not in refuted
    machine = Machine(
        host_target(), threads, finite, bfloat16=precision == "bf16", brief=BRIEF not in refuted
    )
    return Executable(compile_program(program, machine))
