"""Whatever `ir.dims` simplifies keeps the value that plain integer arithmetic gives."""

import math
import operator
import random

import numpy as np
import pytest

from onnxjit.ir import dims
from onnxjit.ir.dims import Symbol
from onnxjit.ir.evaluate import on_grid

N, M, SIGNED = Symbol("n"), Symbol("m"), Symbol("s", -dims.LARGEST)
POSITIVE, FLAG = Symbol("p", 1), Symbol("flag", 0, 1)
I, J, K = dims.index("i", N), dims.index("j", 6), dims.index("k", dims.grouped(2 * M + 3))  # noqa: E741
POINTS = 40
SEEDS = pytest.mark.parametrize("seed", range(4))

OPERATIONS = [
    (operator.add, operator.add),
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.smaller, min),
    (dims.larger, max),
    (dims.at_most, operator.le),
    (dims.below, operator.lt),
    (dims.same, operator.eq),
]
DIVISIONS = [
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (dims.ceil_div, lambda a, b: -(-a // b)),
]


class Expressions:
    """Makes random dims, each with its value at some points."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.points = [self._point() for _ in range(POINTS)]

    def _point(self):
        between = self.random.randint
        n, m = between(1, 9), between(0, 9)
        sizes = {N: n, M: m, SIGNED: between(-9, 9), POSITIVE: between(1, 5), FLAG: between(0, 1)}
        return sizes | {I: between(0, n - 1), J: between(0, 5), K: between(0, 2 * m + 2)}

    def _leaf(self, dim):
        return dim, self.values(dim)

    def values(self, dim):
        return [dims.evaluate(dim, point) for point in self.points]

    def divisor(self):
        sizes = [N, POSITIVE, 2 * N, N * POSITIVE, M + 1, dims.grouped(2 * M + 3), (N + 1) // 2]
        return self._leaf(self.random.choice([1, 2, 2, 3, 4, 6, 12, *sizes]))

    def any(self, depth=3):
        pick = self.random.choice
        if not depth or self.random.random() < 0.1:
            packed = [I * 6 + J, J * N + I, I * dims.grouped(2 * M + 3) + K]
            return self._leaf(pick([*self.points[0], *packed, -7, -1, 0, 1, 2, 3, 6, 12]))
        a, left = self.any(depth - 1)
        divides = self.random.random() < 0.4
        b, right = self.divisor() if divides else self.any(depth - 1)
        symbolic, plain = pick(DIVISIONS if divides else OPERATIONS)
        return symbolic(a, b), list(map(plain, left, right))


@SEEDS
def test_expressions_keep_their_values_and_stay_within_their_bounds(seed):
    made = Expressions(seed)
    grid = {symbol: np.array([at[symbol] for at in made.points]) for symbol in made.points[0]}
    for _ in range(150):
        dim, expected = made.any()
        low, high = dims.bounds(dim)
        assert made.values(dim) == expected, dim
        assert (on_grid(dim, grid) == np.array(expected)).all(), dim
        assert low <= min(expected) and max(expected) <= high, dim


@SEEDS
def test_conditions_combine_as_booleans(seed):
    made = Expressions(seed)
    for _ in range(30):
        (a, xs), (b, ys), (c, zs) = (made.any(1) for _ in range(3))
        inside, equal = dims.within(a, b, c), dims.same(a, c)
        rows = list(zip(xs, ys, zs))
        assert made.values(inside * inside) == [y <= x < z for x, y, z in rows]
        assert made.values(dims.either(inside, equal)) == [y <= x < z or x == z for x, y, z in rows]
        assert made.values(dims.choose(inside, a, b)) == [
            x if y <= x < z else y for x, y, z in rows
        ]
        assert made.values(dims.clamp(a, b, c)) == [min(max(x, y), z) for x, y, z in rows]


@SEEDS
def test_grouping_a_size_keeps_its_value_in_one_term(seed):
    made = Expressions(seed)
    for _ in range(100):
        dim, expected = made.any(2)
        if min(expected) >= 0:
            assert len(dims.terms(dims.grouped(dim))) <= 1
            assert made.values(dims.grouped(dim)) == expected, dim


@SEEDS
def test_substituting_expressions_is_composition(seed):
    made = Expressions(seed)
    for _ in range(50):
        (outer, _), (inner, values) = made.any(2), made.any(2)
        expected = [dims.evaluate(outer, at | {SIGNED: v}) for at, v in zip(made.points, values)]
        assert made.values(dims.substitute(outer, {SIGNED: inner})) == expected, (outer, inner)


@SEEDS
def test_a_stride_is_the_growth_at_every_point(seed):
    made, found = Expressions(seed), 0
    for _ in range(100):
        dim, before = made.any(2)
        if (step := dims.stride(dim, SIGNED)) is not None:
            after = [dims.evaluate(dim, at | {SIGNED: at[SIGNED] + 1}) for at in made.points]
            assert made.values(step) == list(map(operator.sub, after, before)), dim
            found += step != 0
    assert found


@pytest.mark.parametrize("dim", [I * I, I // 2, dims.smaller(I, M), I * dims.below(I, 3)], ids=str)
def test_uneven_growth_has_no_stride(dim):
    assert dims.stride(dim, I) is None


@SEEDS
def test_an_exact_quotient_multiplies_back(seed):
    made = Expressions(seed)
    for _ in range(100):
        (a, _), (b, divisors) = made.any(2), made.divisor()
        for dim in (a, a * b):
            if (quotient := dims.exact_quotient(dim, b)) is not None:
                assert list(map(operator.mul, made.values(quotient), divisors)) == made.values(dim)


def test_exact_quotients_are_found_only_where_nothing_is_left():
    assert dims.exact_quotient(6 * N * M + 3 * N, 2 * M + 1) == 3 * N
    for dim, divisor in [(6 * N + 1, 2), (N * M + 1, N), (N, M), (N, 0), (3 * N, 2 * N)]:
        assert dims.exact_quotient(dim, divisor) is None


@SEEDS
def test_flatten_and_unflatten_are_row_major_and_cancel(seed):
    made = Expressions(seed)
    for _ in range(30):
        extents = [made.divisor()[0] for _ in range(made.random.randint(1, 4))]
        position = dims.index("q", dims.product(map(dims.grouped, extents)))
        indices = dims.unflatten(position, extents)
        assert dims.flatten(indices, extents) == position or position.high == 0
        for point in made.points[:10]:
            shape = [dims.evaluate(size, point) for size in extents]
            at = made.random.randrange(math.prod(shape))
            found = tuple(dims.evaluate(index, point | {position: at}) for index in indices)
            assert found == np.unravel_index(at, shape), extents


def test_taking_a_flattened_index_apart_leaves_no_division():
    extents = [N, 6, 2 * M + 3]
    assert dims.unflatten(dims.flatten([I, J, K], extents), extents) == (I, J, K)
