"""Checks a range of seeds, going on past crashes and hangs, or prints and checks a single one."""

import argparse
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", ONNXJIT_CACHE="off", OPENBLAS_NUM_THREADS="1")
sys.path.append(str(Path(__file__).with_name("compiler")))

KINDS = {"graphs": "random_graphs", "mutations": "mutations"}
HANG_SECONDS = 30
"""Of processor time, so that a busy machine raises no alarm."""

BATCH = 500


def spare_llvm(*, quick):
    """Compiles each distinct function once. `quick` turns LLVM's own optimisations off."""
    from guard_pages import literal_llvm

    import onnxjit.api.pipeline  # noqa: F401  Once, before the children are forked.
    from onnxjit.native import emit, function

    function._LINES_PER_PART = -1
    prepared = emit._prepared
    compiled = functools.lru_cache(2048)(lambda *part: prepared(*part)())
    emit._prepared = lambda *part: functools.partial(bytes, compiled(*part))
    if quick:
        literal_llvm().start()


def check_each(kind, seeds, current, failures):
    gc.set_threshold(20_000)
    for seed in seeds:
        current.value = seed
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            kind.check(seed)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            print(
                f"{seed} fails at {Path(place.filename).name}:{place.lineno}: {summary}", flush=True
            )
            failures.value += 1


def supervise(kind, first, stop):
    """Gives the number of failures."""
    context = multiprocessing.get_context("fork")
    current, failures, seed = context.RawValue("q"), context.RawValue("q"), first
    while seed < stop:
        seeds = range(seed, min(seed + BATCH, stop))
        child = context.Process(target=check_each, args=(kind, seeds, current, failures))
        child.start()
        child.join()
        if child.exitcode:
            hung = child.exitcode == -signal.SIGPROF
            print(f"{current.value} {'hangs' if hung else f'crashes with {child.exitcode}'}")
            failures.value += 1
        seed, times = current.value + 1, os.times()
        each = (times.children_user + times.children_system) / (seed - first)
        progress = f"{seed - first} checked, {failures.value} failed, {each:.2f} s each"
        print(f"{time.strftime('%X')} {progress}", flush=True)
    return failures.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?")
    parser.add_argument("--quick", action="store_true", help="turn LLVM's optimisations off")
    arguments = parser.parse_args()
    kind = importlib.import_module(KINDS[arguments.kind])
    if hasattr(kind, "prepare"):
        kind.prepare()
    spare_llvm(quick=arguments.quick)
    if arguments.stop is None:
        print(kind.describe(arguments.first), flush=True)
        return print(kind.check(arguments.first) or "It passes.")
    return bool(supervise(kind, arguments.first, arguments.stop))


if __name__ == "__main__":
    sys.exit(main())
