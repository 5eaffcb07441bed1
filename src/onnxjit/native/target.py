"""What the schedules need to know about a processor."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from onnxjit.errors import OptionError


@dataclass(frozen=True)
class Target:
    isa: str
    vector_bytes: int
    registers: int
    cache_bytes: int
    """A core's own share of the second-level cache, as low as it commonly is for this `isa`."""
    triple: str
    cpu: str
    features: frozenset[str]

    def lanes(self, itemsize: int = 4) -> int:
        return self.vector_bytes // itemsize

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_halves(self) -> bool:
        return "f16c" in self.features or self.isa == "neon"


# Best first: the features that each needs, then its vector bytes, registers and cache bytes.
_ISAS: dict[str, tuple[set[str], int, int, int]] = {
    "avx512": ({"avx512f", "avx512bw", "avx512dq", "avx512vl"}, 64, 32, 1 << 20),
    "avx2": ({"avx2", "fma"}, 32, 16, 512 << 10),
    "neon": ({"neon"}, 16, 32, 512 << 10),
    "generic": (set(), 16, 16, 256 << 10),
}
_BEYOND_AVX2 = ("avx512", "avx10", "amx", "evex")


def describe(triple: str, cpu: str, features: frozenset[str], cap: str = "avx512") -> Target:
    """The best description of a processor that uses nothing beyond the instruction set `cap`."""
    if cap not in _ISAS:
        raise OptionError(f"ONNXJIT_ISA is {cap!r}.", f"unset it, or use one of {list(_ISAS)}.")
    if triple.startswith(("aarch64", "arm64")):
        features |= {"neon"}
    allowed = list(_ISAS)[list(_ISAS).index(cap) :]
    isa = next(name for name in allowed if _ISAS[name][0] <= features)
    if isa == "generic":
        cpu, features = "", frozenset()
    elif isa == "avx2" and "avx512f" in features:
        cpu = "x86-64-v3"
        features = frozenset(name for name in features if not name.startswith(_BEYOND_AVX2))
    return Target(isa, *_ISAS[isa][1:], triple, cpu, features)


@cache
def _host() -> tuple[str, str, frozenset[str]]:
    features = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    # LLVM does not look for ARM's products of bytes on Linux.
    if np._core._multiarray_umath.__cpu_features__.get("ASIMDDP"):  # type: ignore[attr-defined]
        features |= {"dotprod"}
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def host_target() -> Target:
    return describe(*_host(), cap=os.environ.get("ONNXJIT_ISA") or "avx512")
