"""The random operators, by their statistics. Seeds are fixed, so no test fails by chance."""

import math

import numpy as np
import pytest
from harness import parse
from tables import floats, node

import onnxjit
from onnxjit.errors import RunError

COUNT = 40_000
CLOSE = 2 / math.sqrt(COUNT)
"""A frequency is within this of its probability, to four standard deviations."""


@pytest.fixture(params=["none", "all"])
def draw(request):
    def run(case, runs=1):
        model, feeds = case.build()
        session = onnxjit.load(model, optimize=request.param)
        return [y for _ in range(runs) for y in session.run(feeds).values()]

    return run


def assert_distributed(samples, cumulative):
    """The Kolmogorov-Smirnov test, and no correlation between neighbours."""
    samples = samples.ravel().astype(float)
    ranks = np.vectorize(cumulative)(np.sort(samples))
    assert np.abs(ranks - np.linspace(0, 1, COUNT)).max() < CLOSE
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < 2 * CLOSE


def test_uniform_values_fill_their_range(draw):
    (y,) = draw(node("RandomUniform", shape=[200, 200], low=-1.0, high=3.0, seed=1.0))
    assert (y.dtype, y.shape) == (np.float32, (200, 200))
    assert y.min() >= -1 and y.max() < 3
    assert_distributed(y, lambda x: (x + 1) / 4)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_normal_values_follow_the_bell_curve(draw, dtype):
    (y,) = draw(
        node("RandomNormalLike", np.zeros((400, 100), dtype), mean=1.0, scale=2.0, seed=2.0)
    )
    assert (y.dtype, y.shape) == (dtype, (400, 100))
    assert_distributed(y, lambda x: (1 + math.erf((x - 1) / math.sqrt(8))) / 2)


def test_bernoulli_gives_one_with_the_fed_probability(draw):
    chances = floats(0, 0.1, 0.7, 1)
    (y,) = draw(node("Bernoulli", np.tile(chances, (COUNT, 1)), dtype=9, seed=3.0))
    assert y.dtype == bool and not y[:, 0].any() and y[:, 3].all()
    np.testing.assert_allclose(y.mean(0), chances, atol=CLOSE)


def test_multinomial_follows_unnormalised_logits(draw):
    logits = floats([500, 500 + math.log(3), -np.inf], [-np.inf, 0, 0])
    (y,) = draw(node("Multinomial", logits, sample_size=COUNT, seed=4.0))
    assert (y.dtype, y.shape) == (np.int32, (2, COUNT))
    shares = np.array([np.bincount(row, minlength=3) for row in y]) / COUNT
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [0, 0.5, 0.5]], atol=CLOSE)
    assert shares[0, 2] == shares[1, 0] == 0


@pytest.mark.parametrize(("training", "share"), [(True, 0.75), (False, 1)])
def test_dropout_scales_what_it_keeps_only_in_training(draw, training, share):
    x = np.arange(COUNT, dtype=np.float32)
    y, kept = draw(node("Dropout", x, np.float32(0.25), training, seed=5, outputs=2))
    assert abs(kept.mean() - share) < CLOSE
    np.testing.assert_allclose(y, x * kept / share, rtol=1e-6)


def test_dropout_refuses_to_drop_everything():
    node("Dropout", floats(1), np.float32(1), True).refused(RunError, "ratio is outside")


def test_a_seed_repeats_the_stream_of_runs(draw):
    case = node("RandomNormal", shape=[16], seed=6.0)
    first, again = draw(case, runs=2), draw(case, runs=2)
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(*first)


def test_without_a_seed_sessions_differ(draw):
    case = node("RandomUniformLike", np.zeros(16, np.int64), dtype=1)
    assert not np.array_equal(draw(case), draw(case))


def test_two_equal_nodes_draw_apart():
    text = """g () => (float[16] a, float[16] b) {
        a = RandomUniform<shape = [16]>()
        b = RandomUniform<shape = [16]>()
    }"""
    assert not np.array_equal(*onnxjit.load(parse(text)).run({}).values())
