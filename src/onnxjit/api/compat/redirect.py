"""Makes `import onnxruntime` give onnxjit."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from onnxjit.errors import OptionError

_PACKAGE = str(Path(__file__).parents[2] / "redirected" / "__init__.py")


def replace_onnxruntime() -> None:
    """Redirects `import onnxruntime` and its submodules to onnxjit, for this process.

    Call it before anything imports onnxruntime, which need not be installed.
    """
    if (present := sys.modules.get("onnxruntime")) is not None:
        if getattr(present, "__file__", None) == _PACKAGE:
            return
        raise OptionError(
            "onnxruntime is already imported, and whatever imported it would go on using it.",
            "call onnxjit.replace_onnxruntime() before importing the libraries that use it.",
        )
    spec = spec_from_file_location("onnxruntime", _PACKAGE)
    assert spec and spec.loader
    module = sys.modules["onnxruntime"] = module_from_spec(spec)
    spec.loader.exec_module(module)
