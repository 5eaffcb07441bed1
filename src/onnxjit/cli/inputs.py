"""A model's feeds, from the options that name files and values. The rest are made up."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.api.feeds import describe, is_required, named_sizes, prepare, suggest
from onnxjit.cache.folder import open_folder
from onnxjit.cache.model import StoredModel
from onnxjit.cli.json_values import as_declared, parse_json
from onnxjit.cli.tensor_files import UNNAMED, read_values
from onnxjit.cli.terminal import progress, say
from onnxjit.errors import InputError, OptionError
from onnxjit.ir.dtypes import OBJECT, Array, is_float
from onnxjit.loader.interface import Interface, element_type
from onnxjit.loader.model import ValueInfo


@dataclass(frozen=True)
class Inputs:
    feeds: dict[str, Any]
    """Of exactly the declared types, so that any engine takes them."""
    made_up: list[str]


def gather_inputs(
    path: str,
    files: Sequence[str] | None,
    values: Sequence[str] | None,
    dims: Sequence[str] | None,
    shapes: Sequence[str] | None,
) -> Inputs:
    with progress("Reading the model and its inputs"):
        model = StoredModel(path, open_folder()).interface
        declared = {info.name: info for info in model.inputs}
        required = [info.name for info in model.inputs if is_required(model, info)]
        given: dict[str, Any] = {}
        for name, value in (*_from_files(files or (), required), *_from_text(values or ())):
            if name not in declared:
                raise InputError(f"the model has no input {name!r}.", suggest(name, required))
            if name in given:
                raise InputError(f"input {name!r} is given twice.", "give it once.")
            given[name] = as_declared(declared[name].content, value)
        arrays = prepare(replace(model, inputs=tuple(declared[name] for name in given)), given)
        missing = [declared[name] for name in required if name not in given]
        made_up = _make_up(model, missing, arrays, dims or (), shapes or ())
        arrays = prepare(model, given | made_up)
    if made_up:
        shown = (describe(replace(x, shape=made_up[x.name].shape)) for x in missing)
        listed = ", ".join(f"{x.name!r} as {text}" for x, text in zip(missing, shown))
        say(f"Made up {listed}. To change that, use --input, --set, --dim or --shape.", aside=True)
    feeds = {n: x if declared[n].content.kind == "tensor" else x.item() for n, x in arrays.items()}
    return Inputs(feeds, list(made_up))


def _from_files(arguments: Sequence[str], required: list[str]) -> Iterator[tuple[str, Any]]:
    for argument in arguments:
        is_named = "=" in argument and not Path(argument).exists()
        name, file = argument.split("=", 1) if is_named else (UNNAMED, argument)
        values = read_values(Path(file))
        if is_named:
            if len(values) > 1 and name not in values:
                problem = f"{file!r} holds {len(values)} values, and none is named {name!r}."
                raise InputError(problem, f"name one of them so, or pass --input {file}.")
            yield name, values.get(name, next(iter(values.values())))
        elif UNNAMED not in values:
            yield from values.items()
        elif len(required) == 1 == len(values):
            yield required[0], values[UNNAMED]
        else:
            problem = f"{file!r} does not say which of the inputs {required} it is."
            raise InputError(problem, f"pass --input NAME={file}.")


def _from_text(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for argument in arguments:
        name, _, text = argument.partition("=")
        try:
            yield name, parse_json(text)
        except (ValueError, RecursionError) as error:
            problem = f"--set {argument!r} is not NAME=JSON: {error}."
            raise OptionError(problem, "write it as in --set 'x=[1, 2]'.") from error


def _sizes(
    option: str, arguments: Sequence[str], pattern: str, example: str, known: list[str]
) -> dict[str, tuple[int, ...]]:
    sizes = {}
    for argument in arguments:
        name, _, text = argument.rpartition("=")
        if not (name and re.fullmatch(pattern, text)):
            raise OptionError(f"{option} is {argument!r}.", f"write it as in {option} {example}.")
        if name not in known:
            problem = f"{option} names {name!r}, which is not left open by the inputs."
            raise OptionError(problem, suggest(name, known) if known else f"leave {option} out.")
        sizes[name] = tuple(map(int, re.findall(r"\d+", text)))
    return sizes


def _make_up(
    model: Interface,
    missing: Sequence[ValueInfo],
    given: Mapping[str, Array],
    dims: Sequence[str],
    shapes: Sequence[str],
) -> dict[str, Array]:
    names = [info.name for info in missing]
    chosen = _sizes("--shape", shapes, r"(\d+([,x] ?\d+)*)?", "x=1,3,224,224", names)
    sizes, _ = named_sizes(model, {name: x.shape for name, x in given.items()} | chosen)
    declared = (size for info in missing if info.name not in chosen for size in info.shape or ())
    free = sorted({size for size in declared if isinstance(size, str)}.difference(sizes))
    sizes |= {name: n for name, (n,) in _sizes("--dim", dims, r"\d+", "batch=8", free).items()}
    random = np.random.default_rng(0)

    def make(info: ValueInfo) -> Array:
        if info.kind != "tensor":
            problem = f"input {info.name!r} is {info.type}, which cannot be made up."
            raise InputError(problem, "give it with --set, or in a .json file.")
        if info.shape is None and info.name not in chosen:
            problem = f"input {info.name!r} has no declared shape."
            raise InputError(problem, f"pass --shape {info.name}=N,N,... or --input.")
        usual = (n if isinstance(n, int) else sizes.get(n or "", 1) for n in info.shape or ())
        shape, dtype = chosen.get(info.name, tuple(usual)), element_type(info)
        try:
            if is_float(dtype):
                return random.random(shape, np.float32).astype(dtype)
            # 1 is a valid index, count and mask nearly everywhere.
            return np.full(shape, "text" if dtype == OBJECT else 1, dtype)
        except ValueError as error:
            problem = f"input {info.name!r} cannot have the shape {list(shape)}: {error}"
            raise InputError(problem, "use smaller sizes.") from error

    return {info.name: make(info) for info in missing}
