"""The Dask example, on a real cluster of two processes on 127.0.0.1."""

import json
import os
import signal
from collections import Counter

import numpy as np
import onnx
from distributed import Client, LocalCluster, WorkerPlugin
from embed_with_dask import Embedder, embed_all
from harness import normal, parse
from tokenizers import Tokenizer

WORDS = [f"w{number}" for number in range(50)]
TABLE, W = normal(len(WORDS), 16), normal(16, 8)
ENCODER = """g (int64[batch, length] input_ids) => (float[batch, length, 8] y) {
    e = Gather(table, input_ids) h = MatMul(e, w) y = Tanh(h)
}"""


class Saboteur(WorkerPlugin):
    """Notes each compile. The first worker to finish a part is killed as it starts another."""

    def __init__(self, notes):
        self.notes, self.finished = notes, 0

    def setup(self, worker):
        from onnxjit.api import pipeline

        build = pipeline.build

        def noted(*arguments, **options):
            with (self.notes / "compiles").open("a") as file:
                file.write(f"{os.getpid()}\n")
            return build(*arguments, **options)

        pipeline.build = noted

    def transition(self, key, start, finish, **_):
        if str(key).startswith("embed_part"):
            self.finished += (start, finish) == ("executing", "memory")
            if finish == "executing" and self.finished:
                try:
                    with (self.notes / "victim").open("x") as file:
                        file.write(str(os.getpid()))
                except FileExistsError:
                    return
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def test_a_killed_worker_loses_no_row_and_each_worker_compiles_once(tmp_path):
    onnx.save(parse(ENCODER, table=TABLE, w=W), model := tmp_path / "model.onnx")
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    described = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": WORDS[0]},
    }
    random = np.random.default_rng(0)
    rows = [random.integers(len(WORDS), size=size) for size in random.integers(1, 20, 3000)]
    lines = [" ".join(WORDS[number] for number in row) for row in rows]
    (tmp_path / "a.txt").write_text("\n".join(lines[:1000]) + "\n")
    (tmp_path / "b.txt").write_text("\r\n".join(lines[1000:]))

    loopback = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=loopback,
            local_directory=tmp_path,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(Saboteur(tmp_path))
        embedder = Embedder(str(model), Tokenizer.from_str(json.dumps(described)))
        count = embed_all(client, str(tmp_path / "*.txt"), tmp_path / "out", embedder, "4 kB")

    vectors = np.concatenate([np.load(x) for x in sorted((tmp_path / "out").glob("part-*.npy"))])
    sums = np.array([np.tanh(TABLE[row] @ W).sum(axis=0) for row in rows])
    assert count == len(rows)
    np.testing.assert_allclose(vectors, sums / np.linalg.norm(sums, axis=1)[:, None], atol=1e-4)
    compiles = Counter((tmp_path / "compiles").read_text().split())
    assert (tmp_path / "victim").read_text() in compiles
    assert len(compiles) >= 2
    assert set(compiles.values()) == {1}
