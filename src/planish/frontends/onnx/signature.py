"""A model's inputs and outputs as it declares them, for when it cannot be converted yet."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from onnx import ModelProto, ValueInfoProto

from planish.errors import PlanishError
from planish.frontends.onnx.structure import initializers
from planish.frontends.onnx.tensors import element_type
from planish.ir.dtype import DType


@dataclass(frozen=True)
class Port:
    """A tensor, or a sequence of tensors. None is for what the model does not say."""

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    sequence: bool
    optional: bool


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constant_inputs: tuple[str, ...]


def declared_signature(model: ModelProto) -> Signature:
    graph, constants = model.graph, initializers(model.graph)
    return Signature(
        tuple(_port(info) for info in graph.input if info.name not in constants),
        tuple(map(_port, graph.output)),
        tuple(info.name for info in graph.input if info.name in constants),
    )


def _port(info: ValueInfoProto) -> Port:
    kind = info.type
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    tensor, dtype = kind.tensor_type, None
    with suppress(PlanishError):
        dtype = element_type(tensor.elem_type, repr(info.name))
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    return Port(info.name, dtype, shape if tensor.HasField("shape") else None, sequence, optional)
