"""The instructions that multiply neighbouring elements and add them into one lane."""

from onnxjit.ir.dtypes import INT8, UINT8, DType
from onnxjit.native.target import Target
from onnxjit.native.values import BF16, F32, I16, I32, Value, multiply_add


def byte_instruction(target: Target, left: DType, right: DType) -> str | None:
    """The instruction that adds four products of bytes to each 32-bit lane, if there is one."""
    vnni = "avx512vnni" if target.isa == "avx512" else "avxvnni"
    if vnni in target.features and (left, right) == (UINT8, INT8):
        return f"llvm.x86.avx512.vpdpbusd.{target.vector_bytes * 8}"
    if "dotprod" in target.features and left == right:
        return f"llvm.aarch64.neon.{'sdot' if left == INT8 else 'udot'}.v4i32.v16i8"
    if "i8mm" in target.features and (left, right) == (UINT8, INT8):
        return "llvm.aarch64.neon.usdot.v4i32.v16i8"
    return None


def fastest_bytes(target: Target) -> DType:
    """The type of left operand that is best for int8 weights."""
    signed_only = byte_instruction(target, INT8, INT8) and not byte_instruction(target, UINT8, INT8)
    return INT8 if signed_only else UINT8


def pair_instruction(target: Target) -> str | None:
    """The instruction that adds two bfloat16 products to each float32 lane, if that pays."""
    # Only AMD has SSE4a. On Intel the instruction takes twice as long as two float32 products.
    if target.isa == "avx512" and {"avx512bf16", "sse4a"} <= target.features:
        return "llvm.x86.avx512bf16.dpbf16ps.512"
    return "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if "bf16" in target.features else None


def dot(target: Target, total: Value, a: Value, b: Value) -> Value:
    """`total` plus, in each lane, the sum of its group of products."""
    group = a.lanes // total.lanes
    if group == 1:
        return multiply_add(a, b, total)
    if total.kind.floating:
        name = pair_instruction(target)
        assert name is not None
        return total.function.call_pure(
            name, F32, total.lanes, total, a.bits_as(BF16), b.bits_as(BF16)
        )
    dtypes = (INT8 if x.kind.signed else UINT8 for x in (a, b))
    if group == 4 and (name := byte_instruction(target, *dtypes)):
        return total.function.call_pure(name, I32, total.lanes, total, a, b)
    products = a.to(I32) * b.to(I32)
    first, *rest = (products.shuffled(range(i, products.lanes, group)) for i in range(group))
    return total + sum(rest, first)


def has_only_short_sums(target: Target) -> bool:
    """Whether the best instruction for bytes is `short_sums`."""
    return target.isa in ("avx2", "avx512") and not byte_instruction(target, UINT8, INT8)


def short_sums(target: Target, unsigned: Value, signed: Value) -> Value:
    """Each two products of bytes, summed in 16 bits. The caller knows that they cannot saturate."""
    name = "avx512.pmaddubs.w.512" if target.isa == "avx512" else "avx2.pmadd.ub.sw"
    return signed.function.call_pure(f"llvm.x86.{name}", I16, signed.lanes // 2, unsigned, signed)


def pair_sums(target: Target, a: Value, b: Value) -> Value:
    """Each two products of 16-bit integers, summed in 32 bits."""
    name = "avx512.pmaddw.d.512" if target.isa == "avx512" else "avx2.pmadd.wd"
    return a.function.call_pure(f"llvm.x86.{name}", I32, a.lanes // 2, a, b)


def widened_sums(target: Target, shorts: Value) -> Value:
    """Each two lanes of `short_sums`, summed in 32 bits."""
    return pair_sums(target, shorts, shorts.like(1))


def settled(target: Target, total: Value) -> Value:
    """The same sum, finished here. LLVM would otherwise reorder chains of sums until they spill."""
    widths = {"avx512": (128, 256, 512), "avx2": (256,), "neon": (128,)}
    if total.lanes * total.kind.bits not in widths.get(target.isa, ()):
        return total
    text = f'call {total.type} asm sideeffect "", "={"v" if target.is_x86 else "w"},0"({total})'
    return total.function.effect(text, total.kind, total.lanes)
