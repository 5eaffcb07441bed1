"""Takes constant offsets out of kernels, so that the parts of a Concat or Split share code."""

from dataclasses import replace

from onnxjit.ir import dims
from onnxjit.kernels import program as k
from onnxjit.kernels import scalar
from onnxjit.kernels.scalar import Buffer, Load, Scalar


def rebased(kernel: k.Kernel) -> tuple[k.Kernel, dict[Buffer, int]]:
    """A kernel that does the same if each buffer is passed so many elements further on."""
    if not isinstance(kernel, k.Store | k.Gemm):
        return kernel, {}
    (store,) = k.stores(kernel)
    operands = [
        x for gemm in k.products(kernel) for x in (gemm.left, gemm.right, *(gemm.scales or ()))
    ]
    starts: dict[Buffer, int] = {}
    for load in scalar.loads(store.target, store.value, *operands):
        start = max(dims.terms(load.offset).get((), 0), 0)
        starts[load.buffer] = min(start, starts.get(load.buffer, start))
    if not any(starts.values()) or (isinstance(kernel, k.Gemm) and kernel.scales):
        return kernel, {}

    def moved(x: Scalar) -> Scalar:
        return replace(x, offset=x.offset - starts[x.buffer]) if isinstance(x, Load) else x

    if isinstance(kernel, k.Store):
        return kernel.mapped(moved), starts
    left, right = (scalar.transform(x, moved) for x in (kernel.left, kernel.right))
    return replace(kernel, left=left, right=right, epilogue=store.mapped(moved)), starts
