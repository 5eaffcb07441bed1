"""A load from the cache skips the work, and behaves as the first load did."""

import gc
import os
import subprocess
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import assert_same, normal, one_node, parse
from layers import W, X, assert_is_the_layer, layer, save, start

import onnxjit
from onnxjit.cache import codec
from onnxjit.cache import model as stored
from onnxjit.ir import dims


def test_a_warm_start_imports_neither_onnx_nor_the_compiler(tmp_path):
    onnxjit.load(path := save(tmp_path), threads=2)
    heavy = ["ops", "passes", "kernels", "cpu", "native.function", "runtime.pool", "ir.trace"]
    names = ["onnx", "ml_dtypes", *(f"onnxjit.{name}" for name in heavy)]
    after = f"""
session(np.ones((4096, 64), np.float32)), session.summary(), session([[0] * 64])
onnxjit.InferenceSession
assert not (found := set(sys.modules) & set({names})), found"""
    assert start(path, after=after).wait() == 0


@pytest.mark.parametrize("kind", ["path", "external", "bytes", "proto"])
@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_a_second_load_neither_parses_nor_compiles(tmp_path, monkeypatch, parses, kind, limit):
    monkeypatch.setattr(stored, "LARGEST_IN_MEMORY", limit)
    path = save(tmp_path, external=kind == "external")
    source = {"bytes": path.read_bytes(), "proto": layer()}.get(kind, path)
    cold, warm = onnxjit.load(source), onnxjit.load(source)
    assert parses.call_count == 1
    assert_is_the_layer(warm)
    assert warm(X).tobytes() == cold(X).tobytes()


def test_a_warm_session_describes_itself_as_a_cold_one_does(parses):
    model = parse("g (float[n, 3] x, float[3] b) => (float[n, 3] y) { y = Add(x, b) }", b=W[0, :3])
    onnx.helper.set_model_props(model, {"clé": "valeur"})
    cold, warm = onnxjit.load(model), onnxjit.load(model)
    for name in ("inputs", "defaulted_inputs", "outputs", "metadata"):
        assert getattr(warm, name) == getattr(cold, name)
    assert warm.summary() == cold.summary()
    assert_same(warm(X[:, :3].copy()), X[:, :3] + W[0, :3])
    assert warm.dynamic_dims == {"n": 2}
    with pytest.raises(onnxjit.InputError, match="did you mean 'y'"):
        warm.run({"x": X[:, :3]}, ["yy"])
    assert parses.call_count == 1


def test_a_warm_session_can_be_profiled():
    cold, warm = (onnxjit.load(layer()).profile({"x": X}, runs=1) for _ in range(2))
    assert [(k.nodes, k.operations) for k in warm.kernels] == [
        (k.nodes, k.operations) for k in cold.kernels
    ]


def test_later_variants_are_cached_too(parses):
    model = parse("g (float[a, b] x, int64[k] axes) => (y) { y = ReduceSum<keepdims=0>(x, axes) }")
    counts = []
    for _ in range(2):
        session = onnxjit.load(model)
        for axes in ([0], [0, 1]):
            assert_same(session(X, np.int64(axes)), X.sum(tuple(axes)))
        counts.append(parses.call_count)
    assert counts == [1, 1]


def test_a_cached_check_names_its_node_and_values(parses):
    model = parse("g (float[n] x, float[m] b) => (y) { [adder] y = Add(x, b) }")
    texts = []
    for _ in range(2):
        with pytest.raises(onnxjit.RunError, match=r"(?s)'adder'.*5.*7") as caught:
            onnxjit.load(model)(normal(5), normal(7))
        texts.append(str(caught.value))
    assert texts[0] == texts[1]
    assert parses.call_count == 1


def test_a_warm_load_gives_the_same_warnings(parses):
    model = parse("g (float[n] x, int64[n] i) => (y) { [mixed] y = Add(x, i) }")
    for _ in range(2):
        with pytest.warns(onnxjit.ModelWarning, match="'mixed'") as caught:
            onnxjit.load(model)
        assert len(caught) == 1
    assert parses.call_count == 1


def test_types_that_numpy_lacks_are_cached(parses):
    model, feeds = one_node("Neg", {"x": X.astype(ml_dtypes.bfloat16)})
    for _ in range(2):
        assert_same(onnxjit.load(model).run(feeds)["y0"], -feeds["x"])
    assert parses.call_count == 1


