"""The passes, in the order that they run."""

from onnxjit.ir.graph import Graph
from onnxjit.passes import algebra, quantised
from onnxjit.passes.fold import ConstantFolder
from onnxjit.passes.halves import HalfWidener
from onnxjit.passes.rewrite import Rule, rewrite

RULES: tuple[Rule, ...] = (
    algebra.multiply_before_erf,
    algebra.multiply_after_contraction,
    algebra.reduce_in_two_steps,
    algebra.one_hot_as_lookup,
    algebra.gather_before_decoding,
    quantised.unsigned_times_signed,
)


def optimize(graph: Graph, *, algebraic: bool) -> None:
    if algebraic:
        rewrite(graph, [quantised.contract_before_dequantising])
    rewrite(graph, [ConstantFolder()])
    if algebraic:
        rewrite(graph, [HalfWidener()])
        rewrite(graph, RULES)
        rewrite(graph, [ConstantFolder()])
