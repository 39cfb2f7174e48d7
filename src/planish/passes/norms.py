"""Layer norm and RMS norm, from their parts."""

from __future__ import annotations

import math

from planish.ir import size as sizes
from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.ops import Cast, Normalize, Sizes
from planish.passes.matching import applies, both_orders, lines_up, product, reduction, scaled, squeezed_from
from planish.passes.rewriting import Rewriter, rewrite

Rows = tuple[Value, tuple[int, ...]]  # A tensor, and the axes that a statistic of it runs over.


def recognise_norms(graph: Graph) -> Graph:
    """Find normalisation over any axes. Without the first line it is RMS norm.

    d = sub(x, mean(x))
    v = mean(mul(d, d))
    y = div(d, sqrt(add(v, 1e-5)))     ->     y = normalize(x, epsilon=1e-5)
    """
    return rewrite(graph, _normalisation)


def _normalisation(graph: Rewriter, node: Node) -> Value | None:
    if not applies(node, Fn.DIV, Fn.MUL):
        return None
    parts = product(graph, node)
    if len(parts.below) != 1 or not graph.single_use(deviation := parts.below[0]):
        return None
    root = graph.arguments(squeezed_from(graph, deviation), Fn.SQRT)
    if not root:
        return None
    variance, epsilon = root[0], 0.0
    for x, other in both_orders(graph.arguments(squeezed_from(graph, root[0]), Fn.ADD)):
        if (number := graph.uniform(other)) is not None:
            variance, epsilon = x, number
    for position, factor in enumerate(parts.above):
        found = _match(graph, factor, variance, epsilon)
        if found is None or not lines_up(deviation, factor, found[0].axes):
            continue
        result = graph.add(*found)
        for other in parts.above[:position] + parts.above[position + 1 :]:
            result = graph.apply(Fn.MUL, result, other)
        if parts.coefficient != 1:
            result = graph.apply(Fn.MUL, result, parts.coefficient)
        return graph.broadcast(result, node.outputs[0].shape)
    return None


def _match(graph: Rewriter, value: Value, variance: Value, epsilon: float) -> tuple[Normalize, Value] | None:
    """The op and input that give `value / sqrt(variance + epsilon)`."""
    centred, squares = _centred(graph, value), _mean_square(graph, variance)
    if centred and (squares == (value, centred[1]) or _variance_by_moments(graph, variance) == centred):
        return Normalize(centred[1], epsilon), centred[0]
    if squares and squares[0] == value:
        return Normalize(squares[1], epsilon, centre=False), value
    return None


def _centred(graph: Rewriter, value: Value) -> Rows | None:
    """`x - mean(x)`."""
    difference = graph.arguments(value, Fn.SUB)
    rows = _mean(graph, difference[1]) if difference else None
    return rows if rows and rows[0] == difference[0] and lines_up(difference[1], *rows) else None


def _variance_by_moments(graph: Rewriter, value: Value) -> Rows | None:
    """`mean(x * x) - mean(x) * mean(x)`, perhaps kept from falling below zero."""
    for x, other in both_orders(graph.arguments(squeezed_from(graph, value), Fn.MAX)):
        if graph.uniform(other) == 0:
            value = x
    difference = graph.arguments(squeezed_from(graph, value), Fn.SUB)
    if not difference or difference[0].shape != difference[1].shape:
        return None
    rows, mean = _mean_square(graph, difference[0]), _square_root(graph, difference[1])
    return rows if mean and _mean(graph, mean) == rows else None


def _mean_square(graph: Rewriter, value: Value) -> Rows | None:
    rows = _mean(graph, value)
    base = _square_root(graph, rows[0]) if rows else None
    return (base, rows[1]) if rows and base else None


def _square_root(graph: Rewriter, value: Value) -> Value | None:
    """The `x` of `x * x`."""
    pair = graph.arguments(value, Fn.MUL)
    return pair[0] if pair and pair[0] == pair[1] else None


def _mean(graph: Rewriter, value: Value) -> Rows | None:
    value = squeezed_from(graph, value)
    if found := scaled(graph, value):
        rows = reduction(graph, found[0], Fn.ADD)
        count = _count(rows) if rows else None
        # The tolerance is float32's rounding: anything wider would accept the n - 1 of an unbiased variance.
        return rows if isinstance(count, int) and math.isclose(found[1] * count, 1, rel_tol=1.2e-7) else None
    quotient = graph.arguments(value, Fn.DIV)
    rows = reduction(graph, quotient[0], Fn.ADD) if quotient else None
    cast = graph.made_by(squeezed_from(graph, quotient[1]), Cast) if rows else None
    size = graph.made_by(squeezed_from(graph, cast[1][0]), Sizes) if cast else None
    return rows if rows and size and size[0].values == (_count(rows),) else None


def _count(rows: Rows) -> Size:
    return sizes.product(rows[0].shape[axis] for axis in rows[1])
