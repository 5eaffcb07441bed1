"""Times each way to run a model against the plain `session.run`, and onnxruntime's own beside it.

    python benchmarks/interfaces.py

The model is one small layer, so that nearly all the time is the cost of the call.
"""

import asyncio
import os
import pickle
import threading
import timeit
from collections.abc import Callable
from types import ModuleType

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

import onnxjit

Calls = dict[str, Callable[[], object]]

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 18]>
    layer (float[batch, 16] x) => (float[batch, 16] y) { h = MatMul(x, w) y = Relu(h) }
""")
MODEL.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(16, dtype=np.float32), "w"))
X = np.ones((1, 16), np.float32)
FEEDS = {"x": X}


class OnlyDLPack:
    __dlpack__ = staticmethod(X.__dlpack__)
    __dlpack_device__ = staticmethod(X.__dlpack_device__)


def own_calls() -> Calls:
    session, backend = onnxjit.load(MODEL), onnxjit.backend.prepare(MODEL)
    unpickled, loop = pickle.loads(pickle.dumps(session)), asyncio.new_event_loop()
    converted = {"x": X.astype(np.float64)}, {"x": OnlyDLPack()}, {"x": memoryview(X)}
    out = {"y": np.empty_like(X)}
    return {
        "`session.run`": lambda: session.run(FEEDS),
        "`session(x)`": lambda: session(X),
        "An unpickled session": lambda: unpickled.run(FEEDS),
        "An intermediate value": lambda: session.run(FEEDS, ["h"]),
        "Into the caller's buffer": lambda: session.run(FEEDS, out=out),
        "A float64 feed": lambda: session.run(converted[0]),
        "A DLPack feed": lambda: session.run(converted[1]),
        "A buffer feed": lambda: session.run(converted[2]),
        "`await session.run_async`": lambda: loop.run_until_complete(session.run_async(FEEDS)),
        "`onnxjit.backend`": lambda: backend.run([X]),
    }


def shared_calls(ort: ModuleType) -> Calls:
    session, options = ort.InferenceSession(MODEL.SerializeToString()), ort.RunOptions()
    values, lists = {"x": ort.OrtValue.ortvalue_from_numpy(X)}, {"x": X.tolist()}
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(np.empty_like(X)))
    done = threading.Semaphore(0)

    def run_async() -> None:
        session.run_async(None, FEEDS, lambda *_: done.release(), None)
        done.acquire()

    return {
        "`InferenceSession.run`": lambda: session.run(None, FEEDS),
        "With output names": lambda: session.run(["y"], FEEDS),
        "With `RunOptions`": lambda: session.run(None, FEEDS, options),
        "With nested lists": lambda: session.run(None, lists),
        "`run_with_ort_values`": lambda: session.run_with_ort_values(["y"], values),
        "`run_with_iobinding`": lambda: session.run_with_iobinding(binding),
        "`run_async`, to its callback": run_async,
    }


def microseconds(call: Callable[[], object]) -> float:
    call()
    return min(timeit.repeat(call, number=500, repeat=9)) / 500 * 1e6


def main() -> None:
    ours = {name: microseconds(x) for name, x in (own_calls() | shared_calls(onnxjit)).items()}
    theirs = {name: f"{microseconds(x):.1f}" for name, x in shared_calls(onnxruntime).items()}
    print("| Call | onnxjit (µs) | onnxruntime (µs) |\n|---|--:|--:|")
    for name, time in ours.items():
        print(f"| {name} | {time:.1f} | {theirs.get(name, '')} |")


if __name__ == "__main__":
    main()
