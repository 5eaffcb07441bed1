"""String operators, against onnxruntime."""

import numpy as np
import pytest
from harness import check, one_node

import onnxjit


def strings(*items):
    return np.array(items, object)


SAMPLES = strings(
    "", "abc", "ABC", "a_1", "été", "١٢", "a\n", "a.b", "a]", "[", "a b", "\v", "Ωμ", "12", "a&"
)


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+",
        r"[^\W\d]+|\s",
        r"[[:upper:][:digit:]]+",
        r"\p{L}+",
        r"\P{Ll}\pL*",
        r"(?i)ÉTÉ|abc",
        r"a$\n?|\Qa.b\E\z",
        r"(?P<name>a)[]&]|[[]|\x{3a9}.",
    ],
)
def test_patterns_have_the_meaning_of_re2(pattern):
    check(*one_node("RegexFullMatch", {"x": SAMPLES}, opset=20, pattern=pattern))


def test_a_pattern_that_cannot_be_read_is_named():
    model, _ = one_node("RegexFullMatch", {"x": SAMPLES}, opset=20, pattern="(a")
    with pytest.raises(onnxjit.UnsupportedError, match=r"'\(a'"):
        onnxjit.load(model)


def test_concat_broadcasts_in_each_run():
    model, feeds = one_node("StringConcat", {"x": SAMPLES[:, None], "y": SAMPLES[:3]}, opset=20)
    check(model, feeds, {"x": SAMPLES[:6].reshape(2, 3), "y": SAMPLES[4:5]})


@pytest.mark.parametrize("attributes", [{}, {"delimiter": ", "}, {"maxsplit": 1}], ids=str)
def test_split(attributes):
    x = strings(["  a b, c  d ", ""], [", ", "é, f, , g"])
    model, feeds = one_node("StringSplit", {"x": x}, outputs=2, opset=20, **attributes)
    check(model, feeds, {"x": x[:1, :1]})


@pytest.mark.parametrize("delimiter", [",", ",,"])
def test_split_keeps_empty_pieces_in_their_own_row(delimiter):
    x = strings("a,b,", ",", ",,c", "d")
    model, feeds = one_node("StringSplit", {"x": x}, outputs=2, opset=20, delimiter=delimiter)
    check(model, feeds, {"x": strings("a,b", "", "c")})


@pytest.mark.parametrize(
    ("attributes", "kept"),
    [
        ({"case_change_action": "UPPER"}, ["THE", "STRAßE", "ÉTÉ"]),
        ({"stopwords": ["the", "ÉTÉ"]}, ["Straße"]),
        ({"stopwords": ["the", "été"], "is_case_sensitive": 1}, ["The", "Straße"]),
    ],
    ids=str,
)
def test_normalizer(attributes, kept):
    model, feeds = one_node(
        "StringNormalizer", {"x": strings(["The", "Straße", "été"])}, **attributes
    )
    check(model, feeds, expected=[strings(kept)])


@pytest.mark.parametrize(
    "attributes",
    [
        {"separators": [" ", ";+"], "mincharnum": 2},
        {"separators": [""], "mark": 1},
        {"tokenexp": r"\b\w\w+\b"},
        {"tokenexp": "a|ab|[c-z]+", "mark": 1},
        {"tokenexp": "[a-zé]+", "mincharnum": 3},
    ],
    ids=str,
)
def test_tokenizer(attributes):
    x = strings(["ab cd;;e fgh", ""], ["été abab", " ; "])
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#", **attributes}
    model, feeds = one_node("Tokenizer", {"x": x}, domain="com.microsoft", **attributes)
    check(model, feeds, {"x": x[:1, 1:]}, {"x": x[:, :0]})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams_are_counted_with_skips(mode):
    x = np.random.default_rng(0).choice(strings("a", "b", "c"), (3, 12))
    model, feeds = one_node(
        "TfIdfVectorizer",
        {"x": x},
        mode=mode,
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
        pool_strings=list("ab" + "abcc" + "bab"),
        ngram_counts=[0, 2, 6],
        ngram_indexes=[4, 0, 3, 1, 2],
        weights=[0.5, 2.0, 3.0, 4.0, 5.0],
    )
    check(model, feeds, {"x": x[:1, :2]})
