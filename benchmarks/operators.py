"""Times single operators against onnxruntime, at a small size and a large one.

    python benchmarks/operators.py [NAME ...]

Every size is symbolic, so one compile serves both. A ratio above 1 means that onnxjit is faster.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from onnx import defs, helper, numpy_helper

import onnxjit

rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def matrix(n: int) -> np.ndarray:
    return normal(8 * n, 8 * n)


def unit(n: int) -> np.ndarray:
    return rng.uniform(0.1, 0.9, (8 * n, 8 * n)).astype(np.float32)


def flags(n: int) -> np.ndarray:
    return matrix(n) > 0


def whole(n: int) -> np.ndarray:
    return rng.integers(1, 8 * n, (8 * n, 8 * n))


def image(n: int) -> np.ndarray:
    return normal(1, 32, n + 2, n + 2)


def octets(n: int) -> np.ndarray:
    return rng.integers(0, 255, (8 * n, 256), np.uint8)


def series(n: int) -> np.ndarray:
    return normal(2 * n, 1, 64)


def heads(n: int) -> np.ndarray:
    return normal(1, 8, 4 * n, 64)


def volume(n: int) -> np.ndarray:
    return normal(1, 16, *[n // 4 + 2] * 3)


def byte_image(n: int) -> np.ndarray:
    return rng.integers(0, 255, (1, 32, n + 2, n + 2), np.uint8)


def quantised(*shape: int) -> list[np.ndarray]:
    """The operands of a QLinear product that follow its input."""
    scale, zero = np.float32(0.02), np.uint8(3)
    return [scale, zero, rng.integers(-60, 60, shape, np.int8), scale, np.int8(0), scale, zero]


def boxes(n: int) -> np.ndarray:
    corners = rng.uniform(0, 3, (4 * n, 2))
    return np.hstack([corners, corners + rng.uniform(0.2, 1, corners.shape)]).astype(np.float32)


def words(n: int) -> np.ndarray:
    return np.array([f"w{i % 120}" for i in range(n * n)], object)


def table(n: int) -> np.ndarray:
    return normal(n * n, 64)


Operand = Callable[[int], np.ndarray] | np.ndarray | None
"""A function of the size gives a feed, and an array is a weight."""

CASES: dict[str, tuple[list[Operand], dict]] = {}


def case(names: str, *operands: Operand, **attributes: object) -> None:
    for name in names.split():
        CASES[name] = list(operands), attributes


half, channel = np.float32(0.5), np.abs(normal(32))
case("Abs Neg Ceil Floor Round Sign Relu LeakyRelu Elu Selu Celu Sigmoid HardSigmoid", matrix)
case("HardSwish Softplus Softsign Mish Gelu Erf Tanh Exp Sin Cos Tan Atan Sinh Cosh", matrix)
case("Asinh IsNaN IsInf Identity Softmax LogSoftmax Hardmax LpNormalization Trilu", matrix)
case("Sqrt Log Reciprocal Asin Acos Atanh", unit)
case("Add Sub Mul Div Pow Max Min Mean Sum Less Equal PRelu MatMul Gemm", unit, unit)
case("And Or Xor", flags, flags)
case("Not NonZero", flags)
case("Add:int64 Div:int64 Mod:int64 BitwiseAnd", whole, whole)
case("Where", flags, matrix, matrix)
case("Clip", matrix, -half, half)
case("Cast:int64", matrix, to=7)
case("Cast:float16", matrix, to=10)
case("Cast:from-int64", whole, to=1)
case("ReduceSum ReduceMean ReduceMax ReduceL2 ReduceLogSumExp ReduceProd", matrix, ints(1))
case("ReduceSum:columns ReduceMax:columns", matrix, ints(0))
case("ReduceSum:all ReduceMin:all Transpose", matrix)
case("ArgMax", matrix, axis=1)
case("ArgMin:columns Softmax:columns", matrix, axis=0)
case("CumSum", matrix, np.array(1))
case("CumSum:columns", matrix, np.array(0))
case("TopK", matrix, ints(5))
case("TopK:many", lambda n: normal(n, 1024), ints(512))
case("Concat", matrix, matrix, axis=1)
case("Slice", matrix, ints(1), ints(-1), ints(1), ints(2))
case("Pad", matrix, ints(1, 2, 3, 4))
case("Pad:reflect", matrix, ints(1, 2, 3, 4), mode="reflect")
case("Tile", matrix, ints(2, 2))
case("Expand", matrix, ints(3, 1, 1))
case("Gather", matrix, lambda n: whole(n)[0])
case("Gather:columns", matrix, lambda n: whole(n)[0], axis=1)
case("GatherElements", matrix, whole, axis=1)
case("GatherND", matrix, lambda n: whole(n).reshape(-1, 2))
case("ScatterElements", matrix, whole, matrix, axis=1)
case("ScatterND", matrix, lambda n: np.arange(8 * n)[:, None], matrix)
case("Compress", matrix, lambda n: flags(n)[0], axis=0)
case("OneHot", lambda n: whole(n)[0], np.array(1000), np.float32([0, 1]))
case("Einsum", matrix, matrix, equation="ik,jk->ij")
case("MatMul:weights", lambda n: normal(n, 512), normal(512, 512))
case("MatMul:vector", matrix, lambda n: normal(8 * n))
case("MatMul:batched", lambda n: normal(8 * n, 8, 8), lambda n: normal(8 * n, 8, 8))
case("MatMulInteger", octets, rng.integers(-60, 60, (256, 256), np.int8))
case("DynamicQuantizeLinear", matrix)
case("QuantizeLinear", matrix, half, np.uint8(3))
case("DequantizeLinear", octets, half, np.uint8(3))
case("Conv", image, normal(32, 32, 3, 3), pads=[1] * 4)
case("Conv:1x1", image, normal(64, 32, 1, 1))
case("Conv:strided", image, normal(64, 32, 3, 3), strides=[2, 2])
case("Conv:depthwise", image, normal(32, 1, 3, 3), group=32, pads=[1] * 4)
case("Conv:grouped", image, normal(32, 4, 3, 3), group=8, pads=[1] * 4)
case("Conv:to-one", image, normal(1, 32, 3, 3), pads=[1] * 4)
case("ConvTranspose", image, normal(32, 16, 4, 4), strides=[2, 2], pads=[1] * 4)
case("MaxPool AveragePool LpPool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
case("GlobalAveragePool GlobalMaxPool", image)
case("BatchNormalization", image, channel, channel, channel, channel)
case("InstanceNormalization", image, channel, channel)
case("GroupNormalization", image, channel, channel, num_groups=8)
case("LayerNormalization", lambda n: normal(8 * n, 512), normal(512), normal(512))
case("LRN", image, size=5)
case("Resize", image, None, np.float32([1, 1, 2, 2]))
case("Resize:linear", image, None, np.float32([1, 1, 2, 2]), mode="linear")
case("Resize:cubic", image, None, np.float32([1, 1, 1.5, 1.5]), mode="cubic")
case("GridSample", image, lambda n: normal(1, n, n, 2))
case("DepthToSpace SpaceToDepth", image, blocksize=2)
case("LSTM", series, normal(1, 512, 64) / 8, normal(1, 512, 128) / 8, hidden_size=128)
case("GRU", series, normal(1, 384, 64) / 8, normal(1, 384, 128) / 8, hidden_size=128)
case("DFT", lambda n: normal(n, 512, 1))
case("STFT", lambda n: normal(1, 800 * n, 1), np.array(160), np.hanning(400).astype(np.float32))
case("ThresholdedRelu Shrink Dropout EyeLike Flatten Shape Size Swish", matrix)
case("Acosh", lambda n: unit(n) + 1)
case("Greater GreaterOrEqual LessOrEqual CastLike", unit, unit)
case("Mod", unit, unit, fmod=1)
case("BitwiseOr BitwiseXor", whole, whole)
case("BitwiseNot", whole)
case("BitShift", octets, np.uint8(3), direction="RIGHT")
case("ReduceL1 ReduceLogSum ReduceSumSquare ReduceMin", unit, ints(1))
case("Reshape", matrix, ints(-1, 4))
case("Unsqueeze", matrix, ints(1))
case("Squeeze", series, ints(1))
case("Split", matrix, axis=1, num_outputs=2)
case("ConstantOfShape", lambda n: ints(8 * n, 8 * n))
case("Range", np.array(0), lambda n: np.array(64 * n * n), np.array(1))
case("ReverseSequence", matrix, lambda n: whole(n)[0], batch_axis=0, time_axis=1)
case("CenterCropPad", matrix, lambda n: ints(7 * n, 9 * n))
case("Unique", lambda n: whole(n)[: n // 2].ravel())
case("Det", lambda n: normal(8 * n, 8, 8))
case("RandomNormalLike RandomUniformLike Bernoulli", unit)
case("Multinomial", matrix, sample_size=4)
case("HannWindow HammingWindow BlackmanWindow", lambda n: np.array(64 * n))
case(
    "MelWeightMatrix",
    np.array(80),
    lambda n: np.array(16 * n),
    np.array(16000),
    0 * half,
    16000 * half,
)
case("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", matrix, lambda n: whole(n)[0])
case("RMSNormalization", lambda n: normal(8 * n, 512), normal(512))
case("MeanVarianceNormalization GlobalLpPool", image)
case("Attention", heads, heads, heads, is_causal=1)
case("RotaryEmbedding", heads, *[lambda n: normal(1, 4 * n, 32)] * 2)
case("RNN", series, normal(1, 128, 64) / 8, normal(1, 128, 128) / 8, hidden_size=128)
case("Conv:1d", lambda n: normal(1, 32, 64 * n), normal(32, 32, 5))
case("Conv:3d", volume, normal(16, 16, 3, 3, 3), pads=[1] * 6)
case("MaxPool:3d AveragePool:3d", volume, kernel_shape=[2] * 3, strides=[2] * 3)
case("MaxPool:indices", image, kernel_shape=[2, 2], strides=[2, 2])
case(
    "MaxUnpool",
    image,
    lambda n: 4 * np.arange(image(n).size).reshape(image(n).shape),
    kernel_shape=[2, 2],
    strides=[2, 2],
)
case("ConvInteger", byte_image, rng.integers(-60, 60, (32, 32, 3, 3), np.int8))
case("QLinearConv", byte_image, *quantised(32, 32, 3, 3))
case("QLinearMatMul", octets, *quantised(256, 256))
case("DeformConv", image, normal(32, 32, 3, 3), lambda n: normal(1, 18, n, n))
case("Col2Im", lambda n: normal(1, 72, n * n), lambda n: ints(n + 2, n + 2), ints(3, 3))
case("AffineGrid", lambda n: normal(2, 2, 3), lambda n: ints(2, 3, 4 * n, 4 * n))
case(
    "RoiAlign",
    image,
    lambda n: boxes(n) * n / 4,
    lambda n: np.zeros(4 * n, np.int64),
    output_height=7,
    output_width=7,
)
case("MaxRoiPool", image, lambda n: np.pad(boxes(n) * n / 4, [(0, 0), (1, 0)]), pooled_shape=[7, 7])
case(
    "NonMaxSuppression",
    lambda n: boxes(n)[None],
    lambda n: normal(1, 4, 4 * n),
    ints(100),
    half[None],
)
case("StringNormalizer", words, case_change_action="LOWER", locale="C")
case("StringConcat", words, words)
case("StringSplit", words, delimiter="1")
case("RegexFullMatch", words, pattern=r"w\d*7")
case(
    "TfIdfVectorizer",
    lambda n: whole(n)[:n],
    mode="TF",
    min_gram_length=1,
    max_gram_length=1,
    max_skip_count=0,
    ngram_counts=[0],
    ngram_indexes=list(range(500)),
    pool_int64s=list(range(500)),
)
case("Binarizer Normalizer", table)
case("Scaler", table, offset=[0.5] * 64, scale=[2.0] * 64)
case("Imputer", table, imputed_value_floats=[0.5], replaced_value_float=np.nan)
case("ArrayFeatureExtractor", table, ints(3, 1, 40))
case("FeatureVectorizer", table, table, inputdimensions=[64, 64])
case("LinearRegressor", table, coefficients=[0.5] * 64, intercepts=[1.0])
case("OneHotEncoder", lambda n: whole(n)[0], cats_int64s=list(range(200)))
case(
    "LabelEncoder", words, keys_strings=[f"w{i}" for i in range(99)], values_int64s=list(range(99))
)
case(
    "CategoryMapper", words, cats_strings=[f"w{i}" for i in range(99)], cats_int64s=list(range(99))
)
OUTPUTS = {
    "TopK": 2,
    "DynamicQuantizeLinear": 3,
    "Split": 2,
    "StringSplit": 2,
    "MaxPool:indices": 2,
}
OPSETS = {"Attention": 23, "RMSNormalization": 23, "RotaryEmbedding": 23, "Swish": 24}


def build(label: str) -> bytes:
    operator, (operands, attributes) = label.partition(":")[0], CASES[label]
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    inputs, weights = [], []
    for name, operand in zip(names, operands):
        if callable(operand):
            small, large = operand(2), operand(4)
            shape = [a if a == b else None for a, b in zip(small.shape, large.shape)]
            kind = helper.np_dtype_to_tensor_dtype(small.dtype)
            inputs.append(helper.make_tensor_value_info(name, kind, shape))
        elif operand is not None:
            weights.append(numpy_helper.from_array(np.asarray(operand), name))
    results = [f"y{i}" for i in range(OUTPUTS.get(label) or OUTPUTS.get(operator, 1))]
    domain = "" if defs.has(operator) else "ai.onnx.ml"
    node = helper.make_node(operator, names, results, domain=domain, **attributes)
    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    graph = helper.make_graph([node], label, inputs, outputs, weights)
    opset = [
        helper.make_opsetid("", OPSETS.get(operator, 21)),
        helper.make_opsetid("ai.onnx.ml", 3),
    ]
    return helper.make_model(graph, opset_imports=opset, ir_version=10).SerializeToString()


def median_time(session: onnxjit.InferenceSession, feeds: dict[str, np.ndarray]) -> float:
    times, end = [], time.perf_counter() + 0.06
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    onnxruntime.set_default_logger_severity(3)
    ratios = []
    for label in sys.argv[1:] or CASES:
        model, operands = build(label), CASES[label][0]
        sizes = [{f"x{i}": x(n) for i, x in enumerate(operands) if callable(x)} for n in (2, 126)]
        times = []
        for engine in (onnxjit, onnxruntime):
            session = engine.InferenceSession(model)
            times.append([median_time(session, feeds) for feeds in sizes])
            # Its threads must stop spinning before the other engine's turn.
            del session
            time.sleep(0.01)
        ratios.append([theirs / ours for ours, theirs in zip(*times)])
        cells = (
            f"{ours * 1e6:10.1f} us {ratio:6.2f}x" for ours, ratio in zip(times[0], ratios[-1])
        )
        print(f"{label:24}{''.join(cells)}{'  SLOWER' * (min(ratios[-1]) < 1 / 1.5)}", flush=True)
    small, large = map(statistics.geometric_mean, zip(*ratios))
    print(f"geometric mean over {len(ratios)} cases: small {small:.2f}x, large {large:.2f}x")


if __name__ == "__main__":
    main()
