"""Tensors as every form sees them: a name and a type."""

from __future__ import annotations

from dataclasses import dataclass

from planish.ir.dtype import DType
from planish.ir.size import Shape, Size, Symbol, product, symbols


@dataclass(frozen=True)
class Value:
    """A tensor. Its name is unique within a graph and is arbitrary text."""

    name: str
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Assumption:
    """Something that a model takes for granted about its sizes, checked as soon as they are known.

    It holds when `left == right` or, if not `equal`, when `left <= right`.
    """

    left: Size
    right: Size
    equal: bool
    reason: str  # Who needs it and why, e.g. "node 'add_3' adds a table of 512 positions".

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols(self.left) | symbols(self.right)

    def __str__(self) -> str:
        return f"{self.left} {'==' if self.equal else '<='} {self.right}"
