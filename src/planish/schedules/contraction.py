"""Matrix products and convolutions.

A tile of sums, `height` rows by `vectors` vectors, stays in registers for the whole depth. The right operand is
packed in panels as wide as the tile; the left one is read where it lies, a scalar at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from planish.ir import size as sizes
from planish.ir.axes import Nest
from planish.ir.expression import Load
from planish.ir.kernel import Contraction, Stage, extents
from planish.ir.loop import Memory
from planish.ir.size import Size, Symbol
from planish.schedules.emitter import Emitter
from planish.schedules.epilogue import Epilogue
from planish.schedules.splitting import even_size, row_tiles
from planish.schedules.template import Machine, Staging, Template, arithmetic, layout_for
from planish.schedules.tiles import (
    TASK_PRODUCTS,
    Stream,
    multiply,
    panel_stream,
    share_of,
    tile_shape,
    zero_tile,
)


@dataclass(frozen=True)
class ContractionTemplate(Template):
    height: int
    vectors: int
    lanes: int
    tiles: int  # Tiles of rows in a task.
    panels: int  # Panels in a task.
    panels_inside: bool  # Whether a tile of rows meets each panel in turn, rather than a panel each tile.

    @staticmethod
    def default(stage: Stage, machine: Machine) -> ContractionTemplate:
        anchor, target = stage.anchor, machine.target
        assert isinstance(anchor, Contraction)
        lanes, rows = machine.lanes(anchor.result.dtype), sizes.product(extents(anchor.rows))
        height, vectors = tile_shape(target, lanes, rows, anchor.column.extent)
        depth = max(sizes.typical(sizes.product(extents(anchor.depth))), 1)
        all_tiles, all_panels = (
            sizes.ceil_divide(rows, height),
            sizes.ceil_divide(anchor.column.extent, vectors * lanes),
        )
        m, n = max(sizes.typical(rows), 1), max(sizes.typical(all_panels), 1)
        tile_products, element = height * vectors * lanes * depth, anchor.result.dtype.bytes
        weights = n * vectors * lanes * depth * element
        if weights <= target.l2_bytes // 2 and m > n * vectors * lanes // 2:
            # All the panels stay in cache, so rows stream through once and are stored in order.
            tiles = even_size(all_tiles, max(TASK_PRODUCTS // (tile_products * n), 1))
            return ContractionTemplate(height, vectors, lanes, tiles, n, True)
        tiles = even_size(all_tiles, max(target.l2_bytes // 2 // (height * depth * element), 200 // height))
        each = tile_products * min(tiles, max(sizes.typical(all_tiles), 1))
        panels = even_size(all_panels, max(TASK_PRODUCTS // each, 1))
        return ContractionTemplate(height, vectors, lanes, tiles, panels, False)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def stagings(self, stage: Stage) -> Mapping[int, Staging]:
        anchor, (left, right) = stage.anchor, stage.operands
        assert isinstance(anchor, Contraction)
        batch = batch_axes(stage, anchor)
        wanted = {
            1: Staging(layout_for(right, (*batch, anchor.column, *anchor.depth), anchor.column, self.width))
        }
        in_place = isinstance(load := left.element, Load) and _is_separable(load.index[0], anchor.depth)
        if in_place and isinstance(load, Load) and sizes.typical(anchor.column.extent) > 4 * self.width:
            # Each row is read many times, so it pays to have it in one piece.
            last = anchor.depth[-1]
            in_place = sizes.typical(last.extent) < 8 or sizes.stride(load.index[0], last) == 1
        if not in_place:
            wanted[0] = Staging(layout_for(left, (*batch, *anchor.rows, anchor.depth[-1])))
        return wanted

    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        assert isinstance(stage.anchor, Contraction)
        return _Product(self, stage, stage.anchor, b).build()


def batch_axes(stage: Stage, anchor: Contraction) -> list[Symbol]:
    return [axis for axis in stage.axes if axis not in anchor.rows and axis is not anchor.column]


def _is_separable(offset: Size, depth: Sequence[Symbol]) -> bool:
    nest = Nest.of(depth, [offset])
    return all(sizes.stride(nest.uses[0], axis) is not None for axis in nest.axes)


class _Product:
    def __init__(self, config: ContractionTemplate, stage: Stage, anchor: Contraction, b: Emitter) -> None:
        self.config, self.stage, self.anchor, self.b = config, stage, anchor, b
        left, right = (operand.element for operand in stage.operands)
        assert isinstance(left, Load) and isinstance(right, Load)
        self.left, self.right = left, right
        self.rows = sizes.product(extents(anchor.rows))
        self.tiles = sizes.ceil_divide(self.rows, config.height)
        self.panels = sizes.ceil_divide(anchor.column.extent, config.width)
        self.depth = Nest.of(anchor.depth, [left.index[0], right.index[0]]).merged()
        self.length = sizes.product(extents(anchor.depth))
        self.epilogue = Epilogue(
            b, stage.stores, anchor.result, anchor.column, config.height, config.vectors, config.lanes
        )

    def build(self) -> Size:
        b, config, batch = self.b, self.config, batch_axes(self.stage, self.anchor)
        blocks = sizes.ceil_divide(self.tiles, config.tiles), sizes.ceil_divide(self.panels, config.panels)
        *index, row_block, column_block = b.tasks(*extents(batch), *blocks)
        point = dict(zip(batch, index, strict=True))
        first, tiles = b.piece(row_block, config.tiles, self.tiles)
        start, panels = b.piece(column_block, config.panels, self.panels)

        def each_tile() -> Iterator[tuple[Size, Size, int]]:
            return row_tiles(b, self.rows, config.height, first, first + tiles)

        def each_panel() -> Iterator[Size]:
            return b.loop("panel", start + panels, start, below=self.panels)

        if config.panels_inside:
            for _, row, height in each_tile():
                for panel in each_panel():
                    self._tile(point, row, height, panel, None)
        else:
            for panel in each_panel():
                for tile, row, height in each_tile():
                    self._tile(point, row, height, panel, (tile - first, tiles))
        outputs = sizes.product(extents(self.stage.axes))
        return outputs * (2 * self.length + arithmetic(*(store.value for store in self.stage.stores)))

    def _tile(
        self, point: dict[Symbol, Size], row: Size, height: int, panel: Size, turn: tuple[Size, Size] | None
    ) -> None:
        """When tiles take turns at a panel, `turn` says which this is, and of how many."""
        b, config, anchor = self.b, self.config, self.anchor
        shape = extents(anchor.rows)

        def row_point(number: Size) -> dict[Symbol, Size]:
            at = b.index("row", row + number, 0, self.rows - 1)
            return point | dict(zip(anchor.rows, sizes.unflatten(at, shape), strict=True))

        origin = dict.fromkeys(anchor.depth, 0)
        row_start = sizes.substitute(self.left.index[0], origin)
        along = self.left.index[0] - row_start
        flat = sizes.axis("flat", self.rows)
        row_start = sizes.substitute(
            row_start, point | dict(zip(anchor.rows, sizes.unflatten(flat, shape), strict=True))
        )
        starts = [sizes.substitute(row_start, {flat: row + number}) for number in range(height)]
        if sizes.stride(row_start, flat) is None:
            starts = [b.index("start", start, 0, 1 << 62) for start in starts]
        panel_at = sizes.substitute(self.right.index[0], point | {anchor.column: panel * config.width})
        lengths = extents(self.depth.axes) or (1,)
        first = self.depth.bind([0] * len(self.depth.axes))
        right_start = sizes.substitute(panel_at, first)
        following = panel_stream(
            b.memories[self.right.tensor], right_start + self.length * config.width, 1, config.width
        )
        ahead = None if turn is None else share_of(b, following, config.width, self.length, *turn)
        tile = zero_tile(b, anchor.result.dtype, config.lanes, height, config.vectors)
        step = sizes.axis("step", lengths[-1])
        for outer in b.nest("tap", lengths[:-1]):
            at = point | self.depth.bind((*outer, step)[: len(self.depth.axes)])
            left = _stream(b.memories[self.left.tensor], sizes.substitute(along, at), step, starts)
            right = _stream(
                following.memory, sizes.substitute(panel_at, at), step, range(0, config.width, config.lanes)
            )
            done = sizes.flatten((*outer, 0), lengths)
            share = ahead and Stream(ahead.memory, [x + done * ahead.step for x in ahead.offsets], ahead.step)
            multiply(b, tile, step.extent, left, right, share)
        self.epilogue.run(tile, row_point, panel)


def _stream(memory: Memory, offset: Size, step: Symbol, starts: Iterable[Size]) -> Stream:
    split = sizes.linear(offset, step)
    assert split is not None
    return Stream(memory, [start + split[1] for start in starts], split[0])
