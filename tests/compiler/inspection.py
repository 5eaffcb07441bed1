"""Looks at the levels of the compiler, as `onnxjit.load` goes through them."""

from collections import Counter
from dataclasses import dataclass
from unittest import mock

import numpy as np
from harness import assert_same, oracle

import onnxjit
from onnxjit.api import pipeline
from onnxjit.ir import primitives as p
from onnxjit.kernels import program as k


@dataclass
class Levels:
    session: onnxjit.Session
    graph: object
    program: k.Program
    image: object

    @property
    def steps(self):
        """How often each scalar function or other primitive is in the optimised graph."""
        kinds = (node.primitive for node in self.graph.nodes)
        return Counter(x.function if isinstance(x, p.Map) else type(x).__name__ for x in kinds)

    @property
    def launches(self):
        return [step for step in k.every_step(self.program.steps) if isinstance(step, k.Launch)]

    @property
    def kernels(self):
        return Counter(type(step.kernel).__name__ for step in self.launches)

    @property
    def weight_bytes(self):
        read = {buffer for step in self.launches for buffer in step.reads()}
        return sum(buffer.array.nbytes for buffer in read if buffer.array is not None)


def levels(model, **options):
    images, compile_program = [], pipeline.compile_program

    def recorded(*arguments):
        images.append(compile_program(*arguments))
        return images[-1]

    with (
        mock.patch.object(pipeline, "lower", wraps=pipeline.lower) as lower,
        mock.patch.object(pipeline, "compile_program", wraps=recorded) as backend,
    ):
        session = onnxjit.load(model, **options)
    return Levels(session, lower.call_args.args[0], backend.call_args.args[0], images[-1])


def checked(model, *, optimize="all", **feeds):
    """The levels of a model whose results on `feeds` are onnxruntime's."""
    found = levels(model, optimize=optimize)
    assert_same(found.session.run_in_order(feeds, None), oracle(model, feeds), atol=1e-4)
    return found


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums of products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def softmax(x, axis=-1):
    weights = np.exp(x.astype(float) - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)
