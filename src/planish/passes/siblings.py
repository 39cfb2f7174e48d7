"""Projections of one tensor, such as attention's queries, keys and values, as one matrix product."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planish.ir.dtype import Array
from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.ops import Cast, Elementwise, MatMul, Reshape, Slice
from planish.passes.lookahead import Lookahead
from planish.passes.matching import applies, both_orders
from planish.passes.rewriting import Rewriter, rewrite

# Merged results are all alive at once, which the keys and values of every layer of a decoder should not be.
_MOST_SIBLINGS = 4


@dataclass(frozen=True)
class _Projection:
    product: Node
    weights: Array
    last: Node  # The addition of the bias if there is one, else the product.
    bias: Array | None


def merge_sibling_products(graph: Graph) -> Graph:
    """Read the shared input once. A product that feeds elementwise work stays apart, to fuse with that.

    q = add(matmul(x, wq), bq)            both = add(matmul(x, [wq wk]), [bq bk])
    k = add(matmul(x, wk), bk)     ->     q = slice(both);  k = slice(both)
    """
    ahead = Lookahead(graph)
    families: defaultdict[str, list[_Projection]] = defaultdict(list)
    for node in graph.nodes:
        if projection := _projection(ahead, node):
            families[node.inputs[0].name].append(projection)
    places: dict[str, tuple[Sequence[_Projection], int]] = {}  # Each result's group and first column.
    for family in families.values():
        for first in range(0, len(family) - 1, _MOST_SIBLINGS):
            group, column = family[first : first + _MOST_SIBLINGS], 0
            for member in group:
                places[member.last.outputs[0].name] = group, column
                column += member.weights.shape[1]
    merged: dict[str, Value] = {}

    def rule(sweep: Rewriter, node: Node) -> Value | None:
        result = node.outputs[0]
        if result.name not in places:
            return None
        group, column = places[result.name]
        key = group[0].last.outputs[0].name
        if key not in merged:
            merged[key] = _merge(sweep, group)
        sweep.origins = node.origins
        return sweep.add(
            Slice((*[0] * (result.rank - 1), column), (1,) * result.rank, result.shape), merged[key]
        )

    return rewrite(graph, rule) if places else graph


def _projection(ahead: Lookahead, node: Node) -> _Projection | None:
    if not isinstance(node.op, MatMul):
        return None
    weights, result = ahead.array_of(node.inputs[1]), node.outputs[0]
    if weights is None or weights.ndim != 2 or ahead.only_user(node.inputs[1]) is None:
        return None
    found = _Projection(node, weights, node, None)
    user = ahead.only_user(result)
    if user is not None and applies(user, Fn.ADD) and user.outputs[0].shape == result.shape:
        for _, other in both_orders(user.inputs):
            bias = ahead.array_of(other)
            if bias is not None and all(extent == 1 for extent in bias.shape[:-1]):
                found = _Projection(node, weights, user, bias.reshape(-1))
    return found if _may_be_a_slice(ahead, found.last.outputs[0]) else None


def _may_be_a_slice(ahead: Lookahead, value: Value) -> bool:
    """Whether the value, reshaped or not, neither is an output nor has elementwise work to fuse with."""
    stack = [value]
    while stack:
        value = stack.pop()
        if ahead.is_returned(value) or any(isinstance(x.op, Elementwise | Cast) for x in ahead.users(value)):
            return False
        stack += [user.outputs[0] for user in ahead.users(value) if isinstance(user.op, Reshape)]
    return True


def _merge(graph: Rewriter, group: Sequence[_Projection]) -> Value:
    weights = graph.constant(np.concatenate([member.weights for member in group], axis=1))
    graph.origins = tuple(origin for member in group for origin in member.product.origins)
    result = graph.add(MatMul(), graph.current(group[0].product.inputs[0]), weights)
    if all(member.bias is None for member in group):
        return result
    # Adding -0.0 changes no number, so it stands in for a missing bias.
    biases = [np.broadcast_to(-0.0 if x.bias is None else x.bias, x.weights.shape[1]) for x in group]
    graph.origins = tuple(origin for x in group if x.bias is not None for origin in x.last.origins)
    return graph.apply(Fn.ADD, result, graph.constant(np.concatenate(biases), result.dtype))
