"""Each family of schedules, compiled once and run at sizes around its tiles and blocks."""

import itertools

import numpy as np
import pytest
from harness import assert_same, check, normal, one_node, oracle, parse
from inspection import softmax, whole

import onnxjit
from onnxjit.api import pipeline
from onnxjit.ir import trace
from onnxjit.ir.indexing import descend

ROWS = (0, 1, 2, 5, 6, 7, 8, 9, 13, 191, 193, 400)
LENGTHS = (0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 2047, 2049, 17_000)


def on_any_threads(model):
    """A function that runs the model on one thread and on three, and holds both to `expected`."""
    sessions = [onnxjit.load(model, threads=threads) for threads in (1, 3)]

    def check(*inputs, expected=None, tolerance=0):
        feeds = {info.name: x for info, x in zip(sessions[0].inputs, inputs, strict=True)}
        expected = oracle(model, feeds) if expected is None else expected
        for session in sessions:
            assert_same(session.run_in_order(feeds, None), expected, tolerance, tolerance)

    return check


def product(a, b, dtype=None):
    return [(a.astype(float) @ b.astype(float)).astype(dtype or a.dtype)]


@pytest.mark.parametrize(
    ("depth", "columns"), [(0, 8), (1, 4), (3, 3), (5, 17), (64, 65), (577, 49), (1300, 300)]
)
def test_products_with_constant_weights(depth, columns):
    w = whole(depth, columns)
    check = on_any_threads(parse(f"g (float[n, {depth}] x) => (y) {{ y = MatMul(x, w) }}", w=w))
    for rows in ROWS:
        check(x := whole(rows, depth), expected=product(x, w))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int64, np.int32])
def test_products_where_every_size_is_symbolic(dtype):
    empty = np.empty((1, 1, 1), dtype)
    check = on_any_threads(one_node("MatMul", {"a": empty, "b": empty})[0])
    small = itertools.product([1, 3], (0, 1, 7, 13), (0, 1, 3, 4, 17), (0, 1, 15, 33, 65))
    large = [(1, 200, 600, 270), (2, 7, 1200, 520), (30, 9, 40, 70), (0, 3, 3, 3)]
    for batch, rows, depth, columns in [*small, *large]:
        a, b = (
            whole(batch, rows, depth, dtype=dtype),
            whole(batch, depth, columns, dtype=dtype, seed=1),
        )
        check(a, b, expected=product(a, b))


def test_products_of_transposed_operands_with_an_epilogue():
    check = on_any_threads(
        parse("""g (float[k, m] a, float[n, k] b, float[m, 1] c) => (y) {
            y = Gemm<transA = 1, transB = 1, alpha = 2.0>(a, b, c)
        }""")
    )
    for rows, depth, columns in [(1, 1, 1), (7, 0, 5), (13, 19, 67), (200, 700, 90)]:
        a, b, c = whole(depth, rows), whole(columns, depth), whole(rows, 1)
        check(a, b, c, expected=[2 * a.T @ b.T + c])


def test_a_left_operand_that_is_all_padding():
    text = "g (float[n, 0] x) => (y) { p = Pad(x, pads, two) y = MatMul(p, w) }"
    w = whole(10, 5)
    check = on_any_threads(parse(text, pads=[0, 0, 0, 10], two=np.float32(2), w=w))
    check(whole(3, 0), expected=product(np.full((3, 10), 2, np.float32), w))


def test_int64_products_are_exact_beyond_float64():
    a, b = whole(7, 9, dtype=np.int64) * (2**40 + 1), whole(9, 20, dtype=np.int64) * (2**15 + 1)
    model, _ = one_node("MatMul", {"a": a, "b": b}, constant="b")
    on_any_threads(model)(a, expected=[a @ b])


def extreme_bytes(dtype, *shape):
    """The first rows and columns are at the ends of the range, so pairs of products overflow."""
    limits = np.iinfo(dtype)
    x = np.random.default_rng(shape).choice([limits.min, limits.max, 1], shape).astype(dtype)
    x[:1], x[:, :1], x[1:2], x[:, 1:2] = limits.max, limits.max, limits.min, limits.min
    return x


