"""Each way of joining kernels: where it fires, and near misses where it must not."""

import numpy as np
import pytest
from harness import normal, parse
from inspection import checked, whole

from onnxjit.kernels import program as k

X, W, BIAS = normal(7, 32), normal(32, 32) / 4, normal(32)
ONE_OUTPUT = "g (float[n, 32] x) => (float[] y)"


def dense(body, heading=ONE_OUTPUT, **constants):
    return checked(parse(f"{heading} {{ {body} }}", w=W, b=BIAS, **constants), x=X)


def test_pointwise_chains_and_views_are_one_kernel():
    assert dense("a = Add(x, b) t = Transpose(a) e = Exp(t) y = Neg(e)").kernels == {"Store": 1}


def test_a_broadcast_operand_is_computed_once():
    model = parse("g (float[n, 32] x, float[32] z) => (float[] y) { e = Exp(z) y = Add(x, e) }")
    assert checked(model, x=X, z=BIAS).kernels == {"Store": 2}


def test_a_very_long_chain_is_cut_into_kernels():
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(1200))
    assert dense(f"v0 = Abs(x) {chain} y = Abs(v1200)").kernels["Store"] > 1


@pytest.mark.parametrize(
    "rest",
    [
        "a = Add(m, b) y = Relu(a)",
        "a = Add(m, x) y = Tanh(a)",
        "s = Sigmoid(m) y = Mul(m, s)",
        "r = Reshape(m, heads) y = Transpose<perm = [1, 0, 2]>(r)",
    ],
)
def test_pointwise_work_joins_a_product(rest):
    assert dense(f"m = MatMul(x, w) {rest}", heads=[-1, 4, 8]).kernels == {"Gemm": 1}


def test_work_that_crosses_the_rows_of_a_product_gets_a_transposing_kernel():
    found = dense("m = MatMul(x, w) a = Add(m, b) y = Transpose(a)")
    assert found.kernels == {"Gemm": 1, "Store": 1}


@pytest.mark.parametrize(
    "rest",
    [
        "f = Slice(m, last, first, one, last) y = Add(m, f)",
        "y = Slice(m, one, last, one)",
        "y = Pad(m, pads)",
        "s = Slice(m, one, first, one, last) y = Concat<axis = 1>(m, s)",
        "u = Unsqueeze(m, one) y = Add(u, x)",
        "y = Gather<axis = 1>(m, order)",
        "y = ReduceMax(m, one)",
    ],
    ids=["mirror", "slice", "pad", "concat", "broadcast", "gather", "reduce"],
)
def test_work_that_does_not_visit_each_element_once_stays_apart(rest):
    order = np.random.default_rng(0).integers(0, 32, 32)
    constants = {"one": [1], "last": [-1], "first": [-99], "pads": [0, 1, 0, -1], "order": order}
    assert len(dense(f"m = MatMul(x, w) {rest}", **constants).launches) > 1


def test_an_exposed_product_is_kept_beside_what_reads_it():
    heading = "g (float[n, 32] x) => (float[] m, float[] y)"
    assert dense("m = MatMul(x, w) y = Relu(m)", heading).kernels["Gemm"] == 1


def test_a_product_that_a_branch_reads_is_not_moved_past_it():
    model = parse(
        """g (float[n, 32] x, bool c) => (float[] y) {
            m = MatMul(x, w)
            a = If(c) <then_branch = t () => (float[] r) { r = Exp(m) },
                       else_branch = e () => (float[] s) { s = Neg(m) }>
            y = Add(a, m)
        }""",
        w=W,
    )
    assert checked(model, x=X, c=np.array(True)).kernels["Gemm"] == 1


SPELLED_OUT_NORM = """m = ReduceMean(x, last) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, last)
    d = Sqrt(v) y = Div(c, d)"""


@pytest.mark.parametrize(
    "body",
    ["y = Softmax(x)", "y = LogSoftmax(x)", "y = LayerNormalization(x, b, b)", SPELLED_OUT_NORM],
)
def test_reductions_of_one_row_are_one_kernel(body):
    assert dense(body, last=[-1]).kernels == {"Rows": 1}


def test_a_row_statistic_that_is_an_output_is_still_written():
    heading = "g (float[n, 32] x) => (float[] y, float[] m, float[] c)"
    assert len(dense(SPELLED_OUT_NORM, heading, last=[-1]).launches) <= 3


