"""`hf://` addresses, against a small hub that these tests serve on 127.0.0.1."""

import hashlib
import json
import pickle
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import onnx
import pytest
from decoders import is_greedy, save
from harness import assert_same, normal, parse
from huggingface_hub import constants, snapshot_download
from typer.testing import CliRunner

import onnxjit
from onnxjit.cli import app
from onnxjit.redirected.capi.onnxruntime_pybind11_state import NoSuchFile

X, W = normal(2, 3), normal(3, 4)
URI = "hf://owner/repo/onnx/model.onnx"


class Hub(ThreadingHTTPServer):
    """One repository, owner/repo."""

    def __init__(self, scratch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.scratch, self.commits, self.requests = scratch, {}, []

    def commit(self, weights, location="weights.bin"):
        path = self.scratch / "model.onnx"
        (data := self.scratch / "weights.bin").unlink(missing_ok=True)
        model = parse("g (float[n, 3] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=weights)
        onnx.save(model, path, save_as_external_data=True, location=data.name, size_threshold=0)
        model.graph.initializer[0].external_data[0].value = location
        self.main = f"{len(self.commits):040x}"
        self.commits[self.main] = {
            "onnx/model.onnx": model.SerializeToString(),
            "onnx/weights.bin": data.read_bytes(),
        }
        return self.main


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, found = self.server, re.fullmatch(r"/owner/repo/resolve/([^/]+)/(.+)", self.path)
        hub.requests.append((self.command, self.path))
        if self.path.startswith(f"/api/models/owner/repo/tree/{hub.main}"):
            files = [
                {"type": "file", "path": name, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for name, x in hub.commits[hub.main].items()
            ]
            return self.answer(200, {}, json.dumps(files).encode())
        if not found:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.main if found[1] == "main" else found[1]
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if (body := hub.commits[commit].get(unquote(found[2]))) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        tag = hashlib.sha256(body).hexdigest()
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{tag}"'}, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for setting in settings.items():
            monkeypatch.setattr(constants, *setting)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.commit(W)
        yield server
        server.shutdown()


def test_a_model_and_its_external_data_are_downloaded_once(hub):
    assert_same(onnxjit.load(URI)(X), X @ W)
    assert_same(onnxjit.InferenceSession(URI).run(None, {"x": X}), [X @ W])
    downloads = [path.rpartition("/")[2] for method, path in hub.requests if method == "GET"]
    assert downloads == ["model.onnx", "weights.bin"]


def test_a_branch_moves_on_and_a_commit_or_a_pickle_does_not(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path / "compiled"))
    first, pickled = hub.main, pickle.dumps(onnxjit.load(URI))
    hub.commit(2 * W)
    assert_same(onnxjit.load(URI)(X), X @ (2 * W))
    hub.requests.clear()
    assert_same(onnxjit.load(f"hf://owner/repo@{first}/onnx/model.onnx")(X), X @ W)
    assert hub.requests == []
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another machine"))
    assert_same(pickle.loads(pickled)(X), X @ W)


def test_offline_only_what_is_cached_loads(hub, monkeypatch):
    onnxjit.load(URI)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(onnxjit.load(URI)(X), X @ W)
    with pytest.raises(onnxjit.ModelError, match=r"(?s)not in the Hub's local cache.*To fix"):
        onnxjit.load("hf://owner/repo/other.onnx")


@pytest.mark.parametrize("moved", [["model.onnx"], ["weights.bin"], ["model.onnx", "weights.bin"]])
def test_blobs_may_be_shared_among_repositories(hub, tmp_path, moved):
    onnxjit.load(URI)
    for number, name in enumerate(moved):
        blob = next((tmp_path / "hub").rglob(name)).resolve()
        (shared := tmp_path / "hub" / "blobs" / f"0{number}").mkdir(parents=True)
        blob.symlink_to(blob.rename(shared / blob.name))
    assert_same(onnxjit.load(URI)(X), X @ W)


@pytest.mark.parametrize(
    ("uri", "kind", "text"),
    [
        ("hf://owner/other/model.onnx", NoSuchFile, "no repository 'owner/other'"),
        ("hf://owner/repo@v2/model.onnx", NoSuchFile, "no revision 'v2'"),
        ("hf://owner/repo/model.onnx", NoSuchFile, "no file 'model.onnx'"),
        ("hf://owner/repo", onnxjit.OptionError, "does not name a file"),
        ("hf://", onnxjit.OptionError, "not an address"),
        ("hf://owner/repo/onnx/weights.bin", onnxjit.ModelError, "not an ONNX model"),
    ],
)
def test_a_wrong_address_is_explained(hub, uri, kind, text):
    with pytest.raises(kind, match=rf"(?s){text}.*\nTo fix: "):
        onnxjit.InferenceSession(uri)


@pytest.mark.parametrize(
    ("location", "text"),
    [("absent.bin", "no file 'onnx/absent.bin'"), ("../weights.bin", "outside the model's folder")],
)
def test_external_data_must_be_beside_the_model(hub, location, text):
    hub.commit(W, location)
    with pytest.raises(onnxjit.ModelError, match=text):
        onnxjit.load(URI)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onnxjit.OptionError, match=r"onnxjit\[hub\]"):
        onnxjit.load(URI)


def test_the_commands_take_an_address(hub):
    def answer(*arguments):
        result = CliRunner().invoke(app, [*arguments, URI, "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert answer("info")["weight_bytes"] == W.nbytes
    assert answer("run", "--set", "x=[[1, 0, 0]]")["outputs"]["y"]["first"] == W[0].tolist()
    assert answer("check", "--vs", "onnxruntime")["agrees"]
    assert answer("bench", "--vs", "onnxruntime", "--seconds", "0")["speedup"] > 0


@pytest.fixture
def decoder_hub(hub, tmp_path):
    files = {path.name: path.read_bytes() for path in save(tmp_path / "decoder").iterdir()}
    files["onnx/model.onnx"] = files.pop("model.onnx")
    hub.commits[hub.main] = files
    return hub


@pytest.mark.parametrize("address", [URI, "hf://owner/repo"])
def test_a_language_model_brings_its_tokenizer_and_settings(decoder_hub, address, monkeypatch):
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        model = onnxjit.LanguageModel(address, optimize="none")
        stream = model.generate([{"role": "user", "content": "Hi"}], max_tokens=3)
        assert is_greedy(stream.prompt_ids, [token.id for token in stream])
        assert (stream.prompt_ids[:8], model.context_length) == (list(b"<user>Hi"), 700)


@pytest.mark.parametrize("skipped", [None, "config.json"])
def test_a_downloaded_repository_generates_offline_unless_it_is_partial(
    decoder_hub, skipped, monkeypatch
):
    commit = decoder_hub.main
    snapshot_download(
        "owner/repo", revision=commit, endpoint=constants.ENDPOINT, ignore_patterns=skipped
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    address = f"hf://owner/repo@{commit}"
    if skipped:
        with pytest.raises(onnxjit.ModelError, match=r"/config\.json' is not in the Hub's local"):
            onnxjit.LanguageModel(address, optimize="none")
    else:
        stream = onnxjit.generate(address, "Hi", max_tokens=3, optimize="none")
        assert is_greedy(list(b"Hi"), [token.id for token in stream])
