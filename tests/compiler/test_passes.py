"""Each rewrite of the tensor graph: where it fires, and near misses where it must not."""

import numpy as np
import pytest
from harness import assert_same, check, normal, one_node, parse
from inspection import checked, levels, whole

import onnxjit
from onnxjit.errors import RunError
from onnxjit.ir.primitives import Contract, Gather, Map
from onnxjit.kernels.program import products
from onnxjit.kernels.scalar import Packed

X = normal(5, 16)
VECTORS = "g (float[n, 16] x) => (float[] y)"


def test_constant_subgraphs_are_folded():
    model = parse(
        f"{VECTORS} {{ a = Exp(w) b = MatMul(a, v) y = Add(x, b) }}",
        w=normal(1, 90),
        v=normal(90, 16),
    )
    assert checked(model, x=X).steps == {"add": 1}


def test_an_initializer_that_a_feed_overrides_is_not_folded():
    model = parse(
        "g (float[n, 16] x, float[16] w) => (float[] y) { a = Exp(w) y = Add(x, a) }", w=X[0]
    )
    check(model, {"x": X}, {"x": X, "w": X[1]}, {"x": X})


def test_folding_never_inflates_a_constant():
    model = parse(
        "g (float[2000, 2000] x) => (float[] y) { outer = Add(a, b) y = Mul(x, outer) }",
        a=normal(2000, 1),
        b=normal(1, 2000),
    )
    assert checked(model, x=whole(2000, 2000)).weight_bytes < 100_000


def test_a_large_constant_is_folded_once_it_shrinks_again():
    model = parse(
        "g (float[2000] x) => (y) { outer = Add(a, b) m = ReduceMax(outer, axes) y = Mul(x, m) }",
        a=normal(2000, 1),
        b=normal(1, 2000),
        axes=[0],
    )
    assert "Reduce" not in checked(model, x=normal(2000)).steps


def test_common_subexpressions_are_computed_once():
    model = parse(
        f"{VECTORS} {{ a = Add(x, p) b = Add(x, q) c = Exp(a) d = Exp(b) y = Mul(c, d) }}",
        p=np.float32(1),
        q=np.float32(1),
    )
    assert checked(model, x=X).steps == {"add": 1, "exp": 1, "mul": 1}


def test_zeros_of_different_sign_are_not_merged():
    model = parse(
        f"{VECTORS} {{ a = Div(x, p) b = Div(x, q) y = Sub(a, b) }}",
        p=np.float32(0),
        q=np.float32(-0.0),
    )
    assert checked(model, x=X).steps["div"] == 2


def test_a_value_made_in_a_branch_is_not_reused_outside_it():
    model = parse("""g (float[n, 16] x, bool c) => (float[] y) {
        a = If(c) <then_branch = t () => (float[] r) { r = Exp(x) },
                   else_branch = e () => (float[] s) { s = Neg(x) }>
        b = Exp(x)
        y = Add(a, b)
    }""")
    check(model, *({"x": X, "c": np.array(c)} for c in (False, True)))


def test_dead_nodes_are_dropped():
    assert checked(parse(f"{VECTORS} {{ unused = Exp(x) y = Neg(x) }}"), x=X).steps == {"neg": 1}


def test_the_check_of_a_live_index_survives_the_rewrites():
    session = onnxjit.load(parse("g (int64[n] i) => (float[] y) { y = Gather(w, i) }", w=X))
    with pytest.raises(RunError, match="index 5"):
        session(np.array([5]))


@pytest.mark.parametrize(("first", "then"), [("Neg(x)", "Erf"), ("MatMul(x, w)", "Tanh")])
@pytest.mark.parametrize(
    ("divisor", "optimize", "divisions"),
    [(1.41, "all", 0), (1.41, "basic", 1), (0, "all", 1), (1e-40, "all", 1), (3e38, "all", 1)],
)
def test_only_ordinary_divisors_become_factors(first, then, divisor, optimize, divisions):
    model = parse(
        f"{VECTORS} {{ a = {first} d = Div(a, c) y = {then}(d) }}",
        c=np.float32(divisor),
        w=normal(16, 16),
    )
    assert checked(model, optimize=optimize, x=X).steps["div"] == divisions


