"""Convolution and pooling."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from planish import ops
from planish.frontends.builder import ModelBuilder, replaced
from planish.frontends.dimensions import LARGEST_BOUND
from planish.frontends.onnx.call import Call, Family
from planish.frontends.onnx.operators.reductions import lp_norm, mean, reduce
from planish.ir import size as sizes
from planish.ir.expression import Fn
from planish.ir.size import Shape, Size
from planish.ir.tensor import Value
from planish.ops.base import common_dtype, require

family = Family("Convolution and pooling")


@dataclass(frozen=True)
class WindowAxis:
    """What a node's attributes say about one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def per_axis(node: Call, name: str, count: int, least: int) -> list[int]:
    """An attribute with `count` entries, which are all `least` if it is left out."""
    found = node.integers(name, []) or [least] * count
    require(len(found) == count, f"attribute {name!r} has {len(found)} entries instead of {count}")
    require(
        least <= min(found) and max(found) <= LARGEST_BOUND, f"attribute {name!r} is out of range: {found}"
    )
    return found


def auto_pad(node: Call) -> str:
    if node.text("auto_pad", "") == "":
        return "NOTSET"
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def window_axes(node: Call, taps: Sequence[Size]) -> list[WindowAxis]:
    rank, counts = node.input(0, least_rank=3).rank - 2, [n for n in taps if isinstance(n, int) and n >= 1]
    require(
        len(counts) == len(taps) == rank, f"its kernel {tuple(taps)} must be {rank} fixed, positive sizes"
    )
    stated = node.integers("kernel_shape", counts)
    require(stated == counts, f"its kernel_shape is {stated}, but its weights have {counts}")
    pads = per_axis(node, "pads", 2 * rank, 0) if auto_pad(node) == "NOTSET" else [0] * 2 * rank
    steps = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    return list(map(WindowAxis, counts, *steps, pads[:rank], pads[rank:]))


