"""When two arrays count as equal, and how they differ when they do not."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from planish.errors import PlanishError
from planish.ir.dtype import Array, DType

# As a share of a tensor's largest value. That of float32 leaves room for Winograd's convolutions.
_SHARES = {DType.F64: 1e-9, DType.F32: 1e-4, DType.F16: 1e-2, DType.BF16: 5e-2}
_MASKED = -9000.0  # Masks add -10,000 or less.


def default_share(dtypes: Iterable[DType]) -> float:
    """The tolerance for what is computed by way of these types."""
    return max((_SHARES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


@dataclass(frozen=True)
class Tolerance:
    """What the user allows. The parts add up; if none is given, the types decide."""

    share: float | None = None
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, number in (("tolerance", self.share), ("rtol", self.rtol), ("atol", self.atol)):
            if number is not None and not (isinstance(number, Real) and 0 <= float(number) < math.inf):
                raise PlanishError(f"{name} must be a finite number of at least 0, not {number!r}")

    def allowance(self, expected: Array, default: float) -> Array:
        """How far each element may be off. Integers must be equal unless `rtol` or `atol` is given."""
        magnitudes = np.abs(finite(expected))
        share = (default if self == Tolerance() else self.share or 0.0) if default else 0.0
        allowed = share * np.maximum(magnitudes, scale(expected)) + (self.rtol or 0.0) * magnitudes
        return np.asarray(allowed + (self.atol or 0.0))


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    expected: float
    allowed: float


@dataclass(frozen=True)
class Comparison:
    name: str
    shape: tuple[int, ...]
    expected_shape: tuple[int, ...]
    wrong: int  # How many elements are further off than allowed.
    error: float  # The largest difference, as a share of the largest expected value.
    worst: Element | None  # The element that is furthest past what is allowed, if any is.

    @property
    def ok(self) -> bool:
        return self.shape == self.expected_shape and not self.wrong


def finite(array: Array) -> Array:
    """In float64, with zero for NaN and the infinities."""
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(array.astype(np.float64), nan=0.0, posinf=0.0, neginf=0.0))


def scale(array: Array) -> float:
    """The largest finite magnitude, leaving out masked elements: beside those, any error would look small."""
    values = finite(array)
    lowest = float(values.min(initial=0))
    if lowest < _MASKED:
        unmasked = float(np.abs(values[values > lowest / 2]).max(initial=0))
        if 100 * unmasked < -lowest:
            return unmasked
    return float(np.abs(values).max(initial=0))


def differences(got: Array, expected: Array) -> Array:
    """Zero where both are NaN or the same infinity; infinite where only one is."""
    if got.dtype == np.bool_:
        got = got.view(np.uint8)  # A byte other than 0 or 1 is wrong too.
    with np.errstate(all="ignore"):
        left, right = got.astype(np.float64), expected.astype(np.float64)
        gaps = np.abs(left - right)
    if got.dtype.kind in "iu" and expected.dtype.kind in "biu":  # Unequal integers may be equal as floats.
        return np.asarray(np.maximum(gaps, got != expected))
    same = (left == right) | (np.isnan(left) & np.isnan(right))
    return np.where(same, 0.0, np.where(np.isnan(gaps), np.inf, gaps))


def compare(name: str, got: Array, expected: Array, allowed: Array) -> Comparison:
    if got.shape != expected.shape:
        return Comparison(name, got.shape, expected.shape, got.size, math.inf, None)
    gaps = differences(got, expected)
    wrong, worst = int(np.count_nonzero(gaps > allowed)), None
    if wrong:
        index = tuple(map(int, np.unravel_index(np.argmax(gaps - allowed), gaps.shape)))
        values = (np.asarray(array[index]).item() for array in (got, expected, allowed))
        worst = Element(index, *values)
    with np.errstate(all="ignore"):
        error = float(np.max(gaps / np.maximum(np.abs(finite(expected)), scale(expected) or 1.0), initial=0))
    return Comparison(name, got.shape, expected.shape, wrong, error, worst)
