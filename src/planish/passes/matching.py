"""Reading formulas out of a graph, whatever the order and association of their operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from planish.ir.expression import Fn
from planish.ir.graph import Node
from planish.ir.tensor import Value
from planish.ops import Elementwise, Reduce, Reshape
from planish.passes.rewriting import Rewriter
from planish.passes.shapes import with_rank, without_ones

_MOST_FACTORS = 6


@dataclass(frozen=True)
class Product:
    coefficient: float
    above: tuple[Value, ...]
    below: tuple[Value, ...]  # Divisors.


def applies(node: Node, *functions: Fn) -> bool:
    """Whether the node is one of these functions, on floats."""
    return (
        isinstance(node.op, Elementwise) and node.op.function in functions and node.outputs[0].dtype.is_float
    )


def close(number: float, wanted: float) -> bool:
    """Whether a model's constant is the wanted one, written to five digits or so."""
    return math.isclose(number, wanted, rel_tol=5e-5)


def both_orders(pair: Sequence[Value]) -> list[tuple[Value, Value]]:
    return [(pair[0], pair[1]), (pair[1], pair[0])] if pair else []


def product(graph: Rewriter, node: Node) -> Product:
    """A multiplication or division, with those that only it uses multiplied out."""
    coefficient, budget = 1.0, _MOST_FACTORS
    above: list[Value] = []
    below: list[Value] = []
    stack = [(node.inputs[1], applies(node, Fn.DIV)), (node.inputs[0], False)]
    while stack:
        value, divides = stack.pop()
        inner = graph.producer(value)
        if number := graph.uniform(value):
            coefficient = coefficient / number if divides else coefficient * number
        elif budget and inner and applies(inner, Fn.MUL, Fn.DIV) and graph.single_use(value):
            budget -= 1
            stack += [(inner.inputs[1], divides != applies(inner, Fn.DIV)), (inner.inputs[0], divides)]
        else:
            (below if divides else above).append(value)
    return Product(coefficient, tuple(above), tuple(below))


def scaled(graph: Rewriter, value: Value) -> tuple[Value, float] | None:
    """`(x, factor)` if the value is `x` multiplied or divided by a finite number other than zero."""
    divided = graph.arguments(value, Fn.DIV)
    for x, other in [divided] if divided else both_orders(graph.arguments(value, Fn.MUL)):
        number = graph.uniform(other)
        if number and math.isfinite(number) and x.shape == value.shape and x.dtype.is_float:
            return x, 1 / number if divided else number
    return None


def squeezed_from(graph: Rewriter, value: Value) -> Value:
    """The value before any reshape that only adds or removes axes of extent 1."""
    found = graph.made_by(value, Reshape)
    return found[1][0] if found and without_ones(found[1][0].shape) == without_ones(value.shape) else value


def reduction(graph: Rewriter, value: Value, function: Fn) -> tuple[Value, tuple[int, ...]] | None:
    """The source and axes of a reduction. Its axes of extent 1 may have moved since: see `lines_up`."""
    found = graph.made_by(squeezed_from(graph, value), Reduce)
    return (found[1][0], found[0].axes) if found and found[0].function is function else None


def lines_up(statistic: Value, source: Value, axes: Sequence[int]) -> bool:
    """Whether broadcasting brings a statistic of the source's rows back to those rows."""
    wanted = tuple(1 if axis in axes else extent for axis, extent in enumerate(source.shape))
    return with_rank(statistic.shape, source.rank) == wanted