def sliding(g: ModelBuilder, node: Call, taps: Sequence[Size]) -> tuple[ops.Sliding, Shape]:
    """The windows, and the extents of the input with its padding."""
    axes, mode = window_axes(node, taps), auto_pad(node)
    befores, outputs, padded = [], [], []
    for axis, extent in zip(axes, node.input(0).shape[2:], strict=True):
        before: Size = axis.before
        total: Size = axis.before + axis.after
        if mode.startswith("SAME"):
            count = sizes.ceil_divide(extent, axis.stride)
            total = sizes.maximum(axis.span - 1 - (extent - 1) % axis.stride, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        else:
            rounds_up = node.flag("ceil_mode") and mode == "NOTSET"
            # Rounding up adds a last, partial window, but never one that starts in the padding.
            slack = min(axis.stride - 1, axis.span - 1 - axis.after) if rounds_up else 0
            need = f"needs room for its window of {axis.span}"
            g.assume_at_most(axis.span - total - slack, extent, need)
            count = (extent + total + slack - axis.span) // axis.stride + 1
        befores.append(before)
        outputs.append(count)
        padded.append(extent + total)
    window = ops.Sliding(
        tuple(axis.taps for axis in axes),
        tuple(axis.stride for axis in axes),
        tuple(axis.dilation for axis in axes),
        tuple(befores),
        tuple(outputs),
    )
    return window, tuple(padded)


def tap_positions(g: ModelBuilder, window: ops.Sliding) -> list[Value]:
    """For each axis, the positions that are read. They broadcast to (outputs..., taps...)."""
    rank, found = len(window.taps), []
    for axis in range(rank):
        starts = g.apply(Fn.MUL, g.positions(window.outputs[axis], axis, 2 * rank), window.strides[axis])
        steps = g.apply(Fn.MUL, g.positions(window.taps[axis], rank + axis, 2 * rank), window.dilations[axis])
        found.append(g.apply(Fn.ADD, g.apply(Fn.SUB, starts, g.scalar(window.before[axis])), steps))
    return found


def row_major(g: ModelBuilder, index: Sequence[Value], shape: Sequence[Size]) -> Value:
    position = index[0]
    for at, extent in zip(index[1:], shape[1:], strict=True):
        position = g.apply(Fn.ADD, g.apply(Fn.MUL, position, g.scalar(extent)), at)
    return position


def with_bias(g: ModelBuilder, node: Call, y: Value) -> Value:
    """A convolution's result, from its sums."""
    if (bias := node.optional(2)) is not None:
        bias = g.conform(bias, y.shape[1:2], "needs one bias for each output channel")
        y = g.apply(Fn.ADD, y, g.along(g.widen(bias), 0, y.rank - 1))
    return g.cast(y, common_dtype(node.inputs))


@family.converts("Conv")
def _conv(g: ModelBuilder, node: Call) -> Value:
    x, groups = node.input(0, least_rank=3), node.integer("group")
    weights = node.input(1, x.rank)
    require(groups >= 1, f"it has {groups} groups")
    need = f"has weights of shape {weights.shape} in {groups} group(s) for data of shape {x.shape}"
    x = g.conform(x, replaced(x.shape, 1, weights.shape[1] * groups), need)
    window, _ = sliding(g, node, weights.shape[2:])
    return with_bias(g, node, g.add(ops.Conv(window, groups), g.widen(x), g.widen(weights)))


def _peak_positions(g: ModelBuilder, node: Call, x: Value, peaks: Value, window: ops.Sliding) -> Value:
    """Where each window's first largest element lies in the flattened input."""
    extents, plane, index, inside = x.shape[2:], sizes.product(x.shape[2:]), [], []
    for wanted, extent in zip(tap_positions(g, window), extents, strict=True):
        index.append(g.apply(Fn.MIN, g.apply(Fn.MAX, wanted, 0), g.scalar(extent - 1)))
        inside.append(g.apply(Fn.EQUAL, index[-1], wanted))
    at = row_major(g, index, extents)
    seen = g.add(ops.Gather(2), g.reshape(x, (*x.shape[:2], plane)), at)
    hit = g.apply(Fn.EQUAL, seen, g.reshape(peaks, peaks.shape + (1,) * len(extents)))
    hit = g.apply(Fn.OR, hit, g.apply(Fn.NOT, g.apply(Fn.EQUAL, seen, seen)))
    hit = functools.reduce(functools.partial(g.apply, Fn.AND), inside, hit)
    first = reduce(g, g.apply(Fn.SELECT, hit, at, g.scalar(plane - 1)), Fn.MIN, range(x.rank, seen.rank))
    first = g.reshape(first, peaks.shape)
    if node.flag("storage_order"):
        index = []
        for extent in reversed(extents):
            index.append(g.apply(Fn.MOD, first, g.scalar(extent)))
            first = g.apply(Fn.DIV, first, g.scalar(extent))
        first = row_major(g, index, extents[::-1])
    leading = [g.positions(x.shape[axis], axis, x.rank) for axis in (0, 1)]
    return row_major(g, [*leading, first], (*x.shape[:2], plane))


@family.converts("MaxPool")
def _max_pool(g: ModelBuilder, node: Call) -> list[Value]:
    x, (window, _) = g.widen(node.input(0)), sliding(g, node, node.integers("kernel_shape"))
    peaks = g.add(ops.Pool(Fn.MAX, window), x)
    y = g.cast(peaks, node.input(0).dtype)
    return [y, _peak_positions(g, node, x, peaks, window)] if node.wants(1) else [y]


@family.converts(
    "AveragePool",
    note="With `count_include_pad`, the divisor counts the padding, but not what `ceil_mode` adds beyond it.",
)
def _average_pool(g: ModelBuilder, node: Call) -> Value:
    x = g.widen(node.input(0))
    window, padded = sliding(g, node, node.integers("kernel_shape"))
    counted, extents = window, x.shape[2:]
    if node.flag("count_include_pad"):
        counted, extents = dataclasses.replace(window, before=(0,) * len(padded)), padded
    count: Value | int = math.prod(window.taps)
    if any(n != 0 for n in counted.before) or not all(map(sizes.at_most, counted.spans, extents)):
        count = g.add(ops.Pool(Fn.ADD, counted), g.full((1, 1, *extents), 1, x.dtype))
    return g.cast(g.apply(Fn.DIV, g.add(ops.Pool(Fn.ADD, window), x), count), node.input(0).dtype)


@family.converts("LpPool")
def _lp_pool(g: ModelBuilder, node: Call) -> Value:
    x, (window, _) = node.input(0), sliding(g, node, node.integers("kernel_shape"))
    y = lp_norm(g, g.widen(x), node.integer("p"), functools.partial(g.add, ops.Pool(Fn.ADD, window)))
    return g.cast(y, x.dtype)


@family.converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def _global_pool(g: ModelBuilder, node: Call) -> Value:
    source = node.input(0, least_rank=2)
    x, axes = g.widen(source), range(2, source.rank)
    if node.schema.name == "GlobalLpPool":
        y = lp_norm(g, x, node.integer("p"), lambda powers: reduce(g, powers, Fn.ADD, axes))
    else:
        y = reduce(g, x, Fn.MAX, axes) if node.schema.name == "GlobalMaxPool" else mean(g, x, axes)
    return g.cast(y, source.dtype)
