"""Random valid ONNX graphs, compiled and compared with the evaluator and with onnxruntime.

python tests/compiler/random_graphs.py FIRST STOP   # checks these seeds, surviving crashes
python tests/compiler/random_graphs.py SEED         # prints one graph, and checks it
"""

import os
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from graph_builder import CASES, F16, F32, F64, I8, I32, I64, U8, Builder, Unsuitable, fixed
from graph_steps import grow

import onnxjit


def generate(seed):
    """A builder, which holds the feeds, and its model."""
    b = Builder(seed)
    while not b.values:
        dtype = b.pick([F32] * 12 + [F64, F16, I64, I32, U8, I8])
        shape = [b.size() for _ in range(b.pick([1, 2, 2, 3, 3, 4]))]
        if b.chance(0.25):
            sides = [tuple(n + 3 for n in b.size()) for _ in range(2)]
            shape = [b.pick([fixed(1), (2, 1, 3)]), fixed(b.pick([1, 3, 8, 16, 20, 32])), *sides]
        try:
            b.values.append(b.input(dtype, shape))
        except Unsuitable:
            continue
    for _ in range(b.between(2, 8)):
        grow(b, b.values[-1] if b.chance(0.8) else b.pick(b.values))
    read = {name for node in b.nodes for name in node.input}
    return b, b.model([x for x in b.values[1:] if x.name not in read or b.chance(0.1)])


def assert_close(actual, expected, tolerance, label):
    """Errors count relative to the largest value, since sums of large terms may cancel."""
    for position, (a, e) in enumerate(zip(actual, expected, strict=True)):
        message = f"{label}, output {position}"
        assert (a.dtype, a.shape) == (e.dtype, e.shape), message
        if e.dtype.kind == "f":
            scale = float(np.abs(e[np.isfinite(e)]).max(initial=1))
            np.testing.assert_allclose(a.astype(float), e, 0, tolerance * scale, err_msg=message)
        else:
            np.testing.assert_array_equal(a, e, message)


def onnxruntime_session(model):
    """None if onnxruntime lacks one of the operators for its type."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return None


def check(seed):
    """The seed also picks the instruction set, and the level that gets several threads."""
    with mock.patch.dict(os.environ, ONNXJIT_ISA=("", "", "", "avx2", "generic")[seed % 5]):
        _compare(seed)


def _compare(seed):
    b, model = generate(seed)
    threads = (1, 3) if seed % 2 else (3, 1)
    evaluator, peer = onnxjit.load(model, optimize="none"), onnxruntime_session(model)
    compiled = {
        level: onnxjit.load(model, optimize=level, threads=count)
        for level, count in zip(("all", "basic"), threads)
    }
    tolerance = 2e-2 if b.has_halves else 1e-4
    for case, feeds in enumerate(b.feeds):
        expected = evaluator.run_in_order(feeds, None)
        for level, session in compiled.items():
            actual = session.run_in_order(feeds, None)
            assert_close(actual, expected, tolerance, f"{level}, case {case}")
        # onnxruntime drops NaN in maxima, and leaves some results of empty operands unwritten.
        if peer and case not in b.empty and not (b.special and case == CASES - 1):
            assert_close(expected, peer.run(None, feeds), tolerance, f"onnxruntime, case {case}")


def _check_range(first, stop):
    for seed in range(first, stop):
        print(f"seed {seed}", flush=True)
        try:
            check(seed)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:260]
            print(f"{seed} fails at {Path(place.filename).name}:{place.lineno}: {summary}")


def _supervise(first, stop):
    """Gives the number of failures. A child that crashes is followed by one for the next seed."""
    failures = 0
    while first < stop:
        command = [sys.executable, __file__, str(first), str(stop), "--here"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout:
                if line.startswith("seed "):
                    first = int(line.split()[1])
                    if first % 100 == 0:
                        print(line, end="", flush=True)
                else:
                    failures += 1
                    print(line, end="", flush=True)
        if child.returncode:
            failures += 1
            print(f"{first} crashes with status {child.returncode}", flush=True)
        first += 1
    print(f"{failures} failures")
    return failures


if __name__ == "__main__":
    match sys.argv[1:]:
        case [seed]:
            print(onnx.printer.to_text(generate(int(seed))[1]), flush=True)
            check(int(seed))
        case [first, stop]:
            sys.exit(bool(_supervise(int(first), int(stop))))
        case [first, stop, "--here"]:
            _check_range(int(first), int(stop))
        case _:
            sys.exit(__doc__)
