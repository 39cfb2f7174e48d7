"""Operators that rearrange, cut, join, repeat or pad."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.dimensions import LARGEST_BOUND
from planish.frontends.folding import is_below
from planish.frontends.onnx.call import Call, Family, checked_axes
from planish.frontends.onnx.operators.sources import checked_shape, diagonal_offsets
from planish.ir import size as sizes
from planish.ir.expression import Fn
from planish.ir.size import Shape, Size
from planish.ir.tensor import Value
from planish.ops.base import common_dtype, require

family = Family("Moving elements")
family.expands("CenterCropPad")


@family.converts("Transpose")
def _transpose(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    return g.transpose(x, node.integers("perm", range(x.rank)[::-1]))


@family.converts("Concat")
def _concat(g: ModelBuilder, node: Call) -> Value:
    common_dtype(node.inputs)
    return g.concat(node.inputs, node.axis(node.input(0).rank))


def _clamped(at: Size, extent: Size, low: int, high: Size) -> Size:
    """A slice's start or end, counted from the front."""
    if isinstance(at, int) and not isinstance(extent, int) and abs(at) >= LARGEST_BOUND:
        return high if at > 0 else sizes.minimum(low, high)
    return sizes.minimum(sizes.maximum(at + is_below(at, 0) * extent, low), high)


