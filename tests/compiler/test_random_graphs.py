"""A slice of the random graphs. Run `random_graphs.py` itself for more."""

import pytest
import random_graphs


@pytest.mark.parametrize("seed", range(80))
def test_every_level_agrees_on_a_random_graph(seed):
    random_graphs.check(seed)
