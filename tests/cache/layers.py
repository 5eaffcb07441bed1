"""The small model of the cache's tests, whose answers NumPy gives."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from harness import assert_same, normal, parse

X, W = normal(2, 64), normal(64, 48)
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or file modes")


def layer(w=W):
    return parse("g (float[n, 64] x) => (y) { h = MatMul(x, w) y = Relu(h) }", w=w)


def save(tmp_path, w=W, external=False):
    (tmp_path / "weights.bin").unlink(missing_ok=True)
    path = tmp_path / "model.onnx"
    onnx.save(layer(w), path, save_as_external_data=external, location="weights.bin")
    return path


def assert_is_the_layer(session, w=W):
    assert_same(session(X), np.maximum(X @ w, 0))


def start(path, before="", after=""):
    """A new process that loads the layer at `path`, and checks its answer."""
    np.savez(case := path.with_name(f"{os.urandom(8).hex()}.npz"), x=X, y=np.maximum(X @ W, 0))
    code = f"""import os, sys, numpy as np, onnxjit
{before}
case, session = np.load({str(case)!r}), onnxjit.load({str(path)!r}, threads=2)
np.testing.assert_allclose(session(case["x"]), case["y"], atol=1e-4)
{after}"""
    return subprocess.Popen([sys.executable, "-c", code])


WAS_WARM = "assert 'onnx' not in sys.modules"
