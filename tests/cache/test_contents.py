"""Copies of models and packed weights are checked, and outlive their files."""

import shutil
import sys
import weakref

import numpy as np
import pytest
from harness import assert_same, normal, parse
from layers import W, X, assert_is_the_layer, layer, save

import onnxjit
from onnxjit.cache import folder, hashing
from onnxjit.cache import model as stored
from onnxjit.kernels import tables
from onnxjit.loader import read


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_a_session_outlives_its_files_and_the_cache(tmp_path, cache, monkeypatch, external, limit):
    monkeypatch.setattr(stored, "LARGEST_IN_MEMORY", limit)
    path = save(tmp_path, external=external)
    sessions = onnxjit.load(path), onnxjit.load(path)
    save(tmp_path, -W, external)
    path.write_bytes(b"")
    shutil.rmtree(cache)
    for session in sessions:
        assert_is_the_layer(session)
        assert_same(session.run({"x": X}, ["h"])["h"], X @ W)


def test_a_damaged_copy_gives_way_only_to_the_same_content(tmp_path, cache, large):
    path = save(tmp_path)
    first, second = onnxjit.load(path), onnxjit.load(path)
    for blob in cache.glob("*.blob"):
        blob.write_bytes(b"")
    assert_same(first.run({"x": X}, ["h"])["h"], X @ W)
    save(tmp_path, -W)
    with pytest.raises(onnxjit.ModelError, match=r"(?s)has changed.*To fix: load the model again"):
        second.run({"x": X}, ["w"])
    assert_is_the_layer(second)


def test_a_large_model_is_not_kept_beside_its_packed_weights(tmp_path, large, monkeypatch):
    models, read_files = [], read.read_files

    def recorded(files):
        model = read_files(files)
        models.append(weakref.ref(model.graph.initializers["w"]))
        return model

    monkeypatch.setattr(read, "read_files", recorded)
    session = onnxjit.load(save(tmp_path))
    assert [weights() for weights in models] == [None]
    assert_is_the_layer(session)


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty", "swap", "remove"])
def test_a_damaged_file_is_replaced(tmp_path, cache, compiles, large, damage):
    onnxjit.load(path := save(tmp_path))
    files = {file: file.read_bytes() for file in cache.iterdir()}
    assert len(files) == 5
    for file, data in files.items():
        middle = len(data) // 2
        damaged = {
            "flip": data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :],
            "truncate": data[:middle],
            "swap": next(x for other, x in files.items() if other != file),
        }
        file.write_bytes(damaged.get(damage, b""))
        if damage == "remove":
            file.unlink()
        assert_is_the_layer(onnxjit.load(path))
        compiles.reset_mock()
        assert_is_the_layer(onnxjit.load(path))
        assert not compiles.called


@pytest.mark.parametrize("place", [0, 4999, 5000, -1])
def test_every_segment_of_a_file_counts(tmp_path, cache, monkeypatch, compiles, large, place):
    monkeypatch.setattr(hashing, "SEGMENT", 5000)
    monkeypatch.setattr(hashing, "_CHUNK", 1024)
    path = save(tmp_path, external=True)
    for _ in range(2):
        assert_is_the_layer(onnxjit.load(path, threads=2))
    assert compiles.call_count == 1
    changed = W.copy()
    changed.reshape(-1).view(np.uint8)[place] ^= 1
    changed.tofile(tmp_path / "weights.bin")
    assert_same(onnxjit.load(path, threads=2).run({"x": X}, ["w"])["w"], changed, 0, 0)


TABLE, WIDE, IDS = normal(2048, 8), normal(8, 8), np.int64([5, 2047, -3])
LOOKUPS = {
    "an embedding": ("e = Gather(table, ids) y = MatMul(e, w)", lambda: TABLE[IDS] @ WIDE),
    "a tied one": (
        "e = Gather(table, ids) y = Gemm<transB=1>(e, table)",
        lambda: TABLE[IDS] @ TABLE.T,
    ),
    "nothing but lookups": ("y = Gather(table, ids)", lambda: TABLE[IDS]),
    "also read whole": (
        "e = Gather(table, ids) h = MatMul(e, w) s = ReduceSum(h) y = Add(table, s)",
        lambda: TABLE + (TABLE[IDS] @ WIDE).sum(),
    ),
}


def lookup(name):
    return parse(f"g (int64[n] ids) => (y) {{ {LOOKUPS[name][0]} }}", table=TABLE, w=WIDE)


@pytest.fixture
def small_tables(monkeypatch):
    monkeypatch.setattr(tables, "SMALLEST_TABLE", 4096)
    monkeypatch.setattr(tables, "_OPERATIONS_PER_ELEMENT", 4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the list of mapped files")
@pytest.mark.parametrize("name", LOOKUPS)
def test_only_a_table_that_is_barely_read_is_mapped(cache, small_tables, compiles, name):
    cold, warm = onnxjit.load(lookup(name)), onnxjit.load(lookup(name))
    with open("/proc/self/maps") as maps:
        assert (str(cache) in maps.read()) == (name in ("an embedding", "a tied one"))
    shutil.rmtree(cache)
    for session in (cold, warm):
        assert_same(session(IDS), LOOKUPS[name][1]())
    assert compiles.call_count == 1
    assert cold.memory.weights == warm.memory.weights


@pytest.mark.parametrize("advice", ["the system's answer", "refused"])
def test_large_weights_are_checked_and_outlive_the_cache(cache, monkeypatch, compiles, advice):
    monkeypatch.setattr(folder, "SMALLEST_MAPPED", 0)
    if advice == "refused":
        monkeypatch.setattr("onnxjit.runtime.memory._MADV_COLLAPSE", -1)
    onnxjit.load(model := layer(w := normal(64, 9000)))
    # The model's own bytes are not copied to the cache, so this is the only blob.
    (blob,) = cache.glob("*.blob")
    with blob.open("r+b") as file:
        file.seek(2_200_000)
        file.write(b"damage")
    sessions = [onnxjit.load(model) for _ in range(2)]
    shutil.rmtree(cache)
    for session in sessions:
        assert_is_the_layer(session, w)
    assert compiles.call_count == 2


def test_a_damaged_table_is_replaced(cache, small_tables, compiles):
    onnxjit.load(lookup("an embedding"))
    blob = max(cache.glob("*.blob"), key=lambda file: file.stat().st_size)
    blob.write_bytes(bytes(blob.stat().st_size))
    for _ in range(2):
        assert_same(onnxjit.load(lookup("an embedding"))(IDS), TABLE[IDS] @ WIDE)
    assert compiles.call_count == 2
