"""Runs a decoder step by step, and keeps one sequence's cache between the steps."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

import numpy as np

from onnxjit.api.builder import Builder
from onnxjit.api.runner import Options
from onnxjit.api.variants import Variants
from onnxjit.errors import UnsupportedError
from onnxjit.generation.config import Config
from onnxjit.generation.folders import Folders
from onnxjit.generation.signature import Signature, read_signature
from onnxjit.ir.dtypes import Array
from onnxjit.ir.primitives import GuardFailed
from onnxjit.loader.interface import PAST, Decoding, NeedsFeeds, State, Variant, assemble
from onnxjit.runtime.memory import ALIGNMENT, allocate

LONGEST_STEP = 256
"""A prompt goes through in parts. Each attends only to those before it, which halves that work."""

MOST_SPARE_ROOM = 4096
"""The most tokens that a cache makes room for at first, beyond the prompt. Then it doubles."""


class Step:
    """A model compiled as one step: the last logits, then each present that is not in place."""

    def __init__(
        self, builder: Builder, signature: Signature, states: Sequence[State], *, resumes: bool
    ) -> None:
        decoding = Decoding(signature.roles, tuple(states) if resumes else ())
        self.tokens = signature.input_for("tokens") or ""
        self._rank = next(
            len(x.shape or (0, 0)) for x in builder.interface.inputs if x.name == self.tokens
        )
        self._outputs = (signature.logits, *(state.present for state in states))
        self._variants = Variants(lambda x: builder.build(replace(x, inputs=(), decoding=decoding)))
        try:
            self._compiled = self._variants.get(Variant(self._outputs, ()))
        except NeedsFeeds as needs:
            problem = f"{needs.what} must be known when compiling, but changes from step to step."
            raise UnsupportedError(problem, "make it a constant.", needs.node) from None

    def run(self, tokens: Sequence[int], feeds: dict[str, Array]) -> list[Array | None]:
        feeds[self.tokens] = np.array(tokens, np.int64, ndmin=self._rank)
        with suppress(GuardFailed):
            results = self._compiled.runner.run(feeds)
            assert results is not None, "the feeds are made to suit the step"
            is_in_place = len(results) == 1
            return [*results] if is_in_place else assemble(self._compiled.forms, results)
        # A run that was given up has written only the rows that this one writes again.
        self._compiled, outputs = self._variants.run(feeds, self._outputs, tied=True)
        return outputs


class Decoder:
    """`first` takes tokens that have no past, where the model has a separate way to do that."""

    def __init__(self, folders: Folders, config: Config, options: Options) -> None:
        builder = Builder(folders.model, options)
        signature = read_signature(builder.interface, config)
        self.states = states = signature.states
        self.first: Step | None = None
        if twin := folders.first_step():
            other = Builder(twin, options)
            self.first = Step(other, read_signature(other.interface, config), states, resumes=False)
        elif signature.input_for("has past") or not states:
            self.first = Step(builder, signature, states, resumes=False)
        self.later = Step(builder, signature, states, resumes=True) if states else None
        # The half of such an export that has a past may have been traced without a causal mask.
        self.longest_step = 1 if self.first or signature.takes_one_token else LONGEST_STEP


class Context:
    """The tokens of one sequence so far, as the decoder remembers them."""

    def __init__(self, decoder: Decoder, prompt_length: int, longest: int) -> None:
        self._decoder, self._longest = decoder, longest
        self.tokens: list[int] = []
        self._feeds = {x.past: np.zeros(x.shape, x.dtype) for x in decoder.states}
        self._make_room(min(longest, prompt_length + MOST_SPARE_ROOM))

    def extend(self, tokens: Sequence[int]) -> Array:
        """The logits for the token that follows these."""
        decoder, total = self._decoder, len(self.tokens) + len(tokens)
        if total > self._room:
            self._make_room(max(total, min(2 * self._room, self._longest)))
        if decoder.first and not (self.tokens and decoder.later):
            self.tokens += tokens
            return self._keep(decoder.first.run(self.tokens, {}))
        assert decoder.later
        for start in range(0, len(tokens), decoder.longest_step):
            part = tokens[start : start + decoder.longest_step]
            self._feeds[PAST] = np.empty((len(self.tokens), 0), np.int64)
            self.tokens += part
            logits = self._keep(decoder.later.run(part, self._feeds))
        return logits

    def _keep(self, outputs: list[Array | None]) -> Array:
        logits, *presents = outputs
        for state, present in zip(self._decoder.states, presents):
            if present is not None:
                place = self._filled(state, self._feeds[state.past])
                if present.shape != place.shape:
                    problem = (
                        f"after {len(self.tokens)} tokens, {state.present!r} has shape "
                        f"{list(present.shape)}, not {list(place.shape)}."
                    )
                    raise UnsupportedError(problem, "export a cache that keeps every token.")
                place[...] = present
        assert logits is not None
        return logits

    def _filled(self, state: State, array: Array) -> Array:
        if state.axis is None:
            return array
        return array[(slice(None),) * state.axis + (slice(len(self.tokens)),)]

    def _make_room(self, room: int) -> None:
        """All caches share one block, so that it can have huge pages."""
        growing = [state for state in self._decoder.states if state.axis is not None]
        shapes = [[room if a == x.axis else n for a, n in enumerate(x.shape)] for x in growing]
        sizes = (math.prod(shape) * x.dtype.itemsize for x, shape in zip(growing, shapes))
        starts = list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))
        block = allocate(starts[-1])
        for state, shape, start in zip(growing, shapes, starts):
            array: Array = np.ndarray(shape, state.dtype, block.data, start)
            self._filled(state, array)[...] = self._filled(state, self._feeds[state.past])
            self._feeds[state.past] = array
        self._room = room
