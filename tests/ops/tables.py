"""A table row is one node with its inputs. These make rows, and run them."""

from dataclasses import dataclass

import numpy as np
import pytest
from harness import check, one_node

import onnxjit


class Fixed:
    """Marks an input as an initializer."""

    def __init__(self, value, dtype=None):
        self.value = np.asarray(value, dtype)


@dataclass
class Case:
    op_type: str
    inputs: tuple
    options: dict

    def build(self):
        named = {f"x{i}": x for i, x in enumerate(self.inputs)}
        fixed = {name: x.value for name, x in named.items() if isinstance(x, Fixed)}
        return one_node(self.op_type, named | fixed, constant=list(fixed), **self.options)

    def check(self, *then, expected=None, **tolerances):
        """Checks the row, and then on the same session each list of new leading feeds."""
        model, feeds = self.build()
        later = [feeds | dict(zip(feeds, map(np.asarray, arrays))) for arrays in then]
        check(model, feeds, *later, expected=expected, **tolerances)

    def refused(self, error, message):
        model, feeds = self.build()
        for level in ("none", "all"):
            with pytest.raises(error, match=message):
                onnxjit.load(model, optimize=level).run(feeds)


def node(op_type, *inputs, **options):
    return Case(op_type, inputs, options)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


def table(names, rows):
    """Runs a test on each row of a dict, whose keys say what the rows show."""
    return pytest.mark.parametrize(names, rows.values(), ids=list(rows))
