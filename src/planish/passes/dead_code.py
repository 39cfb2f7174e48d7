"""Dead code."""

from __future__ import annotations

import dataclasses

from planish.ir.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """Drop the nodes that no output depends on. Inputs and assumptions stay: they are the caller's contract.
    So do the nodes that measure a size, on which shapes and assumptions may depend.

    unused = exp(x)
    y = neg(x)           ->     y = neg(x)
    """
    needed = {value.name for _, value in graph.outputs}
    kept = []
    for node in reversed(graph.nodes):
        if node.op.defines or any(value.name in needed for value in node.outputs):
            kept.append(node)
            needed.update(value.name for value in node.inputs)
    return dataclasses.replace(graph, nodes=tuple(reversed(kept)))
