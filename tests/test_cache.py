"""What the disk cache promises. Expected values come from NumPy, or from an uncached load."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import assert_same, normal, one_node, parse

import onnxjit
from onnxjit.api import pipeline
from onnxjit.cache import codec, folder, hashing, keys
from onnxjit.cache import model as stored
from onnxjit.ir import dims
from onnxjit.kernels import tables
from onnxjit.loader import read
from onnxjit.ops.registry import OPERATORS

X, W = normal(2, 64), normal(64, 48)
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals or file modes")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "cache"))
    with mock.patch.dict(OPERATORS):
        yield tmp_path / "cache"


@pytest.fixture
def compiles():
    with mock.patch.object(pipeline, "build", wraps=pipeline.build) as build:
        yield build


@pytest.fixture
def parses():
    with mock.patch.object(read, "read_files", wraps=read.read_files) as read_files:
        yield read_files


@pytest.fixture
def large(monkeypatch):
    """Treats every model as too large to keep in memory."""
    monkeypatch.setattr(stored, "LARGEST_IN_MEMORY", 0)


def layer(w=W):
    return parse("g (float[n, 64] x) => (y) { h = MatMul(x, w) y = Relu(h) }", w=w)


def save(tmp_path, w=W, external=False):
    (tmp_path / "weights.bin").unlink(missing_ok=True)
    path = tmp_path / "model.onnx"
    onnx.save(layer(w), path, save_as_external_data=external, location="weights.bin")
    return path


def assert_is_the_layer(session, w=W):
    assert_same(session(X), np.maximum(X @ w, 0))


def start(path, before="", after=""):
    """A new process that loads the layer at `path`, and checks its answer."""
    np.savez(case := path.with_name(f"{os.urandom(8).hex()}.npz"), x=X, y=np.maximum(X @ W, 0))
    code = f"""import os, sys, numpy as np, onnxjit
{before}
case, session = np.load({str(case)!r}), onnxjit.load({str(path)!r}, threads=2)
np.testing.assert_allclose(session(case["x"]), case["y"], atol=1e-4)
{after}"""
    return subprocess.Popen([sys.executable, "-c", code])


WAS_WARM = "assert 'onnx' not in sys.modules"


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
                    e = StringNormalizer<case_change_action="UPPER">(joined)
                }
            >
        }""",
        opset=20,
        tail=np.array(["é"], object),
    )
    for _ in range(2):
        session = onnxjit.load(model)
        assert session(["a", "b"], True).tolist() == ["aéa", "béb"]
        assert session(["a", "b"], False).tolist() == ["AÉ", "BÉ"]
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


def test_a_load_leaves_the_collector_as_it_was():
    try:
        for switch, state in ((gc.disable, False), (gc.enable, True)):
            switch()
            onnxjit.load(layer())
            with pytest.raises(onnxjit.ModelError):
                onnxjit.load(b"no model")
            assert gc.isenabled() == state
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


def test_the_least_recently_used_goes_first(cache, monkeypatch, compiles):
    monkeypatch.setenv("ONNXJIT_CACHE_MB", "1")
    first, second, third = (layer(normal(64, 1536, seed=seed)) for seed in range(3))
    cache.mkdir(0o700)
    (cache / "notes.txt").write_bytes(bytes(2_000_000))
    for model in (first, second, first, third, first):
        onnxjit.load(model)
    assert compiles.call_count == 3
    onnxjit.load(second)
    assert compiles.call_count == 4
    (cache / "notes.txt").unlink()
    assert sum(file.stat().st_size for file in cache.iterdir()) <= 10**6


def test_what_is_beyond_the_cap_is_not_written(cache, monkeypatch, compiles, large):
    monkeypatch.setenv("ONNXJIT_CACHE_MB", "1")
    onnxjit.load(layer())
    session = onnxjit.load(layer(w := normal(64, 4096)))
    assert_same(session.run({"x": X}, ["h"])["h"], X @ w)
    compiles.reset_mock()
    onnxjit.load(layer())
    assert not compiles.called


def test_a_cap_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE_MB", "2 GB")
    with pytest.raises(onnxjit.OptionError, match="ONNXJIT_CACHE_MB is '2 GB'"):
        onnxjit.load(layer())


