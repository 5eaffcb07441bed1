"""If."""

from onnxjit.errors import ModelError, OnnxJitError
from onnxjit.ir import control, trace
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import BOOL
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Graph, Tensor
from onnxjit.ir.indexing import to_dim
from onnxjit.ops.flow.forms import Form, common_forms, flatten, rebuild
from onnxjit.ops.registry import op
from onnxjit.ops.values import Body, Value


class _Branch:
    """A traced branch. One that does not suit these shapes ends in its error, and has no values."""

    def __init__(self, body: Body, taken: Dim) -> None:
        self.values: list[Value] = []
        self.error: OnnxJitError | None = None
        with trace.subgraph() as self.graph:
            trace.current().facts.add(taken)
            try:
                self.values = body()
            except OnnxJitError as error:
                self.error = error
                control.fail(error)

    def inline(self) -> list[Value]:
        control.inline(self.graph)
        return self.values

    def giving(self, forms: list[Form]) -> Graph:
        with trace.subgraph() as graph:
            graph.results = flatten(self.inline(), forms)
        return graph


@op("If")
def if_(cond: Tensor, *, then_branch: Body, else_branch: Body) -> list[Value]:
    if len(then_branch.output_types) != len(else_branch.output_types):
        raise ModelError("its branches differ in how many outputs they have.", "export it again.")
    condition, facts = to_dim(cast(cond, BOOL)), trace.current().facts
    if condition == 1 or condition in facts:
        return then_branch()
    if condition == 0 or 1 - condition in facts:
        return else_branch()
    yes, no = _Branch(then_branch, condition), _Branch(else_branch, 1 - condition)
    if yes.error or no.error:
        # A run that gets past the failing branch takes the other, which then needs no If.
        control.branch(condition, *(b.graph if b.error else Graph() for b in (yes, no)))
        if yes.error and no.error:
            raise yes.error
        return (no if yes.error else yes).inline()
    forms = common_forms(yes.values, no.values)
    if forms is None:
        return (yes if trace.decide(condition) else no).inline()
    return rebuild(control.branch(condition, yes.giving(forms), no.giving(forms)), forms)
