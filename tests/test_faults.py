"""Small models, each of a kind that optimising engines get wrong.

A model's doc string says what the trap is. Expected values follow the specification, through NumPy.
"""

from pathlib import Path

import onnx
import pytest
from harness import LEVELS, assert_same

import onnxjit

CASES = sorted(Path(__file__).with_name("faults").iterdir())


def tensors(folder, kind):
    protos = map(onnx.load_tensor, folder.glob(f"{kind}_*.pb"))
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_data_sets_pass_in_order_on_one_session(case, level):
    session = onnxjit.load(case / "model.onnx", optimize=level)
    data_sets = sorted(case.glob("test_data_set_*"), key=lambda p: int(p.name.split("_")[-1]))
    assert data_sets
    for folder in data_sets:
        actual, expected = session.run(tensors(folder, "input")), tensors(folder, "output")
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            assert_same(actual[name], value)
