"""Attention for one new token, which has a schedule of its own."""

import numpy as np
import pytest
from harness import assert_same, normal, parse
from inspection import levels, softmax

import onnxjit
from onnxjit.cpu.decoding import Sharing, find_sharing
from onnxjit.kernels.program import Chain

CLEARED = "bad = IsNaN(odds) p = Where(bad, zero, odds)"


def attention(shared, group, depth=32, width=32, *, repeats=True, weights="p = Identity(odds)"):
    """Keys are shared by repeating them, as in PyTorch, or else by broadcasting."""
    spread = """ke = Expand(k, copies) kr = Reshape(ke, deep)
        ve = Expand(v, copies) vr = Reshape(ve, wide) qr = Reshape(q, deep)"""
    plain = "kr = Identity(k) vr = Identity(v) qr = Identity(q)"
    return parse(
        f"""g (float[b, {shared}, {group}, m, {depth}] q, float[b, {shared}, 1, n, {depth}] k,
               float[b, {shared}, 1, n, {width}] v, float[n] mask) => (y) {{
            {spread if repeats else plain}
            t = Transpose<perm={[0, 1, 3, 2] if repeats else [0, 1, 2, 4, 3]}>(kr)
            r = MatMul(qr, t) s = Add(r, mask) odds = Softmax(s) {weights} y = MatMul(p, vr)
        }}""",
        copies=[1, 1, group, 1, 1],
        deep=[0, shared * group, -1, depth],
        wide=[0, shared * group, -1, width],
        zero=np.float32(0),
    )


def inputs(batch, shared, group, keys, depth=32, width=32, rows=1):
    q, k = normal(batch, shared, group, rows, depth), normal(batch, shared, 1, keys, depth)
    return q / 2, k, normal(batch, shared, 1, keys, width, seed=1), normal(keys)


def sharing_of(model):
    (chain,) = (x.kernel for x in levels(model).launches if isinstance(x.kernel, Chain))
    return find_sharing(chain, 8)


@pytest.mark.parametrize(
    ("shared", "group", "depth", "width", "repeats", "threads"),
    [(3, 3, 64, 64, True, 2), (1, 7, 32, 80, False, 3), (2, 1, 16, 128, True, 1)],
)
def test_it_agrees_with_numpy(shared, group, depth, width, repeats, threads):
    session = onnxjit.load(attention(shared, group, depth, width, repeats=repeats), threads=threads)
    for batch, rows in ((1, 1), (2, 1), (1, 2)):
        for keys in (1, 7, 8, 31, 32, 33, 100, 1029):
            q, k, v, mask = inputs(batch, shared, group, keys, depth, width, rows)
            mask[: keys * 2 // 3] = -np.inf
            y = session(q, k, v, mask)
            expected = softmax(q @ k.swapaxes(-1, -2) + mask) @ v
            assert_same(y, expected.astype(np.float32).reshape(y.shape))


@pytest.mark.parametrize("weights", ["p = Identity(odds)", CLEARED])
def test_numbers_that_are_not_finite_spread_as_they_should(weights):
    model = attention(1, 2, weights=weights)
    compiled, plain = onnxjit.load(model, threads=2), onnxjit.load(model, optimize="none")
    for place in (0, 900):
        for score, value in [
            (np.nan, 1),
            (np.inf, 1),
            (-np.inf, np.inf),
            (0, np.nan),
            (None, np.inf),
        ]:
            q, k, v, mask = inputs(1, 1, 2, 1000)
            mask[... if score is None else place] = -np.inf if score is None else score
            v[..., place, 3] = value
            assert_same(compiled(q, k, v, mask), plain(q, k, v, mask))


def test_queries_that_share_keys_are_found_however_they_are_spelled():
    assert sharing_of(attention(2, 3)) == Sharing(entries=3, rows=1)
    assert sharing_of(attention(2, 3, repeats=False)) == Sharing(entries=1, rows=3)
    assert sharing_of(attention(6, 1)) == Sharing(entries=1, rows=1)
    assert sharing_of(attention(2, 3, depth=20)) is None


def test_heads_that_share_only_their_keys_stay_apart():
    model = parse(
        """g (float[1, 4, m, 32] q, float[1, 2, 1, n, 32] k, float[1, 4, n, 32] v) => (y) {
            ke = Expand(k, copies) kr = Reshape(ke, deep)
            t = Transpose<perm=[0, 1, 3, 2]>(kr) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)
        }""",
        copies=[1, 1, 2, 1, 1],
        deep=[1, 4, -1, 32],
    )
    assert sharing_of(model) == Sharing(entries=1, rows=1)


def test_a_float16_cache_is_read_where_it_lies():
    model = parse(
        f"""g (float16[2, m, 32] q, float16[2, n, 32] k, float16[2, n, 32] v) => (y) {{
            t = Transpose<perm=[0, 2, 1]>(k) scaled = Mul(t, half) s = MatMul(q, scaled)
            odds = Softmax(s) {CLEARED} y = MatMul(p, v)
        }}""",
        half=np.float16(0.5),
        zero=np.float16(0),
    )
    found = levels(model)
    (reader,) = (x.kernel for x in found.launches if found.program.inputs["k"] in x.reads())
    assert isinstance(reader, Chain)
    for rows in (1, 9):
        q, k, v = (normal(2, n, 32, seed=i, dtype=np.float16) for i, n in enumerate((rows, 70, 70)))
        odds = softmax(q.astype(float) @ k.swapaxes(1, 2) / 2).astype(np.float16)
        expected = odds.astype(float) @ v
        assert_same(found.session(q, k, v), expected.astype(np.float16), rtol=1e-3)