@pytest.mark.parametrize(
    "body",
    ["y = Div(x, c)", "d = Div(c, x) y = Erf(d)", "a = Relu(x) d = Div(a, c) y = Floor(d)"],
)
def test_other_quotients_stay_correctly_rounded(body):
    assert checked(parse(f"{VECTORS} {{ {body} }}", c=np.float32(3)), x=X).steps["div"] == 1


def test_an_integer_product_is_really_divided():
    model = parse(
        "g (int32[n, 16] x) => (int32[] y) { a = MatMul(x, w) y = Div(a, c) }",
        w=whole(16, 16, dtype=np.int32),
        c=np.int32(3),
    )
    assert checked(model, x=whole(5, 16, dtype=np.int32)).steps["div"] == 1


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMax"])
@pytest.mark.parametrize(
    ("shape", "reductions"), [((200, 200), 2), ((20, 20), 1), ((9000, 4), 1)], ids=str
)
def test_only_long_reductions_take_two_steps(op, shape, reductions):
    model = parse(f"g (float{list(shape)} x) => (float[] y) {{ y = {op}(x) }}")
    assert checked(model, x=whole(*shape)).steps["Reduce"] == reductions


def test_a_sum_of_halves_is_not_rounded_between_two_steps():
    x = np.ones((2, 9000), np.float16) * np.array([[9], [-9]], np.float16)
    model = parse("g (float16[2, 9000] x) => (float16[] y) { y = ReduceSum(x) }")
    check(model, {"x": x}, expected=[np.zeros((1, 1), np.float16)])


@pytest.mark.parametrize("scale", [np.float32(0.1), normal(3000)], ids=["whole", "per-row"])
def test_a_quantised_table_decodes_only_the_rows_looked_up(scale):
    codes = whole(3000, 64, dtype=np.int8)
    model = parse(
        "g (int64[n] i) => (float[] y) { t = DequantizeLinear<axis = 0>(w, s) y = Gather(t, i) }",
        w=codes,
        s=scale,
    )
    found = checked(model, i=np.array([0, -1, 17]))
    assert found.weight_bytes < 1.2 * codes.nbytes
    made = (y for node in found.graph.nodes for y in node.outputs)
    assert all(y.shape != codes.shape for y in made)


def test_a_table_that_is_computed_from_an_input_is_looked_up_as_it_is():
    model = parse(
        "g (float[5, 16] x, int64[n] i) => (float[] y) { t = Add(x, w) y = Gather(t, i) }", w=X
    )
    assert checked(model, x=X, i=np.array([4, 0, 0])).steps["Gather"] == 1


@pytest.mark.parametrize(
    ("classes", "entry", "products"),
    [(np.arange(5), 1, 0), (np.arange(5)[::-1], 1, 1), (np.arange(5), np.inf, 1)],
    ids=["plain", "reordered", "infinite"],
)
def test_a_one_hot_product_is_a_lookup_in_a_finite_table(classes, entry, products):
    table = X.copy()
    table[2, 3] = entry
    model = parse(
        """g (int64[n, 1] i) => (float[] y) {
            e = Equal(i, classes) hot = Cast<to = 1>(e) y = MatMul(hot, table)
        }""",
        classes=classes,
        table=table,
    )
    assert checked(model, i=np.array([[4], [-1], [2], [5]])).steps["Contract"] == products


def operand_types(found):
    (gemm,) = (gemm for step in found.launches for gemm in products(step.kernel))
    return gemm.left.dtype.name, gemm.dtype.name


@pytest.mark.parametrize(
    ("axis", "types"), [(1, ("uint8", "int32")), (0, ("float32", "float32"))], ids=str
)
def test_dequantised_bytes_multiply_as_bytes_unless_the_scale_varies_in_depth(axis, types):
    model = parse(
        f"""g (uint8[n, 16] x) => (y) {{
            a = DequantizeLinear(x, scale, zero)
            b = DequantizeLinear<axis = {axis}>(w, scales)
            y = MatMul(a, b)
        }}""",
        scale=np.float32(0.01),
        zero=np.uint8(131),
        w=whole(16, 16, dtype=np.int8),
        scales=normal(16),
    )
    assert operand_types(checked(model, x=whole(5, 16, dtype=np.uint8))) == types


