"""ONNX's standard backend interface, as in `onnx.backend.base`. The module itself is a backend."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnxjit.api.session import Session, load
from onnxjit.errors import InputError, ModelError, OptionError
from onnxjit.loader.read import read_model
from onnxjit.loader.support import check_supported


class BackendRep(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session
        self._outputs = base.namedtupledict("Outputs", [info.name for info in session.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array.

        The outputs can be indexed by position or by name.
        """
        if kwargs:
            raise OptionError(f"run was given {list(kwargs)}.", "pass options to prepare.")
        feeds = _by_name([info.name for info in self.session.inputs], inputs)
        return self._outputs(*self.session.run_in_order(feeds, None))


class Backend(base.Backend):
    """Keyword arguments are those of `onnxjit.load`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether every operator and attribute has a meaning here. It compiles nothing."""
        try:
            check_supported(read_model(model))
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise OptionError(f"device is {device!r}.", "pass 'CPU'.")
        # ONNX's test runner hands a case's tolerances to the backend along with its options.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(load(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: object = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node at `opset_version`, or the newest. Output types are computed, not read."""
        newest = max(
            (s.since_version for s in onnx.defs.get_all_schemas() if s.domain == node.domain),
            default=1,
        )
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        feeds = _by_name([name for name in node.input if name], inputs)
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        model = helper.make_model(graph, opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        problem = f"{len(values)} inputs were given, but the model takes {len(names)}."
        raise InputError(problem, f"pass {list(names)}, in that order.")
    return dict(zip(names, values))


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return helper.make_sequence_type_proto(_type_of(value[0]))
    element = helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype)
    return helper.make_tensor_type_proto(element, np.shape(value))


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
