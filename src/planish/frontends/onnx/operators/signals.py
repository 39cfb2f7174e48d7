"""Fourier transforms, as matrix products over pairs of real and imaginary parts.

A transform of length `m * r` is `r` transforms of length `m`, and then one small product for each of their
frequencies, whose matrix holds the twiddle factors too. A long length with no small factor becomes a
convolution (Bluestein's method).
"""

from __future__ import annotations

import math

import numpy as np

from planish import ops
from planish.frontends.builder import ModelBuilder, replaced
from planish.frontends.onnx.call import Call, Family, checked_axes
from planish.frontends.onnx.tensors import element_type
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.expression import Fn
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Signals")

_DIRECT = 64  # Up to this length, one product is the fastest.
_LONGEST_DIRECT = 1024
_LONGEST = 1 << 22
_SYMBOLIC = "A symbolic transform length takes quadratic time. The signal length of `STFT` does not."


def _roots(turns: Array, n: int) -> Array:
    """`exp(2j * pi * turns / n)`, exact on both axes."""
    turns = turns % n
    roots = np.exp(2j * np.pi * turns / n)
    return np.where(4 * turns % n == 0, np.round(roots), roots)


def _matrix(g: ModelBuilder, roots: Array, parts: int, dtype: DType) -> Value:
    """Complex matrices as real ones, for rows of `parts` numbers a sample."""
    rows = [np.stack([x.real, x.imag], -1) for x in (roots, 1j * roots)[:parts]]
    *batch, depth, width = roots.shape
    return g.constant(np.stack(rows, -3).reshape(*batch, depth * parts, width * 2), dtype)


def _symbolic_matrix(g: ModelBuilder, n: Size, bins: Size, parts: int, sign: int) -> Value:
    turns = g.apply(Fn.MOD, g.apply(Fn.MUL, g.positions(n, 0, 4), g.positions(bins, 2, 4)), g.scalar(n))
    turns = g.apply(Fn.DIV, g.cast(turns, DType.F64), g.scalar(n, DType.F64))
    quarters = g.constant(np.array([[0, -0.25], [0.25, 0]])[:parts].reshape(parts, 1, 2))
    angles = g.apply(Fn.MUL, g.apply(Fn.ADD, g.apply(Fn.MUL, turns, sign), quarters), 2 * math.pi)
    return g.reshape(g.apply(Fn.COS, angles), (n * parts, bins * 2))


def _times(g: ModelBuilder, x: Value, factors: Array) -> Value:
    """Each sample times its own complex number."""
    terms = [
        g.apply(Fn.MUL, g.take(x, 2, part, 1), g.constant(np.stack([z.real, z.imag], -1), x.dtype))
        for part, z in enumerate([factors] if x.shape[2] == 1 else [factors, 1j * factors])
    ]
    return terms[0] if len(terms) == 1 else g.apply(Fn.ADD, *terms)


def _by_convolution(g: ModelBuilder, x: Value, n: int, bins: int, sign: int) -> Value:
    length, chirp = 1 << (2 * n - 2).bit_length(), _roots(sign * np.arange(n) ** 2, 2 * n)
    taps = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    y = _transform(g, g.pad(_times(g, x, chirp), (0, 0, 0), (0, length - n, 0)), length, -1)
    return _times(g, _transform(g, _times(g, y, np.fft.fft(taps) / length), bins, 1), chirp[:bins])


