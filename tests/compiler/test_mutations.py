"""A slice of the damaged models. `long_runs.py` checks more, and of every operator."""

import mutations
import pytest
from guard_pages import literal_llvm
from test_runtime import POSIX

pytestmark = POSIX


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_a_damaged_model_runs_or_is_refused(first):
    with literal_llvm():
        verdicts = [mutations.check(seed) for seed in range(first, first + 10)]
    assert all(text is None or "\nTo fix: " in text for text in verdicts)