def test_host_steps_are_traced_again_but_not_compiled(compiles):
    model = parse(
        """g (string[n] x, bool c) => (y) {
            joined = StringConcat(x, tail)
            y = If(c) <
                then_branch = yes () => (t) { t = StringConcat(joined, x) },
                else_branch = no () => (e) {
                    u = StringNormalizer<case_change_action="UPPER">(joined)
                    e = Unique(u)
                }
            >
        }""",
        opset=20,
        tail=np.array(["é"], object),
    )
    for _ in range(2):
        session = onnxjit.load(model)
        assert session(["a", "b"], True).tolist() == ["aéa", "béb"]
        assert session(["b", "a", "b"], False).tolist() == ["AÉ", "BÉ"]
    assert compiles.call_count == 1


def test_zip_map_and_seeded_draws_need_no_parsing(parses):
    model = parse(
        """g (float[n, 2] x) => (y, r) {
            y = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(x)
            r = RandomUniformLike<seed=3.0>(x)
        }"""
    )
    feeds = {"x": np.float32([[0.25, 0.75]])}
    cold, warm = ([s.run(feeds) for _ in range(2)] for s in map(onnxjit.load, [model] * 2))
    assert_same(warm, cold, 0, 0)
    assert warm[0]["y"] == [{"no": 0.25, "yes": 0.75}]
    assert (warm[0]["r"] != warm[1]["r"]).all()
    assert parses.call_count == 1


def test_text_steps_need_no_parsing(parses):
    model = parse(
        """g (string[n] x) => (tokens, pieces, counts, matches) {
            low = StringNormalizer<case_change_action="LOWER", stopwords=["THE"]>(x)
            twice = StringConcat(low, low)
            tokens = com.microsoft.Tokenizer<
                mark=0, mincharnum=1, pad_value="#", tokenexp="[ab]+"
            >(twice)
            pieces, counts = StringSplit<delimiter="-">(low)
            matches = RegexFullMatch<pattern="(?i)A.B">(low)
        }""",
        opset=20,
    )
    for _ in range(2):
        results = onnxjit.load(model)(["A-B", "The", "Ca"])
        assert [y.tolist() for y in results] == [
            [["a", "ba", "b"], ["a", "a", "#"]],
            [["a", "b"], ["ca", ""]],
            [2, 1],
            [True, False],
        ]
    assert parses.call_count == 1


def test_string_constants_and_lookups_serve_another_process(tmp_path):
    model = parse(
        """g (string[n] x) => (y) {
            y = ai.onnx.ml.LabelEncoder<keys_strings=["a", "bé"], values_strings=["A", "BÉ"]>(x)
        }"""
    )
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    onnxjit.load(tmp_path / "m.onnx")
    program = """import sys, onnxjit
assert onnxjit.load(sys.argv[1])(["b\\xe9", "c"]).tolist() == ["B\\xc9", "_Unused"]
assert "onnx" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "m.onnx"], check=True)


def test_dims_come_back_as_themselves():
    n, m = dims.Symbol("n"), dims.Symbol("m", 1, 9)
    index = dims.index("i", dims.grouped(n + m))
    values = [(n * m + 3) // 2, dims.smaller(n, m), index % 4, dims.at_most(n, m), n, 2**60]
    assert codec.decode(codec.encode(values)) == values


def test_code_has_no_stored_form():
    with pytest.raises(codec.Unstorable):
        codec.encode([os.getcwd])
    with pytest.raises(KeyError):
        codec.decode(b'{"eval":["1"]}')


def test_a_load_leaves_the_collector_as_it_was():
    try:
        for switch, state in ((gc.disable, False), (gc.enable, True)):
            switch()
            onnxjit.load(layer())
            with pytest.raises(onnxjit.ModelError):
                onnxjit.load(b"no model")
            assert gc.isenabled() == state
        interrupt = mock.patch.object(gc, "collect", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            onnxjit.load(layer())
        assert gc.isenabled()
    finally:
        gc.enable()


def test_a_thread_can_load_after_the_main_one_has_ended(tmp_path):
    code = f"""import os, threading, onnxjit, onnxjit.api.pipeline, onnxjit.loader.read
def work():
    threading.main_thread().join()
    for _ in range(2):
        print(onnxjit.load({str(save(tmp_path))!r}, threads=2)([[0] * 64]).shape)
threading.Thread(target=work).start()"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(1, 48)\n" * 2