@family.converts("Slice", note="Constant axes and steps.")
def _slice(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    firsts: Sequence[Size] = node.integers("starts") if node.opset < 10 else node.sizes(1)
    ends: Sequence[Size] = node.integers("ends") if node.opset < 10 else node.sizes(2)
    axes = checked_axes(node.listed("axes", 3) or range(len(firsts)), x.rank)
    strides = node.listed("steps", 4) or [1] * len(firsts)
    require(len(firsts) == len(ends) == len(axes) == len(strides), "its lists differ in length")
    require(0 not in strides, "a step is zero")
    starts: list[Size] = [0] * x.rank
    steps, shape = [1] * x.rank, list(x.shape)
    for axis, first, end, stride in zip(axes, firsts, ends, strides, strict=True):
        extent = x.shape[axis]
        if stride > 0:
            start = _clamped(first, extent, 0, extent)
            distance = _clamped(end, extent, 0, extent) - start
        else:
            start = _clamped(first, extent, 0, extent - 1)
            distance = start - _clamped(end, extent, -1, extent - 1)
        size = min(abs(stride), extent + 1 if isinstance(extent, int) else LARGEST_BOUND)
        shape[axis] = sizes.maximum(sizes.ceil_divide(distance, size), 0)
        starts[axis] = 0 if shape[axis] == 0 else start
        steps[axis] = 1 if shape[axis] in (0, 1) else size if stride > 0 else -size
    return g.slice(x, starts, steps, shape)


@family.converts("Split")
def _split(g: ModelBuilder, node: Call) -> list[Value]:
    x, count = node.input(0), len(node.results)
    axis = node.axis(x.rank)
    lengths: Sequence[Size] = node.integers("split", []) if node.optional(1) is None else node.sizes(1)
    if not lengths and node.opset >= 18:  # The last piece may be shorter.
        require(node.integer("num_outputs", count) == count, f"num_outputs differs from its {count} outputs")
        each = sizes.ceil_divide(x.shape[axis], count)
        lengths = [*[each] * (count - 1), x.shape[axis] - each * (count - 1)]
    lengths = checked_shape(g, lengths or [x.shape[axis] // count] * count)
    require(len(lengths) == count, f"it has {len(lengths)} lengths for {count} outputs")
    g.assume_equal(
        sizes.total(lengths), x.shape[axis], f"needs its pieces to add up to axis {axis} of {x.shape}"
    )
    starts = itertools.accumulate(lengths, initial=0)
    return [g.take(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@family.converts("Tile")
def _tile(g: ModelBuilder, node: Call) -> Value:
    x, repeats = node.input(0), checked_shape(g, node.sizes(1))
    require(len(repeats) == x.rank, f"it has {len(repeats)} repeats for {x.rank} axes")
    pairs = list(zip(repeats, x.shape, strict=True))
    result = [times * extent for times, extent in pairs]
    if all(1 in pair for pair in pairs):
        return g.broadcast(x, result)
    spaced = g.reshape(x, [n for extent in x.shape for n in (1, extent)])
    return g.reshape(g.broadcast(spaced, [n for pair in pairs for n in pair]), result)


_PAD_MODES: dict[str, Literal["edge", "reflect", "wrap"]] = {
    "edge": "edge",
    "reflect": "reflect",
    "wrap": "wrap",
}


def _crop(g: ModelBuilder, x: Value, before: Shape, after: Shape) -> Value:
    """Cut off what the negative amounts ask for."""
    starts = [sizes.maximum(-amount, 0) for amount in before]
    shape = [
        n - start - sizes.maximum(-amount, 0) for n, start, amount in zip(x.shape, starts, after, strict=True)
    ]
    for axis, (kept, extent) in enumerate(zip(shape, x.shape, strict=True)):
        g.assume_at_most(extent - kept, extent, f"cuts elements off axis {axis}")
    return g.slice(x, starts, (1,) * x.rank, shape)


@family.converts("Pad")
def _pad(g: ModelBuilder, node: Call) -> Value:
    """Negative amounts crop. A constant filling may be cropped too; other modes repeat only what is kept."""
    x, mode = node.input(0), node.choice("mode", "constant", *_PAD_MODES)
    amounts: Sequence[Size] = node.integers("pads") if node.opset < 11 else node.sizes(1)
    listed = node.listed("axes", 3)
    axes = checked_axes(range(x.rank) if listed is None else listed, x.rank)
    require(len(amounts) == 2 * len(axes), f"it has {len(amounts)} amounts for {len(axes)} axes")
    before, after = (
        tuple(amounts[half + axes.index(axis)] if axis in axes else 0 for axis in range(x.rank))
        for half in (0, len(axes))
    )
    ahead, behind = (tuple(sizes.maximum(amount, 0) for amount in side) for side in (before, after))
    if all(amount == 0 for amount in ahead + behind):
        return _crop(g, x, before, after)
    if mode == "constant":
        given = node.optional(2)
        filling = node.scalar(2) if given and given.count else g.constant(node.number("value", 0), x.dtype)
        return _crop(g, g.add(ops.Pad(ahead, behind), x, filling), before, after)
    x = _crop(g, x, before, after)
    for axis, extent in enumerate(x.shape):
        if ahead[axis] + behind[axis] != 0:
            g.assume_at_most(1, extent, f"needs an element on axis {axis} to pad with")
    return g.add(ops.Pad(ahead, behind, _PAD_MODES[mode]), x)


@family.converts("Trilu")
def _triangle(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0, least_rank=2)
    offsets, limit = diagonal_offsets(g, *x.shape[-2:]), 0 if node.optional(1) is None else node.scalar(1)
    kept = (
        g.apply(Fn.LESS_EQUAL, limit, offsets)
        if node.flag("upper")
        else g.apply(Fn.LESS_EQUAL, offsets, limit)
    )
    return g.apply(Fn.SELECT, kept, x, 0)


def _block_size(node: Call) -> int:
    block = node.integer("blocksize")
    require(block >= 1, f"its blocksize is {block}")
    return block


@family.converts("DepthToSpace")
def _depth_to_space(g: ModelBuilder, node: Call) -> Value:
    x, block = node.input(0, 4), _block_size(node)
    batch, channels, height, width = x.shape
    g.assume_equal(channels % block**2, 0, f"spreads {channels} channels over blocks of {block}x{block}")
    depth = channels // block**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        y = g.transpose(g.reshape(x, (batch, block, block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        y = g.transpose(g.reshape(x, (batch, depth, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    return g.reshape(y, (batch, depth, height * block, width * block))


@family.converts("SpaceToDepth")
def _space_to_depth(g: ModelBuilder, node: Call) -> Value:
    x, block = node.input(0, 4), _block_size(node)
    batch, channels, height, width = x.shape
    for extent in (height, width):
        g.assume_equal(extent % block, 0, f"cuts {height}x{width} pixels into blocks of {block}x{block}")
    y = g.reshape(x, (batch, channels, height // block, block, width // block, block))
    y = g.transpose(
        y, (0, 3, 5, 1, 2, 4) if node.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    )
    return g.reshape(y, (batch, channels * block**2, height // block, width // block))
