"""Every node case of ONNX's backend suite, compiled, with exact types and shapes."""

import warnings
from itertools import product

import numpy as np
import onnx
import pytest
from harness import assert_same
from onnx.backend.test.loader import load_model_tests

from onnxjit import backend

with warnings.catch_warnings():
    # The cases compute their expected values as they load, overflows included.
    warnings.simplefilter("ignore")
    CASES = load_model_tests(kind="node")


def failing(names, reason, strict=True):
    mark = pytest.mark.xfail(reason=reason, strict=strict, raises=AssertionError)
    return {f"test_{name}": mark for name in names}


KNOWN_FAILURES = {
    **failing(
        [
            *map("".join, product(["bernoulli"], ["", "_double", "_seed"], ["", "_expanded"])),
            *map("".join, product(["training_dropout"], ["", "_default"], ["", "_mask"])),
        ],
        "It expects one draw of NumPy's random stream, which ONNX does not specify. "
        "ops/test_randomness.py tests the distribution.",
        strict=False,
    ),
    **failing(
        ["attention_4d_causal_fp16_expanded"],
        "It expects NumPy's float16 rounding of each step, at an rtol of one to two units in the "
        "last place. Two of 192 values differ by two units, with the exact answer between ours "
        "and the expected one.",
    ),
    **failing(
        ["dft_inverse", "dft_inverse_opset19"],
        "Ten imaginary parts are exactly 0, as we give them. The case expects 1.9e-7, the rounding "
        "noise of NumPy's float32 FFT, with atol=1e-7.",
    ),
}


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return value.astype(object)
    return value


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=c.name, marks=KNOWN_FAILURES.get(c.name, ())) for c in CASES]
)
def test_node_case(case):
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        results = prepared.run([plain(x) for x in inputs])
        for actual, expected in zip(results, map(plain, outputs), strict=True):
            # As in ONNX's own runner, bfloat16 may be off by two units in the last place.
            coarse = isinstance(expected, np.ndarray) and expected.dtype.name == "bfloat16"
            assert_same(actual, expected, max(case.rtol, 2**-6) if coarse else case.rtol, case.atol)


def test_every_known_failure_is_a_case():
    assert KNOWN_FAILURES.keys() <= {case.name for case in CASES}
