"""Group norm, in a form that suits any layout."""

from __future__ import annotations

from planish.ir import size as sizes
from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.ops import Normalize, Reduce, Reshape, Sizes
from planish.passes.rewriting import Rewriter, rewrite
from planish.passes.simplification import simplify


def split_group_norms(graph: Graph) -> Graph:
    """Sum each channel and then each group. A group's own rows are a few channels wide, if channels lie last.

    g = reshape(x, [batch, groups, -1])         d = x - group_means(x)
    y = normalize(g, axes=[2])           ->     y = reshape(d / sqrt(group_means(d * d) + epsilon), ...)
    """
    if not any(isinstance(node.op, Normalize) for node in graph.nodes):
        return graph
    split = rewrite(graph, _split)
    return graph if len(split.nodes) <= len(graph.nodes) else simplify(split)


def _split(graph: Rewriter, node: Node) -> Value | None:
    op = node.op
    if not isinstance(op, Normalize) or not (reshaped := graph.made_by(node.inputs[0], Reshape)):
        return None
    grouped, (x,) = node.inputs[0], reshaped[1]
    if min(x.rank, grouped.rank) < 3 or op.axes != tuple(range(2, grouped.rank)):
        return None
    (batch, channels, *space), groups = x.shape, grouped.shape[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and grouped.shape[0] == batch):
        return None
    if (
        not 0 < groups < channels
        or channels % groups
        or sizes.typical(sizes.product(space)) < channels // groups
    ):
        return None
    by_group = batch, groups, channels // groups
    count = graph.cast(graph.add(Sizes((sizes.product(grouped.shape[2:]),), ())), x.dtype)

    def means(value: Value) -> Value:
        sums = graph.reshape(graph.add(Reduce(Fn.ADD, tuple(range(2, x.rank))), value), by_group)
        each = graph.apply(Fn.DIV, graph.add(Reduce(Fn.ADD, (2,)), sums), count)
        return graph.reshape(graph.broadcast(each, by_group), (batch, channels, *[1] * len(space)))

    centred = graph.apply(Fn.SUB, x, means(x)) if op.centre else x
    spread = graph.apply(Fn.ADD, means(graph.apply(Fn.MUL, centred, centred)), op.epsilon)
    scale = graph.apply(Fn.DIV, 1, graph.apply(Fn.SQRT, spread))
    return graph.reshape(graph.apply(Fn.MUL, centred, scale), grouped.shape)
