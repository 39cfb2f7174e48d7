"""Codes packed into bytes, and GGUF's blocks of quantised weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.frontends.onnx.operators.quantisation import precomputed
from planish.frontends.onnx.tensors import element_type
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Packed codes")
family.expands("Pack", "Unpack")

# What the 4-bit codes of the IQ4 formats stand for, and twice what those of the FP4 formats do.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))


@dataclass(frozen=True)
class _Blocks:
    """Reads the fields of every block at once. Each result has a row for each block; codes are int32."""

    g: ModelBuilder
    data: Value

    def bytes(self, start: int, count: int, *, signed: bool = False) -> Value:
        part = self.g.take(self.data, 1, start, count)
        return self.g.cast(self.g.cast(part, DType.I8) if signed else part, DType.I32)

    def number(self, start: int, dtype: DType = DType.F16) -> Value:
        bits = self.bytes(start, 1)
        for byte in range(1, dtype.bytes):
            bits = self.joined(bits, self.bytes(start + byte, 1), 8 * byte)
        bits = self.g.cast(bits, DType.U16) if dtype.is_half else bits
        return self.g.cast(self.g.add(ops.BitCast(dtype), bits), DType.F32)

    def planes(self, start: int, count: int, run: int, function: Fn, amounts: Sequence[int]) -> Value:
        """Takes each run of bytes once for each amount, and applies the function to both."""
        g, rows = self.g, self.data.shape[0]
        runs = g.reshape(self.bytes(start, count), (rows, count // run, 1, run))
        result = g.apply(function, runs, g.along(g.constant(amounts, DType.I32), 0, 2))
        return g.reshape(result, (rows, count * len(amounts)))

    def codes(self, start: int, count: int, bits: int, run: int) -> Value:
        """The lowest bits of each byte of a run come first, then the next bits of each, and so on."""
        shifted = self.planes(start, count, run, Fn.SHIFT_RIGHT, range(0, 8, bits))
        return self.g.apply(Fn.AND, shifted, (1 << bits) - 1)

    def joined(self, low: Value, high: Value, shift: int) -> Value:
        return self.g.apply(Fn.OR, low, self.g.apply(Fn.SHIFT_LEFT, high, shift))

    def levels(self, table: Sequence[float], codes: Value) -> Value:
        return self.g.add(ops.Gather(0), self.g.constant(table, DType.F32), codes)

    def each(self, function: Fn, values: Value, factors: Value) -> Value:
        """Each factor applies to an equal share of a block's values."""
        g, (rows, count) = self.g, factors.shape
        shares = g.reshape(g.cast(values, DType.F32), (rows, count, values.shape[1] // count))
        return g.reshape(g.apply(function, shares, g.reshape(factors, (rows, count, 1))), values.shape)

    def scaled(self, codes: Value, scales: Value | int, zero: int = 0) -> Value:
        """An integer for the scales is the offset of a float16."""
        scales = self.number(scales) if isinstance(scales, int) else scales
        return self.each(Fn.MUL, self.g.apply(Fn.SUB, codes, zero) if zero else codes, scales)


def _five_bits(b: _Blocks, start: int) -> Value:
    return b.joined(b.codes(start + 4, 16, 4, 16), b.codes(start, 4, 1, 1), 4)


def _q2_k(b: _Blocks) -> Value:
    scales, floors = (b.g.take(b.codes(0, 16, 4, 16), 1, start, 16) for start in (0, 16))
    return b.each(Fn.SUB, b.scaled(b.codes(16, 64, 2, 32), b.scaled(scales, 80)), b.scaled(floors, 82))


def _q3_k(b: _Blocks) -> Value:
    scales = b.scaled(b.joined(b.codes(96, 8, 4, 8), b.codes(104, 4, 2, 4), 4), 108, 32)
    return b.scaled(b.joined(b.codes(32, 64, 2, 32), b.codes(0, 32, 1, 32), 2), scales, 4)


def _with_six_bit_scales(b: _Blocks, codes: Value) -> Value:
    """Four scales, or floors, take the low six bits of a byte each; four more its top two and a nibble."""
    g, parts = b.g, []
    for which in (0, 1):
        own, nibbles = b.bytes(4 + 4 * which, 4), g.take(b.codes(12, 4, 4, 4), 1, 4 * which, 4)
        halves = [g.apply(Fn.AND, own, 63), b.joined(nibbles, g.apply(Fn.SHIFT_RIGHT, own, 6), 4)]
        parts.append(b.scaled(g.concat(halves, 1), 2 * which))
    return b.each(Fn.SUB, b.scaled(codes, parts[0]), parts[1])


def _q6_k(b: _Blocks) -> Value:
    codes = b.joined(b.codes(0, 128, 4, 64), b.codes(128, 64, 2, 32), 4)
    return b.scaled(codes, b.scaled(b.bytes(192, 16, signed=True), 208), 32)


def _iq4_xs(b: _Blocks) -> Value:
    scales = b.scaled(b.joined(b.codes(4, 4, 4, 1), b.codes(2, 2, 2, 1), 4), 0, 32)
    return b.scaled(b.levels(_IQ4_LEVELS, b.codes(8, 128, 4, 16)), scales)


def _tq1_0(b: _Blocks) -> Value:
    """A byte is a fraction, whose digits in base three are the codes."""
    g, runs = b.g, ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    moved = [b.planes(start, n, n, Fn.MUL, [3**k for k in range(digits)]) for start, n, digits in runs]
    tripled = g.apply(Fn.MUL, g.apply(Fn.AND, g.concat(moved, 1), 255), 3)
    return b.scaled(g.apply(Fn.SHIFT_RIGHT, tripled, 8), 52, 1)


def _mxfp4(b: _Blocks) -> Value:
    scales = b.levels([2.0 ** (code - 128) for code in range(256)], b.bytes(0, 1))
    return b.scaled(b.levels(_FP4_LEVELS, b.codes(1, 16, 4, 16)), scales)


def _nvfp4(b: _Blocks) -> Value:
    """A scale is half of a float8 without its sign. The code of NaN gives zero."""
    halves = [(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 11) for code in range(128)]
    scales = b.levels([*halves[:127], 0, *halves], b.bytes(0, 4))
    return b.scaled(b.levels(_FP4_LEVELS, b.codes(4, 32, 4, 8)), scales)


# A block's elements and bytes, and how to decode it.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "q1_0": (128, 18, lambda b: b.scaled(b.levels((-1, 1), b.codes(2, 16, 1, 1)), 0)),
    "q2_0": (64, 18, lambda b: b.scaled(b.codes(2, 16, 2, 1), 0, 1)),
    "q4_0": (32, 18, lambda b: b.scaled(b.codes(2, 16, 4, 16), 0, 8)),
    "q4_1": (32, 20, lambda b: b.each(Fn.ADD, b.scaled(b.codes(4, 16, 4, 16), 0), b.number(2))),
    "q5_0": (32, 22, lambda b: b.scaled(_five_bits(b, 2), 0, 16)),
    "q5_1": (32, 24, lambda b: b.each(Fn.ADD, b.scaled(_five_bits(b, 4), 0), b.number(2))),
    "q8_0": (32, 34, lambda b: b.scaled(b.bytes(2, 32, signed=True), 0)),
    "q8_1": (32, 36, lambda b: b.scaled(b.bytes(4, 32, signed=True), 0)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, b.codes(16, 128, 4, 32))),
    "q5_k": (
        256,
        176,
        lambda b: _with_six_bit_scales(b, b.joined(b.codes(48, 128, 4, 32), b.codes(16, 32, 1, 32), 4)),
    ),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: b.scaled(b.bytes(4, 256, signed=True), b.number(0, DType.F32))),
    "iq4_nl": (32, 18, lambda b: b.scaled(b.levels(_IQ4_LEVELS, b.codes(2, 16, 4, 16)), 0)),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: b.scaled(b.codes(0, 64, 2, 32), 64, 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}


@family.converts("DequantizePacked", note="Not the IQ1, IQ2 and IQ3 formats.")
def _dequantize_packed(g: ModelBuilder, node: Call) -> Value:
    x, shape = node.input(0, 1), node.integers("shape")
    name = node.choice("format", *(f"gguf:{name}" for name in _FORMATS))
    elements, length, decode = _FORMATS[name.removeprefix("gguf:")]
    dtype = element_type(node.integer("output_dtype"), "its result")
    require(x.dtype is DType.U8 and dtype.is_float, f"it cannot decode {x.dtype} to {dtype}")
    whole = bool(shape) and min(shape) >= 0 and shape[-1] % elements == 0
    require(whole, f"its shape {shape} must end in a multiple of {elements}")
    count = sizes.product(shape) // elements
    data = g.reshape(g.conform(x, [count * length], f"needs {length} bytes for each block"), (count, length))
    return precomputed(g, g.cast(g.reshape(decode(_Blocks(g, data)), shape), dtype), [x])
