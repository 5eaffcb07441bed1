"""The meaning of every operator. Importing this package registers them all."""

import importlib
import pkgutil

from onnxjit.ops.registry import OPERATORS

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

_BUILT_IN = dict(OPERATORS)


def customised() -> set[tuple[str, str]]:
    """The domain and name of each operator that has been added or replaced from outside."""
    return {name for name, versions in list(OPERATORS.items()) if versions != _BUILT_IN.get(name)}
