"""Times unchanged libraries from end to end, on onnxruntime and on onnxjit in its place.

    pip install '.[hub]' -r benchmarks/clients.txt
    python benchmarks/clients.py [NAME ...]

Each measurement is a new process. Its first answer counts from before the library is imported.
Files come from the Hugging Face Hub beforehand, so no library uses the network.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import numpy as np

Job = Callable[[], np.ndarray]
SENTENCE = "The quick brown fox jumps over the lazy dog."
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MINILM = ["config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]


def fetch(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    files = [("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")]
    files += [("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", *MINILM)]
    for repo, name in files:
        shutil.copyfile(hf_hub_download(repo, name), folder / Path(name).name)


def noise(seconds: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.5, 0.5, 16000 * seconds).astype(np.float32)


def magika(folder: Path) -> Job:
    """One source file."""
    from magika import Magika

    model, content = Magika(), Path(argparse.__file__).read_bytes()
    return lambda: np.array(model.identify_bytes(content).score)


def rapidocr(folder: Path) -> Job:
    """A picture of two lines."""
    import cv2
    import rapidocr

    models = Path(rapidocr.__file__).with_name("models")
    reader = rapidocr.RapidOCR(
        params={
            "Global.log_level": "error",
            "Det.model_path": str(models / "PP-OCRv6_det_small.onnx"),
            "Rec.model_path": str(models / "PP-OCRv6_rec_small.onnx"),
            "Cls.model_path": str(models / "ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
        }
    )
    picture = np.full((200, 640, 3), 255, np.uint8)
    for line, text in enumerate(["Hello world 2468", "The lazy brown dog"]):
        cv2.putText(picture, text, (20, 70 + 80 * line), 0, 1.5, (0, 0, 0), 3)

    def job() -> np.ndarray:
        found = reader(picture)
        return np.r_[found.boxes.ravel(), found.scores, list("".join(found.txts).encode())]

    return job


def piper(folder: Path) -> Job:
    """One sentence."""
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / Path(VOICE).name)
    steady = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: np.concatenate([x.audio_float_array for x in voice.synthesize(SENTENCE, steady)])


def silero(folder: Path) -> Job:
    """30 s of sound."""
    import torch
    from silero_vad import load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(noise(30))
    return lambda: model.audio_forward(sound, 16000).numpy()


def asr(folder: Path) -> Job:
    """Features of 30 s of sound."""
    from onnx_asr.preprocessors.preprocessor import OnnxPreprocessor

    preprocess, sound = OnnxPreprocessor("nemo80", {}), noise(30)[None]
    return lambda: preprocess(sound, np.array([sound.size]))[0]


def fastembed(folder: Path) -> Job:
    """64 sentences."""
    from fastembed import TextEmbedding

    model = TextEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2",
        cache_dir=str(folder),
        specific_model_path=str(folder),
        local_files_only=True,
    )
    texts = [f"{number}. {SENTENCE}" for number in range(64)]
    return lambda: np.array(list(model.embed(texts)))


CLIENTS = {
    "magika": magika,
    "rapidocr": rapidocr,
    "piper-tts": piper,
    "silero-vad": silero,
    "onnx-asr": asr,
    "fastembed": fastembed,
}


def measure(name: str, engine: str, folder: Path) -> tuple[float, float, np.ndarray]:
    """The seconds to the first answer, those for each later one, and the answer."""
    os.environ |= {"ONNXJIT_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    start = time.perf_counter()
    if engine == "onnxjit":
        import onnxjit

        onnxjit.replace_onnxruntime()
    job = CLIENTS[name](folder)
    answer, first, times = job(), time.perf_counter() - start, []
    while len(times) < 3 or sum(times) < 1:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    assert ("onnxjit" in sys.modules["onnxruntime"].__file__) == (engine == "onnxjit")
    return first, statistics.median(times), answer


def row(name: str, folder: Path) -> str:
    def measured(engine: str) -> tuple[float, float, np.ndarray]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, name, engine, folder).result()

    cold, theirs, ours = map(measured, ["onnxjit", "onnxruntime", "onnxjit"])
    cells = [
        name,
        CLIENTS[name].__doc__.rstrip("."),
        *(f"{x[1] * 1e3:.3g}" for x in (ours, theirs)),
        f"{theirs[1] / ours[1]:.2f}",
        *(f"{x[0]:.2f}" for x in (cold, ours, theirs)),
        f"{np.abs(ours[2] - theirs[2]).max():.0e}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print(
        "| Library | Job | onnxjit (ms) | onnxruntime (ms) | Speed-up | First answer, cold (s) "
        "| Cached (s) | onnxruntime (s) | Largest difference |\n|---|---|" + "--:|" * 7
    )
    with tempfile.TemporaryDirectory() as folder:
        fetch(Path(folder))
        for name in sys.argv[1:] or CLIENTS:
            print(row(name, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
