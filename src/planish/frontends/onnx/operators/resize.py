"""Resizing, one axis at a time: gather the neighbours of each output, and weigh them.

Every coordinate mode maps output `o` to `(slope * o + offset) / divisor` with integer sizes. So ties round
exactly, and one decomposition serves fixed and symbolic extents; for fixed ones it folds to constants.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from planish import ops
from planish.errors import PlanishError
from planish.frontends.builder import ModelBuilder
from planish.frontends.folding import is_below
from planish.frontends.onnx.call import Call, Family, checked_axes
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Resizing")

_COORDINATES = (
    "asymmetric",  # First, as the only mode before opset 11.
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_MOST_TAPS = 1024


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `extent` to `length`, at a scale of `up / down`."""

    number: int
    extent: Size
    length: Size
    up: Size
    down: Size


@dataclass(frozen=True)
class _Line:
    slope: Size
    offset: Size
    divisor: Size  # Positive wherever there is an output.

    def numerators(self, g: ModelBuilder, length: Size) -> Value:
        return g.apply(
            Fn.ADD, g.apply(Fn.MUL, g.positions(length), g.scalar(self.slope)), g.scalar(self.offset)
        )

    def split(self, g: ModelBuilder, length: Size) -> tuple[Value, Value]:
        """Each output's coordinate, as its floor and the numerator of what is left."""
        numerators, divisor = self.numerators(g, length), g.scalar(self.divisor)
        rest = g.apply(Fn.MOD, numerators, divisor)
        return g.apply(Fn.DIV, g.apply(Fn.SUB, numerators, rest), divisor), rest


def _fraction(number: float) -> Fraction:
    """The simple fraction that a float32 stands for, such as 3/5 for 0.6."""
    require(abs(number) < 1 << 20, f"a scale or a bound of its region is {number}")
    simple = Fraction(number).limit_denominator(1 << 10)
    return (
        simple
        if np.float32(float(simple)) == np.float32(number)
        else Fraction(number).limit_denominator(1 << 24)
    )


def _scales(node: Call) -> list[Fraction]:
    number = 1 if node.opset < 11 else 2
    if "scales" in node.attributes:
        return [_fraction(scale) for scale in node.attribute("scales")]
    if (scales := node.optional(number)) is None or scales.count == 0:
        return []
    return [_fraction(float(scale)) for scale in node.array(number).flat]


