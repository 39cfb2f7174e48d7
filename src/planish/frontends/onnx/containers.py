"""Sequences and optionals. Their structure is known when compiling, so a graph holds only their tensors.

An optional that holds something is that thing itself. At a model's edges, the sequence `x` is the tensors
`x[0]`, `x[1]` and so on, and an empty optional is no tensor at all.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, TypeProto, helper

from planish.errors import PlanishError
from planish.ir.dtype import Array
from planish.ir.tensor import Value


@dataclass(frozen=True)
class TensorList:
    """A sequence."""

    tensors: tuple[Value, ...]


@dataclass(frozen=True)
class Absent:
    """An optional that holds nothing."""


Item: TypeAlias = Value | TensorList | Absent


def describe(item: Item) -> str:
    if isinstance(item, TensorList):
        return f"a sequence of {len(item.tensors)}"
    return "an empty optional" if isinstance(item, Absent) else f"a tensor of type {item.type}"


def tensors_of(*items: Item) -> list[Value]:
    lists = ([x] if isinstance(x, Value) else x.tensors if isinstance(x, TensorList) else () for x in items)
    return [value for tensors in lists for value in tensors]


def refilled(items: Sequence[Item], tensors: Sequence[Value]) -> list[Item]:
    """Items of the same structure that hold other tensors."""
    supply = iter(tensors)
    return [
        TensorList(tuple(itertools.islice(supply, len(item.tensors))))
        if isinstance(item, TensorList)
        else next(supply)
        if isinstance(item, Value)
        else item
        for item in items
    ]


def flat_outputs(outputs: Mapping[str, Item]) -> dict[str, Value]:
    flat: dict[str, Value] = {}
    for name, item in outputs.items():
        for number, value in enumerate(tensors_of(item)):
            part = _part(name, number) if isinstance(item, TensorList) else name
            if part != name and part in outputs:
                raise PlanishError(f"the output {part!r} has the name of an element of the output {name!r}")
            flat[part] = value
    return flat


def _part(name: str, number: int) -> str:
    return f"{name}[{number}]"


def _content(declared: TypeProto) -> TypeProto:
    return declared.optional_type.elem_type if declared.HasField("optional_type") else declared


def flatten_inputs(model: ModelProto, feeds: Mapping[str, Any]) -> tuple[ModelProto, dict[str, Array]]:
    """A model whose inputs are all tensors, and its feeds. It serves all feeds that get the same names.

    A sequence is fed as a list, and an empty optional as None or not at all.
    """
    flat, arrays = ModelProto(), dict(feeds)
    flat.CopyFrom(model)
    graph = flat.graph
    del graph.input[:]
    for info in model.graph.input:
        name, content = info.name, _content(info.type)
        if info.type.HasField("optional_type") and feeds.get(name) is None:
            arrays.pop(name, None)
            graph.node.append(helper.make_node("Optional", [], [name], type=content))
        elif content.HasField("sequence_type"):
            given = arrays.pop(name, None)
            if not isinstance(given, list | tuple):
                raise PlanishError(f"input {name!r} is a sequence, and must be given as a list of arrays")
            parts = [_part(name, number) for number in range(len(given))]
            for part, array in zip(parts, given, strict=True):
                arrays[part] = np.asarray(array)
                graph.input.append(helper.make_value_info(part, _own_sizes(content.sequence_type.elem_type)))
            graph.node.append(
                helper.make_node("SequenceConstruct" if parts else "SequenceEmpty", parts, [name])
            )
        else:
            graph.input.append(helper.make_value_info(name, content))
    return flat, arrays


def _own_sizes(element: TypeProto) -> TypeProto:
    """A size that has a name may still differ from one element of a sequence to the next."""
    copy = TypeProto()
    copy.CopyFrom(element)
    for dim in copy.tensor_type.shape.dim:
        dim.ClearField("dim_param")
    return copy
