"""A loaded model, ready to run."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from onnxjit.api.builder import Builder
from onnxjit.api.feeds import describe, is_required, named_sizes, prepare, suggest
from onnxjit.api.outputs import filled, in_place, is_worth_filling, writable
from onnxjit.api.runner import Optimize, Options, Runner
from onnxjit.api.variants import Compiled, Variants
from onnxjit.errors import InputError, OptionError, RunError, SequenceError
from onnxjit.ir.dtypes import Array
from onnxjit.ir.primitives import GuardFailed
from onnxjit.loader import hub
from onnxjit.loader.files import Source
from onnxjit.loader.interface import Axis, NeedsFeeds, Variant, assemble
from onnxjit.loader.model import Metadata, ValueInfo
from onnxjit.runtime.budget import Budget
from onnxjit.runtime.cores import usable_cores
from onnxjit.runtime.executable import Executable
from onnxjit.runtime.stop import Stop

if TYPE_CHECKING:
    from onnxjit.api.placement import Placement
    from onnxjit.api.profile import Profile
    from onnxjit.api.shapes import InputShapes

MOST_THREADS = 1024


def load(
    model: Source,
    device: str = "cpu",
    threads: int | None = None,
    precision: str | None = None,
    optimize: Optimize = "all",
    *,
    check_dims: bool = True,
    input_shapes: "InputShapes | None" = None,
    memory_limit: int | None = None,
) -> "Session":
    """Compiles a model, given as a path, an `hf://` address, bytes or an `onnx.ModelProto`.

    `threads` defaults to the cores that the process may use. `optimize="basic"` compiles without
    fusing, and `"none"` runs each step in NumPy. `precision="bf16"` lets products with constant
    weights round their operands to bfloat16. With `check_dims=False`, dimensions that share a name
    may differ. `input_shapes` fixes dynamic dimensions, with shapes by input or sizes by the name
    of a dimension. `memory_limit` caps the bytes that hold the values between kernels.
    """
    options = checked_options(device, threads, precision, optimize)
    if memory_limit is not None:
        if not (isinstance(memory_limit, int) and memory_limit >= 0):
            raise OptionError(
                f"memory_limit is {memory_limit!r}.", "pass a count of bytes, or None."
            )
        _choose("with a memory_limit, optimize", optimize, ["basic", "all"])
    return Session(model, options, check_dims, input_shapes, memory_limit)


def checked_options(
    device: str, threads: int | None, precision: str | None, optimize: Optimize
) -> Options:
    _choose("device", device, ["cpu"])
    _choose("precision", precision, [None] if optimize == "none" else [None, "bf16"])
    _choose("optimize", optimize, get_args(Optimize))
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
        raise OptionError(
            f"threads is {threads!r}.",
            f"pass a number from 1 to {MOST_THREADS}, or None for all cores.",
        )
    return Options(optimize=optimize, threads=threads or usable_cores(), precision=precision)


def _choose(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise OptionError(f"{name} is {value!r}.", f"pass {' or '.join(map(repr, choices))}.")


def _shapes(arrays: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _picked(
    results: list[Any], computed: tuple[str, ...], outputs: Sequence[str] | None
) -> list[Any]:
    return results if outputs is None else [results[computed.index(name)] for name in outputs]


class Memory(NamedTuple):
    """In bytes. The arena holds the values between kernels, for every run in progress."""

    weights: int
    arena: int
    peak_arena: int
    limit: int | None


def _lasting(source: Source) -> Source:
    """A source that a change of folder, of a branch or of the caller's buffer leaves as it is."""
    if hub.is_on_hub(source):
        return hub.download(source).address.to_uri()
    if isinstance(source, str | os.PathLike):
        return Path(source).absolute()
    return bytes(source) if isinstance(source, bytearray | memoryview) else source


