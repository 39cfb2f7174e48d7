"""Concats of concats."""

from __future__ import annotations

from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.ops import Concat
from planish.passes.lookahead import Lookahead
from planish.passes.rewriting import Rewriter, rewrite


def flatten_concats(graph: Graph) -> Graph:
    """Join all pieces at once, so that each is written once.

    t = concat(a, b, axis=1)
    y = concat(t, c, axis=1)     ->     y = concat(a, b, c, axis=1)
    """
    ahead = Lookahead(graph)
    nested = {
        node.outputs[0].name: node.inputs
        for node in graph.nodes
        if isinstance(node.op, Concat) and (user := ahead.only_user(node.outputs[0])) and user.op == node.op
    }

    def rule(sweep: Rewriter, node: Node) -> Value | None:
        if node.outputs[0].name in nested or not any(value.name in nested for value in node.inputs):
            return None
        pieces, stack = [], list(reversed(node.inputs))
        while stack:
            value = stack.pop()
            if value.name in nested:
                stack += reversed(nested[value.name])
            else:
                pieces.append(sweep.current(value))
        return sweep.add(node.op, *pieces)

    return rewrite(graph, rule) if nested else graph
