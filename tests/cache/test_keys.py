"""Whatever could change the code changes the key."""

import os
import shutil
from unittest import mock

import onnx
import pytest
from harness import assert_same, parse
from layers import W, X, assert_is_the_layer, layer, save

import onnxjit
from onnxjit.cache import keys
from onnxjit.ops.registry import OPERATORS


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_with_the_same_size_and_time_get_new_code(tmp_path, compiles, external):
    path = save(tmp_path, external=external)
    changed = tmp_path / "weights.bin" if external else path
    before = changed.stat()
    for w in (W, -W, W, -W):
        save(tmp_path, w, external)
        os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert changed.stat().st_size == before.st_size
        assert_is_the_layer(onnxjit.load(path), w)
    assert compiles.call_count == 2


def test_a_cached_model_still_needs_its_external_data_in_its_folder(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    onnxjit.load(path := save(inner, external=True))
    outside = (inner / "weights.bin").rename(tmp_path / "weights.bin")
    with pytest.raises(onnxjit.ModelError, match="not beside the model"):
        onnxjit.load(path)
    (inner / "weights.bin").symlink_to(outside)
    with pytest.raises(onnxjit.ModelError, match="outside the model's folder"):
        onnxjit.load(path)


def test_options_and_the_processor_are_in_the_key(compiles, monkeypatch):
    for _ in range(2):
        monkeypatch.delenv("ONNXJIT_ISA", raising=False)
        for options in ({"threads": 1}, {"threads": 2}, {"threads": 1, "optimize": "basic"}):
            assert_is_the_layer(onnxjit.load(layer(), **options))
        monkeypatch.setenv("ONNXJIT_ISA", "generic")
        assert_is_the_layer(onnxjit.load(layer(), threads=1))
    assert compiles.call_count == 4


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the package, which the keys take for the real one."""
    monkeypatch.setattr(keys, "_PACKAGE", shutil.copytree(keys._PACKAGE, tmp_path / "package"))
    monkeypatch.setattr(keys, "TOOLCHAIN", keys._toolchain())
    return keys._PACKAGE


def test_the_compiler_and_its_libraries_are_in_the_key(sources, compiles, monkeypatch):
    changes = [
        lambda: None,
        lambda: (sources / "cpu" / "gemm.py").write_text("changed"),
        lambda: monkeypatch.setattr("llvmlite.__version__", "99"),
        lambda: monkeypatch.setattr(keys, "_release", lambda package: ["99"]),
    ]
    for count, change in enumerate(changes, 1):
        change()
        keys.TOOLCHAIN = keys._toolchain()
        onnxjit.load(layer()), onnxjit.load(layer())
        assert compiles.call_count == count


def test_the_release_of_onnx_is_found_without_importing_it():
    assert f"onnx-{onnx.__version__}.dist-info" in keys._release("onnx")


def test_nothing_is_stored_once_the_compiler_has_changed_under_a_process(sources, cache):
    (sources / "cpu" / "gemm.py").write_text("changed")
    assert_is_the_layer(onnxjit.load(layer()))
    assert not list(cache.iterdir())


def test_a_custom_operator_never_gets_stale_code(cache):
    model = parse("g (float[n, m] x) => (y) { y = mine.Scale(x) }", domains={"mine": 1})
    settings = {}
    onnxjit.op("Scale", domain="mine")(lambda x: x * settings["factor"])
    for settings["factor"] in (2.0, 3.0):
        assert_same(onnxjit.load(model)(X), X * settings["factor"])
    assert not list(cache.iterdir())


def test_an_override_neither_reads_nor_writes_the_cache(compiles):
    assert_is_the_layer(onnxjit.load(layer()))
    with mock.patch.dict(OPERATORS):
        onnxjit.op("Relu", since=18)(lambda x: -x)
        assert_same(onnxjit.load(layer())(X), -(X @ W))
    onnxjit.op("Unrelated")(lambda x: x)
    assert_is_the_layer(onnxjit.load(layer()))
    assert compiles.call_count == 2


def test_an_override_reaches_the_bodies_of_standard_functions():
    model = parse("g (float[n, m] x) => (y) { y = Softsign(x) }")
    del OPERATORS["", "Softsign"]
    assert_same(onnxjit.load(model)(X), X / (1 + abs(X)))
    onnxjit.op("Abs", since=18)(lambda x: x * x)
    assert_same(onnxjit.load(model)(X), X / (1 + X * X))
