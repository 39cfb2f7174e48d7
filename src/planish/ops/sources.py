"""Ops without inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.expression import Expr
from planish.ir.kernel import Axes, Stage
from planish.ir.size import Size
from planish.ir.tensor import TensorType, Value
from planish.ops.base import MapOp, SingleOp, concrete


@dataclass(frozen=True, eq=False)
class Constant(SingleOp):
    """A tensor known when compiling. The array is never written, and may be a strided or broadcast view."""

    array: Array

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(DType.of(self.array.dtype), self.array.shape)

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        return self.array

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        return ()  # Its elements are among the weights before any kernel runs.

    @property
    def attributes(self) -> dict[str, object]:
        return {"value": self.array.tolist()} if self.array.size <= 8 else {}


@dataclass(frozen=True)
class Iota(MapOp):
    """The int64 vector 0, 1, ..., length - 1."""

    length: Size

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(DType.I64, (self.length,))

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        return np.arange(sizes.evaluate(self.length, symbols), dtype=np.int64)

    def element(self, inputs: Sequence[Value], output: Value, index: Axes) -> Expr:
        return ex.number(index[0], DType.I64)


@dataclass(frozen=True)
class Sizes(MapOp):
    """Sizes used as data: an int64 tensor that holds `values` in row-major order."""

    values: tuple[Size, ...]
    shape: tuple[int, ...]

    def result(self, inputs: Sequence[Value]) -> TensorType:
        return TensorType(DType.I64, self.shape)

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        return np.array(concrete(self.values, symbols), np.int64).reshape(self.shape)

    def element(self, inputs: Sequence[Value], output: Value, index: Axes) -> Expr:
        position = sizes.flatten(index, self.shape)

        def choose(first: int, stop: int) -> Expr:
            if stop - first <= 1:
                return ex.number(self.values[first] if self.values else 0, DType.I64)
            middle = (first + stop) // 2
            return ex.guard([position - middle], choose(middle, stop), choose(first, middle))

        return choose(0, len(self.values))
