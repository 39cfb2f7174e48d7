"""Operators that make a tensor from attributes and sizes."""

from __future__ import annotations

import math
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
    return g.broadcast(g.constant(array.reshape(())), checked_shape(g, node.sizes(0)))


@family.converts("Range", note="Its length must follow from constants and shapes.")
def _range(g: ModelBuilder, node: Call) -> Value:
    dtype = common_dtype(node.inputs)
    first, limit, step = (g.widen(node.scalar(number)) for number in range(3))
    count: Size
    if dtype.is_float and all(g.known_array(x) is not None for x in node.inputs):
        span = g.known_array(g.apply(Fn.SUB, g.cast(limit, DType.F64), g.cast(first, DType.F64)))
        assert span is not None
        require(node.array(2).item() != 0, "its step is zero")
        count = max(math.ceil(span.item() / float(node.array(2).item())), 0)
    else:
        start, end, delta = map(node.size, range(3))
        if sizes.at_most(delta, -1):
            start, end, delta = -start, -end, -delta
        g.assume_at_most(1, delta, "needs a step that is not zero")
        count = sizes.maximum(sizes.ceil_divide(end - start, delta), 0)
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
