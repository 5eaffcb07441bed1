"""The tokens of one generation, as they come."""

from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

from onnxjit.errors import RunError
from onnxjit.generation.text import Transcript


class Token(NamedTuple):
    """`text` is what this token lets be shown. Half a character waits for the next token's."""

    id: int
    text: str

    def __str__(self) -> str:
        return self.text


class Stream(Iterator[Token]):
    """Made by `generate`. A stop token is the last one, and adds no text of its own."""

    prompt_ids: list[int]
    ids: list[int]
    """The tokens so far, without the prompt."""
    text: str
    """Their text. It stays empty if the model has no tokenizer."""
    finish_reason: Literal["stop", "length"] | None

    def __init__(
        self,
        prompt_ids: list[int],
        picks: Iterator[int],
        most: int,
        stop_tokens: Container[int],
        transcript: Transcript | None,
    ) -> None:
        self.prompt_ids, self.ids, self.text, self.finish_reason = prompt_ids, [], "", None
        self._picks, self._most = picks, most
        self._stop_tokens, self._transcript = stop_tokens, transcript

    def __next__(self) -> Token:
        if self.finish_reason:
            raise StopIteration
        # A generator that has raised gives nothing more, which must not pass for a whole text.
        if (token := next(self._picks, None)) is None:
            problem = f"this stream broke off after {len(self.ids)} tokens, and cannot go on."
            raise RunError(problem, "generate again, with prompt_ids + ids as the prompt.")
        self.ids.append(token)
        transcript, stops = self._transcript, token in self._stop_tokens
        text = transcript.add(token) if transcript and not stops else ""
        if stops or len(self.ids) == self._most or (transcript and transcript.has_stopped):
            text += transcript.finish() if transcript else ""
            stops |= bool(transcript and transcript.has_stopped)
            self.finish_reason = "stop" if stops else "length"
            # This lets go of the cache.
            self._picks = iter(())
        self.text += text
        return Token(token, text)

    def read(self) -> str:
        """Generates to the end, and gives the whole text."""
        for _ in self:
            pass
        return self.text
