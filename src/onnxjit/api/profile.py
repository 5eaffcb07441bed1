"""Where the time of a run goes, kernel by kernel."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxjit.cpu import ceilings
from onnxjit.cpu.ceilings import Ceilings
from onnxjit.ir import dims
from onnxjit.ir.dtypes import Array
from onnxjit.native.target import host_target
from onnxjit.runtime.executable import Executable


@dataclass(frozen=True)
class KernelTime:
    """One use of a kernel. Uses that share their code have the same `kernel`.

    `operations` counts the multiplications and additions of products and convolutions, and `bytes`
    the size of all that is read or written. Each trip of a loop counts as much as the last.
    """

    kernel: str
    nodes: tuple[str, ...]
    seconds: float
    operations: int
    bytes: int


@dataclass(frozen=True)
class Profile:
    """Printing it gives a table. Data in the caches can take a kernel past the memory ceiling."""

    seconds: float
    kernels: tuple[KernelTime, ...]
    ceilings: Ceilings

    def __str__(self) -> str:
        uses: dict[str, list[KernelTime]] = {}
        for use in self.kernels:
            uses.setdefault(use.kernel, []).append(use)
        peak = self.ceilings
        lines = [
            f"{self.seconds * 1e3:.3f} ms a run. Ceilings: {peak.operations / 1e9:.0f} GFLOP/s, "
            f"{peak.bytes / 1e9:.0f} GB/s from memory.",
            "kernel        uses       ms  share  arithmetic  memory  nodes of the first use",
        ]
        for name, group in sorted(uses.items(), key=lambda item: -sum(x.seconds for x in item[1])):
            seconds = sum(use.seconds for use in group)
            arithmetic = sum(use.operations for use in group) / seconds / peak.operations
            memory = sum(use.bytes for use in group) / seconds / peak.bytes
            nodes = ", ".join(node.removeprefix("Node ") for node in group[0].nodes)
            lines.append(
                f"{name:<13}{len(group):>5}{seconds * 1e3:>9.3f}{seconds / self.seconds:>7.1%}"
                f"{arithmetic:>12.0%}{memory:>8.0%}  {nodes[:100]}"
            )
        return "\n".join(lines)


def profile(executable: Executable, feeds: Mapping[str, Array], runs: int, threads: int) -> Profile:
    """The median times over `runs` runs."""
    ticks, seconds = [], []
    for _ in range(runs):
        start = time.perf_counter()
        counts, sizes = executable.run_timed(feeds)
        seconds.append(time.perf_counter() - start)
        ticks.append(counts)
    typical = np.median(ticks, axis=0)
    peak = ceilings.measure(host_target(), threads)
    times = (
        KernelTime(
            use.kernel,
            use.origins,
            count / peak.ticks,
            *(int(calls) * dims.evaluate(amount, sizes) for amount in (use.operations, use.bytes)),
        )
        for use, (count, calls) in zip(executable.launches, typical.tolist())
        if count
    )
    return Profile(float(np.median(seconds)), tuple(times), peak)
