"""Operators that choose elements by their values, and whose results' sizes may depend on those."""

from __future__ import annotations

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.frontends.onnx.operators.scatter import scatter_rows
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Selection")


def true_positions(g: ModelBuilder, mask: Value) -> Value:
    """The row-major positions at which a boolean tensor is true."""
    length = mask.count
    mask = g.reshape(mask, [length])
    flags = g.cast(mask, DType.I64)
    count = g.measure(g.add(ops.Reduce(Fn.ADD, (0,)), flags), 0, length, "counts what it selects")
    # Each true element has a place of its own, and the others share a spare one before those.
    places = g.apply(Fn.MUL, g.add(ops.CumSum(0), flags), flags)
    return g.take(
        scatter_rows(g, g.full([count + 1], 0, DType.I64), places, g.positions(length)), 0, 1, count
    )


def pick(g: ModelBuilder, table: Value, positions: Value, axis: int = 0) -> Value:
    return g.add(ops.Gather(axis), table, positions)


@family.converts("TopK")
def _top_k(g: ModelBuilder, node: Call) -> list[Value]:
    x = node.input(0)
    axis = node.axis(x.rank)
    count = node.integer("k") if node.opset < 10 else node.size(1, 0, x.shape[axis])
    g.assume_at_most(0, count, "needs a k that is not negative")
    g.assume_at_most(count, x.shape[axis], "needs at least k elements")
    order = g.add(ops.Sort(axis, bool(node.integer("largest", 1)), count), x)
    return [g.add(ops.GatherElements(axis), x, order), order]


@family.converts("NonZero")
def _non_zero(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    found = g.along(true_positions(g, g.cast(x, DType.BOOL)), 1, 2)
    if x.rank <= 1:
        return g.take(found, 0, 0, x.rank)
    strides = g.tensor_of_sizes([sizes.product(x.shape[axis + 1 :]) for axis in range(x.rank)], (x.rank, 1))
    return g.apply(Fn.MOD, g.apply(Fn.DIV, found, strides), g.tensor_of_sizes(x.shape, (x.rank, 1)))


def _along_axis(g: ModelBuilder, node: Call) -> tuple[Value, int]:
    """The first input and the axis to select along. Without an axis, the input is flattened."""
    x = node.input(0)
    return (x, node.axis(x.rank)) if "axis" in node.attributes else (g.reshape(x, [x.count]), 0)


@family.converts("Compress")
def _compress(g: ModelBuilder, node: Call) -> Value:
    (x, axis), condition = _along_axis(g, node), node.input(1, 1)
    require(condition.dtype is DType.BOOL, f"its condition must be bool, not {condition.dtype}")
    return pick(g, x, true_positions(g, condition), axis)


def _row_order(g: ModelBuilder, rows: Value) -> Value:
    """The stable dictionary order of a matrix's rows, from sorting by each column, the last one first."""
    count, width = rows.shape
    if width == 1:
        return g.add(ops.Sort(0), g.reshape(rows, [count]))
    body, trip = ops.GraphBuilder(), g.symbol()
    body.origins = g.origins
    order, table = body.input("order", DType.I64, [count]), body.input("rows", rows.dtype, rows.shape)
    column = body.reshape(body.add(ops.Slice((0, width - 1 - trip), (1, 1), (count, 1)), table), [count])
    order = body.add(ops.Gather(0), order, body.add(ops.Sort(0), body.add(ops.Gather(0), column, order)))
    loop = ops.Loop(body.finish({"going": body.constant(True), "order": order}), trip, width, 1)
    return g.add_all(loop, g.constant(True), g.positions(count), rows)[1]


def _differ(g: ModelBuilder, left: Value, right: Value) -> Value:
    """Every NaN counts as the same value."""
    differ = g.apply(Fn.NOT, g.apply(Fn.EQUAL, left, right))
    if not left.dtype.is_float:
        return differ
    return g.apply(Fn.AND, differ, g.apply(Fn.OR, *(g.apply(Fn.EQUAL, x, x) for x in (left, right))))


@family.converts("Unique", note="All NaNs count as one value, the largest.")
def _unique(g: ModelBuilder, node: Call) -> list[Value]:
    x, axis = _along_axis(g, node)
    count, others = x.shape[axis], [number for number in range(x.rank) if number != axis]
    rows = g.reshape(g.transpose(x, [axis, *others]), (count, sizes.product(x.shape[n] for n in others)))
    order = _row_order(g, rows)
    rows = pick(g, rows, order)
    changes = _differ(g, rows, g.take(g.pad(rows, (1, 0), (0, 0)), 0, 0, count))
    changes = g.reshape(g.add(ops.Reduce(Fn.MAX, (1,)), changes), [count])
    opens = g.apply(Fn.OR, changes, g.apply(Fn.EQUAL, g.positions(count), 0))
    starts = true_positions(g, opens)
    (groups,) = starts.shape
    ends = g.take(g.concat([starts, g.tensor_of_sizes([count], [1])], 0), 0, 1, groups)
    first, counts = pick(g, order, starts), g.apply(Fn.SUB, ends, starts)
    group = g.apply(Fn.SUB, g.add(ops.CumSum(0), g.cast(opens, DType.I64)), 1)
    if not node.flag("sorted"):
        arrival = g.add(ops.Sort(0), first)
        first, counts = pick(g, first, arrival), pick(g, counts, arrival)
        group = pick(g, scatter_rows(g, arrival, arrival, g.positions(groups)), group)
    return [pick(g, x, first, axis), first, scatter_rows(g, order, order, group), counts]
