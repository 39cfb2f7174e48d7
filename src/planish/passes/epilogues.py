"""Activations that a view keeps apart from their convolution or matrix product."""

from __future__ import annotations

from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.ops import Conv, Elementwise, MatMul, Reshape, Slice
from planish.passes.matching import both_orders
from planish.passes.repeats import Repeats
from planish.passes.rewriting import Rewriter, rewrite
from planish.passes.shapes import with_rank
from planish.passes.views import shorten_views

_LONGEST = 6  # Elementwise ops in one epilogue.


def hoist_epilogues(graph: Graph) -> Graph:
    """Clear views from between a product and the elementwise work that can be part of its store.

    c = conv(x, w)              c = conv(x, w)
    s = slice(c)                a = max(c, 0.0)
    y = max(s, 0.0)      ->     y = slice(a)
    """
    if not any(isinstance(node.op, Slice | Reshape) for node in graph.nodes):
        return graph
    return rewrite(graph, _hoist, _unflatten_rows, shorten_views, Repeats())


def _unflatten_rows(graph: Rewriter, node: Node) -> Value | None:
    """Undo the flattening that a product limited to two axes, such as ONNX's Gemm, needs.

    f = reshape(x, (b*n, k))
    p = add(matmul(f, w), bias)
    y = reshape(p, (b, n, m))       ->     y = add(matmul(x, w), bias)
    """
    if not isinstance(node.op, Reshape):
        return None
    flat, shape, bias = node.inputs[0], node.op.shape, None
    if flat.rank != 2 or len(shape) <= 2 or shape[-1] != flat.shape[-1] or not graph.single_use(flat):
        return None
    for x, other in both_orders(graph.arguments(flat, Fn.ADD)):
        if x.shape == flat.shape and with_rank(other.shape, 2)[0] == 1 and graph.made_by(x, MatMul):
            flat, bias = x, other
            break
    found = graph.made_by(flat, MatMul)
    if found is None or not graph.single_use(flat):
        return None
    left, right = found[1]
    rows = graph.made_by(left, Reshape)
    if rows is None or rows[1][0].rank <= 2:
        return None
    result = graph.add(MatMul(), graph.reshape(left, (*shape[:-1], left.shape[-1])), right)
    return result if bias is None else graph.apply(Fn.ADD, result, bias)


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
