"""Identities of elementwise functions. All are safe for NaN; only the sign of a zero sum may change."""

from __future__ import annotations

import math

from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.graph import Node
from planish.ir.tensor import Value
from planish.ops import Cast, Elementwise
from planish.passes.rewriting import Rewriter

_NEUTRAL = {Fn.ADD: 0, Fn.SUB: 0, Fn.MUL: 1, Fn.DIV: 1, Fn.POW: 1, Fn.OR: 0, Fn.XOR: 0}
# The largest power of two whose reciprocal is a normal number too.
_NORMAL_EXPONENTS = {DType.F16: 14, DType.BF16: 126, DType.F32: 126, DType.F64: 1022}
_SYMMETRIC = frozenset({Fn.ADD, Fn.MUL, Fn.AND, Fn.OR, Fn.XOR, Fn.EQUAL, Fn.MAX, Fn.MIN})


def simplify_arithmetic(graph: Rewriter, node: Node) -> Value | None:
    """Drop operations that change nothing, and swap costly ones for cheap equals.

    a = mul(x, 1.0)
    y = pow(a, 2.0)      ->     y = mul(x, x)
    """
    if not isinstance(node.op, Elementwise):
        return None
    function, result = node.op.function, None
    if function is Fn.SELECT:
        result = _select(graph, *node.inputs)
    elif function in (Fn.NOT, Fn.NEG):
        result = next(iter(graph.arguments(node.inputs[0], function)), None)
    elif len(node.inputs) == 2:
        left, right = node.inputs
        if (number := graph.uniform(right)) is not None:
            result = _with_number(graph, function, left, number)
        elif function in _SYMMETRIC and (number := graph.uniform(left)) is not None:
            result = _with_number(graph, function, right, number)
    return None if result is None else graph.broadcast(result, node.outputs[0].shape)


def _select(graph: Rewriter, condition: Value, chosen: Value, otherwise: Value) -> Value | None:
    if (known := graph.uniform(condition)) is not None:
        return chosen if known else otherwise
    if opposite := graph.arguments(condition, Fn.NOT):
        return graph.apply(Fn.SELECT, opposite[0], otherwise, chosen)
    return chosen if chosen == otherwise else None


def _with_number(graph: Rewriter, function: Fn, x: Value, number: float) -> Value | None:
    dtype = x.dtype
    if number == {Fn.MAX: dtype.lowest, Fn.MIN: dtype.highest}.get(function, _NEUTRAL.get(function)):
        return x
    if dtype is DType.BOOL:
        match function, bool(number):
            case Fn.AND | Fn.EQUAL, True:
                return x
            case (Fn.AND, False) | (Fn.OR, True):
                return graph.constant(number, dtype)
            case (Fn.XOR, True) | (Fn.EQUAL, False):
                return graph.apply(Fn.NOT, x)
    if function is Fn.POW:
        return _power(graph, x, number)
    if function is Fn.DIV and dtype.is_float and abs(math.frexp(number)[0]) == 0.5:
        limit = 2.0 ** _NORMAL_EXPONENTS[dtype]
        if 1 / limit <= abs(number) <= limit:
            return graph.apply(Fn.MUL, x, 1 / number)
    return None


def _power(graph: Rewriter, x: Value, exponent: float) -> Value | None:
    """16-bit floats would round after each step, so they only take the forms with one."""
    if exponent == 2:
        return graph.apply(Fn.MUL, x, x)
    if exponent == 3 and not x.dtype.is_half:
        return graph.apply(Fn.MUL, graph.apply(Fn.MUL, x, x), x)
    if exponent == 0.5:
        return graph.apply(Fn.SQRT, x)
    if exponent == -1 and x.dtype.is_float:
        return graph.apply(Fn.DIV, 1, x)
    if exponent == -0.5 and not x.dtype.is_half:
        return graph.apply(Fn.DIV, 1, graph.apply(Fn.SQRT, x))
    return None


def skip_exact_casts(graph: Rewriter, node: Node) -> Value | None:
    """Cast straight from the source when the step between loses nothing.

    wide = cast(bytes, int64)
    y = cast(wide, float32)       ->     y = cast(bytes, float32)
    """
    if not isinstance(node.op, Cast):
        return None
    source = node.inputs[0]
    if source.dtype is node.op.dtype:
        return source
    inner = graph.made_by(source, Cast)
    if inner and source.dtype.holds(inner[1][0].dtype):
        return graph.cast(inner[1][0], node.op.dtype)
    return None
