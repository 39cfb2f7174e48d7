"""Turn a preferred order of loop axes into a layout."""

from __future__ import annotations

from collections.abc import Sequence

from planish.ir import size as sizes
from planish.ir.layout import Layout
from planish.ir.size import Size, Symbol


def layout_following(index: Sequence[Size], axes: Sequence[Symbol]) -> Layout:
    """The layout in which loops over `axes`, outermost first, step through `index` most nearly in order."""
    depth = {axis: number for number, axis in enumerate(axes) if axis.extent != 1}

    def innermost(dimension: int) -> int:
        return max((depth.get(symbol, -1) for symbol in sizes.symbols(index[dimension])), default=-1)

    # A dimension that no loop steps through, such as the one that a stack of tensors adds, keeps its place.
    moving = [dimension for dimension in range(len(index)) if innermost(dimension) >= 0]
    moved = iter(sorted(moving, key=innermost))
    return Layout(tuple(next(moved) if dimension in moving else dimension for dimension in range(len(index))))
