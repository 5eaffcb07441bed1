"""Products of floats with weights that stay quantised, against the decoded weights in NumPy."""

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same, parse
from inspection import levels, whole

from onnxjit.cpu import coded

RNG = np.random.default_rng(0)


def powers_of_two(*shape):
    return (2.0 ** RNG.integers(-2, 2, shape)).astype(np.float32)


def is_coded(model, weights):
    """Checks the products, which are exact, and says if they took the schedule for codes."""
    found = levels(model, threads=3)
    for rows in (0, 1, 2, 13, 70):
        x = whole(rows, len(weights))
        assert_same([found.session(x)], [(x @ weights).astype(np.float32)], 0, 0)
    assert found.weight_bytes < weights.size * 2
    return bool(coded.plans(found.launches[-1].kernel))


def packed(codes, bits):
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (8 // bits))])
    fields = padded.reshape(len(codes), -1, 8 // bits) << np.arange(0, 8, bits)
    return fields.sum(-1).astype(np.uint8)


@pytest.mark.parametrize(
    ("depth", "columns", "block", "bits"),
    [
        (1280, 259, 32, 4),
        (701, 400, 128, 4),
        (2000, 141, 16, 2),
        (600, 500, 256, 8),
        (40, 7001, 64, 4),
    ],
)
def test_blocks_of_few_bits(depth, columns, block, bits):
    blocks = -(-depth // block)
    codes = RNG.integers(0, 2**bits, (columns, blocks * block))
    zeros, scales = RNG.integers(0, 2**bits, (columns, blocks)), powers_of_two(columns, blocks)
    sizes = f"K = {depth}, N = {columns}, block_size = {block}, bits = {bits}"
    model = parse(
        f"""g (float[n, {depth}] x) => (y) {{
            y = com.microsoft.MatMulNBits<{sizes}>(x, codes, scales, zeros)
        }}""",
        codes=packed(codes, bits).reshape(columns, blocks, -1),
        scales=scales,
        zeros=packed(zeros, bits),
    )
    weights = (codes - zeros.repeat(block, 1)) * scales.repeat(block, 1)
    assert is_coded(model, weights[:, :depth].T)


@pytest.mark.parametrize(
    ("dtype", "axis", "block", "expected"),
    [
        (np.int8, 1, 0, True),
        (np.int8, 0, 0, True),
        (ml_dtypes.int4, 0, 48, True),
        (ml_dtypes.float8_e4m3fn, 0, 25, True),
        (np.int8, 1, 32, False),  # Each column would need its own copy of the scales.
    ],
)
def test_dequantised_weights(dtype, axis, block, expected):
    codes = RNG.integers(-7, 8, (650, 421))
    if block:
        scales = powers_of_two(*np.take(codes, range(0, codes.shape[axis], block), axis).shape)
        factors = np.take(scales, np.arange(codes.shape[axis]) // block, axis)
    else:
        scales = powers_of_two(codes.shape[axis])
        factors = np.expand_dims(scales, 1 - axis)
    model = parse(
        f"""g (float[n, 650] x) => (y) {{
            w = DequantizeLinear<axis = {axis}, block_size = {block}>(codes, scales)
            y = MatMul(x, w)
        }}""",
        opset=21,
        codes=codes.astype(np.float32).astype(dtype),
        scales=scales,
    )
    assert is_coded(model, codes * factors) == expected
