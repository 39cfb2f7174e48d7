"""Operators that read at positions given by a tensor."""

from __future__ import annotations

import numpy as np

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Indexing")

_LONGEST_TRAIL = 16  # How many ops are searched for the range that a tensor of indices came from.


def _progression(g: ModelBuilder, indices: Value, extent: Size) -> tuple[Size, int] | None:
    """The start and step, if the indices in row-major order are evenly spaced positions on the axis."""
    array = g.known_array(indices)
    if array is not None and array.size:
        flat = array.astype(np.int64).ravel()
        for end in (int(flat.min()), int(flat.max())):
            g.assume_at_most(end + 1 if end >= 0 else -end, extent, f"reads index {end} of an axis")
        steps = np.unique(np.diff(flat)).tolist() or [1]
        if len(steps) > 1 or steps[0] == 0 or (flat[0] < 0) != (flat[-1] < 0):
            return None
        return int(flat[0]) + (extent if flat[0] < 0 else 0), steps[0]
    found = _symbolic_progression(g, indices)
    if found is None or indices.count == 0:
        return None
    start, step = found
    last, need = start + (indices.count - 1) * step, f"reads positions from a table of {extent}"
    if sizes.at_most(0, start) and sizes.at_most(1, indices.count):
        g.assume_at_most(last + 1, extent, need)
        return start, step
    if sizes.at_most(last, -1) and sizes.at_most(1, indices.count):
        g.assume_at_most(-start, extent, need)
        return start + extent, step
    return None


def _symbolic_progression(g: ModelBuilder, indices: Value) -> tuple[Size, int] | None:
    """Follow reshapes, and sums and products with one size, back to a range or a single size."""
    start: Size = 0
    step = 1
    for _ in range(_LONGEST_TRAIL):
        if indices.count == 1 and (single := g.known_sizes(indices)) is not None:
            return start + step * single[0], 1
        node = g.producers.get(indices)
        if node is None or indices.dtype not in (DType.I32, DType.I64):
            return None
        match node.op:
            case ops.Iota():
                return start, step
            case ops.Reshape() | ops.Cast():
                indices = node.inputs[0]
            case ops.Elementwise(Fn.ADD | Fn.MUL as function):
                indices, other = node.inputs if node.inputs[1].count == 1 else node.inputs[::-1]
                amount = g.known_sizes(other) if other.count == 1 else None
                if amount is not None and function is Fn.ADD:
                    start += step * amount[0]
                elif amount is not None and isinstance(amount[0], int) and amount[0] > 0:
                    step *= amount[0]
                else:
                    return None
            case _:
                return None
    return None


def from_the_front(g: ModelBuilder, positions: Value, extent: Size) -> Value:
    """Positions as int64, negative ones counted from the end. One outside the axis fails the run."""
    return g.add(ops.Gather(0), g.positions(extent), positions)


def below(g: ModelBuilder, numbers: Value, limit: Size) -> Value:
    """The same int64 numbers. One that is negative, or not below the limit, fails the run."""
    too_low = g.apply(Fn.MIN, numbers, g.scalar(-1 - limit))
    return from_the_front(g, g.apply(Fn.SELECT, g.apply(Fn.LESS, numbers, 0), too_low, numbers), limit)


@family.converts("Gather")
def _gather(g: ModelBuilder, node: Call) -> Value:
    table, indices = node.inputs
    axis = node.axis(table.rank)
    require(indices.dtype.is_signed_integer, f"indices must be signed integers, not {indices.dtype}")
    if (found := _progression(g, indices, table.shape[axis])) is None:
        return g.add(ops.Gather(axis), table, indices)
    rows = g.take(table, axis, found[0], indices.count, found[1])
    return g.reshape(rows, table.shape[:axis] + indices.shape + table.shape[axis + 1 :])


@family.converts("GatherElements")
def _gather_elements(g: ModelBuilder, node: Call) -> Value:
    table = node.input(0)
    indices, axis = node.input(1, table.rank), node.axis(table.rank)
    for other, (count, extent) in enumerate(zip(indices.shape, table.shape, strict=True)):
        if other != axis:
            g.assume_at_most(count, extent, f"needs indices {indices.shape} to fit data {table.shape}")
    return g.add(ops.GatherElements(axis), table, indices)


@family.converts("GatherND")
def _gather_nd(g: ModelBuilder, node: Call) -> Value:
    table, indices, shared = node.input(0), node.input(1), node.integer("batch_dims", 0)
    require(0 <= shared < min(table.rank, indices.rank), f"batch_dims is {shared}")
    need = f"needs its data and indices to share their first {shared} axes"
    indices = g.conform(indices, table.shape[:shared] + indices.shape[shared:], need)
    return g.add(ops.GatherND(shared), table, indices)


@family.converts("OneHot")
def _one_hot(g: ModelBuilder, node: Call) -> Value:
    indices, values = g.cast(node.input(0), DType.I64), g.conform(node.input(2), [2], "takes two values")
    depth = node.size(1) if g.known_array(node.scalar(1)) is None else int(node.array(1).item())
    g.assume_at_most(0, depth, "needs a depth that is not negative")
    axis = node.axis(indices.rank + 1)
    indices = g.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    if node.opset >= 11:
        indices = g.apply(
            Fn.SELECT, g.apply(Fn.LESS, indices, 0), g.apply(Fn.ADD, indices, g.scalar(depth)), indices
        )
    hot = g.apply(Fn.EQUAL, indices, g.positions(depth, axis, indices.rank))
    return g.apply(Fn.SELECT, hot, g.take(values, 0, 1, 1), g.take(values, 0, 0, 1))


@family.converts("ReverseSequence")
def _reverse_sequence(g: ModelBuilder, node: Call) -> Value:
    x, batch, time = node.input(0, least_rank=2), node.integer("batch_axis"), node.integer("time_axis")
    require({batch, time} == {0, 1}, "its batch_axis and time_axis must be 0 and 1, in some order")
    lengths = g.conform(node.input(1), [x.shape[batch]], "needs one length for each sequence")
    lengths = g.along(below(g, lengths, x.shape[time] + 1), batch, x.rank)
    steps = g.positions(x.shape[time], time, x.rank)
    mirrored = g.apply(Fn.SUB, g.apply(Fn.SUB, lengths, 1), steps)
    positions = g.apply(Fn.SELECT, g.apply(Fn.LESS, steps, lengths), mirrored, steps)
    return g.add(ops.GatherElements(time), x, g.broadcast(positions, x.shape))
