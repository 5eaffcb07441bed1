"""Each test here has a cache of its own."""

from unittest import mock

import pytest

from onnxjit.api import pipeline
from onnxjit.cache import model as stored
from onnxjit.loader import read
from onnxjit.ops.registry import OPERATORS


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
