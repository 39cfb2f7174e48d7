"""Winograd's minimal filtering algorithms in one dimension, and straight-line code for their matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

from planish.ir import loop
from planish.ir.expression import Fn
from planish.ir.loop import Intrinsic, Term
from planish.schedules.builder import Builder, call

Matrix = tuple[tuple[Fraction, ...], ...]

# Where the polynomials are evaluated, besides at infinity. 5/8 and 3/2 are exact in binary, and round less
# than the textbook 1 and 2. More points than these would cost more accuracy than they save time.
_NEAR, _FAR = Fraction(5, 8), Fraction(3, 2)
_POINTS = ((), (0,), (1, -1), (0, 1, -1), (_NEAR, -_NEAR, _FAR, -_FAR), (0, _NEAR, -_NEAR, _FAR, -_FAR))
MOST_PRODUCTS = len(_POINTS)


@dataclass(frozen=True)
class Algorithm:
    """A correlation's outputs are `finish @ ((filters @ taps) * (data @ inputs))`."""

    data: Matrix
    filters: Matrix
    finish: Matrix

    @property
    def inputs(self) -> int:
        return len(self.data[0])

    @property
    def products(self) -> int:
        return len(self.data)

    @property
    def outputs(self) -> int:
        return len(self.finish)


@cache
def algorithm(outputs: int, taps: int, stride: int) -> Algorithm:
    """Every `stride`-th tap meets every `stride`-th input in a dense correlation of its own."""
    inputs = (outputs - 1) * stride + taps
    data: list[tuple[Fraction, ...]] = []
    filters: list[tuple[Fraction, ...]] = []
    finish: list[tuple[Fraction, ...]] = [()] * outputs
    for phase in range(min(stride, taps)):
        dense = _dense(outputs, len(range(phase, taps, stride)))
        data += (_spread(row, phase, stride, inputs) for row in dense.data)
        filters += (_spread(row, phase, stride, taps) for row in dense.filters)
        finish = [row + more for row, more in zip(finish, dense.finish, strict=True)]
    return Algorithm(tuple(data), tuple(filters), tuple(finish))


def _spread(row: Sequence[Fraction], phase: int, stride: int, length: int) -> tuple[Fraction, ...]:
    places = dict(zip(range(phase, length, stride), row, strict=False))
    return tuple(places.get(at, Fraction(0)) for at in range(length))


def _identity(size: int) -> Matrix:
    return tuple(tuple(Fraction(row == column) for column in range(size)) for row in range(size))


def _dense(outputs: int, taps: int) -> Algorithm:
    """Toom-Cook multiplication, transposed."""
    if outputs == 1:
        return Algorithm(_identity(taps), _identity(taps), ((Fraction(1),) * taps,))
    if taps == 1:
        return Algorithm(_identity(outputs), ((Fraction(1),),) * outputs, _identity(outputs))
    products = outputs + taps - 1
    points = [Fraction(point) for point in _POINTS[products - 1]]
    data, filters = [], []
    for point in points:
        others = [other for other in points if other != point]
        data.append((*_with_roots(others), Fraction(0)))
        filters.append(tuple(point**power / math.prod(point - x for x in others) for power in range(taps)))
    finish = (
        (*(point**power for point in points), Fraction(power == outputs - 1)) for power in range(outputs)
    )
    return Algorithm((*data, _with_roots(points)), (*filters, _identity(taps)[-1]), tuple(finish))


def _with_roots(roots: Sequence[Fraction]) -> tuple[Fraction, ...]:
    """The monic polynomial's coefficients, lowest first."""
    coefficients = [Fraction(1)]
    for root in roots:
        pairs = zip([Fraction(0), *coefficients], [*coefficients, Fraction(0)], strict=True)
        coefficients = [shifted - root * plain for shifted, plain in pairs]
    return tuple(coefficients)


_Terms = list[tuple[Fraction, Term]]


def transform(b: Builder, matrix: Matrix, values: Sequence[Term]) -> list[Term]:
    """`matrix @ values`. A point and its negation give rows, or columns, that share their sums."""
    rows = _share_columns(b, matrix, values)
    results: list[Term] = []
    while rows:
        row = rows.pop(0)
        if not rows or [(abs(c), x) for c, x in row] != [(abs(c), x) for c, x in rows[0]] or len(row) < 4:
            results.append(_sum(b, row))
            continue
        twin = rows.pop(0)
        common = _sum(b, [term for term in row if term in twin])
        opposite = [term for term in row if term not in twin]
        scale = opposite[-1][0]
        odd = _sum(b, [(c / scale, x) for c, x in opposite])
        results += (_sum(b, [(Fraction(1), common), (sign * scale, odd)]) for sign in (1, -1))
    return results


def _share_columns(b: Builder, matrix: Matrix, values: Sequence[Term]) -> list[_Terms]:
    rows: list[_Terms] = [[] for _ in matrix]
    columns = list(zip(zip(*matrix, strict=True), values, strict=True))
    while columns:
        column, value = columns.pop(0)
        if columns and [*map(abs, column)] == [*map(abs, columns[0][0])] and sum(map(bool, column)) > 2:
            twin, other = columns.pop(0)
            both = {True: b.let(call(Fn.ADD, value, other)), False: b.let(call(Fn.SUB, value, other))}
            chosen = [both[c == d] for c, d in zip(column, twin, strict=True)]
        else:
            chosen = [value] * len(column)
        for row, coefficient, term in zip(rows, column, chosen, strict=True):
            row += [(coefficient, term)] * bool(coefficient)
    return rows


def _sum(b: Builder, terms: _Terms) -> Term:
    (coefficient, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    if coefficient != 1:
        total = call(Fn.MUL, loop.Number(float(coefficient), total.type), total)
    for coefficient, term in rest:
        if abs(coefficient) == 1:
            total = call(Fn.ADD if coefficient > 0 else Fn.SUB, total, term)
        else:
            total = call(Intrinsic.FMA, loop.Number(float(coefficient), term.type), term, total)
    return b.let(total)
