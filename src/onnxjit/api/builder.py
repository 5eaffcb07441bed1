"""Takes a variant from the cache, or else compiles and stores it.

The loader and the compiler are imported only when they are needed: that alone takes longer than
loading a model from the cache.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from onnxjit.api.runner import Options, Runner
from onnxjit.cache import variants
from onnxjit.cache.folder import open_folder
from onnxjit.cache.keys import key
from onnxjit.cache.model import StoredModel
from onnxjit.errors import ModelWarning
from onnxjit.ir.graph import Graph
from onnxjit.ir.primitives import Host, subgraphs
from onnxjit.loader.files import Source
from onnxjit.loader.interface import Forms, NeedsFeeds, Variant
from onnxjit.native.target import host_target
from onnxjit.runtime.executable import Executable


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many objects that live until it ends, and sweeping them is wasted time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()  # First, as Ctrl-C may come during the collection.
            # Graphs have cycles, and hold the model's arrays. They are all still young.
            gc.collect(0)


class Builder:
    def __init__(self, source: Source, options: Options) -> None:
        folder = None if options["optimize"] == "none" else open_folder()
        with _collector_paused():
            self._model = StoredModel(source, folder, options["threads"])
        self._options = options
        self._warned: set[str] = set()
        self.interface = self._model.interface

    def build(self, variant: Variant) -> tuple[Runner, Forms]:
        """Raises `NeedsFeeds` if the variant leaves too much to run time."""
        with _collector_paused():
            return self._build(variant)

    def _build(self, variant: Variant) -> tuple[Runner, Forms]:
        if (folder := self._model.folder) is None:
            graph, forms = self._trace(variant)
            return self._compile(graph, variant), forms
        name = key(self._model.key(), variant, self._options, host_target())
        found = variants.fetch(
            folder,
            name,
            self._options["threads"],
            self._warn,
            lambda: list(_closures(self._trace(variant)[0])),
        )
        if isinstance(found, NeedsFeeds):
            raise found
        if found:
            self._model.release()
            return Executable(found[0]), found[1]
        try:
            graph, forms = self._trace(variant)
        except NeedsFeeds as needs:
            variants.store(folder, name, needs, frozenset(self._warned))
            raise
        closures = list(_closures(graph))
        runner = self._compile(graph, variant)
        assert isinstance(runner, Executable)
        variants.store(folder, name, (runner.image, forms), frozenset(self._warned), closures)
        return runner, forms

    def _trace(self, variant: Variant) -> tuple[Graph, Forms]:
        from onnxjit.loader.variant import trace_variant

        traced = trace_variant(
            self._model.parsed(), variant, self._warned, self._options["threads"]
        )
        self._model.release()
        return traced.graph, traced.forms

    def _compile(self, graph: Graph, variant: Variant) -> Runner:
        from onnxjit.api import pipeline

        return pipeline.build(graph, variant.refuted, **self._options)

    def _warn(self, texts: frozenset[str]) -> None:
        for text in sorted(texts - self._warned):
            self._warned.add(text)
            warnings.warn(text, ModelWarning, stacklevel=2)


def _closures(graph: Graph) -> Iterator[Callable[..., Any]]:
    for node in graph.nodes:
        if isinstance(node.primitive, Host):
            yield node.primitive.function
        for subgraph in subgraphs(node.primitive):
            yield from _closures(subgraph)
