"""The standard `onnx.backend` interface. This module is the backend, and so is its class `Backend`."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TypeProto, helper
from onnx.backend import base

from planish import module
from planish.errors import PlanishError
from planish.frontends.onnx.containers import flatten_inputs
from planish.frontends.onnx.signature import Port, declared_signature
from planish.ir.dtype import Array
from planish.module import Module
from planish.specialising import MOST_VARIANTS

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_OPTIONS = frozenset(inspect.signature(module.compile).parameters) - {"model"}


class BackendRep(base.BackendRep):
    """A compiled model. One that takes sequences or optionals is compiled for each length and presence."""

    def __init__(self, model: ModelProto, options: Mapping[str, Any]) -> None:
        self._signature = declared_signature(model)
        self._options, self._model = options, None
        self._modules: dict[Hashable, Module] = {}
        self.module: Module | None = None  # What `planish.compile` gave, for the latest run.
        if any(port.sequence or port.optional for port in self._signature.inputs):
            self._model = copy.deepcopy(model)
        else:
            self.module = module.compile(model, **options)
        self._results: Callable[..., tuple[Any, ...]] = base.namedtupledict(
            "Outputs", [port.name for port in self._signature.outputs]
        )

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs come as a list in the model's order, as a dict, or as one array.

        The outputs can be indexed by position or by name. A sequence is a list, and what is absent is None.
        """
        names = [port.name for port in self._signature.inputs]
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) > len(names):
                raise PlanishError(f"the model takes {len(names)} inputs, but the call has {len(given)}")
            inputs = dict(zip(names, given, strict=False))
        compiled, fed = (self.module, inputs) if self._model is None else self._flatten(self._model, inputs)
        assert compiled is not None
        tensors = compiled.run(fed)
        return self._results(*(_output(port, tensors) for port in self._signature.outputs))

    def _flatten(self, model: ModelProto, inputs: Mapping[str, Any]) -> tuple[Module, dict[str, Array]]:
        flat, fed = flatten_inputs(model, inputs)
        # An absent sequence and an empty one give the same tensors.
        key = frozenset(fed), *(inputs.get(port.name) is None for port in self._signature.inputs)
        if (compiled := self._modules.get(key)) is None:
            compiled = module.compile(flat, **self._options)
            self._modules = dict([*self._modules.items(), (key, compiled)][-MOST_VARIANTS:])
        self.module = compiled
        return compiled, fed


class Backend(base.Backend):
    """Keywords of `planish.compile` are passed on to it. Others, which test runners add, are ignored."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise PlanishError(f"the device {device!r} is not supported", "use 'CPU'")
        if not isinstance(model, ModelProto):
            raise PlanishError(
                f"the backend takes an onnx.ModelProto, not a {type(model).__name__}",
                "load the model with onnx.load, or pass its path to planish.compile",
            )
        return BackendRep(model, {name: value for name, value in kwargs.items() if name in _OPTIONS})

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version` or else the newest. Its outputs' types are inferred."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) not in (len(names), len(node.input)):
                raise PlanishError(f"the node takes {len(names)} inputs, but the call has {len(given)}")
            inputs = dict(zip(names if len(given) == len(names) else node.input, given, strict=True))
        if missing := [name for name in names if name not in inputs]:
            raise PlanishError(f"input {missing[0]!r} is missing")
        fed = {name: inputs[name] for name in names}
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(name, _type_of(name, item)) for name, item in fed.items()],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        versions = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}
        opsets = {"": versions[""], node.domain: kwargs.get("opset_version", versions.get(node.domain, 1))}
        model = helper.make_model(
            graph, opset_imports=[*itertools.starmap(helper.make_opsetid, opsets.items())]
        )
        return cls.prepare(model, device, **kwargs).run(fed)


def _output(port: Port, tensors: Mapping[str, Array]) -> Array | list[Array] | None:
    """The code gives a sequence `y` as `y[0]`, `y[1]` and so on, and an absent value as nothing."""
    if port.name in tensors:
        return tensors[port.name]
    labels = itertools.takewhile(tensors.__contains__, (f"{port.name}[{n}]" for n in itertools.count()))
    return [tensors[label] for label in labels] or (None if port.optional else [])


def _type_of(name: str, item: object) -> TypeProto:
    is_sequence = isinstance(item, list) and all(isinstance(element, np.ndarray) for element in item)
    try:
        array = np.asarray(item[0] if isinstance(item, list) and is_sequence and item else item)
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
    except (ValueError, KeyError):
        raise PlanishError(f"input {name!r} is not an array of a type that ONNX has") from None
    if is_sequence:
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    return helper.make_tensor_type_proto(element, array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
