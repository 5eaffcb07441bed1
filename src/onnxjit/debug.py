"""ONNXJIT_DEBUG prints levels of the compiler to standard error: "all", or a comma-joined list."""

import os
import sys

from onnxjit.errors import OptionError

LEVELS = ("graph", "optimized", "kernels", "llvm", "assembly")


def is_on(level: str) -> bool:
    chosen = set(filter(None, os.environ.get("ONNXJIT_DEBUG", "").split(",")))
    if unknown := chosen - {"all", *LEVELS}:
        fix = f"set it to all, or to some of {','.join(LEVELS)}."
        raise OptionError(f"ONNXJIT_DEBUG names {sorted(unknown)}.", fix)
    return not chosen.isdisjoint({level, "all"})


def show(level: str, subject: object) -> None:
    if is_on(level):
        print(f"=== {level} ===\n{subject}", file=sys.stderr)
