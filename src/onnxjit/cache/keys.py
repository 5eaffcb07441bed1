"""What, besides a model and its options, decides the code that the compiler makes."""

import os
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from io import FileIO
from pathlib import Path

import llvmlite
import numpy as np

from onnxjit.cache.codec import encode
from onnxjit.cache.hashing import digest
from onnxjit.loader.interface import Interface

_PACKAGE = Path(__file__).parent.parent


def _sources() -> Iterator[bytes]:
    # pathlib would take longer than reading and hashing them all.
    for folder, _, names in sorted(os.walk(_PACKAGE)):
        for name in sorted(names):
            # An editor's lock file is a link to nowhere.
            if name.endswith(".py") and os.path.isfile(path := os.path.join(folder, name)):
                with FileIO(path) as file:
                    yield from (os.fsencode(name), b"\0", file.readall(), b"\0")


def _release(package: str) -> list[str]:
    """From the name of its metadata folder, since importing it takes longer than a load."""
    spec = find_spec(package)
    assert spec and spec.origin, f"{package} is a dependency"
    return sorted(x.name for x in Path(spec.origin).parent.parent.glob(f"{package}[-_]*-info"))


def _toolchain() -> str:
    versions = llvmlite.__version__, np.__version__, _release("onnx"), _release("ml_dtypes")
    return digest([encode((sys.version, EXTENSION_SUFFIXES, versions)), *_sources()])


TOOLCHAIN = _toolchain()


def toolchain_is_unchanged() -> bool:
    """The compiler is imported late, so after an upgrade it may not be the one that keys name."""
    return _toolchain() == TOOLCHAIN


def key(*parts: object) -> str:
    return digest([encode((TOOLCHAIN, *parts))])


def uses_custom_operators(interface: Interface) -> bool:
    """A user's function may read anything at all, so no key could cover it."""
    if "onnxjit.ops" not in sys.modules:
        return False
    from onnxjit.ops import customised

    custom = customised()
    # The bodies that ONNX gives for some operators may use any other of the default domain.
    in_bodies = interface.expands and any(domain == "" for domain, _ in custom)
    return in_bodies or not custom.isdisjoint(interface.operators)
