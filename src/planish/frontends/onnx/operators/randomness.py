"""Random numbers. Each is a hash of its node's key and its own position, so no state or order is involved.

A model therefore gives the same numbers at every run and on any number of threads. They change from one
iteration of a loop to the next.
"""

from __future__ import annotations

import hashlib
import math

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.frontends.onnx.operators.reductions import reduce
from planish.frontends.onnx.tensors import element_type
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Shape
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Random numbers")

_NOTE = "The same numbers at every run."
# The constants of the SplitMix64 generator: the counter's step, and the shifts and factors that mix it.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_FEW_SAMPLES = 16  # Up to here, comparing with every class costs no more than the softmax before it.


def _hashed(g: ModelBuilder, key: Value, counter: Value) -> Value:
    bits = g.apply(Fn.ADD, g.apply(Fn.MUL, g.cast(counter, DType.U64), _STEP), key)
    for shift, factor in _ROUNDS:
        bits = g.apply(Fn.MUL, g.apply(Fn.XOR, bits, g.apply(Fn.SHIFT_RIGHT, bits, shift)), factor)
    return bits


def _bits(g: ModelBuilder, node: Call, shape: Shape, draw: int = 0) -> Value:
    """64 random bits for each element. Without a seed, the node's place in the model is its key."""
    identity = node.attribute("seed") if "seed" in node.attributes else (g.origins, len(g.nodes))
    digest = hashlib.sha256(ascii((identity, draw)).encode()).digest()
    key = g.constant(int.from_bytes(digest[:8], "little"), DType.U64)
    for iteration in g.iterations:
        key = _hashed(g, key, iteration)
    return g.reshape(_hashed(g, key, g.positions(sizes.product(shape))), shape)


def _fraction(g: ModelBuilder, bits: Value, count: int, dtype: DType) -> Value:
    """The highest `count` bits, as a multiple of `2 ** -count` in [0, 1)."""
    whole = g.cast(g.apply(Fn.SHIFT_RIGHT, bits, 64 - count), DType.I32 if count < 32 else DType.I64)
    return g.apply(Fn.MUL, g.cast(whole, dtype), 2.0**-count)


def _uniform(g: ModelBuilder, node: Call, shape: Shape, dtype: DType) -> Value:
    return _fraction(g, _bits(g, node, shape), dtype.precision, dtype.computed)


def _normal(g: ModelBuilder, node: Call, shape: Shape, dtype: DType) -> Value:
    """Box and Muller's method. For float32, one draw has the bits for both the radius and the angle."""
    bits, single = _bits(g, node, shape), dtype is DType.F32
    count = 31 if single else 53
    above_zero = g.apply(Fn.ADD, _fraction(g, bits, count, dtype), 2.0**-count)
    radius = g.apply(Fn.SQRT, g.apply(Fn.MUL, g.apply(Fn.LOG, above_zero), -2))
    others = g.apply(Fn.SHIFT_LEFT, bits, 32) if single else _bits(g, node, shape, 1)
    angle = g.apply(Fn.MUL, _fraction(g, others, dtype.precision, dtype), math.tau)
    return g.apply(Fn.MUL, radius, g.apply(Fn.COS, angle))


def _result_type(node: Call) -> DType:
    code = node.integer("dtype", 0)
    return element_type(code, "its result") if code else node.input(0).dtype


def _floats(g: ModelBuilder, x: Value) -> Value:
    require(x.dtype.is_float, f"it does not take {x.dtype}")
    return g.cast(x, x.dtype.computed)


@family.converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", note=_NOTE)
def _random(g: ModelBuilder, node: Call) -> Value:
    shape = node.input(0).shape if node.arguments else tuple(node.integers("shape"))
    dtype = _result_type(node)
    require(dtype.is_float and not dtype.is_tiny, f"it cannot draw {dtype}")
    require(not any(sizes.at_most(extent, -1) for extent in shape), f"its shape is {shape}")
    if "Normal" in node.schema.name:
        y, scale, shift = _normal(g, node, shape, dtype.computed), node.number("scale"), node.number("mean")
    else:
        shift = node.number("low")
        y, scale = _uniform(g, node, shape, dtype), node.number("high") - shift
    return g.cast(g.apply(Fn.ADD, g.apply(Fn.MUL, y, scale), shift), dtype)


@family.converts("Bernoulli", note=_NOTE)
def _bernoulli(g: ModelBuilder, node: Call) -> Value:
    chance = _floats(g, node.input(0))
    return g.cast(g.apply(Fn.LESS, _uniform(g, node, chance.shape, chance.dtype), chance), _result_type(node))


@family.converts("Multinomial", note=_NOTE)
def _multinomial(g: ModelBuilder, node: Call) -> Value:
    """A sample is the number of running totals of the probabilities that a uniform draw reaches."""
    logits, samples = g.cast(_floats(g, node.input(0, 2)), DType.F64), node.integer("sample_size")
    rows, classes = logits.shape
    require(samples >= 0, f"its sample_size is {samples}")
    g.assume_at_most(1, classes, "needs a class to choose")
    totals = g.add(ops.CumSum(1), g.add(ops.Softmax(1, log=False), logits))
    draws = g.apply(Fn.MUL, _uniform(g, node, (rows, samples), DType.F64), g.take(totals, 1, classes - 1, 1))
    last = g.scalar(classes - 1)
    if samples <= _FEW_SAMPLES or not isinstance(classes, int):
        pairs = g.reshape(totals, (rows, 1, classes)), g.reshape(draws, (rows, samples, 1))
        reached = g.cast(g.apply(Fn.LESS_EQUAL, *pairs), DType.I64)
        found = g.reshape(reduce(g, reached, Fn.ADD, [2]), draws.shape)
    else:
        found = g.full(draws.shape, 0, DType.I64)
        for bit in reversed(range((classes - 1).bit_length())):
            probe = g.apply(Fn.MIN, g.apply(Fn.ADD, found, (1 << bit) - 1), last)
            reached = g.apply(Fn.LESS_EQUAL, g.add(ops.GatherElements(1), totals, probe), draws)
            found = g.apply(Fn.ADD, found, g.apply(Fn.MUL, g.cast(reached, DType.I64), 1 << bit))
    return g.cast(g.apply(Fn.MIN, found, last), _result_type(node))


def _may_be_nonzero(g: ModelBuilder, value: Value) -> bool:
    array = g.known_array(value)
    return array is None or bool(array.any())


@family.converts("Dropout", note="In training mode, the same mask at every run.")
def _dropout(g: ModelBuilder, node: Call) -> list[Value]:
    x = node.input(0)
    ratio = g.constant(0.5, DType.F32) if node.optional(1) is None else node.scalar(1)
    if node.optional(2) is None or not all(_may_be_nonzero(g, value) for value in (node.input(2), ratio)):
        return [x, g.full(x.shape, 1, DType.BOOL if node.opset >= 10 else x.dtype)]
    wide = _floats(g, x)
    ratio = g.apply(Fn.SELECT, node.scalar(2), g.cast(ratio, wide.dtype), 0)
    kept = g.apply(Fn.LESS_EQUAL, ratio, _uniform(g, node, x.shape, wide.dtype))
    factor = g.apply(Fn.SELECT, kept, g.apply(Fn.DIV, 1, g.apply(Fn.SUB, 1, ratio)), 0)
    return [g.cast(g.apply(Fn.MUL, wide, factor), x.dtype), kept]