@pytest.mark.parametrize(("constant", "shifts"), [("b", 1), ("", 0)])
def test_signed_activations_are_shifted_only_for_constant_weights(constant, shifts):
    inputs = {"a": whole(5, 16, dtype=np.int8) * 42, "b": whole(16, 16, dtype=np.int8) * 42}
    model, feeds = one_node("MatMulInteger", inputs, constant=constant)
    assert checked(model, **feeds).steps["xor"] == shifts


@pytest.mark.parametrize(
    ("middle", "expected"),
    [("Identity(a)", 1), ("Cast<to = 10>(wide)", 0)],
    ids=["kept wide", "explicit cast"],
)
def test_halves_stay_wide_between_nodes_but_a_cast_rounds(middle, expected):
    model = parse(
        f"""g (float16[n] x, float[n] wide) => (y) {{
            a = Add(x, one) b = {middle} y = Sub(b, x)
        }}""",
        one=np.float16(1),
    )
    x, wide = np.array([2048], np.float16), np.array([2049], np.float32)
    assert onnxjit.load(model)(x, wide).tolist() == [expected]


def test_basic_applies_no_algebra_and_no_fusion():
    model = parse(f"{VECTORS} {{ a = Exp(x) b = Neg(a) y = Abs(b) }}")
    assert levels(model, optimize="basic").kernels == {"Store": 3}


def spelled_log_softmax(peak="ReduceMax(x, last)", total="ReduceSum(e, last)"):
    return parse(
        f"""g (float[n, 16] x) => (float[] y) {{
            flipped = Neg(x) peak = {peak} s = Sub(x, peak) e = Exp(s)
            total = {total} l = Log(total) y = Sub(s, l)
        }}""",
        first=[0],
        last=[1],
    )


def test_a_spelled_out_log_softmax_keeps_tiny_terms():
    x = np.full((4, 16), -30, np.float32)
    x[:, 0], x[1, 5], x[2, 1], x[3, 1] = 0, 0, -np.inf, np.nan
    found = levels(spelled_log_softmax())
    assert "log" not in found.steps
    wide = x.astype(float)
    expected = wide - np.log1p(np.exp(wide[:, 1:]).sum(1, keepdims=True))
    assert_same(found.session(x), expected.astype(np.float32), atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"peak": "ReduceMax(x, first)"},
        {"peak": "ReduceMin(x, last)"},
        {"peak": "ReduceMax(flipped, last)"},
        {"total": "ReduceProd(e, last)"},
    ],
)
def test_a_log_softmax_lookalike_keeps_its_log(change):
    assert checked(spelled_log_softmax(**change), x=X / 4).steps["log"] == 1


@pytest.mark.parametrize(
    ("order", "rows", "moved"),
    [([2, 0, 1], 32, True), ([1, 0, 2], 32, False), ([2, 0, 1], 2000, False)],
)
def test_a_small_table_is_looked_up_in_the_order_of_use(order, rows, moved):
    model = parse(
        f"""g (int64[n, m] ids) => (y) {{
            bias = Gather(table, ids) y = Transpose<perm = {order}>(bias)
        }}""",
        table=normal(rows, 8),
    )
    found = checked(model, ids=whole(5, 7, dtype=np.int64))
    assert isinstance(found.graph.results[0].node.primitive, Gather) == moved


def repeated(body, *, batch=3, **constants):
    """`many` is `row` for each of a batch, and the result says which steps see the whole batch."""
    model = parse(
        f"""g (float[n, 4, 16] x, float[1, 4, 16] row) => (float[] y) {{
            shape = Shape(x) many = Expand(row, shape) {body}
        }}""",
        **constants,
    )
    found = checked(model, x=normal(batch, 4, 16), row=normal(1, 4, 16, seed=1))
    steps = (node for node in found.graph.nodes if isinstance(node.primitive, Map | Contract))
    return sum(not isinstance(node.outputs[0].size, int) for node in steps)


