"""Attention over blocks of keys, and the skipping of masked ones."""

import numpy as np
import pytest
from harness import assert_same, normal, parse
from inspection import levels, softmax

from onnxjit.kernels import program as k
from onnxjit.kernels.softmax import can_mask, find_softmax

LOWEST = np.finfo(np.float32).min
SOFTMAX = "w = Softmax(masked)"
SPELLED = "p = ReduceMax(masked, last) d = Sub(masked, p) e = Exp(d) t = ReduceSum(e, last)"
CLEARED = "raw = Softmax(masked) bad = IsNaN(raw) w = Where(bad, zero, raw)"


def attention(weights=SOFTMAX, masking="masked = Add(s, mask)", mask="float[1, m, n]"):
    """The levels of a model, and its one chain."""
    model = parse(
        f"""g (float[h, m, 24] q, float[h, 24, n] k, float[h, n, 20] v, {mask} mask) => (y) {{
            s = MatMul(q, k) {masking} {weights} y = MatMul(w, v)
        }}""",
        last=[-1],
        zero=np.float32(0),
        two=np.float32(2),
        never=np.float32(-np.inf),
    )
    found = levels(model, threads=2)
    (chain,) = (step.kernel for step in found.launches if isinstance(step.kernel, k.Chain))
    return found.session, chain


def operands(queries, keys):
    return normal(3, queries, 24), normal(3, 24, keys, seed=1), normal(3, keys, 20, seed=2)


def reference(q, keys, v, mask, *, cleared=False):
    with np.errstate(all="ignore"):
        weights = softmax(q @ keys + mask)
        weights = np.where(np.isnan(weights) & cleared, 0, weights)
        return (weights[..., None] * v[:, None]).sum(2).astype(np.float32)


def masks(queries, keys):
    row, column = np.indices((1, queries, keys))[1:]
    padded, causal = column < keys // 3, column <= row + keys - queries
    return [
        column >= 0,
        padded,
        ~padded,
        causal,
        causal & (column > row - 40),
        padded & (row % 7 > 0),
    ]


@pytest.mark.parametrize("weights", [SOFTMAX, f"{SPELLED} w = Div(e, t)", CLEARED])
def test_masks_of_every_shape_and_depth(weights):
    session, chain = attention(weights)
    assert find_softmax(chain).clears_nan == (weights == CLEARED)
    for queries, keys in [(4, 0), (5, 1), (7, 33), (50, 50), (200, 130), (13, 1100)]:
        for visible in masks(queries, keys):
            for low in (-np.inf, LOWEST, -100):
                inputs = *operands(queries, keys), np.where(visible, 0, low).astype(np.float32)
                expected = reference(*inputs, cleared=weights == CLEARED)
                assert_same(session(*inputs), expected, atol=3e-5)


@pytest.mark.parametrize("weights", [SOFTMAX, CLEARED])
def test_a_masked_key_counts_when_it_is_huge_or_not_finite(weights):
    session, _ = attention(weights)
    mask = np.where(masks(9, 200)[1], 0, -10_000).astype(np.float32)
    for special in (1e6, np.inf, np.nan):
        for operand, place in enumerate([(1, 3, 5), (1, 5, 190), (1, 190, 5)]):
            inputs = [*operands(9, 200), mask]
            inputs[operand][place] = special
            assert_same(session(*inputs), reference(*inputs, cleared=weights == CLEARED), atol=3e-5)


def test_a_mask_that_selects():
    session, chain = attention(masking="masked = Where(mask, s, never)", mask="bool[1, m, n]")
    assert can_mask(chain.scores.epilogue.value)
    for visible in masks(30, 700):
        q, keys, v = operands(30, 700)
        v[0, -1, 3] = np.nan
        expected = reference(q, keys, v, np.where(visible, 0, -np.inf))
        assert_same(session(q, keys, v, visible), expected, atol=3e-5)


def test_no_key_is_skipped_unless_scores_are_monotone_in_the_product():
    session, chain = attention(masking="square = Mul(s, s) masked = Sub(mask, square)")
    assert find_softmax(chain) and not can_mask(chain.scores.epilogue.value)
    q, keys, v = operands(9, 100)
    expected = softmax(-((q.astype(float) @ keys) ** 2)) @ v
    assert_same(session(q, keys, v, np.zeros((1, 9, 100), np.float32)), expected.astype(np.float32))


@pytest.mark.parametrize(
    "weights",
    [
        f"{SPELLED} w = Mul(e, t)",
        f"{SPELLED} w = Div(masked, t)",
        f"{SPELLED} u = Div(two, t) w = Mul(e, u)",
        f"{SPELLED.replace('ReduceSum', 'ReduceMax')} w = Div(e, t)",
        f"{SPELLED.replace('Exp', 'Cos')} w = Div(e, t)",
        CLEARED.replace("zero", "two"),
    ],
)
def test_a_lookalike_is_not_taken_for_a_softmax(weights):
    assert find_softmax(attention(weights)[1]) is None
