"""Casts, with the standard's rules for the floats of eight bits."""

from __future__ import annotations

import math

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.frontends.onnx.tensors import element_type
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.tensor import Value

family = Family("Casts")

_FRACTION = (1 << 52) - 1  # Of a float64's bits.


def clamp(g: ModelBuilder, x: Value, low: float, high: float) -> Value:
    return g.apply(Fn.MIN, g.apply(Fn.MAX, x, low), high)


def convert(g: ModelBuilder, node: Call, x: Value, dtype: DType) -> Value:
    """A cast that follows the node's `saturate` and `round_mode`, or their defaults where it has none."""
    if dtype.is_tiny and dtype.is_integer and x.dtype.is_float:
        # The standard leaves a value out of range undefined. It becomes zero, as in ml_dtypes.
        x = g.cast(x, x.dtype.computed)
        x = g.apply(Fn.SELECT, g.apply(Fn.EQUAL, clamp(g, x, dtype.lowest, dtype.highest), x), x, 0)
    if not dtype.is_float or dtype.bits != 8 or (x.dtype is dtype and dtype is not DType.F8E5M2):
        return g.cast(x, dtype)
    saturate = bool(node.integer("saturate", 1))
    if dtype is DType.F8E8M0:
        return _to_power_of_two(g, x, saturate, node.choice("round_mode", "up", "down", "nearest"))
    if not saturate:
        return g.cast(x, dtype)
    # An integer that float32 rounds is far past every limit.
    x = x if x.dtype is DType.F64 else g.cast(x, DType.F32)
    y = clamp(g, x, -dtype.largest, dtype.largest)
    if node.opset < 24 and dtype in (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ):  # Infinity becomes NaN.
        y = g.apply(Fn.SELECT, g.apply(Fn.LESS, g.apply(Fn.ABS, x), math.inf), y, x)
    return g.cast(y, dtype)


def _to_power_of_two(g: ModelBuilder, x: Value, saturate: bool, mode: str) -> Value:
    """Works in float64, where the lowest power is a normal number. The sign is dropped."""
    largest = DType.F8E8M0.largest
    size = g.apply(Fn.ABS, g.cast(x, DType.F64))
    within = clamp(g, size, 1 / largest, largest)
    bits = g.add(ops.BitCast(DType.I64), within)
    carry = {"up": _FRACTION, "nearest": 1 << 51, "down": 0}[mode]
    power = g.add(ops.BitCast(DType.F64), g.apply(Fn.AND, g.apply(Fn.ADD, bits, carry), ~_FRACTION))
    valid = g.apply(Fn.EQUAL, within, within if saturate else size)
    return g.cast(g.apply(Fn.SELECT, valid, power, math.nan), DType.F8E8M0)


@family.converts("Cast")
def _cast(g: ModelBuilder, node: Call) -> Value:
    return convert(g, node, node.input(0), element_type(node.integer("to"), "its result"))


@family.converts("CastLike")
def _cast_like(g: ModelBuilder, node: Call) -> Value:
    return convert(g, node, node.input(0), node.input(1).dtype)


@family.converts("BitCast")
def _bit_cast(g: ModelBuilder, node: Call) -> Value:
    return g.add(ops.BitCast(element_type(node.integer("to"), "its result")), node.input(0))
