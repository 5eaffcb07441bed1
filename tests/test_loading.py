"""Where a model may come from, and what is said of one that cannot be loaded."""

import io
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from harness import assert_same, normal, parse

import onnxjit

X, W, B = normal(2, 3), normal(3, 4), normal(4)


def layer():
    return parse("g (float[n, 3] x) => (y) { y = Gemm(x, w, b) }", w=W, b=B)


def assert_is_the_layer(source):
    assert_same(onnxjit.load(source)(X), X @ W + B)


def refusal(source, kind=onnxjit.ModelError, **options):
    with pytest.raises(kind, match=r"\nTo fix: \S[^\n]*$") as caught:
        onnxjit.load(source, **options)
    return str(caught.value)


@pytest.fixture
def split(tmp_path):
    """The path of a model whose weights are in `weights.bin` beside it."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(layer(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def point_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


def test_a_model_comes_from_a_path(tmp_path):
    onnx.save(layer(), path := tmp_path / "modèle.onnx")
    assert_is_the_layer(path)
    assert_is_the_layer(str(path))


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_model_comes_from_bytes(kind):
    assert_is_the_layer(kind(layer().SerializeToString()))


def test_a_model_proto_is_neither_changed_nor_kept():
    session = onnxjit.load(model := layer())
    assert model == layer()
    model.Clear()
    assert_same(session.run({"x": X}, ["y", "w"]), {"y": X @ W + B, "w": W})


def test_external_data_is_found_beside_the_model_from_any_working_folder(split, monkeypatch):
    assert_is_the_layer(split)
    monkeypatch.chdir(split.parent.parent)
    assert_is_the_layer("folder/model.onnx")


def test_external_data_may_be_in_a_subfolder(split):
    (split.parent / "data").mkdir()
    split.with_name("weights.bin").rename(split.parent / "data" / "weights.bin")
    point_at(split, "data/weights.bin")
    assert_is_the_layer(split)


def test_folders_and_external_data_may_have_spaces_and_accents(split):
    split.with_name("weights.bin").rename(split.with_name("poids répétés.bin"))
    point_at(split, "poids répétés.bin")
    assert_is_the_layer(split.parent.rename(split.parent.with_name("mes modèles")) / split.name)


@pytest.mark.parametrize(
    "entries", [{"offset": -4}, {"offset": 2**63}, {"length": -1}, {"length": 44}, {"offset": "x"}]
)
def test_a_wrong_offset_or_length_is_refused(split, entries):
    model = onnx.load(split, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    split.write_bytes(model.SerializeToString())
    assert "'w'" in refusal(split)


def test_a_model_of_over_2_gb_loads(split):
    """The file is sparse, and the weights lie at its far end."""
    model, start = onnx.load(split, load_external_data=False), 2**31 + 4096
    for tensor in model.graph.initializer:
        offset = next(entry for entry in tensor.external_data if entry.key == "offset")
        offset.value = str(int(offset.value) + start)
    split.write_bytes(model.SerializeToString())
    data = split.with_name("weights.bin").read_bytes()
    with split.with_name("weights.bin").open("wb") as file:
        file.seek(start)
        file.write(data)
    assert_is_the_layer(split)


def test_names_that_are_not_utf_8_are_kept_readable():
    model = parse("g (float[3] QQ) => (y) { y = Neg(QQ) }")
    session = onnxjit.load(model.SerializeToString().replace(b"QQ", b"Q\xe9"))
    assert_same(session.run({r"Q\xe9": X[0]}), {"y": -X[0]})


def test_loading_and_running_a_file_opens_no_socket(split, tmp_path):
    script = f"""if True:
        import sys
        sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
        import onnxjit
        for _ in range(2):
            print(onnxjit.load({str(split)!r})([[1, 2, 3]]).shape)
    """
    environment = os.environ | {"ONNXJIT_CACHE": str(tmp_path / "cache")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "(1, 4)\n" * 2


def test_a_hugging_face_cache_of_links_loads(split, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for name, digest in {"model.onnx": "0a1b", "weights.bin": "2c3d"}.items():
        split.with_name(name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    assert_is_the_layer(snapshot / "model.onnx")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(split, tmp_path, way):
    outside = split.with_name("weights.bin").rename(tmp_path / "weights.bin")
    split.with_name("link.bin").symlink_to(outside)
    point_at(split, {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way])
    assert "outside the model's folder" in refusal(split)


def test_missing_external_data_is_named(split):
    split.with_name("weights.bin").unlink()
    assert "'w' is stored in 'weights.bin', which is not beside the model" in refusal(split)


def test_external_data_that_is_cut_short_is_refused(split):
    split.with_name("weights.bin").write_bytes(bytes(10))
    assert "'w' needs 48 bytes at 0, but 'weights.bin' has 10" in refusal(split)


def test_external_data_needs_a_path_unless_it_is_already_loaded(split):
    assert "load the model by its path" in refusal(split.read_bytes())
    assert "load the model by its path" in refusal(onnx.load(split, load_external_data=False))
    assert_is_the_layer(onnx.load(split))


def archive():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        file.writestr("data.pkl", "weights")
    return data.getvalue()


WRONG_FILES = {
    "empty": b"",
    "cut short": layer().SerializeToString()[:60],
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "web page": b"\n<!DOCTYPE html><html></html>",
    "zip archive": archive(),
    "pickle": pickle.dumps({"weights": [1.0]}),
    "safetensors": (2).to_bytes(8, "little") + b"{}",
    ".ort format": b"\x14\0\0\0ORTM" + bytes(20),
}


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_a_file_of_another_kind_is_called_what_it_is(tmp_path, kind):
    (path := tmp_path / "model.onnx").write_bytes(WRONG_FILES[kind])
    subject, verdict = refusal(path).split(" is not an ONNX model: ")
    assert subject == repr(str(path))
    assert kind in verdict


def test_a_path_that_is_no_file_is_named(tmp_path):
    for path in (tmp_path / "absent.onnx", tmp_path):
        assert f"cannot read {str(path)!r}" in refusal(path)


def test_a_source_of_another_type_is_refused():
    assert "the model is a GraphProto" in refusal(layer().graph, onnxjit.OptionError)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("precision", "int3"),
        ("optimize", 2),
        ("threads", 0),
        ("threads", 1.5),
        ("threads", 10**6),
    ],
)
def test_an_unknown_option_value_is_refused(name, value):
    assert f"{name} is {value!r}" in refusal(layer(), onnxjit.OptionError, **{name: value})


def test_all_unsupported_operators_are_listed_at_once():
    model = parse(
        """g (float[3] x, bool c) => (y) {
            a = Frobnicate(x)
            b = Frobnicate(a)
            unused = example.Twist(x)
            r = Relu<slope=2>(b)
            y = If(c) <
                then_branch = yes () => (t) { t = Hidden(r) },
                else_branch = no () => (e) { e = Neg(r) }
            >
        }""",
        domains={"example": 2},
    )
    lines = refusal(model, onnxjit.UnsupportedError).splitlines()[1:-1]
    assert {line.strip() for line in lines} == {
        "Frobnicate (opset 18): 2 nodes",
        "example.Twist (opset 2): 1 node",
        "Relu with the attribute 'slope': 1 node",
        "Hidden (opset 18): 1 node",
    }


@pytest.mark.parametrize(
    ("nodes", "phrase"),
    [
        ("y = Add(x, ghost)", "reads 'ghost', which nothing defines"),
        ("z = Neg(x)", "reads 'y', which nothing defines"),
        ("a = Add(x, y) y = Neg(a)", "part of a cycle"),
        ("y = Neg(x) y = Abs(x)", "another node also makes 'y'"),
        ("[lonely] y = Add(x)", "Node 'lonely' (Add)"),
    ],
)
def test_a_broken_graph_is_refused(nodes, phrase):
    assert phrase in refusal(parse(f"g (float[3] x) => (y) {{ {nodes} }}"))


def test_an_initializer_with_too_little_data_is_named():
    model = layer()
    model.graph.initializer[0].raw_data = bytes(8)
    assert "the data of 'w' does not fill float32[3, 4]" in refusal(model)


def test_nodes_may_be_out_of_order():
    model = parse("g (float[n, 3] x) => (y) { y = Add(h, b) h = MatMul(x, w) }", w=W, b=B)
    assert_is_the_layer(model)


def test_newer_versions_and_unused_domains_load():
    model = parse("g (float[n, 3] x) => (y) { y = Gemm(x, w, b) }", 99, {"never.used": 1}, w=W, b=B)
    model.ir_version = 99
    assert_is_the_layer(model)


def test_an_opset_before_7_is_upgraded():
    text = "g (float[2, 3] x, float[2] b) => (float[2, 3] y) { y = Add<broadcast=1, axis=0>(x, b) }"
    assert_same(onnxjit.load(parse(text, opset=6))(X, B[:2]), X + B[:2, None])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_is_made_dense(indices):
    model = parse("g (float[2, 3] x) => (y) { y = Add(x, s) }")
    values = onnx.numpy_helper.from_array(np.float32([7, 8]), "s")
    places = onnx.numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 3]))
    assert_same(onnxjit.load(model)(X), X + np.float32([[0, 7, 0], [0, 0, 8]]))
