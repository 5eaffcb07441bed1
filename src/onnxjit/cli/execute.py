"""`onnxjit exec`."""

import runpy
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

import onnxjit


def execute(
    script: Annotated[Path, Argument(exists=True, dir_okay=False, help="A Python file.")],
    arguments: Annotated[list[str] | None, Argument(help="Passed on to the script.")] = None,
) -> None:
    """Run a Python script, with onnxjit in the place of onnxruntime."""
    onnxjit.replace_onnxruntime()
    sys.argv = [str(script), *(arguments or ())]
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(str(script), run_name="__main__")
