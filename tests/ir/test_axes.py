"""A nest's new axes visit each old point's data exactly once."""

import itertools
import random

from planish.ir import size as sizes
from planish.ir.axes import Nest


def visited(axes, point_at, uses):
    indices = itertools.product(*(range(axis.extent) for axis in axes))
    return sorted(tuple(sizes.substitute(use, point_at(index)) for use in uses) for index in indices)


def test_splitting_and_merging_keep_what_is_read():
    pick = random.Random(0)
    for _ in range(300):
        axes = [sizes.axis(name, pick.choice([1, 2, 4, 6])) for name in "abc"[: pick.choice([2, 3])]]
        digits = [pick.choice([x, x // 2, x // 3, x % 2, x % 3, 0]) for x in axes]
        uses = [sizes.total(digit * pick.choice([1, 1, 2, 3, 4, 6]) for digit in digits)]
        nest = Nest.of(axes, uses).split().following(uses[0]).merged()
        wanted = visited(axes, lambda index, axes=axes: dict(zip(axes, index, strict=True)), uses)
        assert visited(nest.axes, nest.bind, uses) == wanted, uses
