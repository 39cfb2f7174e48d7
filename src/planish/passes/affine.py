"""Batch norm, and any other chain of scales and shifts by constants along one axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from planish.ir.dtype import Array, DType
from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.ops import Conv, MatMul
from planish.passes.lookahead import Lookahead
from planish.passes.matching import applies
from planish.passes.rewriting import Rewriter, rewrite


@dataclass(frozen=True)
class _Chain:
    """`length` nodes that compute `source * scale + shift`. Both arrays are float64."""

    source: Value
    scale: Array
    shift: Array
    length: int


def fold_scales_and_shifts(graph: Graph) -> Graph:
    """Move scales into the weights before them and leave one bias; elsewhere leave one scale and one shift.

    c = conv(x, w)
    a = mul(sub(c, mean), scale)          d = conv(x, w * scale)
    y = add(a, shift)              ->     y = add(d, shift - mean * scale)
    """
    ahead = Lookahead(graph)
    chains: dict[str, _Chain] = {}  # By the name of their last value.
    for node in graph.nodes:
        if (step := _step(ahead, node)) is None:
            continue
        earlier = chains.get(step.source.name) if ahead.only_user(step.source) else None
        if earlier is not None and (joined := _join(earlier, step)) is not None:
            del chains[step.source.name]
            step = joined
        chains[node.outputs[0].name] = step

    def rule(sweep: Rewriter, node: Node) -> Value | None:
        chain = chains.get(node.outputs[0].name)
        return None if chain is None else _shorten(sweep, chain)

    return rewrite(graph, rule) if chains else graph


def _step(ahead: Lookahead, node: Node) -> _Chain | None:
    if not applies(node, Fn.ADD, Fn.SUB, Fn.MUL, Fn.DIV) or node.outputs[0].dtype.is_half:
        return None
    swapped = ahead.array_of(node.inputs[1]) is None
    source, other = node.inputs[::-1] if swapped else node.inputs
    array = ahead.array_of(other)
    if array is None or source.shape != node.outputs[0].shape or not _along_one_axis(array.shape):
        return None
    array, one, zero = array.astype(np.float64), np.ones(()), np.zeros(())
    if applies(node, Fn.ADD):
        return _checked(source, one, array, 1)
    if applies(node, Fn.SUB):
        return _checked(source, -one, array, 1) if swapped else _checked(source, one, -array, 1)
    if applies(node, Fn.MUL):
        return _checked(source, array, zero, 1)
    with np.errstate(all="ignore"):
        return None if swapped else _checked(source, 1 / array, zero, 1)


def _join(first: _Chain, second: _Chain) -> _Chain | None:
    shapes = (array.shape for array in (first.scale, first.shift, second.scale, second.shift))
    if not _along_one_axis(np.broadcast_shapes(*shapes)):
        return None
    with np.errstate(all="ignore"):
        scale, shift = first.scale * second.scale, first.shift * second.scale + second.shift
    return _checked(first.source, scale, shift, first.length + second.length)


def _checked(source: Value, scale: Array, shift: Array, length: int) -> _Chain | None:
    """A chain, if the source's type holds its numbers without overflow, and its scales without underflow."""
    limits, size = np.finfo(source.dtype.numpy), np.abs(scale)
    fit = ((size <= limits.max) & ((size >= limits.tiny) | (size == 0)) & (np.abs(shift) <= limits.max)).all()
    return _Chain(source, np.asarray(scale), np.asarray(shift), length) if fit else None


def _along_one_axis(shape: tuple[int, ...]) -> bool:
    return sum(extent != 1 for extent in shape) <= 1


def _shorten(graph: Rewriter, chain: _Chain) -> Value | None:
    result, dtype = graph.current(chain.source), chain.source.dtype
    scales, shifts = bool((chain.scale != 1).any()), bool(chain.shift.any())
    if scales and (rescaled := _rescaled_product(graph, result, chain.scale, dtype)):
        result = rescaled
    elif chain.length <= scales + shifts or chain.scale.size == chain.shift.size == 1:
        return None  # Arithmetic with plain numbers is no batch norm, and may count on how each step rounds.
    elif scales:
        result = graph.apply(Fn.MUL, result, graph.constant(chain.scale, dtype))
    return graph.apply(Fn.ADD, result, graph.constant(chain.shift, dtype)) if shifts else result


def _rescaled_product(graph: Rewriter, value: Value, scale: Array, dtype: DType) -> Value | None:
    """`value * scale` as a convolution or matrix product with other weights."""
    node = graph.producer(value)
    if node is None or not isinstance(node.op, Conv | MatMul):
        return None
    weights = graph.array_of(node.inputs[1])
    if weights is None or not graph.single_use(value) or not graph.single_use(node.inputs[1]):
        return None
    trailing = value.rank - 2 if isinstance(node.op, Conv) else 0  # Axes after the result's channels.
    if scale.size > 1 and (scale.ndim <= trailing or scale.shape[-1 - trailing] == 1):
        return None
    shape = (-1, *[1] * (weights.ndim - 1)) if isinstance(node.op, Conv) else (-1,)
    with np.errstate(all="ignore"):
        weights = weights * scale.astype(dtype.numpy).reshape(shape)
    return graph.add(node.op, node.inputs[0], graph.constant(weights)) if np.isfinite(weights).all() else None
