"""Tokens a second from a decoder, on onnxjit and on a loop written for onnxruntime.

    python benchmarks/generation.py [MODEL] [--contexts 128 2048] [--gguf FILE ...]

MODEL is one of the zoo's, or a folder with a model.onnx. Each engine has a process of its own, and
they take turns. A turn reads a prompt of that many tokens, then generates greedily. "first" is the
time to the first token, the rate is over the tokens after it, and both are medians over the turns.
`--gguf` adds llama.cpp's `llama-bench`, which must be on the PATH, on files of the same model.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

ZOO = Path(os.environ.get("ONNX_ZOO", Path.home() / ".cache" / "onnx-zoo"))
Generate = Callable[[list[int], int], Iterator[int]]


def on_onnxjit(folder: Path, threads: int) -> Generate:
    import onnxjit

    model = onnxjit.LanguageModel(folder, threads=threads)
    return lambda prompt, count: (
        token.id
        for token in model.generate(prompt, max_tokens=count, temperature=0, stop_tokens=())
    )


def on_onnxruntime(folder: Path, threads: int) -> Generate:
    """IOBinding over buffers that are made once, so that Python copies and allocates no cache.

    Past and present share a buffer where the model allows that. Otherwise two swap in each step.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    shapes = {x.name: x.shape for x in session.get_inputs()}
    pasts = [name for name in shapes if name.startswith("past_key_values")]
    presents = [name.replace("past_key_values", "present") for name in pasts]
    _, heads, _, width = shapes[pasts[0]]
    shared, vocabulary = False, session.get_outputs()[0].shape[-1]
    if (path := folder / "genai_config.json").exists():
        config = json.loads(path.read_text())
        shared = config["search"]["past_present_share_buffer"]
        width = config["model"]["decoder"]["head_size"]

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        room, binding = len(prompt) + count, session.io_binding()
        buffers = np.empty((1 if shared else 2, len(pasts), heads * room * width), np.float32)
        addresses = [[x.ctypes.data for x in side] for side in buffers]
        mask, positions = np.ones((1, room), np.int64), np.arange(room)[None]
        tokens, done = np.array([prompt]), 0
        for step in range(count):
            total = done + tokens.shape[1]
            if step < 2:
                logits = np.empty((*tokens.shape, vocabulary), np.float32)
                binding.bind_output(
                    "logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data
                )
            binding.bind_cpu_input("input_ids", tokens)
            binding.bind_cpu_input("attention_mask", mask[:, :total])
            if "position_ids" in shapes:
                binding.bind_cpu_input("position_ids", positions[:, done:total])
            if step == 0 or not shared:
                before, after = ((1, heads, room if shared else n, width) for n in (done, total))
                for past, present, old, new in zip(pasts, presents, addresses[0], addresses[-1]):
                    binding.bind_input(past, "cpu", 0, np.float32, before, old)
                    binding.bind_output(present, "cpu", 0, np.float32, after, new)
                addresses.reverse()
            session.run_with_iobinding(binding)
            tokens, done = logits[:, -1:].argmax(-1), total
            yield int(tokens[0, 0])

    return generate


@cache
def loaded(engine: str, folder: Path, threads: int) -> Generate:
    generate = {"onnxjit": on_onnxjit, "onnxruntime": on_onnxruntime}[engine](folder, threads)
    list(generate([1, 2, 3, 4], 4))
    return generate


def turn(engine: str, folder: Path, threads: int, context: int, count: int) -> tuple[float, float]:
    """The seconds to the first token, and the tokens a second after it."""
    generate = loaded(engine, folder, threads)
    prompt = np.random.default_rng(0).integers(100, 5000, context).tolist()
    start = time.perf_counter()
    times = [time.perf_counter() for _ in generate(prompt, count + 1)]
    return times[0] - start, count / (times[-1] - times[0])


def llama_turn(gguf: Path, threads: int, context: int, count: int) -> tuple[float, float]:
    options = f"-t {threads} -d {context} -n {count} -p 0 -r 1 -o json".split()
    report = subprocess.run(["llama-bench", "-m", gguf, *options], capture_output=True, check=True)
    return math.nan, json.loads(report.stdout)[0]["avg_ts"]


def in_own_process(engine: str, folder: Path) -> Callable[..., tuple[float, float]]:
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    return lambda *arguments: pool.submit(turn, engine, folder, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="smollm2-int4")
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 2048])
    parser.add_argument("--engines", nargs="*", default=["onnxjit", "onnxruntime"])
    parser.add_argument("--gguf", type=Path, nargs="+", default=[])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    folder = Path(args.model) if Path(args.model).is_dir() else ZOO / args.model
    engines = {name: in_own_process(name, folder) for name in args.engines}
    engines |= {f"llama.cpp {path.name}": partial(llama_turn, path) for path in args.gguf}
    print(f"{'context':>7}  {'engine':32} {'first (s)':>9} {'tokens/s':>9} {'speed-up':>9}")
    for context in args.contexts:
        turns: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
        for _ in range(args.turns):
            for name, run in engines.items():
                time.sleep(0.3)  # The last engine's threads may still be spinning.
                turns[name].append(run(args.threads, context, args.tokens))
        medians = {name: [*map(statistics.median, zip(*x))] for name, x in turns.items()}
        ours = next(iter(medians.values()))[1]
        for name, (first, rate) in medians.items():
            print(f"{context:7}  {name:32} {first:9.2f} {rate:9.1f} {ours / rate:9.2f}", flush=True)


if __name__ == "__main__":
    main()