@pytest.mark.parametrize(
    "rest",
    [
        "t = Transpose(m) y = Sub(x, t)",
        "f = Slice(m, last, first, zero, last) y = Sub(x, f)",
        "p = Pad(m, shift) y = Sub(x, p)",
        "g = Gather(m, order) y = Sub(x, g)",
        "c = Sub(x, m) s = ReduceSum(c, zero) y = Mul(c, s)",
    ],
    ids=["transposed", "mirrored", "shifted", "gathered", "columns"],
)
def test_work_that_reads_other_rows_stays_apart(rest):
    model = parse(
        f"g (float[32, 32] x) => (float[] y) {{ m = ReduceMax(x, last) {rest} }}",
        last=[-1],
        first=[-99],
        zero=[0],
        shift=[-1, 0, 1, 0],
        order=np.arange(32)[::-1],
    )
    assert len(checked(model, x=W).launches) > 1


def attention(middle="p = Softmax(s)", last="y = MatMul(p, v)", outputs=""):
    inputs = (
        "float[b, 4, n, 16] q, float[b, 4, n, 16] k, float[b, 4, n, 16] v, float[b, 1, 1, n] mask"
    )
    model = parse(
        f"""g ({inputs}) => (float[] y{outputs}) {{
            t = Transpose<perm = [0, 1, 3, 2]>(k) r = MatMul(q, t) d = Div(r, four) s = Add(d, mask)
            {middle} {last}
        }}""",
        four=np.float32(4),
    )
    mask = np.where(np.arange(60).reshape(2, 1, 1, 30) % 7 == 3, -50, 0).astype(np.float32)
    feeds = {name: normal(2, 4, 30, 16, seed=seed) for seed, name in enumerate("qkv")}
    return checked(model, mask=mask, **feeds)


def test_attention_is_one_kernel_that_never_stores_its_scores():
    found = attention()
    (fused,) = (step.kernel for step in found.launches if isinstance(step.kernel, k.Chain))
    assert found.kernels["Gemm"] == found.kernels["Rows"] == 0
    assert fused.scores.epilogue.target.buffer in k.private_buffers(fused)


@pytest.mark.parametrize(
    "change",
    [
        {"middle": "p = Softmax<axis = -2>(s)"},
        {"middle": "o = Softmax(s) p = Transpose<perm = [0, 1, 3, 2]>(o)"},
        {"last": "y = MatMul(p, p)"},
        {"last": "m = MatMul(p, v) z = MatMul(p, k) y = Add(m, z)"},
        {"outputs": ", float[] p"},
        {"outputs": ", float[] s"},
    ],
    ids=["columns", "transposed", "squared", "used twice", "weights exposed", "scores exposed"],
)
def test_attention_whose_whole_matrix_is_needed_stays_apart(change):
    assert attention(**change).kernels["Chain"] == 0


@pytest.mark.parametrize(
    ("channels", "filters", "stride", "products"),
    [
        (4, 4, 1, 0),
        (8, 4, 2, 0),
        (5, 8, 1, 0),
        (16, 16, 2, 0),
        (16, 16, 1, 1),
        (8, 6, 1, 1),
        (32, 8, 1, 1),
    ],
)
def test_narrow_groups_are_convolved_across_each_pixel(channels, filters, stride, products):
    """Three groups leave a part of a vector over. Winograd's method takes the wider ones."""
    model = parse(
        f"""g (float[n, {3 * channels}, h, w_] x) => (float[] y) {{
            c = Conv<group = 3, pads = [1, 0, 1, 2], strides = [{stride}, {stride}]>(x, w, b)
            y = Relu(c)
        }}""",
        w=normal(3 * filters, channels, 3, 3) / 8,
        b=normal(3 * filters),
    )
    assert checked(model, x=normal(2, 3 * channels, 7, 19)).kernels["Gemm"] == products


def test_a_depthwise_convolution_stays_out_of_the_rows_of_a_norm():
    model = parse(
        """g (float[n, 3, h, w_] x) => (float[] y) {
            wide = Conv(x, first)
            c = Conv<group = 32, pads = [1, 1, 1, 1]>(wide, w)
            last = Transpose<perm = [0, 2, 3, 1]>(c)
            y = LayerNormalization(last, b)
        }""",
        first=normal(32, 3, 1, 1),
        w=normal(32, 1, 3, 3),
        b=BIAS,
    )
    *_, convolution, norm = (step.kernel for step in checked(model, x=normal(1, 3, 5, 9)).launches)
    assert (type(convolution), type(norm)) == (k.Store, k.Rows)


