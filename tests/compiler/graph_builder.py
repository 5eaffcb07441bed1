"""The state of a random graph as it grows: its values, their sizes in each case, and its feeds.

A size is a tuple with one number for each set of feeds, so a graph is valid on all of them at once.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

CASES = 3
EDGES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 25, 31, 32, 33, 48, 63, 64, 65, 130)
BLOCK_EDGES = (96, 128, 191, 193, 256, 257, 577, 1025, 2049, 2305, 8193)
LARGEST = 120_000
F16, F32, F64, I8, U8, I32, I64, BOOL = map(
    np.dtype, ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")
)


def fixed(size):
    return (size,) * CASES


ONE = fixed(1)


def is_fixed(size):
    return len(set(size)) == 1


def each(function, *sizes):
    return tuple(map(function, *sizes))


def count(shape):
    return tuple(math.prod(size[case] for size in shape) for case in range(CASES))


def broadcast(*shapes):
    rank = max(map(len, shapes))
    padded = ((ONE,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    return tuple(next((size for size in sizes if size != ONE), ONE) for sizes in zip(*padded))


def with_size(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Unsuitable(Exception):
    """This step does not apply to this value. The generator tries another."""


def need(condition):
    if not condition:
        raise Unsuitable


@dataclass(frozen=True)
class Value:
    """`exact` values are free of rounding, so floors and comparisons of them are reproducible."""

    name: str
    dtype: np.dtype
    shape: tuple
    exact: bool

    @property
    def rank(self):
        return len(self.shape)

    @property
    def floating(self):
        return self.dtype.kind == "f"


class Builder:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        self.nodes, self.inputs, self.initializers, self.values = [], [], [], []
        self.feeds = [{} for _ in range(CASES)]
        self.names = 0
        self.special = self.chance(0.25)
        """Whether the last set of feeds has NaN and infinities."""
        self.empty = set()
        """The cases in which some value has no elements."""
        self.has_halves = False
        self.may_saturate = False
        """Whether onnxruntime may saturate: on signed times unsigned bytes, or a sum past int32."""
        self.symbols = [self._symbol() for _ in range(3)]

    def _symbol(self):
        small = self.pick((0, 1, 1, 2, 3))
        return self.pick(EDGES[1:14]), small, self.pick(EDGES)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self):
        self.names += 1
        return f"v{self.names}"

    def size(self):
        if self.chance(0.4):
            return self.pick(self.symbols)
        if self.chance(0.03):
            return fixed(self.pick(BLOCK_EDGES))
        return fixed(0 if self.chance(0.01) else self.pick(EDGES[: self.pick((6, 14, 24))]))

    def axis(self, x):
        need(x.rank)
        return self.random.randrange(x.rank)

    def _value(self, dtype, shape, exact):
        need(max(count(shape)) <= LARGEST and len(shape) <= 5)
        self.empty |= {case for case, size in enumerate(count(shape)) if size == 0}
        self.has_halves |= dtype == F16
        return Value(self.name(), dtype, tuple(shape), exact or dtype.kind != "f")

    def _array(self, dtype, shape):
        if dtype.kind == "f":
            return np.asarray(self.numbers.integers(-8, 9, shape) / 4, dtype)
        if dtype.itemsize == 1:
            return np.asarray(self.numbers.integers(0, 2 if dtype == BOOL else 256, shape)).astype(
                dtype
            )
        return np.asarray(self.numbers.integers(-9, 10, shape), dtype)

    def input(self, dtype, shape, make=None):
        x = self._value(dtype, shape, exact=True)
        declared = []
        for size in shape:
            named = "d" + "_".join(map(str, size)) if self.chance(0.85) else None
            declared.append(size[0] if is_fixed(size) and self.chance(0.92) else named)
        self.inputs.append(helper.make_tensor_value_info(x.name, onnx_type(dtype), declared))
        for case, feeds in enumerate(self.feeds):
            sizes = [size[case] for size in shape]
            array = np.asarray(make(case, sizes), dtype) if make else self._array(dtype, sizes)
            if self.special and case == CASES - 1 and x.floating and array.size > 8:
                place = self.random.randrange(array.size)
                array.flat[place] = self.pick((np.nan, np.inf, -np.inf))
            feeds[x.name] = array
        return x

    def constant(self, array, dtype=I64):
        array = np.asarray(array, dtype)
        x = self._value(dtype, tuple(map(fixed, array.shape)), exact=True)
        self.initializers.append(numpy_helper.from_array(array, x.name))
        return x

    def operand(self, dtype, shape, constant=0.5):
        """An earlier value of this type, or a new constant or input."""
        shape = tuple(shape)
        earlier = [x for x in self.values if (x.dtype, x.shape) == (dtype, shape)]
        if earlier and self.chance(0.6):
            return self.pick(earlier)
        need(max(count(shape)) <= LARGEST)
        if all(map(is_fixed, shape)) and self.chance(constant):
            return self.constant(self._array(dtype, [size[0] for size in shape]), dtype)
        return self.input(dtype, shape)

    def beside(self, x, dtype=None):
        """An operand that broadcasts to `x`."""
        shape = x.shape
        if self.chance(0.6):
            shape = [ONE if self.chance(0.4) else n for n in shape[self.between(0, x.rank) :]]
        return self.operand(dtype or x.dtype, shape)

    def sizes(self, shape):
        """A shape as an int64 vector: constant, taken from the shapes of values, or fed."""
        if all(map(is_fixed, shape)):
            return self.constant([size[0] for size in shape])
        parts = []
        for size in shape:
            having = [x for x in self.values if size in x.shape]
            if is_fixed(size):
                parts.append(self.constant([size[0]]))
            elif having and self.chance(0.95):
                axis = (x := self.pick(having)).shape.index(size)
                parts.append(self.node("Shape", [x], [ONE], I64, start=axis, end=axis + 1))
            else:
                parts.append(self.input(I64, [ONE], lambda case, _, size=size: [size[case]]))
        return self.node("Concat", parts, [fixed(len(shape))], axis=0)

    def node(self, op, inputs, shape=None, dtype=None, *, exact=False, **attributes):
        """A result that later steps do not pick. It is exact if `exact` and its inputs are."""
        exact = exact and all(x.exact for x in inputs if x)
        y = self._value(
            dtype or inputs[0].dtype, inputs[0].shape if shape is None else shape, exact
        )
        names = [x.name if x else "" for x in inputs]
        self.nodes.append(helper.make_node(op, names, [y.name], **attributes))
        return y

    def add(self, *arguments, **keywords):
        """As `node`, for a result that later steps may read, or the model expose."""
        self.values.append(self.node(*arguments, **keywords))
        return self.values[-1]

    def several(self, op, inputs, types, **attributes):
        results = [self._value(*described) for described in types]
        names = [[x.name if x else "" for x in group] for group in (inputs, results)]
        self.nodes.append(helper.make_node(op, *names, **attributes))
        self.values += results
        return results

    def subgraph(self, parameters, build):
        """The graph that `build` makes, and the results that it returns."""
        outer = self.nodes, self.values
        self.nodes, self.values = [], list(self.values)
        try:
            results = [self.node("Identity", [y], exact=True) for y in build()]
            inputs, outputs = (list(map(declared, group)) for group in (parameters, results))
            return helper.make_graph(self.nodes, self.name(), inputs, outputs), results
        finally:
            self.nodes, self.values = outer

    def model(self, outputs):
        graph = helper.make_graph(
            self.nodes, "random", self.inputs, list(map(declared, outputs)), self.initializers
        )
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


def declared(x):
    return helper.make_tensor_value_info(x.name, onnx_type(x.dtype), [None] * x.rank)
