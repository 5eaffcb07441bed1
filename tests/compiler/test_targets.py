"""Code for each kind of processor: cross-compiled and read, and its schedules run on this one."""

import re
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from harness import assert_same, normal, oracle, parse
from inspection import whole

import onnxjit
from onnxjit.api import pipeline
from onnxjit.cpu import dots, tiles
from onnxjit.native.target import _host, describe, host_target
from onnxjit.native.values import I16, I32

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi2"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
ZMM_FMA, YMM_FMA, NEON_FMA = r"vfmadd\d+ps.*%zmm", r"vfmadd\d+ps.*%ymm", r"fmla\s+v\d+\.4s"
X86_SPILL = r"%[xyz]mm\d+, -?\d*\(%r[sb]p\)"

# The description, then what float, uint8 by int8, and int8 by int8 products must be made of.
TARGETS = {
    "avx512": (describe(X86, "skylake-avx512", AVX512), ZMM_FMA, *["vpmaddwd.*%zmm"] * 2),
    "avx512vnni": (
        describe(X86, "cascadelake", AVX512 | {"avx512vnni"}),
        ZMM_FMA,
        "vpdpbusd.*%zmm",
        "(vpdp|vpmaddwd).*%zmm",
    ),
    "avx2": (describe(X86, "haswell", AVX2), YMM_FMA, *["vpmaddwd.*%ymm"] * 2),
    "avxvnni": (
        describe(X86, "alderlake", AVX2 | {"avxvnni"}),
        YMM_FMA,
        "vpdpbusd.*%ymm",
        "(vpdp|vpmaddwd).*%ymm",
    ),
    "neon": (describe(ARM, "cortex-a72", frozenset()), NEON_FMA, *[r"smlal|smull"] * 2),
    "dotprod": (
        describe(ARM, "neoverse-n1", frozenset({"dotprod"})),
        NEON_FMA,
        "sdot",
        "sdot",
    ),
    "i8mm": (
        describe(ARM, "neoverse-v1", frozenset({"dotprod", "i8mm"})),
        NEON_FMA,
        "usdot",
        r"\bsdot",
    ),
    "generic": (describe(X86, "", frozenset()), "mulps", *["pmaddwd"] * 2),
}
EACH_TARGET = pytest.mark.parametrize("name", TARGETS)

EACH_ISA = pytest.mark.parametrize("name", ["avx512", "avx2", "neon", "generic"])

NETWORK = parse(
    """g (float[n, 3, h, w] image, int64[k] ids) => (mixed, best, places) {
        c = Conv<pads = [1, 1, 1, 1]>(image, filters)
        a = Gelu(c)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        keys = Reshape(p, flat)
        tokens = Transpose<perm = [0, 2, 1]>(keys)
        x = LayerNormalization(tokens, gain)
        scores = MatMul(x, keys)
        weights = Softmax(scores)
        mixed = MatMul(weights, x)
        rows = Gather(table, ids)
        halves = Neg(rows)
        best, places = TopK(halves, three)
    }""",
    opset=20,
    filters=normal(48, 3, 3, 3) / 8,
    flat=[0, 48, -1],
    gain=normal(48) / 4,
    table=normal(10, 21, dtype=np.float16),
    three=[3],
)
BYTES = np.random.default_rng(0).choice([-128, 127, 3], (70, 61)).astype(np.int8)


def products(rows):
    return parse(
        f"""g (float[{rows}, 70] x, uint8[{rows}, 70] u, int8[{rows}, 70] s, int8[70, 61] t)
            => (a, b, c) {{
            a = MatMul(x, floats) b = MatMulInteger(u, bytes) c = MatMulInteger(s, t)
        }}""",
        floats=BYTES.astype(np.float32),
        bytes=BYTES,
    )


def loaded_for(target, model, **options):
    with mock.patch.object(pipeline, "host_target", return_value=target):
        return onnxjit.load(model, threads=3, **options)


def cross_compiled(target, model, **options):
    """The ELF machine number of the object code."""
    with mock.patch.object(pipeline, "Executable") as executable:
        loaded_for(target, model, **options)
    code = executable.call_args.args[0].code
    return code[code.index(b"\x7fELF") + 18]


