"""Builds graphs, node by node. Front ends, passes and tests all use it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from planish.ir.dtype import Array, DType
from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node, Op
from planish.ir.size import Size
from planish.ir.tensor import Assumption, Value
from planish.ops.elementwise import Cast, Elementwise
from planish.ops.movement import Reshape, Transpose
from planish.ops.sources import Constant


class GraphBuilder:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        """Generated names avoid `reserved`."""
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.assumptions: list[Assumption] = []
        self.producers: dict[Value, Node] = {}
        self.origins: tuple[str, ...] = ()  # Given to the nodes added from now on.
        self._names = set(reserved)

    def input(self, name: str, dtype: DType, shape: Sequence[Size]) -> Value:
        self._names.add(name)
        self.inputs.append(Value(name, dtype, tuple(shape)))
        return self.inputs[-1]

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        for value in node.outputs:
            self._names.add(value.name)
            self.producers[value] = node

    def add_all(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        """Add a node, and name its results."""
        outputs = tuple(Value(self._name(), result.dtype, result.shape) for result in op.infer(*inputs))
        self.append(Node(op, inputs, outputs, self.origins))
        return outputs

    def add(self, op: Op, *inputs: Value) -> Value:
        (output,) = self.add_all(op, *inputs)
        return output

    def constant(self, array: ArrayLike, dtype: DType | None = None) -> Value:
        return self.add(Constant(np.asarray(array, None if dtype is None else dtype.numpy)))

    def array_of(self, value: Value) -> Array | None:
        """The value's elements, if a `Constant` defines it."""
        node = self.producers.get(value)
        return node.op.array if node is not None and isinstance(node.op, Constant) else None

    def apply(self, function: Fn, *arguments: Value | float) -> Value:
        """An elementwise op. Plain numbers take the type of the last tensor among the arguments."""
        dtype = [x for x in arguments if isinstance(x, Value)][-1].dtype
        values = (x if isinstance(x, Value) else self.constant(x, dtype) for x in arguments)
        return self.add(Elementwise(function), *values)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self.add(Cast(dtype), value)

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        return value if value.shape == tuple(shape) else self.add(Reshape(tuple(shape)), value)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        return value if list(order) == list(range(value.rank)) else self.add(Transpose(tuple(order)), value)

    def finish(self, outputs: Mapping[str, Value], constant_inputs: Sequence[str] = ()) -> Graph:
        return Graph(
            tuple(self.inputs),
            tuple(self.nodes),
            tuple(outputs.items()),
            tuple(dict.fromkeys(self.assumptions)),
            tuple(constant_inputs),
        )

    def _name(self) -> str:
        number = len(self._names)
        while (name := f"%{number}") in self._names:
            number += 1
        self._names.add(name)
        return name
