"""`onnxjit.generate`, and the loaded model behind it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Never

import numpy as np

from onnxjit.api.feeds import suggest
from onnxjit.api.runner import Optimize
from onnxjit.api.session import checked_options
from onnxjit.errors import InputError, ModelError, OptionError
from onnxjit.generation.config import read_config
from onnxjit.generation.decoder import Context, Decoder
from onnxjit.generation.folders import Folders, lookup, read_text
from onnxjit.generation.sampling import Sampling, check_option
from onnxjit.generation.signature import not_a_decoder
from onnxjit.generation.stream import Stream
from onnxjit.generation.text import Tokenizer, Transcript, require_extra
from onnxjit.loader.files import Source

if TYPE_CHECKING:
    from onnxjit.generation.chat import ChatTemplate

Prompt = str | Iterable[int] | Iterable[Mapping[str, Any]]
"""A text to continue, its token ids, or the messages of a conversation."""


def generate(model: "Source | LanguageModel", prompt: Prompt, **options: Any) -> Stream:
    """Streams the tokens that follow `prompt`.

    The options are those of `LanguageModel.generate`, and of `LanguageModel` unless `model` is one.
    """
    if not isinstance(model, LanguageModel):
        loading = options.keys() & _keywords(LanguageModel.__init__)
        _refuse_unknown(options, LanguageModel.generate, LanguageModel.__init__)
        model = LanguageModel(model, **{name: options.pop(name) for name in loading})
    return model.generate(prompt, **options)


class LanguageModel:
    """A decoder with its tokenizer, compiled. Any number of streams may run on it at once.

    `model` is whatever `onnxjit.load` takes, or a folder. `tokenizer` is a tokenizer.json or its
    folder, if that is not beside the model. The other arguments are those of `onnxjit.load`.
    """

    context_length: int | None
    """The most tokens that the model can take, if its configuration says."""
    stop_tokens: frozenset[int]
    """The tokens with which the model ends a text."""

    def __init__(
        self,
        model: Source,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        precision: str | None = None,
        optimize: Optimize = "all",
    ) -> None:
        options = checked_options("cpu", threads, precision, optimize)
        self._folders = folders = Folders(model, tokenizer)
        self._config = config = read_config(folders)
        self._tokenizer = Tokenizer(folders.tokenizer) if folders.tokenizer else None
        self._decoder = Decoder(folders, config, options)
        self.context_length, self.stop_tokens = config.context_length, config.stop_tokens
        # A chat model's configuration often names just the end of a text, and not that of a turn.
        end = self._special_tokens.get("eos_token")
        if end and self._tokenizer and (token := self._tokenizer.id_of(end)) is not None:
            self.stop_tokens |= {token}

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 1024,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        stop_tokens: Iterable[int] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **unknown: Never,
    ) -> Stream:
        """Streams the tokens that follow `prompt`. Each is computed when it is asked for.

        An option that is None is as the model's configuration says. Generation is greedy at a
        temperature of 0, or if neither the configuration nor an option asks for sampling.
        """
        _refuse_unknown(unknown, LanguageModel.generate)
        check_option("max_tokens", max_tokens, Integral, lambda x: x >= 1, "a count from 1")
        if seed is not None:
            check_option("seed", seed, Integral, lambda x: x >= 0, "an integer from 0, or None")
        sampling = self._sampling(
            repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p
        )
        stops = () if stop is None else _each("stop", stop, str, "texts that are not empty")
        ends = self.stop_tokens
        if stop_tokens is not None:
            ends = frozenset(_each("stop_tokens", stop_tokens, Integral, "token ids"))
        tokens = self.encode(prompt, template_variables)
        if (limit := self.context_length) is not None:
            if len(tokens) > limit:
                problem = f"the prompt has {len(tokens)} tokens, and the model takes {limit}."
                raise InputError(problem, "shorten the prompt.")
            max_tokens = min(max_tokens, limit + 1 - len(tokens))
        transcript = None
        if self._tokenizer or stops:
            transcript = Transcript(self._need_tokenizer(), tokens, stops)
        picks = self._picks(tokens, max_tokens, sampling, np.random.default_rng(seed))
        return Stream(tokens, picks, max_tokens, ends, transcript)

    def encode(
        self, prompt: Prompt, template_variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The token ids that `generate` starts from."""
        is_list = isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping)
        items: list[Any] = list(prompt) if is_list else [None]
        if items and all(isinstance(x, Mapping) and "role" in x for x in items):
            text = self._chat_template.render(items, template_variables or {})
            tokens = self._need_tokenizer().encode(text, add_special_tokens=False)
        elif template_variables:
            raise OptionError("template_variables apply only to messages.", "leave them out.")
        elif isinstance(prompt, str):
            tokens = self._need_tokenizer().encode(prompt, add_special_tokens=True)
        elif all(isinstance(x, Integral) and 0 <= int(x) < 2**31 for x in items):
            tokens = list(map(int, items))
        else:
            fix = "pass a text, a list of token ids, or a list of dicts with a role and a content."
            raise InputError(f"the prompt is {prompt!r:.80}.", fix)
        if not tokens:
            raise InputError("the prompt has no tokens.", "give at least one.")
        return tokens

    def _sampling(self, repetition_penalty: float | None, **asked: float | None) -> Sampling:
        given = {name: value for name, value in asked.items() if value is not None}
        settings: dict[str, Any] = self._config.sampling | given
        if not (given or self._config.samples):
            settings["temperature"] = 0
        if repetition_penalty is not None:
            settings["repetition_penalty"] = repetition_penalty
        return Sampling(**settings)

    def _picks(
        self, prompt: list[int], count: int, sampling: Sampling, random: np.random.Generator
    ) -> Iterator[int]:
        context = Context(self._decoder, len(prompt), len(prompt) + count - 1)
        logits = context.extend(prompt)
        if self._tokenizer and 2 * len(logits) < self._tokenizer.size:
            counts = f"it scores {len(logits)} things, and its tokenizer has {self._tokenizer.size}"
            raise not_a_decoder(f"{counts} tokens")
        while True:
            yield (token := sampling.pick(logits, context.tokens, random))
            logits = context.extend([token])

    def _need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            fix = (
                "put it beside the model, or name its folder or hf:// repository as the tokenizer."
            )
            raise ModelError("text needs a tokenizer.json, and the model has none.", fix)
        return self._tokenizer

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        files = map(self._folders.settings, ("special_tokens_map.json", "tokenizer_config.json"))
        entries = (item for file in files for item in file.items() if item[0].endswith("_token"))
        texts = ((name, x.get("content") if isinstance(x, dict) else x) for name, x in entries)
        return {name: text for name, text in texts if isinstance(text, str)}

    @cached_property
    def _chat_source(self) -> str | None:
        if path := self._folders.find("chat_template.jinja"):
            return read_text(path)
        found = lookup(self._folders.settings("tokenizer_config.json"), "chat_template", str | list)
        if isinstance(found, list):
            usual = (x for x in found if lookup(x, "name", str) == "default")
            found = lookup(next(usual, None), "template", str)
        return found or None

    @property
    def has_chat_template(self) -> bool:
        return self._chat_source is not None

    @cached_property
    def _chat_template(self) -> "ChatTemplate":
        if self._chat_source is None:
            problem = "messages need a chat template, and the model has none."
            raise ModelError(problem, "pass a text, or put chat_template.jinja beside the model.")
        require_extra("jinja2", "a chat template")
        from onnxjit.generation.chat import ChatTemplate

        return ChatTemplate(self._chat_source, self._special_tokens)


def _keywords(function: Callable[..., object]) -> list[str]:
    return list(function.__kwdefaults__ or ())


def _refuse_unknown(names: Iterable[str], *takers: Callable[..., object]) -> None:
    known = [name for taker in takers for name in _keywords(taker)]
    for name in names:
        if name in _keywords(LanguageModel.__init__) and name not in known:
            problem = f"{name} is an option of loading, and this model is already loaded."
            raise OptionError(problem, "pass it to LanguageModel.")
        if name not in known:
            raise OptionError(f"generate has no option {name!r}.", suggest(name, known))


def _each(name: str, given: Any, kind: type, want: str) -> Sequence[Any]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for item in items:
        check_option(f"an item of {name}", item, kind, lambda x: x != "", want)
    return items
