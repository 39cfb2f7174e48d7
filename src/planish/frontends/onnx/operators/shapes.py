"""Operators that read a shape, or give the same elements another one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from planish.frontends.builder import ModelBuilder
from planish.frontends.dimensions import differ
from planish.frontends.onnx.call import Call, Family, checked_axes
from planish.frontends.onnx.operators.sources import checked_shape
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Shapes")


@family.converts("Shape")
def _shape(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    extents = x.shape[node.integer("start", 0) : node.integer("end", x.rank)]
    return g.tensor_of_sizes(extents, [len(extents)])


@family.converts("Size")
def _size(g: ModelBuilder, node: Call) -> Value:
    return g.scalar(node.input(0).count)


@family.converts("Identity")
def _identity(g: ModelBuilder, node: Call) -> Value:
    return node.input(0)


@family.converts("Dropout", note="Not in training mode, unless the ratio is zero.")
def _dropout(g: ModelBuilder, node: Call) -> list[Value]:
    x = node.input(0)
    if node.optional(2) is not None and node.array(2).any():
        require(node.optional(1) is not None and not node.array(1).any(), "training mode is not supported")
    return [x, g.full(x.shape, 1, DType.BOOL if node.opset >= 10 else x.dtype)]


def _cancelled(left: Sequence[Size], right: Sequence[Size]) -> tuple[Size, Size]:
    """The two products without the factors that they share, which the algebra could not find again."""
    ours, theirs = Counter(left), Counter(right)
    return sizes.product((ours - theirs).elements()), sizes.product((theirs - ours).elements())


@family.converts("Reshape")
def _reshape(g: ModelBuilder, node: Call) -> Value:
    x, shape = node.input(0), node.sizes(1)
    need = f"reshapes {x.shape} to {tuple(shape)}"
    if not node.flag("allowzero"):
        require(0 not in shape[x.rank :], f"it {need}, where a 0 has no axis to copy")
        shape = [x.shape[axis] if extent == 0 else extent for axis, extent in enumerate(shape)]
    require(shape.count(-1) <= 1, f"it {need}, with more than one -1")
    given = checked_shape(g, [extent for extent in shape if extent != -1])
    if -1 in shape:
        count, divisor = _cancelled(x.shape, given)
        g.assume_at_most(1, divisor, need)
        shape[shape.index(-1)] = count // divisor
    counts = x.count, sizes.product(shape)
    if not isinstance(counts[0], int) and sizes.at_most(1, counts[0]):  # No shared factor is zero.
        counts = _cancelled(x.shape, shape)
    g.assume_equal(*counts, f"{need}, which must keep the number of elements")
    return g.reshape(x, shape)


@family.converts("Flatten")
def _flatten(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    axis = x.rank if node.integer("axis") == x.rank else node.axis(x.rank)
    return g.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@family.converts("Squeeze", note="Constant axes. Without any, symbolic sizes must not be 1.")
def _squeeze(g: ModelBuilder, node: Call) -> Value:
    x, listed = node.input(0), node.listed("axes", 1)
    if listed is None or (not listed and node.opset < 13):
        axes = [axis for axis, extent in enumerate(x.shape) if extent == 1]
        for extent in x.shape:
            if not isinstance(extent, int) and not differ(extent, 1):
                g.assume_at_most(2, extent, "drops every axis of length 1, so the result's rank would change")
    else:
        axes = checked_axes(listed, x.rank)
        for axis in axes:
            g.assume_equal(x.shape[axis], 1, f"drops axis {axis} of {x.shape}, whose length must be 1")
    return g.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


@family.converts("Unsqueeze", note="Constant axes.")
def _unsqueeze(g: ModelBuilder, node: Call) -> Value:
    x, listed = node.input(0), node.listed("axes", 1) or []
    shape = list(x.shape)
    for axis in sorted(checked_axes(listed, x.rank + len(listed))):
        shape.insert(axis, 1)
    return g.reshape(x, shape)


@family.converts("Expand")
def _expand(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    return g.broadcast(x, g.common_shape(x.shape, checked_shape(g, node.sizes(1))))
