"""Activations that a slice keeps apart from their convolution or matrix product."""

from __future__ import annotations

from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.ops import Conv, Elementwise, MatMul, Slice
from planish.passes.rewriting import Rewriter, rewrite
from planish.passes.shapes import with_rank

_LONGEST = 6  # Elementwise ops in one epilogue.


def hoist_epilogues(graph: Graph) -> Graph:
    """Apply an activation before a slice, where it can be part of its producer's store.

    c = conv(x, w)              c = conv(x, w)
    s = slice(c)                a = max(c, 0.0)
    y = max(s, 0.0)      ->     y = slice(a)
    """
    return rewrite(graph, _hoist) if any(isinstance(node.op, Slice) for node in graph.nodes) else graph


def _hoist(graph: Rewriter, node: Node) -> Value | None:
    if not isinstance(node.op, Elementwise) or (part := _only_variable(graph, node)) is None:
        return None
    found = graph.made_by(part, Slice)
    if found is None or part.shape != node.outputs[0].shape or graph.uses(part) > node.inputs.count(part):
        return None
    cut, (whole,) = found
    moved = [
        axis for axis in range(part.rank) if cut.steps[axis] != 1 or part.shape[axis] != whole.shape[axis]
    ]
    constants = [with_rank(value.shape, part.rank) for value in node.inputs if value != part]
    if any(shape[axis] != 1 for shape in constants for axis in moved):
        return None
    # The work on elements that the slice drops is wasted, so it must keep most of them.
    if isinstance(part.count, int) and isinstance(whole.count, int) and 2 * part.count < whole.count:
        return None
    if not _ends_product(graph, whole):
        return None
    return graph.add(cut, graph.add(node.op, *(whole if value == part else value for value in node.inputs)))


def _only_variable(graph: Rewriter, node: Node) -> Value | None:
    variables = {value for value in node.inputs if graph.array_of(value) is None}
    return variables.pop() if len(variables) == 1 else None


def _ends_product(graph: Rewriter, value: Value) -> bool:
    """Whether the value is a product's result, or its epilogue's, and has one reader."""
    for _ in range(_LONGEST):
        node = graph.producer(value)
        if node is None or not graph.single_use(value):
            return False
        if not isinstance(node.op, Elementwise) or (source := _only_variable(graph, node)) is None:
            return isinstance(node.op, Conv | MatMul)
        value = source
    return False
