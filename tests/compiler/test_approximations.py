"""Each scalar function, as generated code, against float64 NumPy and against the evaluator."""

import itertools
import math

import numpy as np
import pytest

from onnxjit.api import pipeline
from onnxjit.errors import ModelError
from onnxjit.ir import dtypes as t
from onnxjit.ir import scalars, trace
from onnxjit.ir.elementwise import apply, bitcast, cast, where

FLOATS = [t.FLOAT16, t.BFLOAT16, t.FLOAT32, t.FLOAT64]
INTEGERS = [t.INT8, t.INT16, t.INT32, t.INT64, t.UINT8, t.UINT16, t.UINT32, t.UINT64]
TYPES = [t.BOOL, *INTEGERS, *FLOATS]
BINARY = {"add", "sub", "mul", "div", "rem", "max", "min", "fmax", "pow", "and", "or", "xor"}
BINARY |= {"shift_left", "shift_right", *scalars.COMPARISONS}
SMALLEST = float(np.finfo(np.float32).tiny)
TRUTH = {
    "expm1": np.expm1,
    "log1p": np.log1p,
    "atan": np.arctan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "exp": np.exp,
    "log": np.log,
    "erf": np.vectorize(math.erf),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["", "generic"], ids=["host", "generic"], autouse=True)
def isa(request, monkeypatch):
    monkeypatch.setenv("ONNXJIT_ISA", request.param)


def run(function, *arrays, optimize="all"):
    """`function` takes symbolic vectors, and gives a dict of them."""
    with trace.tracing(trace.Trace()) as graph:
        size = trace.new_symbol()
        results = function(
            *(trace.parameter(str(i), x.dtype, (size,)) for i, x in enumerate(arrays))
        )
        graph.results = list(results.values())
    feeds = {str(i): x for i, x in enumerate(arrays)}
    return dict(zip(results, pipeline.build(graph, frozenset(), optimize, 1).run(feeds)))


def approximated(name, x):
    return run(lambda x: {name: apply(name, x)}, np.asarray(x, np.float32))[name]


def every_magnitude():
    """Float32 numbers spread evenly over the bit patterns, and densely over the busy range."""
    patterns = np.arange(0, 2**32, 40_009, dtype=np.uint32).view(np.float32)
    dense = np.linspace(-104, 104, 60_001), np.linspace(-5, 5, 60_001)
    turns = np.arange(1, 20_000) * (math.pi / 2)
    return np.concatenate([patterns, *dense, turns], dtype=np.float32)


@pytest.mark.parametrize("name", TRUTH)
def test_approximations_are_within_a_few_units_in_the_last_place(name):
    x = every_magnitude()
    expected = TRUTH[name](x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(approximated(name, x), expected, rtol=5e-7, atol=2 * SMALLEST)


@pytest.mark.parametrize("name", TRUTH)
def test_approximations_are_exact_at_special_values(name):
    x = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0])
    actual, expected = approximated(name, x), TRUTH[name](x).astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[3:]), np.signbit(expected[3:]))


@pytest.mark.parametrize("name", ["sin", "cos", "erf", "tanh"])
def test_bounded_functions_never_pass_one(name):
    peaks = np.linspace(-1e-3, 1e-3, 5001) + np.arange(8)[:, None] * (math.pi / 2)
    assert np.nanmax(np.abs(approximated(name, np.append(every_magnitude(), peaks)))) == 1


@pytest.mark.parametrize(("name", "start"), [("erf", 4.5), ("tanh", 10)])
def test_saturating_functions_are_exactly_one_in_their_tails(name, start):
    x = np.concatenate([np.linspace(start, 30, 5000), np.geomspace(30, 3e38, 500)])
    both = np.concatenate([x, -x])
    np.testing.assert_array_equal(approximated(name, both), np.sign(both))


def edge_values(dtype):
    if dtype == t.BOOL:
        return np.array([False, True])
    if t.is_float(dtype):
        sizes = [0, 1e-7, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 100.5, 60_000, np.inf]
        return np.array([np.nan, *sizes, *(-float(size) for size in sizes)]).astype(dtype)
    low, high = t.extremes(dtype)
    bits = 8 * dtype.itemsize
    numbers = [low, low + 1, -7, -2, -1, 0, 1, 2, 7, bits - 1, bits, bits + 1, high - 1, high]
    return np.array([n for n in numbers if n >= low], dtype)


def assert_all_equal(actual, expected, rtol=0):
    for name, truth in expected.items():
        assert actual[name].dtype == truth.dtype
        if t.is_float(truth.dtype):
            pair = actual[name].astype(float), truth.astype(float)
            loose = name in scalars.FLOAT_FUNCTIONS
            np.testing.assert_allclose(*pair, rtol * loose, SMALLEST * loose, err_msg=str(name))
        else:
            np.testing.assert_array_equal(actual[name], truth, str(name))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_function_agrees_with_the_evaluator(dtype):
    def everything(a, b):
        results = {"where": where(a < b, a, b)}
        for name in sorted(scalars.FUNCTIONS.keys() - {"where"}):
            try:
                results[name] = apply(name, *((a, b) if name in BINARY else (a,)))
            except ModelError:
                continue  # The function is not defined on this type.
        return results

    pairs = np.array(list(itertools.product(edge_values(dtype), repeat=2)), dtype)
    a, b = np.ascontiguousarray(pairs.T)
    expected = run(everything, a, b, optimize="none")
    assert len(expected) >= 10
    last_place = {t.FLOAT16: 2**-10, t.BFLOAT16: 2**-7, t.FLOAT32: 5e-7}.get(dtype, 1e-15)
    assert_all_equal(run(everything, a, b), expected, last_place)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_cast_agrees_with_the_evaluator(source):
    x = edge_values(source)
    actual, expected = (
        run(lambda x: {dtype: cast(x, dtype) for dtype in TYPES}, x, optimize=level)
        for level in ("all", "none")
    )
    for dtype in INTEGERS if t.is_float(source) else ():
        low, high = t.extremes(dtype)
        defined = (x.astype(float) > low - 1) & (x.astype(float) < high + 1)
        actual[dtype], expected[dtype] = actual[dtype][defined], expected[dtype][defined]
    assert_all_equal(actual, expected)


@pytest.mark.parametrize("dtype", [t.FLOAT16, t.BFLOAT16], ids=str)
def test_halves_widen_exactly_and_round_to_nearest_even(dtype):
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = halves.astype(np.float32)
    np.testing.assert_array_equal(run(lambda x: {0: cast(x, t.FLOAT32)}, halves)[0], wide)
    ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32(65520))
    x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_all_equal(run(lambda x: {0: cast(x, dtype)}, x), {0: x.astype(dtype)})


@pytest.mark.parametrize("dtype", [t.FLOAT16, t.BFLOAT16], ids=str)
def test_moving_halves_keeps_the_bits_of_every_number(dtype):
    bits = np.arange(2**16, dtype=np.uint16)
    moved, is_nan = run(lambda x: {0: bitcast(x, dtype)}, bits)[0], np.isnan(bits.view(dtype))
    np.testing.assert_array_equal(moved.view(np.uint16)[~is_nan], bits[~is_nan])
    assert np.isnan(moved[is_nan]).all()


def test_float64_rounds_to_float16_in_one_step():
    just_past_a_tie = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40])
    assert run(lambda x: {0: cast(x, t.FLOAT16)}, just_past_a_tie)[0].tolist() == [1 + 2.0**-10] * 2
