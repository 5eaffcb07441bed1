"""Works out, from a model's inputs and outputs, how to run it as a decoder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxjit.errors import UnsupportedError
from onnxjit.generation.config import Config
from onnxjit.ir.dtypes import is_float, is_integer
from onnxjit.loader.interface import Interface, Role, State, element_type
from onnxjit.loader.model import ValueInfo

_ROLES: Mapping[str, Role] = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    "cache_position": "positions",
    "token_type_ids": "zeros",
    "logits_to_keep": "last only",
    "num_logits_to_keep": "last only",
    "use_cache_branch": "has past",
}
_TENSES = re.compile(r"past|present|key_values|_?(?<![a-z])(?:new|in|out)(?![a-z])|[._]")
_FIX = "export a causal language model, as Optimum's text-generation-with-past task does."


@dataclass(frozen=True)
class Signature:
    roles: tuple[tuple[str, Role], ...]
    states: tuple[State, ...]
    logits: str
    takes_one_token: bool

    def input_for(self, role: Role) -> str | None:
        return next((name for name, its in self.roles if its == role), None)


def not_a_decoder(reason: str) -> UnsupportedError:
    return UnsupportedError(f"the model cannot generate text: {reason}.", _FIX)


def read_signature(model: Interface, config: Config) -> Signature:
    inputs = [info for info in model.inputs if info.name not in model.defaults]
    for info in inputs:
        if info.name.startswith(("encoder_", "decoder_")) or info.kind != "tensor":
            raise not_a_decoder(f"it takes {info.name!r}, and so needs more than one text")
    roles = _roles(inputs, config)
    tokens = next(info for info in inputs if roles.get(info.name) == "tokens")
    batch, length = _token_sizes(tokens)
    logits = _logits(model.outputs)
    pasts = [info for info in inputs if info.name not in roles]
    presents = _presents(pasts, [info for info in model.outputs if info is not logits])
    states = tuple(_state(*pair, batch, config) for pair in zip(pasts, presents))
    if not states:
        named = config.architectures
        if named and not re.search("CausalLM|LMHead|ConditionalGeneration", " ".join(named)):
            raise not_a_decoder(f"its config.json calls it a {named[0]}")
        if length == 1:
            raise not_a_decoder("it takes one token, and no cache of those before")
    return Signature(tuple(roles.items()), states, logits.name, length == 1)


def _roles(inputs: Sequence[ValueInfo], config: Config) -> dict[str, Role]:
    """By name. Tokens that go by another are the first of the integer inputs."""
    usual = {info.name: config.input_names.get(info.name, info.name) for info in inputs}
    roles = {name: _ROLES[known] for name, known in usual.items() if known in _ROLES}
    for info in inputs:
        if info.name not in roles and len(info.shape or ()) in (1, 2):
            if "mask" in info.name:
                roles[info.name] = "mask"
            elif is_integer(element_type(info)) and info.name.startswith("pos"):
                roles[info.name] = "positions"
            elif is_integer(element_type(info)) and "tokens" not in roles.values():
                roles[info.name] = "tokens"
        if roles.get(info.name) == "mask" and len(info.shape or ()) > 2:
            raise not_a_decoder(f"its mask {info.name!r} is {_shape(info)}, not [batch, length]")
    if "tokens" not in roles.values():
        raise not_a_decoder(f"none of its inputs {[*usual][:6]} is token ids")
    return roles


def _shape(info: ValueInfo) -> str:
    return "of no declared shape" if info.shape is None else f"[{', '.join(map(str, info.shape))}]"


def _token_sizes(tokens: ValueInfo) -> tuple[int | str | None, ...]:
    sizes = (1, *(tokens.shape or (None, None)))[-2:]
    if len(tokens.shape or ()) > 2 or any(isinstance(size, int) and size != 1 for size in sizes):
        problem = f"the input {tokens.name!r} is {_shape(tokens)}, not one text of any length."
        raise UnsupportedError(problem, "export the model with a dynamic batch size and length.")
    return sizes


def _logits(outputs: Sequence[ValueInfo]) -> ValueInfo:
    for info in outputs:
        if "logits" in info.name:
            return info
    first = outputs[0]
    if re.search("hidden|embed|pool", first.name) or not (first.dtype and is_float(first.dtype)):
        raise not_a_decoder(f"it gives {first.name!r}, and no logits")
    return first


def _presents(pasts: Sequence[ValueInfo], outputs: Sequence[ValueInfo]) -> list[ValueInfo]:
    """The output that goes back into each input: by name, or else by order."""
    by_name = {_TENSES.sub("", info.name): info for info in outputs}
    named = [by_name.get(_TENSES.sub("", info.name)) for info in pasts]
    is_clear = all(named) and len(set(named)) == len(named)
    presents = named if is_clear or len(outputs) != len(pasts) else outputs
    for past, present in zip(pasts, presents):
        if present is None or present.dtype not in (past.dtype, None):
            raise not_a_decoder(f"it takes {past.name!r}, which no output carries to the next step")
    return list(filter(None, presents))


def _state(past: ValueInfo, present: ValueInfo, batch: int | str | None, config: Config) -> State:
    def known(size: int | str | None) -> int | None:
        if not isinstance(size, str):
            return size
        if size == batch or "batch" in size:
            return config.heads if "heads" in size else 1
        return config.head_size if size in ("kv_cache_dim", "head_size", "head_dim") else None

    declared = past.shape or ()
    shape = list(map(known, declared))
    has_batch = any(isinstance(n, str) and known(n) is not None for n in declared)
    if None in shape and not has_batch and not isinstance(batch, int):
        shape[shape.index(None)] = 1
    if past.shape is None or shape.count(None) > 1:
        problem = (
            f"the cache {past.name!r} is {_shape(past)}, where only its length may be unknown."
        )
        fix = "keep the model's config.json or genai_config.json beside it, or export fixed sizes."
        raise UnsupportedError(problem, fix)
    axis = shape.index(None) if None in shape else None
    return State(past.name, present.name, element_type(past), tuple(n or 0 for n in shape), axis)
