"""Operators that make a tensor from attributes and sizes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.frontends.onnx.tensors import element_type
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Shape, Size
from planish.ir.tensor import Value
from planish.ops.base import common_dtype, require

family = Family("Constants and ranges")
family.expands("BlackmanWindow", "HammingWindow", "HannWindow")


def checked_shape(g: ModelBuilder, extents: Sequence[Size]) -> Shape:
    for extent in extents:
        g.assume_at_most(0, extent, f"needs the sizes {tuple(extents)} not to be negative")
    return tuple(extents)


@family.converts("Constant")
def _constant(g: ModelBuilder, node: Call) -> Value:
    require(len(node.attributes) == 1, "it must have exactly one attribute")
    (name,) = node.attributes
    require("string" not in name, "strings are not supported")
    if name in ("value", "sparse_value"):
        return g.constant(node.context.read(node.attribute(name)))
    return g.constant(node.attribute(name), DType.F32 if "float" in name else DType.I64)


@family.converts("ConstantOfShape")
def _constant_of_shape(g: ModelBuilder, node: Call) -> Value:
    array = node.context.read(node.attribute("value")) if node.attributes else np.zeros((), np.float32)
    require(array.size == 1, f"its value must be one number, not {array.size}")
    return g.broadcast(g.constant(array.reshape(())), node.sizes(0, 0))


def _range_length(g: ModelBuilder, first: Value, limit: Value, step: Value) -> Size:
    need = "needs a step that is not zero"
    known = [numbers[0] for x in (first, limit, step) if (numbers := g.known_sizes(x)) is not None]
    if len(known) == 3 and (sizes.at_most(known[2], -1) or sizes.at_most(0, known[2])):
        start, end, delta = [-n for n in known] if sizes.at_most(known[2], -1) else known
        g.assume_at_most(1, delta, need)
        return sizes.maximum(sizes.ceil_divide(end - start, delta), 0)
    g.measure(g.apply(Fn.EQUAL, step, 0), 0, 0, need)
    first, limit, step = (
        g.cast(x, DType.F64 if x.dtype.is_float else DType.I64) for x in (first, limit, step)
    )
    count = limit if g.known_sizes(first) == [0] else g.apply(Fn.SUB, limit, first)
    if count.dtype.is_float:
        count = g.apply(Fn.MIN, g.apply(Fn.CEIL, g.apply(Fn.DIV, count, step)), 2.0**62)
    elif g.known_sizes(step) != [1]:
        rounding = g.apply(Fn.SUB, step, g.apply(Fn.SIGN, step))
        count = g.apply(Fn.DIV, g.apply(Fn.ADD, count, rounding), step)
    return g.measure(g.apply(Fn.MAX, count, 0), need="needs its number of elements to fit in 31 bits")


@family.converts("Range")
def _range(g: ModelBuilder, node: Call) -> Value:
    dtype = common_dtype(node.inputs)
    first, limit, step = (g.widen(node.scalar(number)) for number in range(3))
    count = _range_length(g, first, limit, step)
    y = g.cast(g.positions(count), first.dtype)
    y = y if g.known_sizes(step) == [1] else g.apply(Fn.MUL, y, step)
    return g.cast(y if g.known_sizes(first) == [0] else g.apply(Fn.ADD, y, first), dtype)


def diagonal_offsets(g: ModelBuilder, rows: Size, columns: Size) -> Value:
    """For each element of a matrix, which diagonal it lies on; those above the main one are positive."""
    return g.apply(Fn.SUB, g.positions(columns, 1, 2), g.positions(rows, 0, 2))


@family.converts("EyeLike")
def _eye_like(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0, 2)
    dtype = element_type(node.integer("dtype"), "its result") if "dtype" in node.attributes else x.dtype
    return g.cast(g.apply(Fn.EQUAL, diagonal_offsets(g, *x.shape), node.integer("k")), dtype)
