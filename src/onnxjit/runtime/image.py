"""A compiled model, as the backend hands it to the runtime.

Generated code keeps all its state in a frame, an array of 64-bit words. It holds no address of its
own, so one image serves any number of frames, one for each run in progress.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import Array, DType
from onnxjit.ir.primitives import Check, Guard

SERVICE, POOL, CLOCKS, NOT_FINITE, STOP, POLLED, ABANDONED, TARGETS, KEPT, SCRATCH = range(10)
"""Words of every frame. SCRATCH is a slot: two words, for an address and a size in bytes.
While profiling, CLOCKS points to counts of clock ticks and of calls for each of `Image.launches`.
In a run that can be stopped, STOP points to a word that is not 0 once it should.
TARGETS may point to a list with an entry for each output: the caller's array for it, or None.
POLLED and ABANDONED belong to `cpu.polling`, and KEPT to `cpu.objects`."""
FIRST_FREE_WORD = SCRATCH + 2

GROW, GROW_KEEPING, RENEW, POLL, FIRST_REQUEST = range(5)
"""The first argument of `service(request, slot, bytes, origin)`, by which generated code calls
Python. From FIRST_REQUEST on, it stands for an entry of `Image.requests`. A request for memory
gives the node that wants it as a position in `Image.origins`."""

OBJECT, ADDRESS, CAPACITY, LEASE_WORDS = range(4)
"""Words of a lease: a block that large outputs are made in, whenever no earlier one still uses it.
Fresh memory would cost a page fault for every 4 KB. Each output has two, since a caller often feeds
one result back in while getting the next."""

WEIGHTS, TABLES = "weights", "tables"


@dataclass(frozen=True)
class Place:
    """A dense tensor, whose address is in the word `slot`."""

    slot: int
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Operand:
    """A `Place` for Python to use in the middle of a run. Its sizes are in the words `extents`."""

    slot: int
    dtype: DType
    extents: tuple[int, ...]


@dataclass(frozen=True)
class HostCall:
    """A size that only the function can tell is -1 until it has."""

    function: Callable[..., Any]
    origin: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


@dataclass(frozen=True)
class Sweep:
    """Ends a trip of a loop. Of the objects that the loop made, only those here are alive."""

    trip: int
    stacks: tuple[Operand, ...]
    states: tuple[Operand, ...]


@dataclass(frozen=True)
class LaunchInfo:
    """What the profiler says of one use of a kernel."""

    kernel: str
    origins: tuple[str, ...]
    operations: Dim
    bytes: Dim


@dataclass(frozen=True)
class Failure:
    """A check that has failed, and the node that made it."""

    check: Check | Guard
    origin: str


Request = HostCall | Sweep | Failure


@dataclass
class Image:
    """`entry(frame, feeds)` is a Python builtin in `code`: see `cpu.entry`.

    It is plain data, which `cache.codec` stores. Its first load fills in `blocks` and the rest.
    """

    code: bytes = b""
    imports: tuple[str, ...] = ()
    threads: int = 1
    words: int = FIRST_FREE_WORD
    symbols: dict[Symbol, int] = field(default_factory=dict)
    objects: dict[int, object] = field(default_factory=dict)
    """Words that point to Python objects, such as the names and types of inputs."""
    constants: dict[int, Array] = field(default_factory=dict)
    requests: list[Request] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    launches: list[LaunchInfo] = field(default_factory=list)
    inputs: dict[str, Place] = field(default_factory=dict)
    outputs: list[Place] = field(default_factory=list)
    tables: frozenset[int] = frozenset()
    """The words of those constants of which a run reads only a few rows."""
    blocks: dict[str, Array] = field(default_factory=dict)
    """These replace the numeric `constants`: one block of WEIGHTS, and one of any TABLES."""
    offsets: dict[str, dict[int, int]] = field(default_factory=dict)
    """Where in each block each word's constant is."""
    pool: tuple[bytes, tuple[str, ...]] | None = None
    """The workers' object code and its imports, if any kernel is shared among them."""
