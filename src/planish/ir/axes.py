"""Changes of loop axes that keep division out of inner loops: splitting, merging and inverting."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.expression import Expr
from planish.ir.kernel import Axes, Store
from planish.ir.size import Binary, Quotient, Remainder, Size, Symbol, Symbolic


@dataclass(frozen=True)
class Nest:
    """New axes that visit the same points as some old ones, and the sizes that depend on them."""

    axes: Axes
    values: tuple[tuple[Symbol, Size], ...]  # Each old axis, in terms of the new.
    uses: tuple[Size, ...]
    given: tuple[Size, ...]  # The uses as they were written, in the old axes.

    @staticmethod
    def of(axes: Sequence[Symbol], uses: Iterable[Size]) -> Nest:
        """The axes, without those that have one point."""
        given = tuple(uses)
        nest = Nest(tuple(axes), tuple((axis, axis) for axis in axes), given, given)
        kept = tuple(axis for axis in axes if axis.extent != 1)
        return nest._changed(kept, {axis: 0 for axis in axes if axis not in kept})

    def bind(self, index: Sequence[Size]) -> dict[Symbol, Size]:
        """The old axes at an index of the new."""
        point = dict(zip(self.axes, index, strict=True))
        return {old: sizes.substitute(value, point) for old, value in self.values}

    def split(self) -> Nest:
        """Where a size divides an axis evenly, as reshapes do, loop over the quotient and the remainder."""
        nest = self
        while found := next(filter(None, map(nest._even_division, _divisions(nest.uses))), None):
            axis, divisor = found
            outer, inner = sizes.axis(f"{axis}o", axis.extent // divisor), sizes.axis(f"{axis}i", divisor)
            at = nest.axes.index(axis)
            axes = (*nest.axes[:at], outer, inner, *nest.axes[at + 1 :])
            nest = nest._changed(axes, {axis: outer * divisor + inner})
        return nest

    def following(self, use: Size) -> Nest:
        """Put innermost the axis along which an offset is contiguous. `use` is written in the old axes."""
        offset = sizes.substitute(use, dict(self.values))
        axes = sorted(self.axes, key=lambda axis: sizes.stride(offset, axis) == 1)
        return Nest(tuple(axes), self.values, self.uses, self.given)

    def merged(self) -> Nest:
        """Make one loop of neighbours that every size steps through as if they were one."""
        nest = self
        for at in reversed(range(len(self.axes) - 1)):
            outer, inner = nest.axes[at : at + 2]
            strides = [(sizes.stride(use, outer), sizes.stride(use, inner)) for use in nest.uses]
            if all(a is not None and b is not None and a == b * inner.extent for a, b in strides):
                both = sizes.axis(f"{outer}{inner}", outer.extent * inner.extent)
                joined = nest._changed((*nest.axes[:at], both, *nest.axes[at + 2 :]), {outer: 0, inner: both})
                nest = joined if joined._is_faithful() else nest
        return nest

    def _is_faithful(self) -> bool:
        """A merge runs an axis past its end. If that is a split's remainder, it carries into the quotient."""
        values = dict(self.values)
        return all(sizes.substitute(a, values) == b for a, b in zip(self.given, self.uses, strict=True))

    def _even_division(self, division: Binary) -> tuple[Symbol, Size] | None:
        axis, divisor = division.left, division.right
        if not isinstance(axis, Symbol) or axis not in self.axes or divisor == axis.extent:
            return None
        return (axis, divisor) if axis.extent % divisor == 0 else None

    def _changed(self, axes: Axes, change: dict[Symbol, Size]) -> Nest:
        values = tuple((old, sizes.substitute(value, change)) for old, value in self.values)
        return Nest(axes, values, tuple(sizes.substitute(use, change) for use in self.uses), self.given)


def _divisions(uses: Iterable[Size]) -> list[Binary]:
    found: list[Binary] = []
    stack = list(uses)
    while stack:
        size = stack.pop()
        if isinstance(size, Symbolic):
            stack += size.parts
            if isinstance(size, Quotient | Remainder):
                found.append(size)
    return found


def sizes_in(expressions: Iterable[Expr], stores: Iterable[Store] = ()) -> list[Size]:
    """Every index and condition of the expressions and the stores."""
    roots = list(expressions)
    found: list[Size] = []
    for store in stores:
        roots.append(store.value)
        found += store.index
    return found + [size for node in ex.walk(*roots) for size in ex.own_sizes(node)]


def radix_order(position: Size, axes: Sequence[Symbol]) -> Axes | None:
    """The order, outermost first, in which the axes' row-major position is `position`, if there is one."""
    order: list[Symbol] = []
    left = list(axes)
    step: Size = 1
    while left:
        found = next((axis for axis in left if sizes.stride(position, axis) == step), None)
        if found is None:
            return None
        left.remove(found)
        order.insert(0, found)
        position, step = position - step * found, step * found.extent
    return tuple(order) if position == 0 else None
