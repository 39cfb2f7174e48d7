"""Linear quantisation, and products of quantised tensors. Sums of integers are exact."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import defs

from planish.frontends.builder import ModelBuilder, replaced
from planish.frontends.onnx.call import Call, Family
from planish.frontends.onnx.operators import windows
from planish.frontends.onnx.operators.casts import clamp, convert
from planish.frontends.onnx.operators.linear import as_matrices, as_product_of
from planish.frontends.onnx.operators.reductions import reduce
from planish.frontends.onnx.tensors import element_type
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.expression import Fn
from planish.ir.tensor import Value
from planish.ops.base import common_dtype, require

family = Family("Quantisation")

_EXACT_DEPTH = 256  # So many products of two differences of bytes add up in float32 without rounding.
_MOST_PIECES = 64


def precomputed(g: ModelBuilder, y: Value, sources: Iterable[Value | None]) -> Value:
    """`y`, which follows from the sources in a few steps, as one constant if they are all constants.

    The passes leave large widenings to run time, but a product packs its weights only if they are a constant.
    Unlike `known_array`, this keeps none of the steps between.
    """
    known = {source: g.known_array(source) for source in sources if source is not None}
    if any(array is None for array in known.values()):
        return y

    def evaluate(value: Value) -> Array:
        if (array := known.get(value)) is not None:
            return array
        node = g.producers[value]
        return np.asarray(node.op.evaluate([evaluate(x) for x in node.inputs], {})[0])

    return g.constant(evaluate(y))


def _stated_type(node: Call, name: str) -> DType | None:
    code = node.integer(name, 0)
    return element_type(code, f"its attribute {name!r}") if code else None


def _spread(g: ModelBuilder, node: Call, parameter: Value) -> Value:
    """A scale or a zero point for the whole input, an axis or each block, in a shape that broadcasts."""
    x, block = node.input(0), node.integer("block_size", 0)
    require(block >= 0, f"its block_size is {block}")
    if parameter.count == 1:
        return g.reshape(parameter, ())
    require("axis" in node.schema.attributes, f"it takes one scale and zero point at opset {node.opset}")
    axis = 0 if x.rank == 1 and "axis" not in node.attributes else node.axis(x.rank)
    if not block:
        need = f"needs a scale and a zero point for each position of axis {axis} of {x.shape}"
        return g.along(g.conform(parameter, x.shape[axis : axis + 1], need), axis, x.rank)
    count = sizes.ceil_divide(x.shape[axis], block)
    need = f"needs a scale and a zero point for each block of {block} along axis {axis} of {x.shape}"
    parameter = g.conform(parameter, replaced(x.shape, axis, count), need)
    if count == 1:
        return parameter
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    repeated = g.broadcast(g.reshape(parameter, (*before, count, 1, *after)), (*before, count, block, *after))
    return g.take(g.reshape(repeated, replaced(x.shape, axis, count * block)), axis, 0, x.shape[axis])


def _rounded(g: ModelBuilder, node: Call, quotient: Value, zero: Value | None, dtype: DType) -> Value:
    """The quantised form of values that have been divided by their scale."""
    require(dtype.bits <= 16 and dtype is not DType.BOOL, f"it cannot quantise to {dtype}")
    y = g.apply(Fn.ROUND, quotient) if dtype.is_integer else quotient
    y = y if zero is None else g.apply(Fn.ADD, y, g.cast(zero, y.dtype))
    if dtype.is_float:
        return convert(g, node, y, dtype)
    return g.cast(clamp(g, y, dtype.lowest, dtype.highest), dtype)


def _centred(g: ModelBuilder, x: Value, zero: Value | None) -> Value:
    """The difference as float32, which holds it exactly for every type of up to 16 bits."""
    if zero is None:
        return g.cast(x, DType.F32)
    common_dtype([x, zero])
    return g.apply(Fn.SUB, g.cast(x, DType.F32), g.aligned(g.cast(zero, DType.F32), x.shape))


@family.converts("QuantizeLinear")
def _quantize(g: ModelBuilder, node: Call) -> Value:
    x, scale, zero = node.input(0), node.input(1), node.optional(2)
    dtype = _stated_type(node, "output_dtype") or (DType.U8 if zero is None else zero.dtype)
    if zero is not None:
        require(zero.dtype is dtype, f"its output_dtype is {dtype}, but its zero point is {zero.dtype}")
        zero = _spread(g, node, zero)
    precision = _stated_type(node, "precision") or scale.dtype
    if precision.is_tiny or not precision.is_float:  # These have no division that keeps a fraction.
        precision = DType.F32 if precision.is_tiny else DType.F64
    quotient = g.apply(Fn.DIV, g.cast(x, precision), _spread(g, node, g.cast(scale, precision)))
    return _rounded(g, node, g.widen(quotient), zero, dtype)


@family.converts("DequantizeLinear", note="Constant weights are dequantised when compiling.")
def _dequantize(g: ModelBuilder, node: Call) -> Value:
    x, scale, zero = node.input(0), node.input(1), node.optional(2)
    dtype = _stated_type(node, "output_dtype") or scale.dtype
    require(dtype.is_float and not dtype.is_tiny, f"it cannot dequantise to {dtype}; set its output_dtype")
    centred = _centred(g, x, None if zero is None else _spread(g, node, zero))
    y = g.apply(Fn.MUL, centred, _spread(g, node, g.cast(scale, DType.F32)))
    return precomputed(g, g.cast(y, dtype), node.arguments)


@family.converts("DynamicQuantizeLinear")
def _dynamic_quantize(g: ModelBuilder, node: Call) -> list[Value]:
    x = node.input(0)
    low, high = (
        g.apply(function, g.reshape(reduce(g, x, function, range(x.rank)), ()), 0)
        for function in (Fn.MIN, Fn.MAX)
    )
    step = g.apply(Fn.DIV, g.apply(Fn.SUB, high, low), 255)
    scale = g.apply(Fn.SELECT, g.apply(Fn.EQUAL, high, low), 1, step)
    zero = _rounded(g, node, g.apply(Fn.DIV, g.apply(Fn.NEG, low), scale), None, DType.U8)
    return [_rounded(g, node, g.apply(Fn.DIV, x, scale), zero, DType.U8), scale, zero]


def _operand(g: ModelBuilder, x: Value, zero: Value | None) -> Value:
    require(x.dtype.bits == 8 and x.dtype is not DType.BOOL, f"it does not take {x.dtype}")
    return precomputed(g, _centred(g, x, zero), [x, zero])


def _by_row(g: ModelBuilder, parameter: Value) -> Value:
    """The left matrix's scale or zero point. A vector has one for each row."""
    if parameter.count == 1:
        return g.reshape(parameter, ())
    return g.along(parameter, 0, 2) if parameter.rank == 1 else parameter


