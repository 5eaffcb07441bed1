"""The docs say what the product does.

Each check has a process of its own, where the operators that other tests register do not show.
"""

import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from harness import parse

ROOT = Path(__file__).parent.parent


def test_the_operator_reference_is_current():
    page = subprocess.check_output([sys.executable, ROOT / "tools/operators_doc.py"], text=True)
    committed = (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    assert page == committed, "run: python tools/operators_doc.py > docs/operators.md"


@pytest.mark.parametrize("name", ["api.md", "onnxruntime.md"])
def test_the_examples_print_what_the_page_shows(name):
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    code, shown = (
        "".join(re.findall(rf"^```{language}\n(.*?)^```", page, re.M | re.S))
        for language in ("python", "text")
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == shown != ""


def test_the_quick_start_runs(tmp_path):
    page = (ROOT / "README.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    script = f"x = [1.0, -2.0]\n{code}\nprint(outputs[0].tolist())"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path)
    assert printed == "[-1.0, 2.0]\n"