def _transform(g: ModelBuilder, x: Value, bins: Size, sign: int) -> Value:
    """From (rows, samples, 1 or 2) to the first frequencies, (rows, bins, 2)."""
    rows, n, parts = x.shape
    assert isinstance(parts, int)
    flat = g.reshape(x, (rows, n * parts))
    if not isinstance(n, int) or not isinstance(bins, int):
        matrix = g.cast(_symbolic_matrix(g, n, bins, parts, sign), x.dtype)
        return g.reshape(g.matmul(flat, matrix), (rows, bins, 2))
    widest = min(math.isqrt(n), 32 if n <= 1 << 12 else 8)  # The matrices hold `4 * n * radix` numbers.
    factors = [r for r in range(2, _DIRECT) if n % r == 0] if n > _DIRECT else []
    radix = max((r for r in factors if r <= widest), default=min(factors, default=1))
    if radix == 1 and n > _LONGEST_DIRECT:
        return _by_convolution(g, x, n, bins, sign)
    if radix == 1:
        matrix = _matrix(g, _roots(sign * np.outer(np.arange(n), np.arange(bins)), n), parts, x.dtype)
        return g.reshape(g.matmul(flat, matrix), (rows, bins, 2))
    m = n // radix
    y = g.transpose(g.reshape(x, (rows, m, radix, parts)), (0, 2, 1, 3))
    y = _transform(g, g.reshape(y, (rows * radix, m, parts)), m, sign)
    y = g.reshape(g.transpose(g.reshape(y, (rows, radix, m, 2)), (2, 0, 1, 3)), (m, rows, radix * 2))
    count = -(-bins // m)
    frequencies = np.arange(m)[:, None, None] + m * np.arange(count)
    y = g.matmul(y, _matrix(g, _roots(sign * np.arange(radix)[:, None] * frequencies, n), 2, x.dtype))
    y = g.transpose(g.reshape(y, (m, rows, count, 2)), (1, 2, 0, 3))
    return g.take(g.reshape(y, (rows, count * m, 2)), 1, 0, bins)


def _length(g: ModelBuilder, node: Call, number: int, default: Size) -> Size:
    """A length decides the factors, so one that is an input is specialised rather than measured."""
    length = default
    if node.optional(number) is not None:
        known = g.known_sizes(node.scalar(number))
        length = int(node.array(number).item()) if known is None else known[0]
    g.assume_at_most(1, length, "needs lengths and steps that are positive")
    require(not isinstance(length, int) or length <= _LONGEST, f"a length of {length} is too long")
    return length


def _signal(g: ModelBuilder, x: Value) -> Value:
    require(x.dtype.is_float, f"it does not take {x.dtype}")
    require(x.shape[-1] in (1, 2), f"its last axis must be 1 (real) or 2 (complex), not {x.shape[-1]}")
    return g.widen(x)


def _resized(g: ModelBuilder, x: Value, length: Size) -> Value:
    kept = sizes.minimum(x.shape[1], length)
    return g.conform(
        g.pad(g.take(x, 1, 0, kept), (0, 0, 0), (0, length - kept, 0)), replaced(x.shape, 1, length), "pads"
    )


@family.converts("DFT", note=_SYMBOLIC)
def _dft(g: ModelBuilder, node: Call) -> Value:
    x = _signal(g, node.input(0, least_rank=2))
    (axis,) = checked_axes(
        [node.integer("axis", -2)] if node.optional(2) is None else [int(node.array(2).item())], x.rank
    )
    require(axis < x.rank - 1, "its axis cannot be the last, which holds real and imaginary parts")
    inverse, onesided = node.flag("inverse"), node.flag("onesided")
    require(inverse or not onesided or x.shape[-1] == 1, "a one-sided transform needs a real signal")
    n = _length(g, node, 1, 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    order = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
    x = g.transpose(x, order)
    leading = x.shape[:-2]
    x = g.reshape(x, (sizes.product(leading), *x.shape[-2:]))
    if (
        inverse and onesided
    ):  # The real part of a sum in which each frequency stands for its mirror image too.
        k = g.positions(n, 1, 3)
        alone = g.apply(Fn.EQUAL, g.apply(Fn.MOD, g.apply(Fn.ADD, k, k), g.scalar(n)), 0)
        x = _resized(g, _resized(g, x, sizes.minimum(x.shape[1], n // 2 + 1)), n)
        x = g.apply(Fn.SELECT, alone, x, g.apply(Fn.ADD, x, x))
    y = _transform(g, _resized(g, x, n), n // 2 + 1 if onesided and not inverse else n, 1 if inverse else -1)
    if inverse:
        y = g.apply(Fn.DIV, g.take(y, 2, 0, 1) if onesided else y, g.scalar(n, y.dtype))
    y = g.transpose(g.reshape(y, leading + y.shape[1:]), [order.index(a) for a in range(len(order))])
    return g.cast(y, node.input(0).dtype)


@family.converts("STFT", note=_SYMBOLIC)
def _stft(g: ModelBuilder, node: Call) -> Value:
    source, window = node.input(0, least_rank=2), node.optional(2)
    x = _signal(g, g.reshape(source, (*source.shape, 1)) if source.rank == 2 else node.input(0, 3))
    (batch, samples, parts), step = x.shape, _length(g, node, 1, 0)
    n = _length(g, node, 3, samples if window is None else node.input(2, 1).shape[0])
    require(not node.flag("onesided") or parts == 1, "a one-sided transform needs a real signal")
    g.assume_at_most(n, samples, "needs a signal as long as one frame")
    frames, run = (
        (samples - n) // step + 1,
        math.gcd(n, step) if isinstance(n, int) and isinstance(step, int) else 1,
    )
    runs = g.reshape(g.take(x, 1, 0, samples // run * run), (batch, samples // run, run * parts))
    starts = g.apply(Fn.MUL, g.positions(frames, 0, 2), g.scalar(step // run))
    y = g.add(ops.Gather(1), runs, g.apply(Fn.ADD, starts, g.positions(n // run)))
    y = g.reshape(y, (batch * frames, n, parts))
    if window is not None:
        window = g.conform(g.cast(window, y.dtype), [n], "needs a window as long as a frame")
        y = g.apply(Fn.MUL, y, g.along(window, 1, 3))
    y = _transform(g, y, n // 2 + 1 if node.flag("onesided") else n, -1)
    return g.cast(g.reshape(y, (batch, frames, *y.shape[1:])), source.dtype)


@family.converts("MelWeightMatrix")
def _mel_weights(g: ModelBuilder, node: Call) -> Value:
    """Triangles whose corners are whole bins, evenly spaced in `log(1 + hertz / 700)`."""
    bands, n = (node.size(number, low=1) for number in (0, 1))
    g.assume_at_most(1, sizes.minimum(bands, n), "needs a band and a length")
    rate, *edges = (g.cast(node.scalar(number), DType.F64) for number in (2, 3, 4))
    low, high = (g.apply(Fn.LOG1P, g.apply(Fn.DIV, edge, 700)) for edge in edges)
    step = g.apply(Fn.DIV, g.apply(Fn.SUB, high, low), g.scalar(bands + 2, DType.F64))
    mels = g.apply(Fn.ADD, g.apply(Fn.MUL, g.cast(g.positions(bands + 2), DType.F64), step), low)
    hertz = g.apply(Fn.MUL, g.apply(Fn.EXPM1, mels), 700)
    corners = g.apply(Fn.FLOOR, g.apply(Fn.DIV, g.apply(Fn.MUL, hertz, g.scalar(n + 1, DType.F64)), rate))
    left, peak, right = (g.take(corners, 0, start, bands) for start in range(3))
    at = g.cast(g.positions(n // 2 + 1, 0, 2), DType.F64)
    foot = g.apply(Fn.SELECT, g.apply(Fn.LESS, at, peak), left, right)
    slope = g.apply(Fn.DIV, g.apply(Fn.SUB, at, foot), g.apply(Fn.SUB, peak, foot))
    within = g.apply(Fn.AND, g.apply(Fn.LESS, left, at), g.apply(Fn.LESS, at, right))
    y = g.apply(Fn.SELECT, g.apply(Fn.EQUAL, at, peak), 1, g.apply(Fn.SELECT, within, slope, 0))
    return g.cast(y, element_type(node.integer("output_datatype"), "its output"))
