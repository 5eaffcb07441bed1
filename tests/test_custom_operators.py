"""Operators that users register: over symbolic tensors, or over NumPy arrays."""

import numpy as np
import pytest
from harness import check, normal, parse

import onnxjit
from onnxjit import tensor
from onnxjit.ops.registry import OPERATORS
from onnxjit.tensor import Tensor

X = normal(3, 5)


@pytest.fixture(autouse=True)
def forget_operators():
    yield
    for key in [key for key in OPERATORS if key[0] == "example"]:
        del OPERATORS[key]


def using(nodes, outputs="y"):
    return parse(f"g (float[a, b] x) => ({outputs}) {{ {nodes} }}", domains={"example": 1})


def test_an_operator_over_symbolic_tensors():
    @onnxjit.op("Share", domain="example")
    def share(x: Tensor, *, power: float = 1.0) -> Tensor:
        weights = tensor.where(x > 0, tensor.exp(x * power), 1)
        return weights / tensor.reduce("add", weights, -1)

    def expected(x):
        weights = np.where(x < 0, np.exp(-2 * x), 1)
        return [weights / weights.sum(-1, keepdims=True)]

    model = using("n = Neg(x) y = example.Share<power=2.0>(n)")
    check(model, {"x": X}, {"x": normal(1, 40)}, expected=expected)


@pytest.mark.parametrize("optimize", ["none", "all"])
@pytest.mark.parametrize("verb", ["read", "update"])
def test_unchecked_indices_are_clamped_and_an_empty_tensor_is_refused(verb, optimize):
    @onnxjit.op("Visit", domain="example")
    def visit(x: Tensor, at: Tensor) -> Tensor:
        if verb == "read":
            return tensor.take(x, at)
        return tensor.scatter(x, [at], tensor.cast(at, x.dtype))

    model = parse(
        "g (float[n] x, int64[m] at) => (y) { [mine] y = example.Visit(x, at) }",
        domains={"example": 1},
    )
    session, at = onnxjit.load(model, optimize=optimize), np.array([-4, 9])
    with pytest.raises(onnxjit.RunError, match=rf"'mine'.* nothing to {verb} in \[0\]"):
        session(X[0, :0], at)
    assert session(X[0, :0], at[:0]).shape == (0,)
    assert session([1, 2, 3], at).tolist() == {"read": [1, 3], "update": [-4, 2, 9]}[verb]


def test_a_numpy_operator_gets_its_attributes_and_their_defaults():
    def results(x, *, axis):
        return x.dtype, x.shape[:axis] + x.shape[axis + 1 :]

    @onnxjit.host_op("Quantile", domain="example", results=results)
    def quantile(x: np.ndarray, *, q: float, axis: int = 1) -> np.ndarray:
        return np.quantile(x, q, axis)

    model = using("n = Neg(x) m = example.Quantile<q=0.25>(n) y = Neg(m)")
    check(model, {"x": X}, {"x": normal(7, 2)}, expected=lambda x: [-quantile(-x, q=0.25)])


def test_a_numpy_operator_may_have_several_results_whose_sizes_depend_on_data():
    @onnxjit.host_op("Above", domain="example", results=lambda x, _: [(x.dtype, [None]), (str, [])])
    def above(x, limit):
        kept = x[x > (0 if limit is None else limit)]
        return kept, f"{len(kept)} kept"

    def expected(x):
        return [-x[x > 0], np.array(f"{(x > 0).sum()} kept", object)]

    model = using("k, note = example.Above(x) y = Neg(k)", "y, note")
    check(model, {"x": X}, {"x": -abs(X)}, expected=expected)


def test_an_attribute_that_the_function_lacks_is_refused():
    onnxjit.host_op("Same", domain="example", results=lambda x: x.type)(lambda x: x)
    with pytest.raises(onnxjit.UnsupportedError, match="attribute 'mode'"):
        onnxjit.load(using("y = example.Same<mode=1>(x)"))


@pytest.mark.parametrize("level", ["none", "all"])
def test_a_numpy_operator_is_held_to_its_declared_shape(level):
    onnxjit.host_op("Turn", domain="example", results=lambda x: x.type)(lambda x: x.T)
    with pytest.raises(onnxjit.RunError, match=r"returned shapes \[\(5, 3\)\], but declared"):
        onnxjit.load(using("y = example.Turn(x)"), optimize=level)(X)


@pytest.mark.parametrize("level", ["none", "all"])
def test_an_exception_in_a_numpy_operator_reaches_the_caller(level):
    @onnxjit.host_op("Inverse", domain="example", results=lambda x: x.type)
    def inverse(x):
        return np.linalg.inv(x)

    session = onnxjit.load(using("y = example.Inverse(x)"), optimize=level)
    with pytest.raises(np.linalg.LinAlgError):
        session(np.zeros((2, 2)))
    np.testing.assert_array_equal(session(np.eye(2)), np.eye(2))
