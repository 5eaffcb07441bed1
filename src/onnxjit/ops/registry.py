"""The table of operators. Each is one function over symbolic tensors.

Positional parameters are the node's inputs, and keyword-only ones are its attributes. Two more
keywords are supplied on request: `opset`, the version that the model imports, and `output_count`.
An attribute that has one of those names is taken with an underscore after it.
"""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from onnxjit.errors import ModelError
from onnxjit.ops.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])
_SUPPLIED = frozenset({"opset", "output_count"})


@dataclass(frozen=True)
class Operator:
    """`host` says that some of the work is a NumPy function, not compiled code."""

    function: Callable[..., Any]
    since: int
    host: bool

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())

    @cached_property
    def _keywords(self) -> dict[str, inspect.Parameter]:
        return {p.name: p for p in self._parameters if p.kind == p.KEYWORD_ONLY}

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.function)

    @property
    def attributes(self) -> frozenset[str]:
        return frozenset(name.removesuffix("_") for name in self._keywords.keys() - _SUPPLIED)

    def __call__(
        self, inputs: Sequence[Value], attributes: Mapping[str, Any], opset: int, output_count: int
    ) -> list[Value]:
        given = {name + "_" * (name in _SUPPLIED): value for name, value in attributes.items()}
        given |= {"opset": opset, "output_count": output_count}
        for name, keyword in self._keywords.items():
            if keyword.default is keyword.empty and name not in given:
                raise ModelError(f"it lacks the attribute {name!r}.", "export the model again.")
        keywords = {name: value for name, value in given.items() if name in self._keywords}
        for name, value in keywords.items():
            _check_attribute(name, value, self._hints.get(name))
        result = self.function(*self._arguments(inputs), **keywords)
        return list(result) if isinstance(result, tuple | list) else [result]

    def _arguments(self, inputs: Sequence[Value]) -> list[Value]:
        slots = [p for p in self._parameters if p.kind != p.KEYWORD_ONLY]
        arguments = list(inputs)
        if slots and slots[-1].kind == slots[-1].VAR_POSITIONAL:
            slots += [slots.pop()] * (len(arguments) - len(slots))
        while len(arguments) > len(slots):
            if arguments.pop() is not None:
                problem = f"it has {len(inputs)} inputs, but takes at most {len(slots)}."
                raise ModelError(problem, "export the model again.")
        arguments += [None] * (len(slots) - len(arguments))
        for slot, value in zip(slots, arguments):
            if not isinstance(value, self._hints.get(slot.name, object)):
                state = (
                    "missing" if value is None else "of the wrong kind (tensor, sequence or map)"
                )
                raise ModelError(f"its input {slot.name!r} is {state}.", "export the model again.")
        return arguments


def _check_attribute(name: str, value: object, hint: Any) -> None:
    """Where one number or one text is wanted, anything else could get as far as a host step."""
    for wanted, accepted in ((int, int | float), (float, int | float), (str, str)):
        if hint in (wanted, wanted | None) and not isinstance(value, accepted):
            problem = f"its attribute {name!r} is {type(value).__name__}, not {wanted.__name__}."
            raise ModelError(problem, "export the model again.")


OPERATORS: dict[tuple[str, str], list[Operator]] = {}
"""By domain and name, newest first."""


def op(
    name: str, *, domain: str = "", since: int = 1, host: bool = False
) -> Callable[[Function], Function]:
    """Registers the meaning that an operator has from opset `since` until its next entry."""

    def register(function: Function) -> Function:
        others = [known for known in OPERATORS.get((domain, name), []) if known.since != since]
        versions = [*others, Operator(function, since, host)]
        OPERATORS[domain, name] = sorted(versions, key=lambda version: -version.since)
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    return next((v for v in OPERATORS.get((domain, name), []) if v.since <= opset), None)
