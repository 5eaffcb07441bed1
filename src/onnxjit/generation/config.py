"""What a model's configuration files say about generating from it."""

from dataclasses import dataclass
from typing import Any

from onnxjit.errors import ModelError
from onnxjit.generation.folders import Folders, lookup

_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len")
_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty")


@dataclass(frozen=True)
class Config:
    """None, or nothing, stands for what the files do not say."""

    architectures: list[str]
    context_length: int | None
    heads: int | None
    head_size: int | None
    input_names: dict[str, str]
    """The usual name of each input that goes by another."""
    stop_tokens: frozenset[int]
    samples: bool
    sampling: dict[str, Any]


def read_config(folders: Folders) -> Config:
    """From onnxruntime-genai's file if there is one, and otherwise from those of transformers."""
    genai, generation, model = (
        folders.settings(f"{name}config.json") for name in ("genai_", "generation_", "")
    )
    language = lookup(model, "text_config", dict) or model

    def size(genai_key: str, *keys: str) -> int | None:
        found = lookup(genai, f"model.{genai_key}", int), *(lookup(language, k, int) for k in keys)
        return next(filter(None, found), None)

    ends = [
        lookup(x, "eos_token_id", int | list) for x in (genai.get("model"), generation, language)
    ]
    end: Any = next((x for x in ends if x is not None), [])
    stop_tokens = end if isinstance(end, list) else [end]
    if not all(isinstance(token, int) for token in stop_tokens):
        problem = f"the model's eos_token_id is {end!r}, not token ids."
        raise ModelError(problem, "correct the model's configuration files.")
    search = lookup(genai, "search", dict) or generation
    sampling = {name: lookup(search, name, int | float) for name in _SAMPLING}
    # Some engines turn a limit off with 0 or -1.
    sampling |= {name: None for name in ("top_k", "top_p") if (sampling[name] or 0) <= 0}
    inputs = lookup(genai, "model.decoder.inputs", dict) or {}
    return Config(
        architectures=list(map(str, lookup(model, "architectures", list) or [])),
        context_length=size("context_length", *_CONTEXT),
        heads=size("decoder.num_attention_heads", "num_attention_heads", "n_head"),
        head_size=size("decoder.head_size", "head_dim"),
        input_names={str(name): usual for usual, name in inputs.items()},
        stop_tokens=frozenset(stop_tokens),
        samples=bool(search.get("do_sample")),
        sampling={name: value for name, value in sampling.items() if value is not None},
    )