@pytest.mark.parametrize(("name", "value"), [("ONNXJIT_CACHE", "off"), ("ONNXJIT_DEBUG", "graph")])
def test_the_cache_can_be_bypassed(tmp_path, cache, monkeypatch, compiles, name, value):
    onnxjit.load(layer())
    before = set(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(name, value)
    onnxjit.load(layer()), onnxjit.load(layer(-W))
    assert compiles.call_count == 3
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.skipif(sys.platform != "linux", reason="the default differs by system")
def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("ONNXJIT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    onnxjit.load(layer())
    assert list((tmp_path / "onnxjit").glob("*.entry"))


def test_loading_works_where_no_folder_can_be_made(cache, large):
    cache.write_text("a file")
    assert_same(onnxjit.load(layer()).run({"x": X}, ["h"])["h"], X @ W)


def test_a_read_only_cache_is_still_read(compiles, large, monkeypatch):
    onnxjit.load(layer())
    # Modes would not stop root.
    for subject, name in ((folder, "_create"), (os, "utime")):
        monkeypatch.setattr(subject, name, mock.Mock(side_effect=PermissionError))
    assert_is_the_layer(onnxjit.load(layer()))
    assert compiles.call_count == 1
    assert_same(onnxjit.load(layer(-W)).run({"x": X}, ["h"])["h"], X @ -W)


@posix
def test_the_cache_is_private_whatever_the_umask(cache):
    umask = os.umask(0)
    try:
        onnxjit.load(layer())
    finally:
        os.umask(umask)
    assert cache.stat().st_mode & 0o777 == 0o700
    assert {file.stat().st_mode & 0o777 for file in cache.iterdir()} == {0o600}


@posix
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777, "another owner"])
def test_a_folder_that_others_can_write_is_not_used(cache, compiles, monkeypatch, mode):
    onnxjit.load(layer())
    before = set(cache.iterdir())
    if isinstance(mode, int):
        cache.chmod(mode)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    for w in (W, -W):
        with pytest.warns(UserWarning, match="other users can write"):
            assert_is_the_layer(onnxjit.load(layer(w)), w)
    assert compiles.call_count == 3
    assert set(cache.iterdir()) == before


@posix
def test_a_file_that_others_can_write_is_not_used(cache, compiles):
    onnxjit.load(layer())
    for file in cache.iterdir():
        file.chmod(0o666)
    onnxjit.load(layer())
    assert compiles.call_count == 2


LIMIT_FILES = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"


@posix
def test_a_write_that_runs_out_of_room_leaves_nothing_behind(tmp_path, cache):
    assert start(save(tmp_path), before=LIMIT_FILES).wait() == 0
    assert {file.suffix for file in cache.iterdir()} == {".entry"}


@posix
def test_a_kill_during_a_write_is_survived_and_tidied(tmp_path, cache):
    deadly = f"""{LIMIT_FILES}; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); sys.dont_write_bytecode = True"""
    path = save(tmp_path)
    assert start(path, before=deadly).wait() == -signal.SIGXFSZ
    (partial,) = cache.glob("*.partial")
    os.utime(partial, (0, 0))
    assert_is_the_layer(onnxjit.load(path, threads=2))
    assert not partial.exists()


def test_eight_processes_race(tmp_path, cache):
    path = save(tmp_path, external=True)
    before = f"""import time, onnxjit.api.pipeline, onnxjit.loader.read, onnxjit.cache.model
onnxjit.cache.model.LARGEST_IN_MEMORY = 0
os.mkdir(os.path.join({str(tmp_path)!r}, f"ready{{os.getpid()}}"))
for _ in range(6000):
    if sum(name.startswith("ready") for name in os.listdir({str(tmp_path)!r})) < 8:
        time.sleep(0.01)"""
    racers = [start(path, before=before) for _ in range(8)]
    assert [racer.wait() for racer in racers] == [0] * 8
    assert not list(cache.glob("*.partial"))
    assert start(path, after=WAS_WARM).wait() == 0


def test_the_first_answer_does_not_wait_for_a_large_write(monkeypatch, compiles):
    answered, write_blob = threading.Event(), folder.Folder.write_blob
    monkeypatch.setattr(folder, "LARGEST_AWAITED", 0)
    monkeypatch.setattr(
        folder.Folder,
        "write_blob",
        lambda *given, **named: answered.wait(30) and write_blob(*given, **named),
    )
    assert_is_the_layer(onnxjit.load(layer()))
    (writer,) = (thread for thread in threading.enumerate() if thread.name == "onnxjit cache")
    answered.set()
    writer.join()
    assert_is_the_layer(onnxjit.load(layer()))
    assert compiles.call_count == 1


@posix
def test_a_large_write_finishes_at_exit_and_a_fork_leaves_it_alone(tmp_path):
    before = """import threading
from onnxjit.cache import folder
folder.LARGEST_AWAITED, create = 0, folder._create
def at_exit(*given):
    descriptor = create(*given)
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
    return descriptor
folder._create = at_exit"""
    after = """
if not os.fork():
    np.testing.assert_allclose(session(case["x"]), case["y"], atol=1e-4)
    sys.exit()
assert os.wait()[1] == 0"""
    path = save(tmp_path)
    assert start(path, before, after).wait() == 0
    assert start(path, after=WAS_WARM).wait() == 0
