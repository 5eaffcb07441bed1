"""Trains the demo's model: `python -m onnxjit.demo.train`. It needs scikit-learn."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from onnxjit.demo import BRIGHTEST, MODEL, SAMPLES
from onnxjit.ir.dtypes import Array


def to_onnx(weights: list[Array], biases: list[Array]) -> onnx.ModelProto:
    constants = {"brightest": np.array(BRIGHTEST)}
    nodes = [
        helper.make_node("Flatten", ["images"], ["pixels"]),
        helper.make_node("Div", ["pixels", "brightest"], ["layer0"]),
    ]
    for i, (weight, bias) in enumerate(zip(weights, biases)):
        constants |= {f"weight{i}": weight, f"bias{i}": bias}
        last = i == len(weights) - 1
        activation, result = ("Softmax", "probabilities") if last else ("Relu", f"layer{i + 1}")
        nodes += [
            helper.make_node("Gemm", [f"layer{i}", f"weight{i}", f"bias{i}"], [f"sum{i}"]),
            helper.make_node(activation, [f"sum{i}"], [result]),
        ]
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 8, 8])],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(x.astype(np.float32), name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="onnxjit")


def main() -> None:
    digits = load_digits()
    images, held_images, labels, held_labels = train_test_split(
        digits.images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    network = MLPClassifier((96, 48), alpha=0.01, max_iter=500, random_state=0)
    network.fit(images.reshape(len(images), -1) / BRIGHTEST, labels)
    onnx.save(to_onnx(network.coefs_, network.intercepts_), MODEL)
    np.savez_compressed(
        SAMPLES, images=held_images.astype(np.uint8), labels=held_labels.astype(np.uint8)
    )


if __name__ == "__main__":
    main()
