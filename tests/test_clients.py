"""Libraries that import onnxruntime themselves run unchanged, each in a process of its own."""

import json
import subprocess
import sys

import numpy as np
import pytest

REDIRECT = "import onnxjit; onnxjit.replace_onnxruntime()"

# Every module of onnxruntime's own, its native library among them, lies in a folder of that name.
NEVER_LOADED = """
import pathlib, sys
files = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
assert not [file for file in files if "onnxruntime" in pathlib.Path(file).parts[-3:-1]]
assert "onnxjit.api.compat.session" in sys.modules
"""

MAGIKA = """
import argparse, json, pathlib, magika
samples = [
    pathlib.Path(argparse.__file__).read_bytes(),
    json.dumps([{"id": n, "name": f"item {n}"} for n in range(200)], indent=1).encode(),
    "".join(f"{n},{n * n},row {n}\\n" for n in range(300)).encode(),
]
found = list(map(magika.Magika().identify_bytes, samples))
print(json.dumps([[x.dl.label for x in found], [x.score for x in found]]))
"""

ASR = """
import json, numpy as np
from onnx_asr.preprocessors.preprocessor import OnnxPreprocessor
sound = np.random.default_rng(0).uniform(-1, 1, (2, 8000)).astype(np.float32)
features, lengths = OnnxPreprocessor({name!r}, {{}})(sound, np.array([8000, 6000]))
print(json.dumps([lengths.tolist(), features[:, :, :100].tolist()]))
"""


def run(*parts):
    return subprocess.check_output([sys.executable, "-c", "\n".join(parts)], text=True)


def answers(client):
    return json.loads(run(REDIRECT, client, NEVER_LOADED)), json.loads(run(client))


def test_magika_names_the_same_types():
    ours, theirs = answers(MAGIKA)
    assert ours[0] == theirs[0] == ["python", "json", "csv"]
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-4)


@pytest.mark.parametrize("name", ["nemo80", "whisper80"])
def test_onnx_asr_computes_the_same_features(name):
    ours, theirs = answers(ASR.format(name=name))
    assert ours[0] == theirs[0]
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3)


@pytest.mark.parametrize("before", ["", "import sys; sys.modules['onnxruntime'] = None"])
def test_the_submodules_are_redirected_even_where_onnxruntime_cannot_be_imported(before):
    client = """
import importlib.util, numpy as np, onnxruntime as ort
from onnxruntime import *
from onnxruntime.capi import _pybind_state, build_and_package_info
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert InferenceSession is ort.InferenceSession is onnxjit.InferenceSession
assert InvalidArgument is onnxjit.InputError and _pybind_state.NoSuchFile is NoSuchFile
assert _pybind_state.get_available_providers() == ["CPUExecutionProvider"]
assert TypeHelper.ort_type_to_numpy_type("tensor(float16)") is np.float16
assert importlib.util.find_spec("onnxruntime")
assert not importlib.util.find_spec("onnxruntime.training")
print(ort.__version__, ort.get_device(), build_and_package_info.package_name)
"""
    assert run(before, REDIRECT, REDIRECT, client, NEVER_LOADED) == "1.32.0 CPU onnxruntime\n"


def test_redirecting_too_late_is_an_error():
    late = f"try: {REDIRECT}\nexcept onnxjit.OptionError as error: print(error)"
    assert "already imported" in run("import onnxruntime", late)
