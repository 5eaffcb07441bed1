"""Random valid ONNX graphs, compiled and compared with the evaluator and with onnxruntime.

`tests/long_runs.py` checks many, or prints one.
"""

import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from random import Random
from unittest import mock

import graph_patterns  # noqa: F401
import numpy as np
import onnx
import onnxruntime
from graph_builder import F16, F32, F64, I8, I32, I64, U8, Builder, Unsuitable, fixed
from graph_steps import grow
from guard_pages import guarded
from rounding import without_rounding

import onnxjit
from onnxjit.cpu import polling, schedule
from onnxjit.native import target
from onnxjit.passes import fold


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
    for _ in range(b.pick([1, 2, 2, 3, 3, 3, 4, 4, 5, b.between(5, 12)])):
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


@dataclass(frozen=True)
class Setting:
    """`least_work` is what repays sharing a kernel. A low one sends small ones to threads too."""

    isa: str
    optimize: str
    threads: int
    least_work: int
    guarded_end: bool | None
    cut_finely: bool
    """Whether kernels are cut into many tasks, as very large ones are."""
    dots: bool
    """Whether the processor's instructions for sums of byte products may be used."""
    keeps_codes: bool
    """Whether small quantised weights stay quantised, as large ones do."""

    @staticmethod
    def of(seed):
        pick = Random(f"setting {seed}").choice
        return Setting(
            pick(["", "", "", "avx2", "avx2", "generic"]),
            pick(["all"] * 7 + ["basic"]),
            pick([1, 1, 2, 3, 5]),
            pick([schedule._LEAST_WORK, 40, 40]),
            pick([None, True, True, True, False]),
            pick([False, False, True]),
            pick([False, True]),
            pick([False, True]),
        )


def describe(seed):
    return f"{Setting.of(seed)}\n{onnx.printer.to_text(generate(seed)[1])}"


def check(seed):
    setting, (b, model) = Setting.of(seed), generate(seed)
    evaluator = onnxjit.load(model, optimize="none")
    peer = None if b.may_saturate else onnxruntime_session(model)
    tolerance = 2e-2 if b.has_halves else 1e-4
    for case, (feeds, actual) in enumerate(zip(b.feeds, _run(model, b.feeds, setting))):
        expected, results = evaluator.run_in_order(feeds, None), {"compiled": actual}
        # onnxruntime drops NaN in maxima, and leaves some results of empty operands unwritten.
        if peer and case not in b.empty and not (b.special and _is_special(feeds, expected)):
            results["onnxruntime"] = peer.run(None, feeds)
        for label, result in results.items():
            try:
                assert_close(result, expected, tolerance, label)
            except AssertionError:
                rest = without_rounding(result, expected, evaluator, feeds)
                assert_close(rest, expected, tolerance, f"{label}, case {case}")


def _is_special(feeds, results):
    return not all(np.isfinite(x).all() for x in (*feeds.values(), *results))


def _run(model, feed_sets, setting):
    """The compiled code's results for each set of feeds. The first must repeat bit for bit."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, ONNXJIT_ISA=setting.isa))
        stack.enter_context(mock.patch.object(schedule, "_LEAST_WORK", setting.least_work))
        if not setting.dots:
            triple, cpu, features = target._host()
            fewer = frozenset(name for name in features if not re.search("vnni|dotprod", name))
            stack.enter_context(mock.patch.object(target, "_host", lambda: (triple, cpu, fewer)))
        if setting.keeps_codes:
            stack.enter_context(mock.patch.object(fold, "FREE_DECODED_BYTES", 0))
        if setting.cut_finely:
            stack.enter_context(mock.patch.multiple(polling, WATCHED_WORK=500, _TASK_WORK=9000))
        if setting.guarded_end is not None:
            guards = stack.enter_context(guarded(at_end=setting.guarded_end))
            feed_sets = list(map(guards.feeds, feed_sets))
        session = onnxjit.load(model, optimize=setting.optimize, threads=setting.threads)
        *results, again = (session.run_in_order(x, None) for x in (*feed_sets, feed_sets[0]))
    for first, second in zip(results[0], again):
        np.testing.assert_array_equal(first, second, "a second run differs")
    return results
