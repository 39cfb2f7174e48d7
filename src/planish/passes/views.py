"""Rules for ops that only move elements."""

from __future__ import annotations

import dataclasses

import numpy as np

from planish.ir import size as sizes
from planish.ir.expression import Fn
from planish.ir.graph import Node
from planish.ir.size import Shape, Size
from planish.ir.tensor import Value
from planish.ops import Broadcast, Concat, Constant, Conv, Pad, Pool, Reduce, Reshape, Slice, Transpose
from planish.passes.rewriting import Rewriter
from planish.passes.shapes import axis_groups, without_ones

_MOST_PIECES = 16  # A longer concat is not searched for each slice of it.


def drop_empty(graph: Rewriter, node: Node) -> Value | None:
    """A result without elements needs no computing, and adds nothing to a concat."""
    result = node.outputs[0]
    if 0 in result.shape:
        if isinstance(node.op, Constant):
            return None
        if isinstance(node.op, Broadcast) and graph.array_of(node.inputs[0]) is not None:
            return None
        shape = [extent if isinstance(extent, int) else 1 for extent in result.shape]
        return graph.broadcast(graph.constant(np.empty(shape, result.dtype.numpy)), result.shape)
    if isinstance(node.op, Concat):
        pieces = [value for value in node.inputs if 0 not in value.shape]
        if len(pieces) == 1:
            return pieces[0]
        return graph.add(node.op, *pieces) if len(pieces) < len(node.inputs) else None
    if isinstance(node.op, Pad) and node.op.mode == "constant" and 0 in node.inputs[0].shape:
        return graph.broadcast(node.inputs[1], result.shape)
    return None


def shorten_views(graph: Rewriter, node: Node) -> Value | None:
    """Drop views that change nothing, and merge neighbours.

    a = reshape(x, (b*h, n, d))
    t = transpose(a, (0, 2, 1))
    y = reshape(t, (b, h, d, n))     ->     y = transpose(x, (0, 1, 3, 2))
    """
    shape = node.outputs[0].shape
    match node.op:
        case Reshape():
            return _reshape(graph, node.inputs[0], shape)
        case Transpose(order):
            return _transpose(graph, node.inputs[0], order, shape)
        case Slice():
            return _slice(graph, node.inputs[0], node.op)
        case Broadcast():
            if without_ones(node.inputs[0].shape) == without_ones(shape):
                return graph.reshape(node.inputs[0], shape)
            if inner := graph.made_by(node.inputs[0], Broadcast):
                return graph.broadcast(inner[1][0], shape)
        case Pad() | Reduce() if node.inputs[0].shape == shape:
            return node.inputs[0]
    return None


def _reshape(graph: Rewriter, source: Value, shape: Shape) -> Value | None:
    if source.shape == shape:
        return source
    if inner := graph.made_by(source, Reshape):
        return graph.reshape(inner[1][0], shape)
    turned = graph.made_by(source, Transpose)
    if turned is None or graph.made_by(turned[1][0], Reshape) is None:
        return None
    if split := _split_first(turned[0], source, shape):
        return graph.transpose(graph.reshape(turned[1][0], split[0]), split[1])
    return None


def _transpose(graph: Rewriter, source: Value, order: tuple[int, ...], shape: Shape) -> Value | None:
    if inner := graph.made_by(source, Transpose):
        return graph.transpose(inner[1][0], [inner[0].order[axis] for axis in order])
    moved = [axis for axis in order if source.shape[axis] != 1]
    if moved == sorted(moved):
        return graph.reshape(source, shape)
    reshaped = graph.made_by(source, Reshape)
    if reshaped is None:
        return None
    turned = graph.made_by(reshaped[1][0], Transpose)
    if turned and (split := _split_first(turned[0], reshaped[1][0], source.shape)):
        return graph.transpose(graph.reshape(turned[1][0], split[0]), [split[1][axis] for axis in order])
    return None


def _split_first(transpose: Transpose, turned: Value, shape: Shape) -> tuple[Shape, list[int]] | None:
    """A reshape and then a transpose that equal `transpose` and then a reshape that only splits axes."""
    groups = axis_groups(turned.shape, shape)
    if groups is None or any(len(old) > 1 for old, _ in groups):
        return None
    axes = [axis for _, new in sorted(groups, key=lambda group: transpose.order[group[0][0]]) for axis in new]
    for axis, extent in enumerate(shape):
        if extent == 1:
            axes.insert(axis, axis)
    return tuple(shape[axis] for axis in axes), [axes.index(axis) for axis in range(len(shape))]


def _slice(graph: Rewriter, source: Value, op: Slice) -> Value | None:
    forward = all(step == 1 or extent == 1 for step, extent in zip(op.steps, op.shape, strict=True))
    if op.shape == source.shape and forward:
        return source
    if found := graph.made_by(source, Slice):
        inner = found[0]
        starts = tuple(a + b * step for a, b, step in zip(inner.starts, op.starts, inner.steps, strict=True))
        steps = tuple(a * b for a, b in zip(inner.steps, op.steps, strict=True))
        return graph.add(Slice(starts, steps, op.shape), found[1][0])
    joined = graph.made_by(source, Concat)
    if joined is None or len(joined[1]) > _MOST_PIECES:
        return None
    axis = joined[0].axis
    first: Size = op.starts[axis]
    for piece in joined[1]:
        ends = (first, first + (op.shape[axis] - 1) * op.steps[axis])
        if all(sizes.at_most(0, at) and sizes.at_most(at + 1, piece.shape[axis]) for at in ends):
            if (maker := graph.producer(piece)) and isinstance(maker.op, Concat | Slice):
                return None  # Following these could recurse as deep as the graph.
            return graph.add(
                Slice((*op.starts[:axis], first, *op.starts[axis + 1 :]), op.steps, op.shape), piece
            )
        first -= piece.shape[axis]
    return None


def absorb_padding(graph: Rewriter, node: Node) -> Value | None:
    """Let a convolution or a summing pool supply its own zeros. A max pool ignores its padding, so it cannot.

    p = pad(x, 0.0, before=(0, 0, 1, 1))
    y = conv(p, w, before=(0, 0))          ->     y = conv(x, w, before=(1, 1))
    """
    op = node.op
    if not (isinstance(op, Conv) or (isinstance(op, Pool) and op.function is Fn.ADD)):
        return None
    source, before = node.inputs[0], op.window.before
    while found := graph.made_by(source, Pad):
        pad, (inner, *filling) = found
        if pad.mode != "constant" or graph.uniform(filling[0]) != 0 or inner.shape[:2] != source.shape[:2]:
            break
        source, before = inner, tuple(a + b for a, b in zip(before, pad.before[2:], strict=True))
    if source is node.inputs[0]:
        return None
    window = dataclasses.replace(op.window, before=before)
    return graph.add(dataclasses.replace(op, window=window), source, *node.inputs[1:])
