"""String operators, against onnxruntime."""

import gc
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
from harness import check, one_node, parse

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


def fresh(*items):
    """Equal to these strings, but other objects."""
    return strings(*(item.encode().decode() for item in items))


@pytest.mark.parametrize("constant", [(), ("x",), ("y",)], ids=str)
def test_equal_strings_need_not_be_one_object(constant):
    inputs = {"x": fresh("ab", "cd", "", "ab")[:, None], "y": fresh("ab", "", "ab", "zz")}
    check(*one_node("Equal", inputs, constant=constant, opset=19))


def test_a_lookup_takes_any_kind_of_str_and_the_last_of_equal_keys():
    keys = [f"key{i}" for i in range(300)] + ["key7"]
    model, feeds = one_node(
        "LabelEncoder",
        {"x": strings(np.str_("key5"), "key7", "other", "key299")},
        domain="ai.onnx.ml",
        keys_strings=keys,
        values_int64s=list(range(301)),
    )
    check(model, feeds, expected=[np.array([5, 300, -1, 299])])
    assert onnxjit.load(model).placement().host == ()


ROUND_TRIP = parse(
    """g (string[n] x, int64[m] at) => (picked, joined) {
        picked = Gather(x, at) joined = StringConcat(picked, picked)
    }""",
    opset=20,
)


def test_a_run_holds_no_string_afterwards_however_it_ends():
    session, x = onnxjit.load(ROUND_TRIP), fresh("first", "second")
    before = [sys.getrefcount(item) for item in x]
    results = session.run({"x": x, "at": np.array([1, 1, 0])})
    assert results["joined"].tolist() == ["secondsecond", "secondsecond", "firstfirst"]
    assert [sys.getrefcount(item) for item in x] == [before[0] + 1, before[1] + 2]
    del results
    with pytest.raises(onnxjit.RunError, match="index 2"):
        session.run({"x": x, "at": np.array([2])})
    with pytest.raises(onnxjit.InputError, match="not strings"):
        session.run({"x": strings(x[0], 3), "at": np.array([0])})
    gc.collect()
    assert [sys.getrefcount(item) for item in x] == before


def test_strings_outlive_a_feed_that_is_overwritten_in_the_run():
    x = fresh(*(f"word {i}" * 20 for i in range(50)))
    expected = [f"word {i}" * 20 for i in range(50)]

    @onnxjit.host_op("Overwrite", domain="test.strings", results=lambda at: (at.dtype, at.shape))
    def overwrite(at):
        x[:] = [f"else {i}" * 20 for i in range(50)]
        return at

    text = "g (string[n] x, int64[m] at) => (y) { i = test.strings.Overwrite(at) y = Gather(x, i) }"
    session = onnxjit.load(parse(text, domains={"test.strings": 1}))
    assert session(x, np.arange(50)).tolist() == expected


def test_columns_fixed_widths_and_unpickled_arrays_need_no_preparing():
    table = strings(["a", "b"], ["c", "d"])
    feeds = {"x": table[:, 1], "at": pickle.loads(pickle.dumps(np.array([1])))}
    session = onnxjit.load(ROUND_TRIP)
    with mock.patch("onnxjit.api.session.prepare", side_effect=AssertionError):
        assert session.run(feeds)["joined"].tolist() == ["dd"]
        assert session.run({**feeds, "x": np.array(["é", "ab"])})["joined"].tolist() == ["abab"]
    assert session.run({**feeds, "x": np.array([b"a", b"b"])})["joined"].tolist() == ["bb"]
    with pytest.raises(onnxjit.InputError, match="not strings"):
        session.run({**feeds, "x": np.arange(2)})
    assert session.run({**feeds, "at": np.array([0], ">i8")})["joined"].tolist() == ["bb"]


@pytest.mark.parametrize("rows", [3, 40])
def test_each_row_of_scores_gets_a_dict(rows):
    x = np.arange(rows * 2, dtype=np.float32).reshape(rows, 2)
    model, feeds = one_node("ZipMap", {"x": x}, domain="ai.onnx.ml", classlabels_strings=["b", "a"])
    check(model, feeds, expected=[[{"b": b, "a": a} for b, a in x.tolist()]])
