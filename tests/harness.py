"""Builds small models, and runs them on onnxjit and on independent oracles."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import onnxjit

LEVELS = ("none", "basic", "all")
DOMAINS = {"ai.onnx.ml": 3, "com.microsoft": 1}


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def _imports(opset, domains):
    return [
        helper.make_opsetid(*item) for item in {"": opset, **DOMAINS, **(domains or {})}.items()
    ]


def parse(text, opset=18, domains=None, **initializers):
    """A model from a graph in ONNX's text syntax, with arrays as initializers."""
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), n) for n, x in initializers.items()
    )
    return helper.make_model(graph, opset_imports=_imports(opset, domains), ir_version=10)


def one_node(
    op_type, inputs, *, outputs=1, constant=(), opset=18, domain="", domains=None, **attributes
):
    """A model of one node and its feeds. `inputs` is a dict, where None leaves an input out.

    Those named in `constant` are initializers. The others have symbolic sizes on every axis.
    """
    arrays = {name: np.asarray(x) for name, x in inputs.items() if x is not None}
    feeds = {name: x for name, x in arrays.items() if name not in constant}
    results = [f"y{i}" for i in range(outputs)]
    names = [name if name in arrays else "" for name in inputs]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(
                n, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
            )
            for n, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(arrays[name], name) for name in constant if name in arrays],
    )
    return helper.make_model(graph, opset_imports=_imports(opset, domains), ir_version=10), feeds


def oracle(model, feeds):
    """onnxruntime's outputs, with its graph rewrites off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Types and shapes match exactly, as do integers and strings. Floats are close."""
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected):
            assert_same(a, e, rtol, atol)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(
            [np.array(v) for v in actual.values()],
            [np.array(v) for v in expected.values()],
            rtol,
            atol,
        )
    elif expected is None:
        assert actual is None
    else:
        expected = np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name:
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def check(model, *feed_sets, expected=None, levels=("none", "all"), rtol=1e-4, atol=1e-5):
    """Each level agrees, on each set of feeds in turn, with `expected(**feeds)` or onnxruntime.

    `expected` may also be the list of outputs itself.
    """
    sessions = [onnxjit.load(model, optimize=level) for level in levels]
    for feeds in feed_sets:
        if expected is None:
            truth = oracle(model, feeds)
        else:
            truth = expected(**feeds) if callable(expected) else expected
        for session in sessions:
            assert_same(list(session.run(feeds).values()), truth, rtol, atol)
