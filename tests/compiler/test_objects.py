"""Kernels hold strings as bare addresses, so a stray or stale element would be a wild pointer."""

import numpy as np
import pytest
from guard_pages import guarded
from harness import assert_same, parse

import onnxjit

CONSTANTS = {
    "pads": np.array([1, 2, 0, 3]),
    "twice": np.array([2, 2]),
    "three": np.array(3),
    "corner": np.array([[0, 0]]),
    "word": np.array(["w"], object),
    "scales": np.float32([2, 1.5]),
}
GRAPHS = {
    "padding": "y = Pad(s, pads)",
    "transposed": "t = Transpose(s) u = Tile(t, twice) y = Concat<axis=1>(u, u)",
    "chosen": "same = Equal(s, word) y = Where(same, x, s)",
    "scattered": "p = Pad(s, pads) y = ScatterND(p, corner, word)",
    "resized": 'y = Resize(s, "", scales)',
    "cropped": "y = CenterCropPad(s, twice)",
    "split": 'y, counts = StringSplit<delimiter="1">(s)',
    "distinct": "y = Unique(s)",
    "nested loops": """last, y = Loop(three, "", s) <body = outer (i, c, a) => (c2, b, row) {
        b, rows = Loop(three, "", a) <body = inner (j, d, e) => (d2, f, g) {
            d2 = Identity(d) f = StringConcat(e, word) g = StringConcat(word, f)
        }>
        c2 = Identity(c) row = Transpose(rows)
    }>""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_only_live_strings_come_out(name):
    # Only the frame holds the strings of `s`.
    text = f"g (string[m, n] x) => (y) {{ s = StringConcat(x, x) {GRAPHS[name]} }}"
    model = parse(text, opset=20, **CONSTANTS)
    evaluator = onnxjit.load(model, optimize="none")
    with guarded():
        session = onnxjit.load(model, threads=2)
        for shape in [(3, 5), (0, 4), (1, 1), (33, 17), (2, 0)]:
            x = np.arange(np.prod(shape)).astype(str).astype(object).reshape(shape)
            assert_same(session(x), evaluator(x))
