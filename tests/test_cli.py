"""The `onnxjit` command, and what importing the package costs."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from harness import check, oracle
from typer.testing import CliRunner

import onnxjit
from onnxjit import demo
from onnxjit.cli import app


@pytest.fixture
def samples():
    with np.load(demo.SAMPLES) as stored:
        return {"images": stored["images"].astype(np.float32)}, stored["labels"]


def test_the_demo_model_agrees_with_onnxruntime(samples):
    check(onnx.load(demo.MODEL), samples[0])


def test_the_demo_prints_its_answers_and_its_time(samples):
    feeds, labels = samples
    answers = oracle(onnx.load(demo.MODEL), feeds)[0].argmax(axis=1)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 0
    assert re.findall(r"(\d) \(\d+%\)", result.output) == [str(n) for n in answers[:6]]
    assert f"{(answers == labels).sum()} of {len(labels)} held-out" in result.output
    assert (answers == labels).mean() > 0.95
    assert re.search(r"One image takes [\d.]+ microseconds", result.output)


def test_an_error_is_a_message_and_a_failing_status():
    result = CliRunner().invoke(app, ["demo"], env={"ONNXJIT_ISA": "z80"})
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: ONNXJIT_ISA is 'z80'.\nTo fix: .*\n", result.stderr)


def test_the_version_is_printed():
    assert CliRunner().invoke(app, ["--version"]).output == f"onnxjit {onnxjit.__version__}\n"


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from onnxjit.cli import app; app(['--help'], standalone_mode=False);"
        "print({'llvmlite', 'numpy', 'onnx'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "demo" in output
    assert output.endswith("set()\n")


def test_every_public_name_resolves_and_no_other():
    assert all(getattr(onnxjit, name) for name in onnxjit.__all__)
    assert set(onnxjit.__all__) <= set(dir(onnxjit))
    assert not hasattr(onnxjit, "lod")