@pytest.mark.parametrize("constant", [(), ("b",)], ids=["fed", "constant"])
@pytest.mark.parametrize(("left", "right"), list(itertools.product([np.uint8, np.int8], repeat=2)))
def test_products_of_extreme_bytes_never_saturate(left, right, constant):
    a, b = extreme_bytes(left, 1, 2405), extreme_bytes(right, 2405, 37)
    check = on_any_threads(one_node("MatMulInteger", {"a": a, "b": b}, constant=constant)[0])
    for rows, depth in [
        (1, 2405),
        (20, 2405),
        *[(7, n) for n in (0, 1, 2, 3, 4, 5, 64)] * (not constant),
    ]:
        a = extreme_bytes(left, rows, depth)
        check(a, *[b[:depth]] * (not constant), expected=product(a, b[:depth], np.int32))


@pytest.mark.parametrize(
    ("channels", "kernel", "attributes"),
    [
        (3, (20, 3, 7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
        (16, (33, 16, 3, 3), {"pads": [1, 0, 2, 1], "dilations": [1, 2]}),
        (200, (70, 200, 3, 3), {"pads": [1, 1, 1, 1]}),
        (700, (17, 700, 1, 1), {"strides": [2, 1]}),
        (24, (40, 12, 2, 3), {"group": 2, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        (19, (19, 1, 5, 5), {"group": 19, "pads": [2, 2, 2, 2]}),
        (8, (2, 8, 3, 3), {"pads": [1, 1, 1, 1]}),
    ],
    ids=["stem", "dilated", "deep", "pointwise", "grouped", "depthwise", "two filters"],
)
def test_convolutions(channels, kernel, attributes):
    inputs = {"x": whole(1, channels, 1, 1), "w": whole(*kernel), "b": whole(kernel[0])}
    check = on_any_threads(one_node("Conv", inputs, constant=("w", "b"), **attributes)[0])
    for batch, height, width in [(1, 1, 4), (0, 5, 5), (3, 6, 7), (1, 15, 33)]:
        # Winograd's transforms round, even on whole numbers. A wrong term is off by 1 or more.
        check(whole(batch, channels, height, width), tolerance=1e-3)


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_a_special_value_reaches_only_the_windows_that_hold_it(special):
    x, w = whole(1, 32, 14, 14), np.abs(whole(32, 32, 3, 3)) + 1
    check = on_any_threads(parse("g (float[n, 32, h, w] x) => (y) { y = Conv(x, k) }", k=w))
    marked = x.copy()
    marked[0, 5, 6, 7] = special
    for image in (x, marked, x):
        check(image, tolerance=1e-2)


def test_a_convolution_of_bytes_pads_with_its_zero_point():
    inputs = {
        "x": whole(1, 13, 1, 1, dtype=np.uint8),
        "w": extreme_bytes(np.int8, 20, 13, 3, 3) // 2,
        "zero": np.uint8(200),
    }
    model, _ = one_node("ConvInteger", inputs, constant=("w", "zero"), pads=[1, 1, 1, 1])
    check = on_any_threads(model)
    for side in (1, 5, 18):
        check(extreme_bytes(np.uint8, 2, 13, side, side))


@pytest.mark.parametrize("depth", [64, "d"])
def test_attention(depth):
    check = on_any_threads(
        parse(f"""g (float[h, n, {depth}] q, float[h, {depth}, m] k,
                     float[h, m, e] v, float[n, m] mask) => (y) {{
            r = MatMul(q, k) s = Add(r, mask) p = Softmax(s) y = MatMul(p, v)
        }}""")
    )
    sizes = [(2, n, m, 17) for n in (0, 1, 23, 24, 25, 49) for m in (0, 1, 15, 65)]
    for heads, rows, keys, width in [*sizes, (1, 100, 700, 64), (4, 60, 300, 300), (0, 3, 3, 3)]:
        for inner in [64] if depth == 64 else [0, 5, 600]:
            q, k, v = (
                normal(heads, rows, inner) / 8,
                normal(heads, inner, keys),
                normal(heads, keys, width),
            )
            mask = np.triu(np.full((rows, keys), -np.inf, np.float32), 3)
            expected = product(softmax(q @ k + mask), v, np.float32)
            check(q, k, v, mask, expected=expected, tolerance=1e-4)


def test_rows_and_reductions():
    check = on_any_threads(
        parse(
            """g (float[n, m] x) => (weights, across, down, peak, all) {
                weights = Softmax(x) across = ReduceSum(x, one) down = ReduceSum(x, zero)
                peak = ReduceMax(x, one) all = ReduceSum(x)
            }""",
            zero=[0],
            one=[1],
        )
    )
    for rows, length in itertools.product([0, 1, 19], LENGTHS):
        x = whole(rows, length) - 4
        sums = [x.sum(axes, keepdims=True) for axes in (1, 0, None)]
        peak = x.max(1, keepdims=True, initial=-np.inf)
        check(x, expected=[softmax(x).astype(x.dtype), *sums[:2], peak, sums[2]], tolerance=1e-6)


@pytest.mark.parametrize(
    ("declared", "body"),
    [
        ("float[n, 0] x", "t = Transpose(x) y = MatMul(x, t)"),
        (
            "float[n, m] x",
            "f = Slice(x, zero, one, one) e = Expand(f, s) t = Transpose(e) y = MatMul(e, t)",
        ),
    ],
    ids=["fixed", "broadcast"],
)
def test_a_sum_over_nothing_reads_no_memory(declared, body):
    text = f"g ({declared.replace(' x', ' z')}) => (y) {{ x = Exp(z) s = Shape(x) {body} }}"
    check = on_any_threads(parse(text, zero=[0], one=[1]))
    check(whole(20, 0), expected=[np.zeros((20, 20), np.float32)])


@pytest.mark.parametrize("largest", [0, 1])
def test_sorting_is_stable_and_puts_nan_last(largest):
    text = f"g (float[n, m] x, int64[1] k) => (y, i) {{ y, i = TopK<largest = {largest}>(x, k) }}"
    check = on_any_threads(parse(text))
    for rows, length in itertools.product([0, 1, 40], [1, 2, 3, 16, 17, 700]):
        x = np.where(whole(rows, length) == 3, np.float32(np.nan), whole(rows, length))
        order = np.argsort(np.nan_to_num(x, nan=9) * (-1 if largest else 1), stable=True)
        for count in {0, 1, length // 2, length}:
            first = order[:, :count]
            check(x, np.array([count]), expected=[np.take_along_axis(x, first, 1), first])


def test_scans():
    text = "g (float[n, m] x) => (a, b) { a = CumSum(x, zero) b = CumSum<reverse = 1>(x, one) }"
    check = on_any_threads(parse(text, zero=np.array(0), one=np.array(1)))
    for rows, length in itertools.product([0, 1, 19], LENGTHS):
        x = whole(rows, length)
        check(x, expected=[x.cumsum(0), x[:, ::-1].cumsum(1)[:, ::-1]])


@pytest.mark.parametrize(("reduction", "join"), [("add", np.add), ("max", np.maximum)])
def test_scatters_whose_indices_repeat(reduction, join):
    check = on_any_threads(
        parse(f"""g (float[n, m] x, int64[k, 1] i, int64[k, m] j, float[k, m] u) => (a, b) {{
            a = ScatterND<reduction = "{reduction}">(x, i, u)
            b = ScatterElements<reduction = "{reduction}">(x, j, u)
        }}""")
    )
    for count, length in itertools.product([0, 1, 30], LENGTHS[:-1]):
        x, updates = whole(4, length), whole(count, length, seed=1)
        rows, cells = (whole(count, width, dtype=np.int64) for width in (1, length))
        a, b = x.copy(), x.copy()
        join.at(a, rows[:, 0], updates)
        join.at(b, (cells, np.arange(length)), updates)
        check(x, rows, cells, updates, expected=[a, b])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("trees", [1, 8, 9, 30])
def test_trees_of_uneven_depth(trees, threads):
    random = np.random.default_rng(trees)
    children, depths = list(range(trees)), [0] * trees
    for node, depth in enumerate(depths):
        if depth < 7 and random.random() < 0.7:
            children[node] = len(children)
            children += [len(children), len(children) + 1]
            depths += [depth + 1] * 2
    is_leaf = np.arange(len(children)) == children
    columns, thresholds = (
        random.integers(0, 5, len(children)),
        np.where(is_leaf, np.inf, whole(len(children))),
    )
    with trace.tracing(trace.Trace()) as graph:
        x = trace.parameter("x", np.dtype(np.float32), (trace.new_symbol(), 5))
        graph.results = [descend(x, np.arange(trees), columns, thresholds, np.array(children))]
    runner = pipeline.build(graph, frozenset(), "all", threads)

    def leaf(row, node):
        return (
            node
            if is_leaf[node]
            else leaf(row, children[node] + (row[columns[node]] > thresholds[node]))
        )

    for rows in (0, 1, 127, 129, 300):
        x = whole(rows, 5)
        assert runner.run({"x": x})[0].tolist() == [
            [leaf(row, n) for n in range(trees)] for row in x
        ]


def test_a_very_long_sum_does_not_drift():
    x = np.full(30_000_000, 0.1, np.float32)
    model, feeds = one_node("ReduceSum", {"x": x}, keepdims=0)
    check(model, feeds, expected=[np.float32(x.sum(dtype=np.float64))], levels=["all"])


def test_the_parts_of_a_long_concat_share_their_code():
    parts = {f"x{i}": normal(2, 3, seed=i) for i in range(200)}
    inputs = ", ".join(f"float[n,3] {name}" for name in parts)
    model = parse(f"g ({inputs}) => (float[] y) {{ y = Concat<axis=1>({', '.join(parts)}) }}")
    session = onnxjit.load(model)
    assert_same(session.run(parts)["y"], np.concatenate(list(parts.values()), 1))
    assert len({use.kernel for use in session.profile(parts, runs=1).kernels}) == 1


@pytest.mark.parametrize(("op", "expected"), [("ReduceMax", np.any), ("ReduceMin", np.all)])
def test_booleans_fold_along_a_short_middle_axis(op, expected):
    text = f"g (bool[n, h, 3, w] x) => (y) {{ y = {op}<keepdims = 0>(x, axes) }}"
    check = on_any_threads(parse(text, opset=20, axes=[2]))
    for height, width in itertools.product((1, 8, 21), (1, 8, 19)):
        check(x := normal(2, height, 3, width) > 0, expected=[expected(x, 2)])


def test_halves_equal_themselves_after_a_gather_or_a_sort():
    model = parse(
        """g (float16[n, 50] x) => (is_best, is_top) {
            s = Mul(x, scale)
            place = ArgMax<axis = 1>(s)
            best = GatherElements<axis = 1>(s, place)
            is_best = Equal(s, best)
            top, places = TopK(s, five)
            least = ReduceMin(top, last)
            is_top = GreaterOrEqual(s, least)
        }""",
        scale=np.float16(1.37),
        five=[5],
        last=[1],
    )
    x = normal(20, 50, dtype=np.float16)
    s = x * np.float16(1.37)
    on_any_threads(model)(x, expected=[s == s.max(1, keepdims=True), s >= np.sort(s)[:, [-5]]])


@pytest.mark.parametrize(
    ("operator", "weights", "attributes"),
    [
        ("MaxPool", {}, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ("AveragePool", {}, {"kernel_shape": [1, 20], "pads": [0, 19, 0, 3], "strides": [1, 3]}),
        ("Conv", {"w": whole(1, 2, 2, 3)}, {"pads": [1, 9, 0, 17], "dilations": [1, 9]}),
        ("Pad", {"pads": [0, 0, 1, 9, 0, 0, 0, 2]}, {"mode": "edge"}),
        ("Pad", {"pads": [0, 0, 0, 3, 0, 0, 1, 11]}, {"mode": "reflect"}),
    ],
)
def test_lines_whose_interior_needs_no_padding(operator, weights, attributes):
    inputs = {"x": whole(1, 2, 3, 30), **weights}
    check = on_any_threads(one_node(operator, inputs, constant=weights, **attributes)[0])
    for width in (*range(12, 70), 2047, 2050, 4200):
        check(whole(1, 2, 3, width), tolerance=1e-6)


@pytest.mark.parametrize(
    "node",
    [
        "Conv<group = 19, pads = [2, 2, 2, 2]>(t, square)",
        "Conv<group = 19, pads = [0, 7, 1, 0], strides = [1, 2], dilations = [1, 3]>(t, square)",
        "MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(t)",
        "AveragePool<kernel_shape = [2, 3]>(t)",
    ],
)
def test_windows_over_images_with_their_channels_last(node):
    text = f"""g (float[n, h, w, 19] x) => (y) {{
        t = Transpose<perm = [0, 3, 1, 2]>(x) u = {node} y = Transpose<perm = [0, 2, 3, 1]>(u)
    }}"""
    check = on_any_threads(parse(text, square=whole(19, 1, 5, 5)))
    for batch, height, width in [(0, 5, 6), (2, 4, 6), (1, 5, 8), (3, 7, 17), (1, 9, 700)]:
        check(whole(batch, height, width, 19), tolerance=1e-6)


def test_a_short_fold_over_the_same_pixels_with_and_without_padding():
    text = """g (float[5, 12, 16] x) => (y) {
        cut = Slice(x, zero, nine, one) p = Pad(cut, pads) m = Mul(p, x) y = ReduceSum(m, zero)
    }"""
    model = parse(text, zero=[0], one=[1], nine=[9], pads=[0, 0, 0, 0, 3, 0])
    on_any_threads(model)(whole(5, 12, 16))


def test_a_short_fold_keeps_the_sign_of_padding_with_zero():
    text = """g (float16[2, 12, 16] x) => (y) {
        p = Pad(x, pads, fill) c = Cast<to = 1>(p) r = Reciprocal(c) y = ReduceSum(r, zero)
    }"""
    model = parse(text, zero=[0], pads=[1, 1, 0, 0, 0, 0], fill=np.float16(-0.0))
    expected = np.full((1, 13, 16), -np.inf, np.float32)
    on_any_threads(model)(np.ones((2, 12, 16), np.float16), expected=[expected])


def test_a_few_lines_that_are_long_enough_to_cut():
    text = "g (float[n, 2, 3000] x) => (y) { y = Transpose<perm = [1, 0, 2]>(x) }"
    on_any_threads(parse(text))(whole(3, 2, 3000))
    on_any_threads(parse(text.replace("n,", "3,")))(whole(3, 2, 3000))


@pytest.mark.parametrize("skipped", [0, 1, 3])
def test_rows_that_reshapes_shift(skipped):
    """With one row skipped, this is attention's relative shift. Otherwise rows wrap midway."""
    check = on_any_threads(
        parse(
            """g (float[n, m] x) => (y) {
                p = Pad(x, pads) rows = Shape<end = 1>(x) tall = Concat<axis = 0>(rest, rows)
                t = Reshape(p, tall) cut = Slice(t, start, end) wide = Concat<axis = 0>(rows, rest)
                r = Reshape(cut, wide) y = Slice(r, zero, rows, one)
            }""",
            pads=[0, 1, 0, 0],
            rest=[-1],
            start=[skipped],
            end=[2**62],
            zero=[0],
            one=[1],
        )
    )
    for rows, columns in [(3, 5), (20, 39), (41, 81), (41, 50), (70, 9)]:
        check(normal(rows, columns))
