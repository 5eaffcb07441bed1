"""Text to tokens, and tokens back to text as they come."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxjit.errors import InputError, ModelError, OptionError
from onnxjit.generation.folders import read_json

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"

_LONGEST_LEAD = 8


def require_extra(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise OptionError(f"{purpose} needs {package}.", "pip install 'onnxjit[generate]'")


class Tokenizer:
    def __init__(self, path: Path) -> None:
        require_extra("tokenizers", "reading tokenizer.json")
        import tokenizers

        # A file may be saved with these on, and they would change the prompt.
        content = json.dumps(read_json(path) | {"truncation": None, "padding": None})
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(content)
            # Releases before 1.0, which transformers still requires, have no such step.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library raises nothing narrower
            problem = f"{str(path)!r} is not a tokenizer: {error}."
            raise ModelError(problem, "download it again, or upgrade tokenizers.") from error
        self.size: int = self._tokenizer.get_vocab_size()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:
            raise InputError(f"the prompt cannot be tokenised: {error}.", "reword it.") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found


class Transcript:
    """Gives text once it is final: as whole characters that cannot begin one of the `stops`."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self._window = list(prompt[-_LONGEST_LEAD:])
        self._done = len(self._decode(self._window).rstrip(_UNFINISHED))
        self._shorten_window()
        self._held = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        self._window.append(token)
        whole = self._decode(self._window)
        text = whole.rstrip(_UNFINISHED)
        new, self._done = text[self._done :], max(len(text), self._done)
        if text == whole:
            self._shorten_window()
        return self._release(new, is_last=False)

    def _shorten_window(self) -> None:
        """Decoders treat the start of a text specially, so a few whole characters stay."""
        for count in range(1, _LONGEST_LEAD + 1):
            lead = self._decode(self._window[-count:])
            if lead and _UNFINISHED not in lead:
                self._window, self._done = self._window[-count:], len(lead)
                return

    def finish(self) -> str:
        """Whatever was held back."""
        rest = self._decode(self._window)[self._done :]
        return "" if self.has_stopped else self._release(rest, is_last=True)

    def _release(self, new: str, *, is_last: bool) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        starts = () if is_last else range(len(text))
        doubtful = (at for at in starts if any(x.startswith(text[at:]) for x in self._stops))
        end = next(doubtful, len(text))
        self._held = text[end:]
        return text[:end]