class Session:
    """Made by `onnxjit.load`. Any number of threads may run one session at once."""

    inputs: tuple[ValueInfo, ...]
    """The inputs, without those that have a default."""
    defaulted_inputs: tuple[ValueInfo, ...]
    """The inputs that have a default, which a feed may override."""
    outputs: tuple[ValueInfo, ...]
    metadata: Metadata

    def __init__(
        self,
        source: Source,
        options: Options,
        check_dims: bool,
        input_shapes: "InputShapes | None" = None,
        memory_limit: int | None = None,
        dimensions: Mapping[str, int] | None = None,
    ) -> None:
        """`dimensions` are sizes by name, as in `input_shapes`, that the model need not have."""
        source = _lasting(source)
        builder = Builder(source, options)
        model, shapes = builder.interface, dict(input_shapes or {})
        if dimensions:
            from onnxjit.api.shapes import dimension_names

            shapes |= {
                name: dimensions[name] for name in dimension_names(model) if name in dimensions
            }
        self._arguments = source, options, check_dims, shapes, memory_limit
        self._fixed: dict[Axis, int] = {}
        if shapes:
            from onnxjit.api.shapes import fix_shapes

            model, self._fixed = fix_shapes(model, shapes, tied=check_dims)
        self._model, self._budget = model, Budget(memory_limit)
        self.inputs = tuple(info for info in model.inputs if info.name not in model.defaults)
        self.defaulted_inputs = tuple(info for info in model.inputs if info.name in model.defaults)
        self.outputs, self.metadata = model.outputs, model.metadata
        self.threads, self.optimize = options["threads"], options["optimize"]
        self._check_dims = check_dims
        self._output_names = tuple(info.name for info in model.outputs)
        self._variants = Variants(builder.build, self._fixed, self._budget)
        self._positions = {name: i for i, name in enumerate(self._output_names)}
        self._direct: Compiled | None = None
        self._direct_for_others: Compiled | None = None
        self._last_run: Runner | dict[str, tuple[int, ...]] = {}
        self._compile_ahead()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds what `load` was given. The cache spares the other process a compile."""
        return type(self), self._arguments

    def _compile_ahead(self) -> None:
        """Compiles the usual variant now, unless it takes a first feed to tell which that is."""
        required = [info for info in self.inputs if is_required(self._model, info)]
        ranks = tuple((i.name, len(i.shape)) for i in required if i.shape is not None)
        if len(ranks) == len(self.inputs):
            axes = ((name, axis) for name, rank in ranks for axis in range(rank))
            sizes = tuple((axis, self._fixed[axis]) for axis in axes if axis in self._fixed)
            with suppress(NeedsFeeds, SequenceError):
                self._prefer(self._variants.get(Variant(self._output_names, ranks, sizes=sizes)))

    def _prefer(self, compiled: Compiled) -> None:
        """Later runs offer their feeds to this variant first, and so skip the checks in Python."""
        if compiled.is_direct and compiled.variant.outputs == self._output_names:
            self._direct = compiled
        elif compiled.is_direct:
            self._direct_for_others = compiled

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The outputs by name. `outputs` picks some, and may name intermediate values too.

        `out` gives arrays, buffers or DLPack objects, by name, for outputs to be written into.
        """
        names = self._output_names if outputs is None else tuple(outputs)
        if out is None:
            return dict(zip(names, self.run_in_order(feeds, outputs)))
        targets = writable(out, names)
        results = dict(zip(names, self.run_until(None, feeds, outputs, targets)))
        for name, target in targets.items():
            results[name] = filled(name, target, results[name])
        return results

    def run_in_order(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None) -> list[Any]:
        """As `run`, but gives a list."""
        direct, positions = self._direct, self._positions
        if direct and (
            outputs is None or (type(outputs) is list and positions.keys() >= set(outputs))
        ):
            try:
                results = direct.runner.run(feeds)
            except GuardFailed:
                return self._run_checked(None, prepare(self._model, feeds), outputs)
            if results is not None:
                self._last_run = direct.runner
                if not direct.gives_only_tensors:
                    results = assemble(direct.forms, results)
                return results if outputs is None else [results[positions[n]] for n in outputs]
        return self.run_until(None, feeds, outputs)

    async def run_async(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """As `run`, on another thread. Cancelling it ends the run before the next kernel."""
        import asyncio

        stop = Stop()
        try:
            results = await asyncio.to_thread(self.run_until, stop, feeds, outputs)
        finally:
            stop.requested = True
        return dict(zip(self._output_names if outputs is None else outputs, results))

    @property
    def memory(self) -> Memory:
        budget = self._budget
        return Memory(self._variants.weight_bytes(), budget.used, budget.peak, budget.limit)

    def profile(self, feeds: Mapping[str, Any], runs: int = 20) -> "Profile":
        """Each kernel's median time over `runs` runs, and its share of the machine's limits."""
        from onnxjit.api.profile import profile

        arrays = prepare(self._model, feeds)
        compiled, _ = self._variants.run(arrays, self._output_names, tied=self._are_tied(arrays))
        if not isinstance(compiled.runner, Executable):
            raise OptionError("this session has no kernels.", "load the model with optimize='all'.")
        return profile(compiled.runner, compiled.arguments(arrays), runs, self.threads)

    def placement(self, feeds: Mapping[str, Any] | None = None) -> "Placement":
        """Which nodes are compiled, for what device, and which run in Python.

        It is of the code that runs `feeds`, or without them of the code that was used last.
        """
        from onnxjit.api.placement import placement_of

        if feeds is not None:
            arrays = prepare(self._model, feeds)
            tied = self._are_tied(arrays)
            return placement_of(self._variants.run(arrays, self._output_names, tied=tied)[0].runner)
        if (latest := self._variants.latest()) is None:
            raise InputError(
                "this model's code depends on its feeds.", "give inputs, and ask again."
            )
        return placement_of(latest.runner)

    def _are_tied(self, arrays: Mapping[str, Array]) -> bool:
        """Whether dimensions of one name have one size. If they must, and do not, this raises."""
        _, conflict = named_sizes(self._model, _shapes(arrays))
        if conflict and self._check_dims:
            raise conflict
        return conflict is None

    def run_until(
        self,
        stop: Stop | None,
        feeds: Mapping[str, Any],
        outputs: Sequence[str] | None,
        out: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        """As `run_in_order`, but raises a `RunError` once `stop` is requested.

        A result may be its array in `out`. The caller copies those that are not.
        """
        computed, arrays, targets = self._computed_for(outputs), None, None
        direct = self._direct if computed is self._output_names else self._direct_for_others
        if direct and direct.variant.outputs == computed:
            if out and direct.gives_only_tensors and is_worth_filling(out.values()):
                feeds = arrays = prepare(self._model, feeds)
                targets = list(map(in_place(out, arrays.values()).get, computed))
            try:
                if (results := direct.run(feeds, stop, targets)) is None and arrays is None:
                    results = direct.run(arrays := prepare(self._model, feeds), stop)
            except GuardFailed:
                results = None
            if results is not None:
                self._last_run = direct.runner
                if not direct.gives_only_tensors:
                    results = assemble(direct.forms, results)
                return _picked(results, computed, outputs)
        return self._run_checked(stop, arrays or prepare(self._model, feeds), outputs)

    def _run_checked(
        self, stop: Stop | None, arrays: Mapping[str, Array], outputs: Sequence[str] | None
    ) -> list[Any]:
        computed = self._computed_for(outputs)
        compiled, results = self._variants.run(
            arrays, computed, tied=self._are_tied(arrays), stop=stop
        )
        self._last_run = _shapes(arrays)
        self._prefer(compiled)
        return _picked(results, computed, outputs)

    @cached_property
    def _value_names(self) -> frozenset[str]:
        return frozenset(self._model.names)

    def _computed_for(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        if isinstance(outputs, str):
            raise InputError("outputs is one string.", f"pass a list: [{outputs!r}].")
        if outputs is None or self._positions.keys() >= set(outputs):
            return self._output_names
        for name in outputs:
            if name not in self._value_names:
                known = self._model.names
                raise InputError(f"the model has no value {name!r}.", suggest(name, known))
        return tuple(outputs)

    def __call__(self, *tensors: Any) -> Any:
        """Takes the inputs in order. Gives the one output tensor, or a tuple of them."""
        if len(tensors) != len(self.inputs):
            names = [info.name for info in self.inputs]
            problem = f"{len(tensors)} inputs were given, but the model takes {len(names)}."
            raise InputError(problem, f"pass {names}, in that order.")
        results: list[Array] = self.run_in_order(
            {i.name: x for i, x in zip(self.inputs, tensors)}, None
        )
        for name, result in zip(self._output_names, results):
            if isinstance(result, list):
                problem = f"output {name!r} is a Sequence value, and this call gives only tensors."
                fix = "call session.run, or end the graph with SequenceAt or ConcatFromSequence."
                raise RunError(problem, fix)
        return results[0] if len(results) == 1 else tuple(results)

    def resolve_dims(self, feeds: Mapping[str, Any]) -> dict[str, int]:
        """The size that these feeds give each named dimension, without running."""
        arrays = prepare(self._model, feeds)
        self._are_tied(arrays)
        return named_sizes(self._model, _shapes(arrays))[0]

    @property
    def dynamic_dims(self) -> dict[str, int]:
        """The size that each named dimension had in the last run."""
        last = self._last_run
        shapes = last.last_shapes() if isinstance(last, Executable) else last
        assert isinstance(shapes, dict)
        return named_sizes(self._model, shapes)[0]

    def summary(self) -> str:
        """The model's inputs, outputs, operators and size, for reading."""
        counts = self._model.node_counts
        return "\n".join(
            [
                *(f"input   {info.name}: {describe(info)}" for info in self.inputs),
                *(f"output  {info.name}: {describe(info)}" for info in self.outputs),
                "nodes   " + ", ".join(f"{n} {name}" for name, n in counts.items()),
                f"weights {self._model.weight_bytes / 1e6:.2f} MB",
                f"runs    with optimize={self.optimize!r} and threads={self.threads}",
            ]
        )
