"""The cache's folder: its place, its cap, its privacy, and writes that fail or race."""

import os
import signal
import sys
import threading
from unittest import mock

import pytest
from harness import assert_same, normal
from layers import WAS_WARM, W, X, assert_is_the_layer, layer, posix, save, start

import onnxjit
from onnxjit.cache import folder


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
