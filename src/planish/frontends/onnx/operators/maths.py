"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math

import numpy as np

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.tensor import Value
from planish.ops.base import common_dtype

family = Family("Arithmetic and logic")

_DIRECT = {
    name: Fn(name.lower())
    for names in (
        ("Neg", "Abs", "Sign", "Sqrt", "Exp", "Log", "Log1p", "Expm1", "Add", "Sub", "Mul", "Div"),
        ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
        ("Floor", "Ceil", "Round", "Equal", "Less", "Not", "And", "Or", "Xor"),
    )
    for name in names
} | {
    "LessOrEqual": Fn.LESS_EQUAL,
    "BitwiseNot": Fn.NOT,
    "BitwiseAnd": Fn.AND,
    "BitwiseOr": Fn.OR,
    "BitwiseXor": Fn.XOR,
    "Where": Fn.SELECT,
}


@family.converts(*_DIRECT)
def _direct(g: ModelBuilder, node: Call) -> Value:
    return g.apply(_DIRECT[node.schema.name], *node.inputs)


@family.converts("Greater", "GreaterOrEqual")
def _greater(g: ModelBuilder, node: Call) -> Value:
    return g.apply(Fn.LESS if node.schema.name == "Greater" else Fn.LESS_EQUAL, node.input(1), node.input(0))


@family.converts("Max", "Min", "Sum")
def _variadic(g: ModelBuilder, node: Call) -> Value:
    function = {"Max": Fn.MAX, "Min": Fn.MIN, "Sum": Fn.ADD}[node.schema.name]
    return functools.reduce(functools.partial(g.apply, function), node.inputs)


@family.converts("Mean")
def _mean(g: ModelBuilder, node: Call) -> Value:
    total = functools.reduce(functools.partial(g.apply, Fn.ADD), map(g.widen, node.inputs))
    return g.cast(g.apply(Fn.DIV, total, len(node.inputs)), common_dtype(node.inputs))


@family.converts("Reciprocal")
def _reciprocal(g: ModelBuilder, node: Call) -> Value:
    return g.apply(Fn.DIV, 1, node.input(0))


@family.converts("Erf")
def _erf(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    return g.cast(g.apply(Fn.ERF, x if x.dtype.is_float else g.cast(x, DType.F64)), x.dtype)


@family.converts("Mod")
def _mod(g: ModelBuilder, node: Call) -> Value:
    return g.apply(Fn.FMOD if node.flag("fmod") else Fn.MOD, *node.inputs)


@family.converts("BitShift")
def _bit_shift(g: ModelBuilder, node: Call) -> Value:
    left = node.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return g.apply(Fn.SHIFT_LEFT if left else Fn.SHIFT_RIGHT, *node.inputs)


@family.converts("Pow")
def _pow(g: ModelBuilder, node: Call) -> Value:
    """The result has the base's type, but the power is taken in one that holds both operands."""
    base, exponent = node.inputs
    if base.dtype is exponent.dtype or _holds_exactly(g, exponent, base.dtype):
        dtype = base.dtype
    elif base.dtype.is_integer and exponent.dtype.is_integer:
        dtype = DType.I64
    else:
        narrow = all(x.dtype.bytes <= 2 or x.dtype is DType.F32 for x in (base, exponent))
        dtype = DType.F32 if narrow else DType.F64
    return g.cast(g.apply(Fn.POW, g.cast(base, dtype), g.cast(exponent, dtype)), base.dtype)


def _holds_exactly(g: ModelBuilder, value: Value, dtype: DType) -> bool:
    array = g.known_array(value) if value.count == 1 else None
    return array is not None and ops.Cast(dtype).compute([array], {}).item() == array.item()


@family.converts("Clip")
def _clip(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    for number, name, function in ((1, "min", Fn.MAX), (2, "max", Fn.MIN)):
        if node.optional(number) is not None:
            x = g.apply(function, x, node.scalar(number))
        elif name in node.attributes:
            with np.errstate(over="ignore"):
                x = g.apply(function, x, node.number(name))
    return x


@family.converts("IsNaN")
def _is_nan(g: ModelBuilder, node: Call) -> Value:
    return g.apply(Fn.NOT, g.apply(Fn.EQUAL, node.input(0), node.input(0)))


@family.converts("IsInf")
def _is_inf(g: ModelBuilder, node: Call) -> Value:
    x, positive, negative = node.input(0), node.flag("detect_positive"), node.flag("detect_negative")
    x = g.cast(x, x.dtype.computed) if x.dtype.is_tiny else x
    if not positive and not negative:
        return g.full(x.shape, False, DType.BOOL)
    return g.apply(
        Fn.EQUAL, g.apply(Fn.ABS, x) if positive and negative else x, math.inf if positive else -math.inf
    )
