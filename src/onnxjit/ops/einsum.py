"""Einsum, as a chain of contractions of two operands each."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import combinations

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import contract, reduce
from onnxjit.ir.trace import require
from onnxjit.ir.views import reindex, squeeze, unsqueeze
from onnxjit.ops.registry import op

Labels = list[str]
"""A name for each axis. Those under an ellipsis are numbered from the back, as they broadcast."""

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_FIX = "give each operand a term with one letter for each axis, as in 'bij,bjk->bik'."


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    terms, output = _parse(equation, operands)
    order = list(dict.fromkeys([*output, *(label for term in terms for label in term)]))
    summed = range(len(output), len(order))
    pending = [_spread(x, term, order) for x, term in zip(operands, terms)]
    pending = [
        reduce("add", x, _finished(summed, pending[:i] + pending[i + 1 :]))
        for i, x in enumerate(pending)
    ]
    while len(pending) > 1:
        pending = _join_cheapest(pending, summed)
    return squeeze(pending[0], *summed)


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    misfit = ModelError(f"the equation {equation!r} does not fit {list(operands)}.", _FIX)

    def labels(text: str, hidden: int) -> Labels:
        if not (match := _TERM.fullmatch(text)):
            raise misfit
        before, ellipsis, after = match.groups()
        return [*before, *map(str, range(-hidden if ellipsis else 0, 0)), *after]

    texts = left.split(",")
    terms = [labels(text, x.rank - len(text.replace(".", ""))) for text, x in zip(texts, operands)]
    if len(texts) != len(operands) or any(len(t) != x.rank for t, x in zip(terms, operands)):
        raise misfit
    uses = Counter(label for term in terms for label in term)
    once = "".join(sorted(label for label in uses if label.isalpha() and uses[label] == 1))
    output = labels(right if arrow else f"...{once}", sum(not label.isalpha() for label in uses))
    if len(uses.keys() & output) != len(output):
        raise misfit
    return terms, output


def _spread(x: Tensor, term: Labels, order: Labels) -> Tensor:
    """`x` with an axis for each label in `order`. A label that it repeats takes the diagonal."""
    sizes = dict(zip(term, x.shape))
    for label, size in zip(term, x.shape):
        problem = f"the axes named {label!r} differ in size in {{}}."
        require(dims.same(size, sizes[label]), problem, x.shape, fix="feed equal sizes for them.")
    shape = [sizes.get(label, 1) for label in order]
    return reindex(x, shape, lambda *at: [at[order.index(label)] for label in term])


def _finished(summed: range, others: Sequence[Tensor]) -> list[int]:
    """The axes that can be summed now, because none of the other operands varies along them."""
    return [axis for axis in summed if all(x.shape[axis] == 1 for x in others)]


def _join_cheapest(pending: list[Tensor], summed: range) -> list[Tensor]:
    """Contracts the two operands whose result is the smallest."""

    def others(pair: tuple[int, int]) -> list[Tensor]:
        return [x for i, x in enumerate(pending) if i not in pair]

    def result_size(pair: tuple[int, int]) -> int:
        gone = _finished(summed, others(pair))
        both = enumerate(zip(*(pending[i].shape for i in pair)))
        return dims.typical(dims.product(n if m == 1 else m for a, (m, n) in both if a not in gone))

    pair = min(combinations(range(len(pending)), 2), key=result_size)
    a, b = (pending[i] for i in pair)
    gone = _finished(summed, others(pair))
    # `contract` vectorises along its second operand, which should own the fastest axis.
    long = [i for i, sizes in enumerate(zip(a.shape, b.shape)) if i not in gone and sizes != (1, 1)]
    if long and b.shape[long[-1]] == 1:
        a, b = b, a
    return [unsqueeze(contract(a, b, gone), *gone) if gone else a * b, *others(pair)]
