"""Softmax, from its parts."""

from __future__ import annotations

from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.ops import Softmax
from planish.passes.matching import applies, lines_up, product, reduction, squeezed_from
from planish.passes.rewriting import Rewriter, rewrite


def recognise_softmax(graph: Graph) -> Graph:
    """Find softmax and its logarithm. A form that does not subtract the maximum overflows, so it is not one.

    e = exp(sub(x, reduce(x, max)))
    y = div(e, reduce(e, add))          ->     y = softmax(x)
    """
    return rewrite(graph, _softmax, _log_softmax)


def _softmax(graph: Rewriter, node: Node) -> Value | None:
    if not applies(node, Fn.DIV, Fn.MUL):
        return None
    parts = product(graph, node)
    if parts.coefficient != 1 or len(parts.above) != 1 or len(parts.below) != 1:
        return None
    (powers,), (total,) = parts.above, parts.below
    summed, shifted = reduction(graph, total, Fn.ADD), graph.arguments(powers, Fn.EXP)
    if not summed or not shifted or summed[0] != powers or not lines_up(total, *summed):
        return None
    return _build(graph, node, shifted[0], summed[1], log=False) if graph.uses(powers) == 2 else None


def _log_softmax(graph: Rewriter, node: Node) -> Value | None:
    if not applies(node, Fn.SUB):
        return None
    shifted, logarithm = node.inputs
    total = graph.arguments(squeezed_from(graph, logarithm), Fn.LOG)
    summed = reduction(graph, total[0], Fn.ADD) if total else None
    if not summed or graph.arguments(summed[0], Fn.EXP) != (shifted,) or not lines_up(logarithm, *summed):
        return None
    return _build(graph, node, shifted, summed[1], log=True)


def _build(graph: Rewriter, node: Node, shifted: Value, axes: tuple[int, ...], *, log: bool) -> Value | None:
    difference = graph.arguments(shifted, Fn.SUB)
    if not difference or len(axes) != 1:
        return None
    x, peak = difference
    if reduction(graph, peak, Fn.MAX) != (x, axes) or not lines_up(peak, x, axes):
        return None
    return graph.add(Softmax(axes[0], log), x) if x.type == node.outputs[0].type else None