def imitating(described, model, **options):
    """A session with another processor's tiles and vectors, which LLVM fits to this one."""
    sizes = {
        size: getattr(described, size) for size in ("vector_bytes", "registers", "cache_bytes")
    }
    choose_tile, instruction = tiles.choose_tile, dots.byte_instruction

    def described_tile(_, *operands):
        with mock.patch.object(dots, "byte_instruction", instruction):
            tile = choose_tile(described, *operands)
        # Groups of four take LLVM a long time to spell out.
        return replace(tile, unroll=1) if tile.group == 4 else tile

    with (
        mock.patch.object(tiles, "choose_tile", described_tile),
        mock.patch.multiple(
            dots, byte_instruction=lambda *_: None, has_only_short_sums=lambda _: False
        ),
    ):
        return loaded_for(replace(host_target(), **sizes), model, **options)


def innermost_loops(assembly):
    """The text of each block that jumps back to its own label."""
    blocks = re.split(r"^(\.LBB\w+):", assembly, flags=re.MULTILINE)
    found = (
        re.match(rf"(?s).*?{label}\n", text) for label, text in zip(blocks[1::2], blocks[2::2])
    )
    return [loop.group() for loop in found if loop]


@EACH_TARGET
def test_tiles_use_the_best_instruction_and_keep_their_sums_in_registers(name, monkeypatch, capsys):
    target, *instructions = TARGETS[name]
    monkeypatch.setenv("ONNXJIT_DEBUG", "assembly")
    cross_compiled(target, products("n"))
    functions = re.findall(r"(?ms)^(tile_\w+):(.*?)^\.Lfunc_end", capsys.readouterr().err)
    loops = [(function, loop) for function, text in functions for loop in innermost_loops(text)]
    for kinds, instruction in zip(
        ["tile_float32", "tile_(u?int8|int16)", "tile_(int8|int16)"], instructions
    ):
        assert any(re.match(kinds, f) and re.search(instruction, loop) for f, loop in loops), kinds
    spill = X86_SPILL if target.is_x86 else r"st[rp]\s+q.*\[(sp|x29)"
    assert {function for function, loop in loops if re.search(spill, loop)} == set()


def test_the_half_vector_that_ends_a_stencil_keeps_its_sums_in_registers(monkeypatch, capsys):
    monkeypatch.setenv("ONNXJIT_DEBUG", "assembly")
    text = """g (float[1, h, w, 24] x) => (z) {
        t = Transpose<perm = [0, 3, 1, 2]>(x)
        y = Conv<group = 3>(t, filters)
        z = Transpose<perm = [0, 2, 3, 1]>(y)
    }"""
    cross_compiled(TARGETS["avx512"][0], parse(text, filters=normal(24, 8, 3, 3)))
    (loop,) = (x for x in innermost_loops(capsys.readouterr().err) if re.search(YMM_FMA, x))
    assert not re.search(X86_SPILL, loop)


@pytest.mark.parametrize(
    ("cpu", "features", "in_pairs"), [("znver4", {"sse4a"}, True), ("sapphirerapids", set(), False)]
)
def test_bfloat16_is_multiplied_in_pairs_where_that_pays(
    cpu, features, in_pairs, monkeypatch, capsys
):
    monkeypatch.setenv("ONNXJIT_DEBUG", "assembly")
    model = parse("g (float[n, 70] x) => (y) { y = MatMul(x, w) }", w=normal(70, 64))
    cross_compiled(describe(X86, cpu, AVX512 | {"avx512bf16", *features}), model, precision="bf16")
    loops = innermost_loops(capsys.readouterr().err)
    products = "".join(loop for loop in loops if re.search(f"vdpbf16ps|{ZMM_FMA}", loop))
    assert ("vdpbf16ps" in products, "vfmadd" in products) == (in_pairs, not in_pairs)
    assert "vpmovzx" not in products
    assert max(loop.count("vcmpordps") - loop.count("vpmovdw") for loop in loops) == 0


@pytest.mark.parametrize("columns", [13, 30, 45, 125])
def test_bfloat16_weights_keep_their_columns_in_each_wide_tile(columns):
    weights = normal(21, columns, dtype=ml_dtypes.bfloat16).astype(np.float32)
    model = parse("g (float[n, 21] x) => (y) { y = MatMul(x, w) }", w=weights)
    session = imitating(TARGETS["avx512"][0], model, precision="bf16")
    assert_same(session(np.eye(21, dtype=np.float32)), weights, 0, 0)
    assert_same(session(np.eye(1, 21, 20, np.float32)), weights[20:], 0, 0)


