"""How many threads this process can keep busy, and how much memory it may fill."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The least of the cores in the affinity mask, the cgroup's quota and OMP_NUM_THREADS."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        limits += [math.ceil(quota / period) for quota, period in _settings("cpu", files)]
    return min(limit for limit in limits if limit > 0)


@cache
def usable_memory() -> int:
    """In bytes: the machine's memory, or the cgroup's limit if that is less."""
    if sys.platform == "win32":  # It promises no memory that it does not have.
        return sys.maxsize
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in ("memory.max", "memory.limit_in_bytes"):
        limits += [limit for (limit,) in _settings("memory", [file])]
    return min(limits)


def own_memory() -> int:
    """In bytes: what this process has filled, apart from files, which the system can drop."""
    import psutil  # Most programs never ask, and it takes a while to import.

    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))


def _settings(controller: str, files: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each cgroup that holds this process and has them."""
    for folder in _cgroups(controller):
        with suppress(OSError, ValueError):
            yield [int(word) for name in files for word in (folder / name).read_text().split()]


def _cgroups(controller: str) -> Iterator[Path]:
    """Its own, then those around it, whose limits apply too. Version 2 names no controllers."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = _CGROUP / (controllers and controller), PurePosixPath(place.lstrip("/"))
                yield from (root / folder for folder in (own, *own.parents))