@pytest.mark.parametrize("batch", [0, 3])
def test_what_a_broadcast_repeats_is_computed_once(batch):
    body = """a = MatMul(many, w) heads = Reshape(a, split)
        t = Transpose<perm = [0, 2, 1, 3]>(heads)
        s = Softmax(t) back = Reshape(s, whole) y = Add(back, x)"""
    sizes = {"split": [0, 4, 2, 8], "whole": [0, 4, 16]}
    assert repeated(body, batch=batch, w=normal(16, 16), **sizes) == 1


@pytest.mark.parametrize(
    "body",
    [
        "y = Mul(many, x)",
        "r = Reshape(many, mixed) y = Exp(r)",
        "p = Pad(many, pads) y = Exp(p)",
        "e = ReduceSum(many, first) y = Mul(e, x)",
    ],
)
def test_what_differs_across_a_broadcast_is_computed_for_each(body):
    assert repeated(body, mixed=[4, -1, 16], pads=[1, 0, 0, 0, 0, 0], first=[0]) == 1


@pytest.mark.parametrize(("low", "high", "checks"), [(0, 4, 0), (0, 5, 1), (-1, 4, 1)])
def test_indices_clipped_into_the_axis_need_no_check(low, high, checks):
    model = parse(
        "g (int64[n] i) => (y) { near = Clip(i, low, high) y = Gather(table, near) }",
        low=np.array(low),
        high=np.array(high),
        table=X,
    )
    assert checked(model, i=np.array([-9, 4, 2])).steps["Check"] == checks


def test_weights_for_each_head_are_packed_once_for_the_whole_batch():
    model = parse(
        """g (float[n, 3, 7, 16] x) => (y) {
            flat = Reshape(x, joined) n = Shape<end = 1>(x) times = Concat<axis = 0>(n, ones)
            tiled = Tile(w, times) y = MatMul(flat, tiled)
        }""",
        joined=[-1, 7, 16],
        ones=[1, 1],
        w=normal(3, 16, 24),
    )
    (launch,) = checked(model, x=normal(2, 3, 7, 16)).launches
    assert isinstance(launch.kernel.right, Packed)


@pytest.mark.parametrize(
    ("node", "scale", "dropped"),
    [("MatMul", 1, True), ("MatMul", 1e-9, False), ("Mul", 1, False), ("Add", 1, False)],
)
def test_subnormal_weights_are_dropped_only_beside_ordinary_ones_in_a_product(node, scale, dropped):
    weights = np.abs(normal(16, 16)) * np.float32(scale)
    weights[:, 3] = 1e-40
    model = parse(f"g (float[16, 16] x) => (y) {{ y = {node}(x, w) }}", w=weights)
    x = np.full((16, 16), node != "Add", np.float32)
    exact = {"MatMul": np.matmul, "Mul": np.multiply, "Add": np.add}[node](x, weights.astype(float))
    exact[:, 3] *= not dropped
    assert_same([onnxjit.load(model)(x)], [exact.astype(np.float32)], 1e-5, 0)


def test_one_computed_pad_leaves_the_other_axes_their_sizes():
    model = parse(
        """g (float[5, n] x, int64[1] extra) => (y) {
            flat = Concat<axis = 0>(one, extra, zeros) pairs = Reshape(flat, by_axis)
            turned = Slice(pairs, last, beyond, first, last) ends = Transpose(turned)
            pads = Reshape(ends, last) y = Pad(x, pads)
        }""",
        one=[1],
        zeros=[0] * 2,
        by_axis=[-1, 2],
        last=[-1],
        beyond=[-99],
        first=[0],
    )
    for extra in (0, 3, -2):
        found = checked(model, x=X, extra=np.array([extra]))
    assert [isinstance(size, int) for size in found.graph.results[0].shape] == [True, False]
