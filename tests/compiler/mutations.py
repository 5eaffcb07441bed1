"""Small valid models of our own, damaged at random. Each must run, or give an `OnnxJitError`."""

import contextlib
import io
import resource
import signal
import warnings
from collections import defaultdict
from pathlib import Path
from random import Random
from unittest import mock

import harness
import numpy as np
import onnx
import pytest
from google.protobuf.message import Message
from guard_pages import guarded
from onnx import numpy_helper
from random_graphs import generate

import onnxjit
from onnxjit.ops.registry import OPERATORS

INTEGERS = (0, 0, 1, 1, 2, 3, 5, -1, -1, -2, -7, 100, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, np.nan, np.inf, -np.inf)
MEMORY_CAP = 3 << 30

ORIGINALS = defaultdict(list)
"""Models and their feeds, by the operators in them. Without any, random graphs serve."""


def prepare():
    """Collects the models that the operators' tests check, and caps this process's memory."""

    def record(model, feeds=None, *_, **__):
        if feeds is not None and model.ByteSize() < 50_000:
            ORIGINALS[frozenset(node.op_type for node in model.graph.node)].append((model, feeds))

    def skip(*_, **__):
        pytest.skip()

    with (
        mock.patch.object(harness, "check", record),
        mock.patch.object(onnxjit, "load", skip),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        folder = Path(harness.__file__).with_name("ops")
        pytest.main([str(folder), "-q", "--tb=no", "--ignore", str(folder / "test_converters.py")])
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


def _parts(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if isinstance(value, Message) else value:
                yield from _parts(item)


def _damaged_array(random, array):
    """Another value in one element, another length on one axis, or another rank or type."""
    array, way = np.array(array), random.randrange(6)
    if way < 3 and array.size and array.dtype.kind in "iuf":
        value = np.array(random.choice(FLOATS if array.dtype.kind == "f" else INTEGERS))
        with np.errstate(all="ignore"):
            array.flat[random.randrange(array.size)] = value.astype(array.dtype)
    elif way < 5 and array.ndim and array.size:
        axis = random.randrange(array.ndim)
        length = random.choice([0, 1, array.shape[axis] - 1, array.shape[axis] + 1])
        return array.take(range(length), axis, mode="wrap")
    elif array.dtype.kind in "iufb":
        with np.errstate(all="ignore"):
            other = array.astype(random.choice([bool, np.uint8, np.int32, np.int64, np.float32]))
        return random.choice([array[None], array.ravel(), other])
    return array


def _damage_list(random, items, choices):
    way = random.randrange(5)
    if way == 0 or not items:
        items.append(random.choice(choices))
    elif way == 1:
        del items[random.randrange(len(items))]
    else:
        items[random.randrange(len(items))] = random.choice(choices)


def _damage_attribute(random, attribute, words):
    match attribute.type:
        case attribute.INT:
            attribute.i = random.choice([*INTEGERS, attribute.i ^ 1])
        case attribute.FLOAT:
            attribute.f = random.choice(FLOATS)
        case attribute.INTS:
            _damage_list(random, attribute.ints, INTEGERS)
        case attribute.FLOATS:
            _damage_list(random, attribute.floats, FLOATS)
        case attribute.STRINGS:
            _damage_list(random, attribute.strings, words)
        case attribute.STRING:
            attribute.s = random.choice(words)
    if random.random() < 0.05:
        attribute.type = random.choice(attribute.AttributeType.values())


def _damage(random, model, feeds):
    parts = list(_parts(model))
    nodes, attributes, tensors = (
        [part for part in parts if isinstance(part, kind)]
        for kind in (onnx.NodeProto, onnx.AttributeProto, onnx.TensorProto)
    )
    names = ["", *feeds, *(t.name for t in tensors), *(y for n in nodes for y in n.output)]
    arrays = [name for name, x in feeds.items() if isinstance(x, np.ndarray)]
    node, way = random.choice(nodes), random.randrange(20)
    if way < 7 and attributes:
        words = [b"", b"\xff{", *(word for a in attributes for word in (a.s, *a.strings))]
        _damage_attribute(random, random.choice(attributes), words)
    elif way < 11 and tensors:
        tensor = random.choice(tensors)
        array = _damaged_array(random, numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    elif way < 16 and arrays:
        name = random.choice(arrays)
        feeds[name] = array = _damaged_array(random, feeds[name])
        for declared in model.graph.input:
            if declared.name == name and declared.type.HasField("tensor_type"):
                sizes = random.choice([array.shape, [None] * array.ndim])
                kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, sizes))
    elif way < 18:
        _damage_list(random, random.choice([node.input, node.input, node.output]), names)
    elif way == 18:
        node.domain, node.op_type = random.choice(sorted(OPERATORS))
    else:
        model.opset_import[0].version = random.choice([*range(-1, 26), 1, 3, 5, 6, 6, 2**40])


def mutated(seed):
    """A model's bytes, and feeds."""
    random = Random(seed)
    if ORIGINALS and random.random() < 0.9:
        original, feeds = random.choice(random.choice(list(ORIGINALS.values())))
    else:
        builder, original = generate(seed)
        feeds = builder.feeds[0]
    model, feeds = onnx.ModelProto.FromString(original.SerializeToString()), dict(feeds)
    if random.random() < 0.85:
        for _ in range(random.choice([1, 1, 2, 3])):
            _damage(random, model, feeds)
        return model.SerializeToString(), feeds
    data = bytearray(model.SerializeToString())
    for _ in range(random.choice([1, 1, 2, 8])):
        data[random.randrange(len(data))] ^= 1 << random.randrange(8)
    return bytes(data), feeds


def describe(seed):
    data, feeds = mutated(seed)
    with contextlib.suppress(Exception):
        data = onnx.printer.to_text(onnx.ModelProto.FromString(data))
    return f"{data}\n{feeds}"


@contextlib.contextmanager
def _stopped_if_looping(session):
    """A loop with a vast count of trips is valid. It has to stop at Ctrl-C."""
    if " Loop" not in session.summary():
        yield
        return
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 1)
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def check(seed):
    """The text of the error, or None if the model runs."""
    data, feeds = mutated(seed)
    with guarded(at_end=seed % 4 > 0) as guards, warnings.catch_warnings(action="ignore"):
        try:
            session = onnxjit.load(data, threads=1)
            with _stopped_if_looping(session):
                session.run(guards.feeds(feeds))
        except onnxjit.OnnxJitError as error:
            return str(error)
    return None
