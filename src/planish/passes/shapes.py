"""How the axes on the two sides of a reshape or a broadcast correspond."""

from __future__ import annotations

from planish.ir import size as sizes
from planish.ir.size import Shape, Size


def with_rank(shape: Shape, rank: int) -> Shape:
    """The shape as broadcasting sees it, with leading axes of extent 1."""
    return (1,) * (rank - len(shape)) + shape


def without_ones(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """The least groups of axes that a reshape turns into each other, leaving out extents of 1.

    None if the two counts are not provably equal, or are zero.
    """
    left, right = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    if 0 in old:
        return None
    groups = []
    while left and right:
        counts = {sizes.product(new[axis] for axis in right[:n]): n for n in range(1, len(right) + 1)}
        for taken in range(1, len(left) + 1):
            if given := counts.get(sizes.product(old[axis] for axis in left[:taken])):
                groups.append((left[:taken], right[:given]))
                left, right = left[taken:], right[given:]
                break
        else:
            return None
    return None if left or right else groups


def reshaped_source(source: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape to give `source` so that broadcasting it to `new` equals reshaping its broadcast to `old`.

    None if the reshape mixes an axis that repeats with one that does not.
    """
    source = with_rank(source, len(old))
    if source == old:
        return new
    groups = axis_groups(old, new)
    if groups is None:
        return None
    result: list[Size] = list(new)
    for before, after in groups:
        repeats = {source[axis] == 1 for axis in before}
        if len(repeats) > 1:
            return None
        if True in repeats:
            for axis in after:
                result[axis] = 1
    return tuple(result)
