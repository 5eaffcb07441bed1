"""Embeds a large collection of texts, one to a line, on a Dask cluster.

    python examples/embed_with_dask.py 'texts/*.txt' vectors --scheduler tcp://scheduler:8786

It writes part-000000.npy, part-000001.npy and so on. Joined in that order, they have one unit
vector for each line, with the files taken in the order of their names.
"""

import argparse
import asyncio
import os
from collections.abc import Iterable
from pathlib import Path

import dask
import dask.bag
import numpy as np
from distributed import Client, Worker, WorkerPlugin, get_worker
from tokenizers import Tokenizer, Truncation

import onnxjit

BATCH = 32


class Embedder(WorkerPlugin):
    """Dask sets a plugin up once in each worker, including those that join or restart later."""

    name = "embedder"

    def __init__(self, model: str, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer

    async def setup(self, worker: Worker) -> None:
        # Each of the worker's threads runs this one session, so the session needs none of its own.
        self.session = await asyncio.to_thread(onnxjit.load, self.model, threads=1)
        self.encoder = self.tokenizer.compile()

    def embed(self, texts: list[str]) -> np.ndarray:
        rows = [self.encoder.encode(text).ids for text in texts]
        # Texts of like length share a batch, so that little of it is padding.
        order = np.argsort([len(row) for row in rows])
        batches = (order[start : start + BATCH] for start in range(0, len(rows), BATCH))
        vectors = np.concatenate([self.pooled([rows[i] for i in batch]) for batch in batches])
        return vectors[np.argsort(order)]

    def pooled(self, rows: list[list[int]]) -> np.ndarray:
        """The direction of the mean of each text's token vectors."""
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        known = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
        }
        results = self.session.run({x.name: known[x.name] for x in self.session.inputs})
        sums = (results[self.session.outputs[0].name] * mask[..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def embed_part(lines: Iterable[str], path: Path) -> int:
    """If a worker dies, Dask runs this again. The file appears by renaming, whole or not at all."""
    texts = [line.rstrip("\r\n") for line in lines]
    if texts:
        vectors = get_worker().plugins[Embedder.name].embed(texts)
        np.save(partial := path.with_name(f".{os.getpid()}-{path.name}"), vectors)
        partial.replace(path)
    return len(texts)


def embed_all(
    client: Client, texts: str, folder: Path, embedder: Embedder, blocksize: str = "1 MB"
) -> int:
    """Gives the number of lines. Every worker must see `texts` and `folder` at the same paths."""
    folder.mkdir(parents=True)
    client.register_plugin(embedder)
    blocks = dask.bag.read_text(texts, blocksize=blocksize, encoding="utf-8").to_delayed()
    parts = [
        dask.delayed(embed_part)(block, folder.absolute() / f"part-{number:06}.npy")
        for number, block in enumerate(blocks)
    ]
    return sum(client.gather(client.compute(parts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("texts", help="a pattern for UTF-8 files")
    parser.add_argument("folder", type=Path, help="a new folder for the vectors")
    parser.add_argument("--scheduler", help="its address; without one, this machine does the work")
    parser.add_argument("--model", default="hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    parser.add_argument("--tokenizer", help="a tokenizer.json; by default, that of MiniLM")
    parser.add_argument("--longest", type=int, default=256, help="the most tokens of one text")
    args = parser.parse_args()
    if args.tokenizer:
        tokenizer = Tokenizer.from_file(args.tokenizer)
    else:
        tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
    tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=args.longest)
    with Client(args.scheduler) if args.scheduler else Client(dashboard_address=None) as client:
        count = embed_all(client, args.texts, args.folder, Embedder(args.model, tokenizer))
    print(f"{count} vectors are in {args.folder}")


if __name__ == "__main__":
    main()
