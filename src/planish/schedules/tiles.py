"""The register tile of a matrix product, which every multiplying template shares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from planish.ir import loop
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.loop import Intrinsic, Memory, Type, Variable
from planish.ir.size import Size
from planish.schedules.builder import Builder, call, splat, zero
from planish.targets import Target

Tile = list[list[Variable]]  # By row, then by vector.
Places = tuple[Memory, Sequence[Size]]  # Offsets in one memory.

# Two multiply-add units of four cycles each need this many independent sums.
SUMS_IN_FLIGHT = 8


def tallest_tile(target: Target, vectors: int) -> int:
    """The most rows whose sums fit in registers, beside one row of the right operand and one broadcast."""
    return min((target.registers - vectors - 1) // vectors, 8) or 1


def tile_shape(target: Target, lanes: int, rows: Size, columns: Size) -> tuple[int, int]:
    """The rows and vectors of the tile that takes the fewest cycles for a product of this size."""
    m, n = max(sizes.typical(rows), 1), max(sizes.typical(columns), 1)

    def shape(vectors: int) -> tuple[int, int]:
        return min(tallest_tile(target, vectors), m if isinstance(rows, int) else 8), vectors

    def cycles(candidate: tuple[int, int]) -> float:
        height, vectors = candidate
        tiles, panels = -(-m // height), -(-n // (vectors * lanes))
        average = m / tiles
        loads = average + 2 * vectors  # The right operand comes from further away.
        return (
            tiles * panels * (max(average * vectors, loads, SUMS_IN_FLIGHT) + 0.05 * loads + 0.02 * vectors)
        )

    return min(map(shape, range(1, SUMS_IN_FLIGHT + 1)), key=cycles)


def zero_tile(b: Builder, dtype: DType, lanes: int, rows: int, vectors: int) -> Tile:
    return [[b.variable(zero(dtype, lanes), "sum") for _ in range(vectors)] for _ in range(rows)]


def unrolled(b: Builder, depth: Size, times: int) -> Iterator[Sequence[Size]]:
    """A loop over `depth` in groups of `times` steps, and one over the steps left."""
    if isinstance(depth, int) and depth < 2 * times:
        yield range(depth)
        return
    for group in b.loop("k", depth // times):
        yield [group * times + step for step in range(times)]
    for step in b.loop("k", depth, depth // times * times):
        yield [step]


def accumulate(b: Builder, tile: Tile, left: Places, right: Places) -> None:
    """Add the outer product of a column of scalars and a row of vectors."""
    kind = tile[0][0].type
    vectors = [b.let(loop.Read(right[0], offset, kind)) for offset in right[1]]
    for row, offset in zip(tile, left[1], strict=True):
        scalar = b.let(splat(loop.Read(left[0], offset, Type(kind.dtype)), kind.lanes))
        for total, vector in zip(row, vectors, strict=True):
            b.assign(total, call(Intrinsic.FMA, scalar, vector, total))
