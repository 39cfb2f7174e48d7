"""The size algebra, against Python's integers."""

import math
import operator
import random

import numpy as np
import pytest

from planish.ir import size as sizes
from planish.ir.size import Symbol, at_most, axis

N, M = Symbol("n", 1, None), Symbol("m", 0, 9)
SIGNED, FREE = Symbol("s", -5, 4), Symbol("f", -3, None)
ROW, COLUMN, PAIR = axis("i", N), axis("j", 12), axis("p", 2 * N + M)
SYMBOLS = (N, M, SIGNED, FREE, ROW, COLUMN, PAIR, axis("q", ROW + 1), axis("r", (N + 3) // 4))

# How each operation is built, and what it means.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.floor_divide, lambda a, b: a // b if b else 0),
    (sizes.modulo, lambda a, b: a % b if b else a),
    (sizes.minimum, min),
    (sizes.maximum, max),
]
SEEDS = range(4)


def random_point(rng):
    """A value for each symbol, often at an end of its range."""
    point = {}
    for symbol in SYMBOLS:
        high = rng.choice([3, 8, 40]) if symbol.high is None else sizes.evaluate(symbol.high, point)
        point[symbol.name] = rng.choice([symbol.low, high, rng.randint(symbol.low, high)])
    return point


def random_size(rng, points, depth, leaves=SYMBOLS):
    """A size, and its value at each point as plain integers compute it."""
    if depth == 0 or rng.random() < 0.1:
        if rng.random() < 0.35:
            number = rng.choice([-4, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12])
            return number, [number] * len(points)
        symbol = rng.choice(leaves)
        return symbol, [point[symbol.name] for point in points]
    build, meaning = rng.choice(OPERATIONS)
    left, lefts = random_size(rng, points, depth - 1, leaves)
    right, rights = random_size(rng, points, rng.randrange(depth), leaves)
    return build(left, right), list(map(meaning, lefts, rights))


def trials(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        yield rng, [random_point(rng) for _ in range(12)], rng.sample(SYMBOLS, rng.randint(2, 4))


@pytest.mark.parametrize("seed", SEEDS)
def test_simplification_keeps_the_value_and_intervals_hold_it(seed):
    for rng, points, leaves in trials(seed, 200):
        size, wanted = random_size(rng, points, 4, leaves)
        assert [sizes.evaluate(size, point) for point in points] == wanted, size
        low, high = sizes.interval(size)
        assert low <= min(wanted) and max(wanted) <= high, size


@pytest.mark.parametrize("seed", SEEDS)
def test_at_most_proves_nothing_false(seed):
    for rng, points, leaves in trials(seed, 120):
        (left, lefts), (right, rights) = (random_size(rng, points, depth, leaves) for depth in (3, 2))
        gap = max(map(operator.sub, lefts, rights))
        assert not at_most(left, right + gap - 1), (left, right, gap)


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution_is_evaluation_at_the_new_values(seed):
    for rng, points, leaves in trials(seed, 80):
        size, _ = random_size(rng, points, 3, [*leaves, COLUMN, FREE])
        (first, _), (second, _) = (random_size(rng, points, 2, leaves) for _ in range(2))
        values = {COLUMN: first % 12, FREE: sizes.maximum(second, -3)}
        result = sizes.substitute(size, values)
        for point in points:
            moved = point | {symbol.name: sizes.evaluate(value, point) for symbol, value in values.items()}
            assert sizes.evaluate(result, point) == sizes.evaluate(size, moved), (size, values)


@pytest.mark.parametrize("seed", SEEDS)
def test_reshaped_indices_agree_with_numpy(seed):
    def grouped(rng, factors):
        cuts = sorted(rng.choices(range(len(factors) + 1), k=rng.randint(0, 3)))
        factors = rng.sample(factors, len(factors))
        return [sizes.product(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    for rng, points, _ in trials(seed, 40):
        factors = rng.choices([2, 3, 4, 5, N, N, M, M + 1], k=4)
        old, new = grouped(rng, factors), grouped(rng, factors)
        index = [axis(f"x{number}", extent) for number, extent in enumerate(old)]
        moved = sizes.unflatten(sizes.flatten(index, old), new)
        back = sizes.unflatten(sizes.flatten(moved, new), old)
        for point in points:
            before, after = ([sizes.evaluate(extent, point) for extent in shape] for shape in (old, new))
            if math.prod(before):
                at = [rng.randrange(extent) for extent in before]
                point.update(zip((i.name for i in index), at, strict=True))
                wanted = np.unravel_index(np.ravel_multi_index(at, before), after)
                assert tuple(sizes.evaluate(i, point) for i in moved) == wanted, (old, new)
                assert [sizes.evaluate(i, point) for i in back] == at, (old, new)


def test_equal_polynomials_are_one_object():
    assert (N + M) * (N - M) is N * N - M * M
    assert N + 3 - N == 3


def test_a_merged_index_splits_back_without_division():
    head, lane = axis("h", 12), axis("d", 32)
    assert sizes.unflatten(head * 32 + lane, (12, 32)) == (head, lane)
    assert sizes.unflatten(COLUMN * N + ROW, (12, N)) == (COLUMN, ROW)


def test_a_split_index_joins_back():
    position = axis("x", 60)
    assert sizes.flatten(sizes.unflatten(position, (3, 4, 5)), (3, 4, 5)) is position
    position = axis("x", 12 * N)
    assert sizes.flatten(sizes.unflatten(position, (12, N)), (12, N)) is position


def test_a_lane_inside_a_block_drops_out_of_a_coarser_quotient():
    lane = axis("l", 8)
    assert (COLUMN * 8 + lane) // 32 is COLUMN // 4
    assert (COLUMN * 8 + lane) % 32 is COLUMN % 4 * 8 + lane


def test_nested_quotients_merge():
    assert N // 2 // 3 is N // 6


def test_an_index_is_below_its_symbolic_extent():
    assert at_most(ROW + 1, N)
    assert not at_most(ROW + 2, N)
    assert at_most(N // 4 * 4, N)
    assert at_most(N, sizes.round_up(N, 4))
    assert sizes.minimum(ROW, N) is ROW


def test_a_divisor_that_may_be_zero_is_not_cancelled():
    assert sizes.evaluate(M * N // M, {"m": 0, "n": 5}) == 0
    assert sizes.evaluate(N % M, {"m": 0, "n": 5}) == 5


def test_stride_is_known_only_where_it_is_constant():
    assert sizes.stride(COLUMN * N + ROW, COLUMN) is N
    assert sizes.stride(COLUMN // 2, COLUMN) is None
