"""Where a tensor's elements lie in its buffer. Ops keep logical axes; only buffers have layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from planish.ir import size as sizes
from planish.ir.dtype import Array
from planish.ir.size import Shape, Size

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """The axes in `order`, outermost first.

    If `width` is not 0, the axis `blocked` is cut into blocks of that many elements: the blocks take its
    place in the order, and a block's elements come last of all. The last block may be read whole.
    """

    order: tuple[int, ...]
    blocked: int = 0
    width: int = 0

    @staticmethod
    def row_major(rank: int) -> Layout:
        return Layout(tuple(range(rank)))

    def __str__(self) -> str:
        return str(list(self.order)) + (
            f" with axis {self.blocked} in blocks of {self.width}" * bool(self.width)
        )

    def stored_shape(self, shape: Shape) -> Shape:
        if not self.width:
            return self._arranged(shape)
        return (*self._arranged(shape, sizes.ceil_divide(shape[self.blocked], self.width)), self.width)

    def offset(self, index: Sequence[Size], shape: Shape) -> Size:
        if not self.width:
            return sizes.flatten(self._arranged(index), self.stored_shape(shape))
        at = index[self.blocked]
        return sizes.flatten(
            (*self._arranged(index, at // self.width), at % self.width), self.stored_shape(shape)
        )

    def pack(self, array: Array) -> Array:
        """The stored array: a view of the logical one, unless a block needs filling with zeros."""
        if not self.width:
            return array.transpose(self.order)
        axis = self.blocked
        if missing := -array.shape[axis] % self.width:
            array = np.pad(array, [(0, missing * (number == axis)) for number in range(array.ndim)])
        blocks = array.shape[axis] // self.width
        cut = array.reshape(*array.shape[:axis], blocks, self.width, *array.shape[axis + 1 :])
        return cut.transpose(*(number + (number > axis) for number in self.order), axis + 1)

    def _arranged(self, items: Sequence[T], block: T | None = None) -> tuple[T, ...]:
        return tuple(items[axis] if block is None or axis != self.blocked else block for axis in self.order)