def _matrix_sums(g: ModelBuilder, matrices: Sequence[Value], zeros: Sequence[Value | None]) -> Value:
    """The product of two centred matrices: int32 for integers, else float32.

    Float kernels are far faster than integer ones, so the depth is cut into pieces that they sum exactly.
    """
    left = _operand(g, matrices[0], None if zeros[0] is None else _by_row(g, zeros[0]))
    right = _operand(g, matrices[1], zeros[1])
    if any(matrix.dtype.is_float for matrix in matrices):
        return g.matmul(left, right)
    need = f"multiplies matrices of shapes {left.shape} and {right.shape}"
    depth = g.assume_equal(left.shape[-1], right.shape[-2], need)
    if not isinstance(depth, int) or not 0 < depth <= _EXACT_DEPTH * _MOST_PIECES:
        return g.matmul(g.cast(left, DType.I32), g.cast(right, DType.I32))
    pieces = []
    for start in range(0, depth, _EXACT_DEPTH):
        count = min(_EXACT_DEPTH, depth - start)
        parts = g.take(left, left.rank - 1, start, count), g.take(right, right.rank - 2, start, count)
        pieces.append(g.cast(g.matmul(*parts), DType.I32))
    return functools.reduce(functools.partial(g.apply, Fn.ADD), pieces)


