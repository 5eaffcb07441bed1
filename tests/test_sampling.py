"""From logits to a token, and from tokens to text."""

import json

import numpy as np
import pytest
from decoders import byte_tokenizer
from harness import normal

from onnxjit.errors import RunError
from onnxjit.generation.sampling import Sampling
from onnxjit.generation.text import Tokenizer, Transcript

LOGITS = 2 * normal(700)


def odds(logits, temperature=1.0, top_k=0, top_p=1.0):
    """By the definition, with a full sort."""
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(logits[order].astype(float) / temperature)
    weights[weights.cumsum() - weights >= top_p * weights.sum()] = 0
    return np.bincount(order, weights / weights.sum(), len(logits))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_k": 9999},
        {"top_p": 0.5},
        {"top_p": 1e-9},
        {"top_p": 0.99},
        {"temperature": 3, "top_k": 20, "top_p": 0.7},
    ],
)
def test_tokens_are_drawn_with_the_right_odds(options):
    sampling, random, draws = Sampling(**options), np.random.default_rng(0), 4000
    picks = [sampling.pick(LOGITS, [], random) for _ in range(draws)]
    counts, expected = np.bincount(picks, minlength=700), draws * odds(LOGITS, **options)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("number", [0.0, 1 - 2**-53])
def test_an_impossible_token_is_never_drawn(number):
    class Extreme:
        def random(self):
            return number

    logits = np.full(700, -np.inf, np.float32)
    logits[[300, 400]] = 1
    assert Sampling().pick(logits, [], Extreme()) in (300, 400)


def test_a_tiny_temperature_is_greedy():
    assert (
        Sampling(temperature=1e-300).pick(LOGITS, [], np.random.default_rng(0)) == LOGITS.argmax()
    )


@pytest.mark.parametrize(("logits", "best"), [([3, 2, 0], 1), ([5, 2, 0], 0), ([-2, -3, -9], 1)])
def test_a_repeated_token_is_penalised_once(logits, best):
    assert Sampling(2, temperature=0).pick(np.float32(logits), [0, 0], None) == best


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(RunError, match="largest logit is nan"):
        Sampling(temperature=0).pick(np.float32([1, np.nan]), [], None)


def pieces(tokenizer, prompt, tokens, stops=()):
    transcript = Transcript(tokenizer, prompt, stops)
    shown = [transcript.add(token) for token in tokens if not transcript.has_stopped]
    return [*shown, transcript.finish()]


@pytest.fixture
def by_bytes(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    return Tokenizer(tmp_path / "tokenizer.json")


@pytest.fixture
def by_words(tmp_path):
    """As Llama's: a word carries its space, unless it is the first, and the rest is bytes."""
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {"▁a": 256, "▁b": 257}
    content = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": steps},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    return Tokenizer(tmp_path / "tokenizer.json")


def test_a_character_waits_for_its_last_byte(by_bytes):
    assert pieces(by_bytes, [65], "é😀!".encode()) == ["", "é", "", "", "", "😀", "!", ""]
    assert pieces(by_bytes, list("aé".encode()[:2]), [0xA9]) == ["é", ""]
    assert pieces(by_bytes, [65], b"a\xf0\x9f") == ["a", "", "", "\ufffd"]


def test_words_keep_their_spaces(by_words):
    assert pieces(by_words, [256], [257, 0xC3, 0xA9, 256]) == [" b", "", "é", " a", ""]


@pytest.mark.parametrize("kind", ["by_bytes", "by_words"])
def test_any_text_comes_through_whole(kind, request):
    tokenizer, random = request.getfixturevalue(kind), np.random.default_rng(0)
    for _ in range(100):
        prompt, text = ("".join(random.choice([*"aé日本😀"], n)) for n in (3, 9))
        assert "".join(pieces(tokenizer, list(prompt.encode()), text.encode())) == text


def test_what_may_begin_a_stop_is_held_back(by_bytes):
    assert pieces(by_bytes, [65], b"aabab", ["abb"]) == ["", "a", "", "ab", "", "ab"]
    assert pieces(by_bytes, [65], b"xaabby", ["bb", "abb"]) == ["x", "", "a", "", "", ""]