def test_bfloat16_scales_stay_with_their_columns_in_a_wide_tile():
    codes = np.random.default_rng(0).integers(-7, 8, (2048, 1024), np.int8)
    scales = 2.0 ** np.random.default_rng(1).integers(-3, 4, (128, 1024))
    text = """g (bfloat16[n, 2048] x) => (y) {
        w = DequantizeLinear<axis = 0, block_size = 16>(codes, scales) y = MatMul(x, w)
    }"""
    model = parse(text, opset=21, codes=codes, scales=scales.astype(ml_dtypes.bfloat16))
    session = imitating(TARGETS["avx512"][0], model)
    weights = (codes * scales.repeat(16, 0)).astype(ml_dtypes.bfloat16)
    for rows in (1, 20):
        assert_same(session(np.eye(rows, 2048, dtype=weights.dtype)), weights[:rows], 0, 0)


@EACH_ISA
def test_a_network_compiles_to_object_code(name):
    assert cross_compiled(TARGETS[name][0], NETWORK) == (183 if name == "neon" else 62)


@EACH_ISA
def test_the_schedules_of_a_network_give_right_answers(name):
    session = imitating(TARGETS[name][0], NETWORK)
    for batch, side in [(1, 2), (2, 11), (1, 30)]:
        feeds = {"image": normal(batch, 3, side, side), "ids": whole(side, dtype=np.int64)}
        assert_same(session.run_in_order(feeds, None), oracle(NETWORK, feeds))


@EACH_TARGET
def test_the_tiles_of_each_description_give_exact_products(name):
    codes = np.random.default_rng(0).choice([0, 127, 128, 255], (25, 70)).astype(np.uint8)
    inputs = whole(25, 70), codes, codes.view(np.int8)
    expected = [inputs[0] @ BYTES, *(x.astype(np.int32) @ BYTES for x in inputs[1:])]
    assert_same(imitating(TARGETS[name][0], products(25))(*inputs, BYTES), expected, 0, 0)


def pairwise(a, b):
    products = a.to(I32) * b.to(I32)
    even, odd = (products.shuffled(range(i, products.lanes, 2)) for i in (0, 1))
    return even + odd


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_bytes_without_a_dot_product_are_exact_at_each_width(name):
    """x86's two instructions are spelled out, so that any processor can run these schedules."""
    rng = np.random.default_rng(0)
    matrix, filters = (rng.integers(-128, 128, s, np.int8) for s in [(250, 100), (40, 18, 3, 3)])
    text = """g (uint8[2, 250] x, uint8[1, 18, 5, 6] image) => (y, z) {
        y = MatMulInteger(x, matrix) z = ConvInteger(image, filters)
    }"""
    described = TARGETS[name][0]
    target = replace(host_target(), vector_bytes=described.vector_bytes, registers=16)
    with mock.patch.multiple(
        dots,
        byte_instruction=lambda *_: None,
        has_only_short_sums=lambda _: True,
        short_sums=lambda _, a, b: pairwise(a, b).at_least(-32768).at_most(32767).to(I16),
        pair_sums=lambda _, a, b: pairwise(a, b),
    ):
        session = loaded_for(target, parse(text, matrix=matrix, filters=filters))
    for spread in (5, 100):
        x, image = (
            rng.normal(99, spread, shape).clip(0, 255).astype(np.uint8)
            for shape in [(2, 250), (1, 18, 5, 6)]
        )
        windows = np.lib.stride_tricks.sliding_window_view(image.astype(np.int32), (3, 3), (2, 3))
        expected = [x.astype(np.int32) @ matrix, np.einsum("nchwij,fcij->nfhw", windows, filters)]
        assert_same(session(x, image), expected)


def test_a_cap_keeps_newer_instructions_out():
    features = AVX512 | {"avx512vnni"}
    for cap, width in [("avx512", 64), ("avx2", 32), ("generic", 16)]:
        target = describe(X86, "cascadelake", features, cap)
        assert (target.isa, target.vector_bytes) == (cap, width)
        assert ("avx512vnni" in target.features) == (cap == "avx512")


@pytest.mark.parametrize("present", [False, True])
def test_arms_products_of_bytes_are_found_where_llvm_does_not_report_them(present):
    with (
        mock.patch("llvmlite.binding.get_host_cpu_features", return_value={"neon": True}),
        mock.patch.dict(np._core._multiarray_umath.__cpu_features__, ASIMDDP=present),
    ):
        _, _, features = _host.__wrapped__()
    assert ("dotprod" in features) == present