def _resized_axes(g: ModelBuilder, node: Call) -> list[_Axis]:
    x, scales = node.input(0), _scales(node)
    numbers = checked_axes(node.integers("axes", range(x.rank)), x.rank)
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    lengths: Sequence[Size] = []
    if node.optional(3) is not None:
        decides_ratio = policy != "stretch" or node.flag("antialias")
        specialised = decides_ratio and g.known_sizes(node.input(3)) is None
        lengths = (node.listed("sizes", 3) or []) if specialised else node.sizes(3, low=0)
    extents = [x.shape[number] for number in numbers]
    require(not (scales and lengths), "it has both scales and sizes")
    require(len(scales or lengths) == len(numbers), f"it needs {len(numbers)} scales or sizes")
    require(all(scale > 0 for scale in scales), "its scales must be positive")
    if scales:
        lengths = [n * s.numerator // s.denominator for n, s in zip(extents, scales, strict=True)]
    elif policy != "stretch":
        require(0 not in extents, "an empty picture has no aspect ratio to keep")
        pairs = zip(lengths, extents, strict=True)
        ratios = [
            Fraction(_fixed(a, "keeping the aspect ratio"), _fixed(b, "keeping the aspect ratio"))
            for a, b in pairs
        ]
        scale = min(ratios) if policy == "not_larger" else max(ratios)
        scales = [scale] * len(numbers)
        lengths = [(2 * n * scale.numerator + scale.denominator) // (2 * scale.denominator) for n in extents]
    axes = []
    for at, (number, extent, length) in enumerate(zip(numbers, extents, lengths, strict=True)):
        g.assume_at_most(0, length, "needs sizes that are not negative")
        if length != extent:
            g.assume_at_most(1, extent, "needs something to resize")
        up, down = (scales[at].numerator, scales[at].denominator) if scales else _lowest_terms(length, extent)
        axes.append(_Axis(number, extent, length, up, down))
    return axes


def _lowest_terms(up: Size, down: Size) -> tuple[Size, Size]:
    if up == down:
        return 1, 1
    a, b = (math.gcd(*sizes.terms(size).values()) for size in (up, down))
    return (a // math.gcd(a, b), b // math.gcd(a, b)) if a and up * b == down * a else (up, down)


def _fixed(size: Size, purpose: str) -> int:
    if not isinstance(size, int):
        raise PlanishError(f"{purpose} needs a fixed size, not {size}", "pin it with shapes= or dims=")
    return size


def _line(mode: str, axis: _Axis, region: tuple[Fraction, Fraction]) -> _Line:
    up, down, last, gaps = axis.up, axis.down, axis.extent - 1, sizes.maximum(axis.length - 1, 1)
    several = is_below(1, axis.length)
    match mode:
        case "asymmetric":
            return _Line(down, 0, up)
        case "half_pixel":
            return _Line(2 * down, down - up, 2 * up)
        case "half_pixel_symmetric":
            return _Line(2 * down, down - up + axis.extent * up - axis.length * down, 2 * up)
        case "pytorch_half_pixel":
            return _Line(2 * down, (down - up) * several, 2 * up)
        case "tf_half_pixel_for_nn":
            return _Line(2 * down, down, 2 * up)
        case "align_corners":
            return _Line(last, 0, gaps)
    unit = min(2 * math.lcm(region[0].denominator, region[1].denominator), 1 << 25)
    start, end = (round(bound * unit) for bound in region)
    first = several * start + (1 - several) * ((start + end) // 2)
    return _Line((end - start) * last, first * last * gaps, unit * gaps)


def _gather(g: ModelBuilder, x: Value, axis: _Axis, positions: Value) -> Value:
    inside = g.apply(Fn.MIN, g.apply(Fn.MAX, positions, 0), g.scalar(axis.extent - 1))
    return g.add(ops.Gather(axis.number), x, inside)


def _rounded(node: Call, axis: _Axis, line: _Line) -> _Line:
    """The line whose floor is the nearest pixel."""
    mode = node.choice("nearest_mode", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    if node.opset < 11 and sizes.at_most(axis.up + 1, axis.down):
        mode = "ceil"  # The standard leaves this open; ONNX Runtime rounds up when it shrinks.
    shifts = {"floor": 0, "ceil": 2 * line.divisor - 1, "round_prefer_floor": line.divisor - 1}
    return _Line(2 * line.slope, 2 * line.offset + shifts.get(mode, line.divisor), 2 * line.divisor)


def _repeats(axis: _Axis, line: _Line) -> int | None:
    """How often each pixel is repeated, if the line's floor does just that."""
    times = axis.up
    if isinstance(times, int) and axis.down == 1 and line.slope * times == line.divisor:
        within = sizes.at_most(0, line.offset) and sizes.at_most(line.offset + 1, line.slope)
        return times if within else None
    return None


def _nearest(g: ModelBuilder, node: Call, x: Value, lines: Sequence[tuple[_Axis, _Line]]) -> Value:
    repeats = {}
    for axis, line in lines:
        rounded = _rounded(node, axis, line)
        if (times := _repeats(axis, rounded)) is None:
            x = _gather(g, x, axis, rounded.split(g, axis.length)[0])
        elif times > 1:
            repeats[axis.number] = times
    if not repeats:
        return x
    pairs = [(n, repeats[number]) if number in repeats else (n,) for number, n in enumerate(x.shape)]
    spaced = g.reshape(x, [n for pair in pairs for n in (pair[0], 1)[: len(pair)]])
    return g.reshape(
        g.broadcast(spaced, [n for pair in pairs for n in pair]), list(map(sizes.product, pairs))
    )


def cubic_weight(g: ModelBuilder, distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel."""

    def polynomial(*coefficients: float) -> Value:
        y = g.constant(coefficients[0], distance.dtype)
        for coefficient in coefficients[1:]:
            y = g.apply(Fn.ADD, g.apply(Fn.MUL, y, distance), coefficient)
        return y

    far = g.apply(Fn.SELECT, g.apply(Fn.LESS, distance, 2), polynomial(a, -5 * a, 8 * a, -4 * a), 0)
    return g.apply(Fn.SELECT, g.apply(Fn.LESS, distance, 1), polynomial(a + 2, -a - 3, 0, 1), far)


def _interpolate(g: ModelBuilder, node: Call, x: Value, axis: _Axis, line: _Line, *, cubic: bool) -> Value:
    shrink = 1.0  # Against aliasing, the filter widens by as much as the picture shrinks.
    if node.flag("antialias") and not sizes.at_most(axis.down, axis.up):
        shrink = min(_fixed(axis.up, "antialiasing") / _fixed(axis.down, "antialiasing"), 1) or 1
    reach = math.ceil((2 if cubic else 1) / shrink)
    require(2 * reach <= _MOST_TAPS, f"it would need a filter of {2 * reach} taps")
    floor, rest = line.split(g, axis.length)
    fraction = g.apply(Fn.DIV, g.cast(rest, x.dtype), g.scalar(line.divisor, x.dtype))
    positions, weights = [], []
    for tap in range(1 - reach, reach + 1):
        at = g.apply(Fn.ADD, floor, tap)
        distance = g.apply(Fn.MUL, g.apply(Fn.ABS, g.apply(Fn.SUB, fraction, tap)), shrink)
        if cubic:
            weight = cubic_weight(g, distance, node.number("cubic_coeff_a"))
        else:
            weight = g.apply(Fn.MAX, g.apply(Fn.SUB, 1, distance), 0)
        if node.flag("exclude_outside"):
            weight = g.apply(Fn.SELECT, _between(g, at, axis.extent - 1), weight, 0)
        positions.append(at)
        weights.append(weight)
    add = functools.partial(g.apply, Fn.ADD)
    if shrink < 1 or node.flag("exclude_outside"):
        total = functools.reduce(add, weights)
        weights = [g.apply(Fn.DIV, weight, total) for weight in weights]
    terms = (
        g.apply(Fn.MUL, _gather(g, x, axis, at), g.along(weight, axis.number, x.rank))
        for at, weight in zip(positions, weights, strict=True)
    )
    return functools.reduce(add, terms)


def _between(g: ModelBuilder, numbers: Value, most: Size) -> Value:
    return g.apply(
        Fn.AND, g.apply(Fn.LESS_EQUAL, 0, numbers), g.apply(Fn.LESS_EQUAL, numbers, g.scalar(most))
    )


@family.converts(
    "Resize",
    "Upsample",
    note="Constant scales and region. Antialiasing and keeping the aspect ratio need fixed sizes.",
)
def _resize(g: ModelBuilder, node: Call) -> Value:
    x, axes = node.input(0), _resized_axes(g, node)
    dtype, mode = x.dtype, node.choice("mode", "nearest", "linear", "bilinear", "cubic")
    coordinates = node.choice("coordinate_transformation_mode", *_COORDINATES)
    crops, bounds = coordinates == "tf_crop_and_resize", [Fraction(0)] * len(axes) + [Fraction(1)] * len(axes)
    if crops:
        bounds = [_fraction(float(bound)) for bound in node.array(1).flat]
        require(len(bounds) == 2 * len(axes), f"its region needs {2 * len(axes)} bounds")
    lines = [
        (axis, _line(coordinates, axis, region))
        for axis, region in zip(axes, zip(bounds, bounds[len(axes) :], strict=False), strict=True)
        if axis.length != axis.extent or axis.up != axis.down or crops
    ]
    if mode == "nearest":
        x = _nearest(g, node, x, lines)
    elif lines:
        x = g.widen(x) if dtype.is_float else g.cast(x, DType.F32 if dtype.bytes <= 2 else DType.F64)
        for axis, line in reversed(lines):
            x = _interpolate(g, node, x, axis, line, cubic=mode == "cubic")
        if not dtype.is_float:
            x = g.apply(Fn.MIN, g.apply(Fn.MAX, g.apply(Fn.ROUND, x), dtype.lowest), dtype.highest)
    for axis, line in lines if crops else ():
        inside = _between(g, line.numerators(g, axis.length), (axis.extent - 1) * line.divisor)
        x = g.apply(Fn.SELECT, g.along(inside, axis.number, x.rank), x, node.number("extrapolation_value"))
    return g.cast(x, dtype)
