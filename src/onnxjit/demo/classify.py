"""What `onnxjit demo` prints."""

import time
import timeit
from collections.abc import Iterable

import numpy as np

from onnxjit.api.session import Session, load
from onnxjit.demo import BRIGHTEST, MODEL, SAMPLES
from onnxjit.ir.dtypes import Array

_SHOWN = 6
_SHADES = " .:+#"


def _columns(cells: Iterable[str]) -> str:
    return "".join(cell.center(13) for cell in cells).rstrip()


def _strokes(pixels: Array) -> str:
    return "".join(_SHADES[round(pixel / BRIGHTEST * (len(_SHADES) - 1))] for pixel in pixels)


def _microseconds(session: Session, images: Array) -> float:
    return float(np.median(timeit.repeat(lambda: session(images), number=1, repeat=500))) * 1e6


def report() -> str:
    with np.load(SAMPLES) as samples:
        images, labels = samples["images"].astype(np.float32), samples["labels"]
    start = time.perf_counter()
    session = load(MODEL)
    compiling = time.perf_counter() - start
    probabilities = session(images)
    answers = probabilities.argmax(axis=1)
    right = int((answers == labels).sum())
    return "\n".join(
        [
            f"Compiled {MODEL.name} to native code in {compiling * 1e3:.0f} ms.",
            "",
            *(_columns(map(_strokes, rows)) for rows in images[:_SHOWN].swapaxes(0, 1)),
            "",
            _columns(f"{row.argmax()} ({row.max():.0%})" for row in probabilities[:_SHOWN]),
            "",
            f"{right} of {len(labels)} held-out digits are right ({right / len(labels):.1%}).",
            f"One image takes {_microseconds(session, images[:1]):.1f} microseconds, "
            f"and all {len(images)} take {_microseconds(session, images):.1f}.",
        ]
    )