@pytest.mark.parametrize(("width", "spread"), [(2, True), (10, True), (16, False)])
def test_a_group_norm_goes_through_whole_pixels_unless_its_groups_fill_vectors(width, spread):
    channels = 4 * width
    model = parse(
        """g (float[n, 3, h, w_] x) => (float[] y) {
            c = Conv(x, first) norm = GroupNormalization<num_groups = 4>(c, gain, b)
            y = Conv(norm, last)
        }""",
        opset=21,
        first=normal(channels, 3, 1, 1),
        gain=normal(channels),
        b=normal(channels, seed=1),
        last=normal(8, channels, 1, 1),
    )
    kernels = [step.kernel for step in checked(model, x=normal(2, 3, 5, 9)).launches]
    applied = [kernel for kernel in kernels if isinstance(kernel, k.Store) and not kernel.fold]
    assert any(k.extent(kernel.loops[-1]) == channels for kernel in applied[1:]) == spread


@pytest.mark.parametrize(("side", "copies"), [(3, 1), (1, 0)])
def test_an_upsampled_image_is_written_out_only_for_a_window(side, copies):
    model = parse(
        """g (float[n, 16, h, w_] x) => (float[] y) {
            c = Conv(x, first) up = Resize(c, "", scales) y = Conv(up, w)
        }""",
        first=normal(16, 16, 1, 1) / 4,
        scales=np.float32([1, 1, 2, 2]),
        w=normal(16, 16, side, side) / 8,
    )
    kernels = [step.kernel for step in checked(model, x=normal(2, 16, 5, 9)).launches]
    first, last = (i for i, kernel in enumerate(kernels) if isinstance(kernel, k.Gemm))
    assert (last - first - 1, kernels[last].window is not None) == (copies, side > 1)


def test_a_chain_of_convolutions_changes_layout_only_at_its_ends():
    layers = " ".join(
        f"c{i} = Conv<pads = [1, 1, 1, 1]>(v{i}, w, b) a{i} = Add(c{i}, v{i}) v{i + 1} = Relu(a{i})"
        for i in range(6)
    )
    model = parse(
        f"""g (float[n, 3, h, w_] x) => (float[] y) {{
            v0 = Conv(x, first) {layers}
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(v6)
            y = Conv(p, w)
        }}""",
        first=normal(32, 3, 3, 3) / 5,
        w=normal(32, 32, 3, 3) / 30,
        b=BIAS,
    )
    kernels = checked(model, x=normal(2, 3, 13, 12)).kernels
    assert kernels["Gemm"] == 8
    assert kernels["Store"] <= 3


def layers(count):
    body = " ".join(
        f"""m{i} = MatMul(v{i}, w{i}) r{i} = Relu(m{i}) a{i} = Add(r{i}, v{i})
            v{i + 1} = LayerNormalization(a{i}, b{i})"""
        for i in range(count)
    )
    weights = {f"w{i}": normal(32, 32, seed=i) / 4 for i in range(count)}
    gains = {f"b{i}": normal(32, seed=i) for i in range(count)}
    return dense(f"v0 = Identity(x) {body} y = Identity(v{count})", **weights, **gains)


def test_twelve_equal_layers_need_no_more_kernels_than_three():
    few, many = ({launch.kernel for launch in layers(n).image.launches} for n in (3, 12))
    assert len(many) == len(few)


def test_layers_that_differ_in_one_number_do_not_share_a_kernel():
    body = """a = MatMul(x, w) y = LeakyRelu<alpha = 0.5>(a)
        c = MatMul(x, v) z = LeakyRelu<alpha = 0.25>(c)"""
    found = dense(body, "g (float[n, 32] x) => (y, z)", v=-W)
    assert len({launch.kernel for launch in found.image.launches}) == 2


@pytest.mark.parametrize(
    "body",
    [
        "d = DequantizeLinear(w, s) y = MatMul(x, d)",
        "q, scale, zero = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, zero)",
    ],
    ids=["dequantised", "integer"],
)
def test_quantised_weights_are_not_inflated(body):
    codes = whole(512, 512, dtype=np.int8)
    model = parse(f"g (float[n, 512] x) => (y) {{ {body} }}", w=codes, s=normal(512) / 50)
    assert checked(model, x=normal(3, 512)).weight_bytes < 1.2 * codes.nbytes
