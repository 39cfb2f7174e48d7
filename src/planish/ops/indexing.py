"""Ops that read at positions given by data. A negative position counts from the end of its axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from planish.errors import PlanishError
from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.dtype import Array
from planish.ir.expression import Expr
from planish.ir.kernel import Axes
from planish.ir.size import Size, Symbol
from planish.ir.tensor import TensorType, Value
from planish.ops.base import MapOp, require, require_axes


def require_positions(value: Value) -> None:
    require(value.dtype.is_signed_integer, f"indices must be signed integers, not {value.dtype}")


def checked_positions(positions: Array, extent: int) -> Array:
    outside = positions[(positions < -extent) | (positions >= extent)]
    if outside.size:
        raise PlanishError(f"index {outside[0]} is outside an axis of length {extent}")
    return positions


def _position(output: Value, extent: Size, number: int = 0) -> Symbol:
    """A symbol for a looked-up position. The result's name keeps it apart from other nodes' when fusing."""
    return sizes.axis(f"at{number}:{output.name}", extent)


@dataclass(frozen=True)
class Gather(MapOp):
    """Whole slices of the first input along `axis`, chosen by the second."""

    axis: int

    def result(self, inputs: Sequence[Value]) -> TensorType:
        table, positions = inputs
        require_axes(table, [self.axis])
        require_positions(positions)
        return TensorType(
            table.dtype, table.shape[: self.axis] + positions.shape + table.shape[self.axis + 1 :]
        )

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        table, positions = inputs
        index: tuple[Any, ...] = (
            *[slice(None)] * self.axis,
            checked_positions(positions, table.shape[self.axis]),
        )
        return np.asarray(table[index])

    def element(self, inputs: Sequence[Value], output: Value, index: Axes) -> Expr:
        table, positions = inputs
        at, end = _position(output, table.shape[self.axis]), self.axis + positions.rank
        body = ex.load(table, (*index[: self.axis], at, *index[end:]))
        return ex.lookup(at, ex.load(positions, index[self.axis : end]), body)


@dataclass(frozen=True)
class GatherElements(MapOp):
    """One element for each position. On the other axes, the positions must be no longer than the table."""

    axis: int

    def result(self, inputs: Sequence[Value]) -> TensorType:
        table, positions = inputs
        require_axes(table, [self.axis])
        require_positions(positions)
        fits = table.rank == positions.rank and not any(
            axis != self.axis and sizes.at_most(table.shape[axis] + 1, extent)
            for axis, extent in enumerate(positions.shape)
        )
        require(fits, f"indices of shape {positions.shape} do not fit data of shape {table.shape}")
        return TensorType(table.dtype, positions.shape)

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        table, positions = inputs
        index: list[Array] = list(np.indices(positions.shape, sparse=True))
        index[self.axis] = checked_positions(positions, table.shape[self.axis])
        return np.asarray(table[tuple(index)])

    def element(self, inputs: Sequence[Value], output: Value, index: Axes) -> Expr:
        table, positions = inputs
        at = _position(output, table.shape[self.axis])
        body = ex.load(table, (*index[: self.axis], at, *index[self.axis + 1 :]))
        return ex.lookup(at, ex.load(positions, index), body)


@dataclass(frozen=True)
class GatherND(MapOp):
    """Slices addressed by the tuples along the positions' last axis, after `batch_axes` shared axes."""

    batch_axes: int = 0

    def result(self, inputs: Sequence[Value]) -> TensorType:
        table, positions = inputs
        require_positions(positions)
        shared, width = self.batch_axes, positions.shape[-1] if positions.rank else 0
        fits = isinstance(width, int) and 1 <= width <= table.rank - shared and 0 <= shared < positions.rank
        fits = fits and table.shape[:shared] == positions.shape[:shared]
        require(fits, f"indices of shape {positions.shape} do not fit data of shape {table.shape}")
        assert isinstance(width, int)
        return TensorType(table.dtype, positions.shape[:-1] + table.shape[shared + width :])

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        table, positions = inputs
        index: list[Array] = list(np.indices(positions.shape[:-1], sparse=True))[: self.batch_axes]
        for number in range(positions.shape[-1]):
            index.append(checked_positions(positions[..., number], table.shape[len(index)]))
        return np.asarray(table[tuple(index)])

    def element(self, inputs: Sequence[Value], output: Value, index: Axes) -> Expr:
        table, positions = inputs
        shared, outer = self.batch_axes, positions.rank - 1
        looked_up = table.shape[shared : table.rank - (output.rank - outer)]
        at = [_position(output, extent, number) for number, extent in enumerate(looked_up)]
        body: Expr = ex.load(table, (*index[:shared], *at, *index[outer:]))
        for number, symbol in enumerate(at):
            body = ex.lookup(symbol, ex.load(positions, (*index[:outer], number)), body)
        return body