@family.converts("MatMulInteger")
def _matmul_integer(g: ModelBuilder, node: Call) -> Value:
    left, right = node.input(0, least_rank=1), node.input(1, least_rank=1)
    sums = _matrix_sums(g, as_matrices(g, left, right), [node.optional(2), node.optional(3)])
    return as_product_of(g, sums, left, right)


def _requantised(g: ModelBuilder, node: Call, sums: Value, scales: Sequence[Value]) -> Value:
    """From the sums and the scales of both operands. Inputs 6 and 7 are the result's scale and zero point."""
    first, second, own = (g.cast(scale, DType.F32) for scale in (*scales, node.scalar(6)))
    factor = g.aligned(g.apply(Fn.DIV, g.apply(Fn.MUL, first, second), own), sums.shape)
    zero = node.scalar(7)
    return _rounded(g, node, g.apply(Fn.MUL, g.cast(sums, DType.F32), factor), zero, zero.dtype)


@family.converts("QLinearMatMul")
def _quantised_matmul(g: ModelBuilder, node: Call) -> Value:
    left, right = node.input(0, least_rank=1), node.input(3, least_rank=1)
    sums = _matrix_sums(g, as_matrices(g, left, right), [node.input(2), node.input(5)])
    y = _requantised(g, node, sums, [_by_row(g, node.input(1)), node.input(4)])
    return as_product_of(g, y, left, right)


def _by_channel(g: ModelBuilder, parameter: Value, weights: Value, rank: int) -> Value:
    """One number, or one for each output channel along the first of `rank` axes."""
    if parameter.count == 1:
        return g.reshape(parameter, ())
    need = "needs one scale, zero point or bias for each output channel"
    return g.along(g.conform(parameter, weights.shape[:1], need), 0, rank)


def _window_sums(g: ModelBuilder, node: Call, weights: Value, zero: Value | None) -> Value:
    """The convolution of input 0, whose zero point is input 2, as int32. Padding is the zero point."""
    x = _operand(g, node.input(0, least_rank=3), None if node.optional(2) is None else node.scalar(2))
    weights = _operand(g, weights, None if zero is None else _by_channel(g, zero, weights, weights.rank))
    # Floats are exact for a short sum, unless it is of the kind that Winograd's method may take.
    plain = all(n == 1 for n in weights.shape[2:]) or weights.shape[:2] == (node.integer("group"), 1)
    short = sizes.at_most(math.prod(weights.shape[1:]), _EXACT_DEPTH)
    if not (plain and short):
        x, weights = g.cast(x, DType.I32), precomputed(g, g.cast(weights, DType.I32), [weights])
    call = dataclasses.replace(node, schema=defs.get_schema("Conv", node.opset), arguments=[x, weights])
    sums = windows.family.operators["Conv"].convert(g, call)
    assert isinstance(sums, Value)
    return g.cast(sums, DType.I32)


@family.converts("ConvInteger")
def _conv_integer(g: ModelBuilder, node: Call) -> Value:
    return _window_sums(g, node, node.input(1, least_rank=3), node.optional(3))


@family.converts("QLinearConv")
def _quantised_conv(g: ModelBuilder, node: Call) -> Value:
    weights = node.input(3, least_rank=3)
    sums = _window_sums(g, node, weights, node.input(5))
    if (bias := node.optional(8)) is not None:
        sums = g.apply(Fn.ADD, sums, _by_channel(g, bias, weights, sums.rank - 1))
    return _requantised(
        g, node, sums, [node.scalar(1), _by_channel(g, node.input(4), weights, sums.rank - 1)]
    )
