"""The passes, in the order that they run."""

from functools import partial

from onnxjit.ir.dtypes import UINT8, DType
from onnxjit.ir.graph import Graph
from onnxjit.passes import algebra, quantised
from onnxjit.passes.broadcasts import compute_before_broadcasting
from onnxjit.passes.byte_tables import ByteTables
from onnxjit.passes.fold import ConstantFolder
from onnxjit.passes.halves import HalfWidener
from onnxjit.passes.picks import PickedOnly
from onnxjit.passes.rewrite import Rule, rewrite
from onnxjit.passes.subnormals import drop_dead_weights

RULES: tuple[Rule, ...] = (
    compute_before_broadcasting,
    drop_dead_weights,
    algebra.multiply_before_erf,
    algebra.multiply_after_contraction,
    algebra.log_partition_exactly,
    algebra.reduce_in_two_steps,
    algebra.one_hot_as_lookup,
    algebra.gather_before_decoding,
    algebra.transpose_before_gather,
)


def optimize(graph: Graph, *, algebraic: bool, activations: DType = UINT8) -> None:
    """`activations` is the byte type that the processor multiplies fastest by int8."""
    if algebraic:
        rewrite(graph, [quantised.contract_before_dequantising])
    rewrite(graph, [ConstantFolder()])
    if algebraic:
        rewrite(graph, [HalfWidener()])
        rewrite(graph, [*RULES, partial(quantised.match_signedness, activations)])
        rewrite(graph, [PickedOnly(graph)])
        rewrite(graph, [ByteTables()])
        rewrite(graph, [ConstantFolder()])
