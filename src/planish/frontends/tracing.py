"""Follows a tensor that is computed at run time back through the nodes that make it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from planish import ops
from planish.frontends import folding
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.graph import Node
from planish.ir.size import Size
from planish.ir.tensor import Value

if TYPE_CHECKING:
    from planish.frontends.knowledge import KnowingBuilder

SMALL = 64  # The most elements that a tensor of sizes may have.
_DEEPEST = 24  # How many nodes are followed.


@dataclass(frozen=True)
class Unknown:
    """The element of a tensor at a row-major position."""

    value: Value
    position: int


def is_small(value: Value) -> bool:
    return all(isinstance(n, int) for n in value.shape) and sizes.at_most(value.count, SMALL)


def elements(g: KnowingBuilder, value: Value) -> list[Size | Unknown]:
    """Each element of an integer tensor of fixed shape, as a size or as where it first appears.

    concat([batch, 192], length)   ->   [batch, 192, Unknown(length, 0)]
    """
    found: dict[Value, list[Size | Unknown]] = {}

    def visit(value: Value, depth: int) -> list[Size | Unknown]:
        if value not in found:
            node, known = g.producers.get(value), g.known_sizes(value)
            traced: list[Size | Unknown | None] = [None] * sizes.evaluate(value.count, {})
            if known is not None:
                traced = [*known]
            elif node is not None and depth and _is_traceable(node):
                traced = _through(node, [visit(x, depth - 1) for x in node.inputs]) or traced
            found[value] = [Unknown(value, at) if x is None else x for at, x in enumerate(traced)]
        return found[value]

    return visit(value, _DEEPEST)


def _is_traceable(node: Node) -> bool:
    fixed = not isinstance(node.op, ops.Slice) or all(isinstance(at, int) for at in node.op.starts)
    return fixed and all(is_small(x) and not x.dtype.is_float for x in node.inputs + node.outputs)


def _through(node: Node, inputs: list[list[Size | Unknown]]) -> list[Size | Unknown | None]:
    """The result's elements, with None for those that are new; empty if all are."""
    arrays = [
        np.array(part, object).reshape([sizes.evaluate(n, {}) for n in value.shape])
        for part, value in zip(inputs, node.inputs, strict=True)
    ]
    match node.op:
        case ops.Reshape() | ops.Transpose() | ops.Slice() | ops.Broadcast() | ops.Concat():
            return list(node.op.compute(arrays, {}).flat)
        case ops.Gather() if all(isinstance(at, int) for at in inputs[1]):
            return list(node.op.compute([arrays[0], arrays[1].astype(np.int64)], {}).flat)
        case ops.Cast(DType.I64) if node.inputs[0].dtype.is_signed_integer:
            return [*inputs[0]]
        case ops.Elementwise() | ops.Cast():
            columns = zip(*(array.flat for array in np.broadcast_arrays(*arrays)), strict=True)
            return [_folded(node, arguments) for arguments in columns]
    return []


def _folded(node: Node, arguments: tuple[Size | Unknown, ...]) -> Size | None:
    if any(isinstance(x, Unknown) for x in arguments):
        return None
    arrays = [np.array(x, object) for x in arguments]
    result = folding.fold(node.op, node.inputs, arrays, node.outputs[0].dtype)
    return None if result is None else result.item()


def lower_bound(g: KnowingBuilder, value: Value, depth: int = _DEEPEST) -> float:
    """A number that no element is below, as far as clamps and constants show; NaN is not counted."""
    node = g.producers.get(value)
    if is_small(value) and (array := g.known_array(value)) is not None:
        return float(array.min()) if array.size and not np.isnan(array.min()) else -math.inf
    if node is None or not depth:
        return value.dtype.lowest
    match node.op:
        case ops.Reshape() | ops.Transpose() | ops.Slice() | ops.Broadcast() | ops.Gather():
            return lower_bound(g, node.inputs[0], depth - 1)
        case ops.Reduce(function=Fn.MAX | Fn.MIN) if sizes.at_most(1, node.inputs[0].count):
            return lower_bound(g, node.inputs[0], depth - 1)
        case ops.Cast(DType.I64):
            inner = lower_bound(g, node.inputs[0], depth - 1)
            return math.floor(inner) if 0 <= inner < 2**24 else value.dtype.lowest
        case ops.Elementwise(Fn.MAX):
            return max(lower_bound(g, x, depth // 2) for x in node.inputs)
        case ops.Elementwise(Fn.MIN):
            return min(lower_bound(g, x, depth // 2) for x in node.inputs)
    return value.dtype.lowest


def deciding_inputs(g: KnowingBuilder, *values: Value) -> list[str]:
    """The inputs whose elements the values follow from; none unless all are small."""
    seen, pending, inputs = set(values), list(values), set(g.inputs)
    while pending:
        value = pending.pop()
        if (node := g.producers.get(value)) is None:
            is_list = value.rank == 1 and value.dtype.is_integer and not isinstance(value.count, int)
            if value not in inputs or not (is_list or is_small(value)):
                return []
            continue
        involved = node.op.values if isinstance(node.op, ops.Sizes) else value.shape
        symbols = {symbol for size in involved for symbol in sizes.symbols(size)}
        sources = {*node.inputs, *(g.definers[symbol] for symbol in symbols if symbol in g.definers)}
        pending += sources - seen
        seen |= sources
    return [value.name for value in g.inputs if value in seen]
