"""Finds a language model's files, on disk or on the Hugging Face Hub."""

import json
import os
import posixpath
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from onnxjit.errors import ModelError
from onnxjit.loader import hub
from onnxjit.loader.files import Source

_MODEL_NAMES = ("model", "decoder_model_merged", "decoder_with_past_model", "decoder_model")
"""What exporters call a decoder, with the better first."""


class Folders:
    """Where a model is, and the files that come with it. The first folder that has a file wins."""

    def __init__(self, model: Source, tokenizer: str | os.PathLike[str] | None) -> None:
        self.settings = cache(self._settings)
        self._folders: list[str] = []
        self.model = model
        if isinstance(model, str | os.PathLike):
            place = _address(model)
            is_folder = (
                not place.endswith(".onnx") if hub.is_on_hub(place) else os.path.isdir(place)
            )
            self.model = place = _model_in(place) if is_folder else place
            if hub.is_on_hub(place):
                self.model = place = hub.download(place).address.to_uri()
            self._folders = [folder := posixpath.dirname(place)]
            # Repositories keep their exports in `onnx`, and all else above it.
            if posixpath.basename(folder) == "onnx":
                self._folders.append(posixpath.dirname(folder))
        self.tokenizer: Path | None
        if tokenizer is None:
            self.tokenizer = self.find("tokenizer.json")
            return
        place = _address(tokenizer)
        place = place if place.endswith(".json") else f"{place}/tokenizer.json"
        self._folders.insert(0, posixpath.dirname(place))
        if (found := _fetch(place)) is None:
            fix = "give a tokenizer.json, or the folder or the hf:// repository that has one."
            raise ModelError(f"there is no tokenizer at {place!r}.", fix)
        self.tokenizer = found

    def find(self, name: str) -> Path | None:
        return next(self._all(name), None)

    def _all(self, name: str) -> Iterator[Path]:
        return filter(None, (_fetch(f"{folder}/{name}") for folder in self._folders))

    def _settings(self, name: str) -> dict[str, Any]:
        return read_json(path) if (path := self.find(name)) else {}

    def first_step(self) -> str | None:
        """Optimum's decoder for the prompt, if the model is its twin that needs a past."""
        if not isinstance(self.model, str):
            return None
        folder, name = posixpath.split(self.model)
        twin = posixpath.join(folder, name.replace("decoder_with_past_model", "decoder_model"))
        return twin if twin != self.model and _fetch(twin) else None


def _address(place: str | os.PathLike[str]) -> str:
    return place.rstrip("/") if hub.is_on_hub(place) else Path(place).absolute().as_posix()


def _fetch(place: str) -> Path | None:
    if hub.is_on_hub(place):
        return hub.download_if_there(place)
    return Path(place) if os.path.isfile(place) else None


def _model_in(folder: str) -> str:
    names = [f"{inner}{name}.onnx" for inner in ("", "onnx/") for name in _MODEL_NAMES]
    if config := _fetch(f"{folder}/genai_config.json"):
        names.insert(0, lookup(read_json(config), "model.decoder.filename", str) or names[0])
    for name in names:
        if _fetch(f"{folder}/{name}"):
            return f"{folder}/{name}"
    problem = f"found no {names[0]} or other decoder in {folder!r}."
    raise ModelError(problem, "check the name, or give that of the .onnx file itself.")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}.", "download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise ModelError(f"{str(path)!r} is not JSON: {error}.", "download it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{str(path)!r} is not a JSON object.", "download it again.")
    return content


def lookup(settings: Any, key: str, kind: Any) -> Any:
    """The setting at a dotted path, or None if there is none."""
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    if settings is not None and not isinstance(settings, kind):
        problem = f"the model's setting {key!r} is {settings!r:.80}, which is of the wrong type."
        raise ModelError(problem, "correct the model's configuration files.")
    return settings
