"""Matrix products and convolutions.

A tile of sums, `height` rows by `vectors` vectors, stays in registers for the whole depth. The right operand
is packed in panels as wide as the tile; the left one is read where it lies, a scalar at a time.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.axes import Nest
from planish.ir.expression import Expr, Load
from planish.ir.kernel import Axes, Contraction, Stage, extents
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
    multiply_from_memory,
    share_of,
    tile_shape,
    zero_tile,
)

_FEW = 8
_SHORT_TILE = 2  # Rows. Tiles are balanced, so one this short has its panel to itself.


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
        width, element = vectors * lanes, anchor.result.dtype.bytes
        all_tiles, all_panels = (
            sizes.ceil_divide(rows, height),
            sizes.ceil_divide(anchor.column.extent, width),
        )
        depth, n = (
            max(sizes.typical(sizes.product(extents(anchor.depth))), 1),
            max(sizes.typical(all_panels), 1),
        )
        each = height * width * depth
        if n * width * depth * element <= target.l2_bytes // 2 and sizes.typical(rows) > n * width // 2:
            # All the panels stay in cache, so rows stream through once and are stored in order.
            tiles = even_size(all_tiles, max(TASK_PRODUCTS // (each * n * interleaved_groups(stage, 8)), 1))
            return ContractionTemplate(height, vectors, lanes, tiles, n, True)
        # The rows may overflow the cache sooner than the weights are fetched from memory for few of them.
        tiles = even_size(all_tiles, max(target.l2_bytes // 2 // (height * depth * element), 200 // height))
        each *= min(tiles, max(sizes.typical(all_tiles), 1))
        panels = even_size(all_panels, max(TASK_PRODUCTS // each, 1))
        return ContractionTemplate(height, vectors, lanes, tiles, panels, False)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def stagings(self, stage: Stage) -> Mapping[int, Staging]:
        anchor, (left, right) = stage.anchor, stage.operands
        assert isinstance(anchor, Contraction)
        batch, depth, wanted = batch_axes(stage, anchor), anchor.depth, {}
        if self._reads_in_place(left.element, anchor):
            depth = _depth_order(left.element, anchor)
        else:
            wanted[0] = Staging(layout_for(left, (*batch, *anchor.rows, depth[-1])))
        wanted[1] = Staging(layout_for(right, (*batch, anchor.column, *depth), anchor.column, self.width))
        return wanted

    def _reads_in_place(self, left: Expr, anchor: Contraction) -> bool:
        if not isinstance(left, Load):
            return False
        nest = Nest.of(anchor.depth, left.index)
        strides = [sizes.stride(nest.uses[0], axis) for axis in nest.axes]
        last = _depth_order(left, anchor)[-1]
        # If each row is read many times, it pays to have it in one piece.
        often = sizes.typical(anchor.column.extent) > 4 * self.width and sizes.typical(last.extent) >= _FEW
        return None not in strides and (not often or sizes.stride(left.index[0], last) == 1)

    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        assert isinstance(stage.anchor, Contraction)
        return _Product(self, stage, stage.anchor, b).build()


def batch_axes(stage: Stage, anchor: Contraction) -> list[Symbol]:
    return [axis for axis in stage.axes if axis not in anchor.rows and axis is not anchor.column]


def interleaved_groups(stage: Stage, most: int) -> int:
    """How many of the batches, up to `most`, store their results side by side in each row, as groups do."""
    anchor, offset = stage.anchor, stage.stores[0].index[0]
    assert isinstance(anchor, Contraction)
    batch = batch_axes(stage, anchor)
    together = batch and sizes.stride(offset, batch[-1]) == anchor.column.extent
    return min(max(sizes.typical(batch[-1].extent), 1), most) if together else 1


def block_tasks(b: Emitter, stage: Stage, blocks: Size, parts: Size) -> tuple[dict[Symbol, Size], Size, Size]:
    """Make a task of each batch, block of rows and part of the columns, and give this task's.

    Interleaved groups take turns at a block of rows, while it is in cache.
    """
    assert isinstance(stage.anchor, Contraction)
    batch = batch_axes(stage, stage.anchor)
    at = len(batch) - (interleaved_groups(stage, 2) > 1)
    index = b.tasks(*extents(batch[:at]), blocks, *extents(batch[at:]), parts)
    return dict(zip(batch, index[:at] + index[at + 1 : -1], strict=True)), index[at], index[-1]


def _depth_order(left: Expr, anchor: Contraction) -> Axes:
    """As written, unless the innermost axis is a few separate planes, like an image's colours."""
    assert isinstance(left, Load)
    *others, last = anchor.depth
    planar = sizes.typical(last.extent) < _FEW and sizes.stride(left.index[0], last) != 1
    return (last, *others) if planar else anchor.depth


class _Product:
    def __init__(self, config: ContractionTemplate, stage: Stage, anchor: Contraction, b: Emitter) -> None:
        self.config, self.stage, self.anchor, self.b = config, stage, anchor, b
        (left,), (right,) = (ex.loads(operand.element) for operand in stage.operands)
        self.left, self.right = b.memories[left.tensor], b.memories[right.tensor]
        self.rows = sizes.product(extents(anchor.rows))
        self.length = sizes.product(extents(anchor.depth))
        self.depth = Nest.of(_depth_order(left, anchor), left.index + right.index).merged()
        self.epilogue = Epilogue(
            b, stage.stores, anchor.result, anchor.column, config.height, config.vectors, config.lanes
        )
        # Each operand's offset is where its row or panel starts, plus how far the depth has gone.
        origin = dict.fromkeys(anchor.depth, 0)
        self.row_start, self.panel_start = (sizes.substitute(x.index[0], origin) for x in (left, right))
        self.along_row, self.along_panel = left.index[0] - self.row_start, right.index[0] - self.panel_start

    def build(self) -> Size:
        b, config = self.b, self.config
        all_tiles = sizes.ceil_divide(self.rows, config.height)
        all_panels = sizes.ceil_divide(self.anchor.column.extent, config.width)
        blocks, parts = (
            sizes.ceil_divide(all_tiles, config.tiles),
            sizes.ceil_divide(all_panels, config.panels),
        )
        point, block, part = block_tasks(b, self.stage, blocks, parts)
        first, tiles = b.piece(block, config.tiles, all_tiles)
        start, panels = b.piece(part, config.panels, all_panels)
        if config.panels_inside:
            for _, row, height in row_tiles(b, self.rows, config.height, first, first + tiles):
                starts = self._row_starts(point, row, height)
                for panel in b.loop("panel", start + panels, start, below=all_panels):
                    self._tile(point, row, starts, panel, None)
        else:
            for panel in b.loop("panel", start + panels, start, below=all_panels):
                for tile, row, height in row_tiles(b, self.rows, config.height, first, first + tiles):
                    self._tile(point, row, self._row_starts(point, row, height), panel, (tile - first, tiles))
        outputs = sizes.product(extents(self.stage.axes))
        return outputs * (2 * self.length + arithmetic(*(store.value for store in self.stage.stores)))

    def _row_point(self, row: Size) -> dict[Symbol, Size]:
        return dict(zip(self.anchor.rows, sizes.unflatten(row, extents(self.anchor.rows)), strict=True))

    def _row_starts(self, point: dict[Symbol, Size], first: Size, height: int) -> list[Size]:
        row = sizes.axis("row", self.rows)
        start = sizes.substitute(self.row_start, point | self._row_point(row))
        if sizes.stride(start, row) is not None:
            return [sizes.substitute(start, {row: first + line}) for line in range(height)]
        rows = [self.b.index("row", first + line, 0, self.rows - 1) for line in range(height)]
        return [self.b.index("start", sizes.substitute(start, {row: each}), 0, 1 << 62) for each in rows]

    def _tile(
        self,
        point: dict[Symbol, Size],
        row: Size,
        starts: list[Size],
        panel: Size,
        turn: tuple[Size, Size] | None,
    ) -> None:
        """When tiles take turns at a panel, `turn` says which this is, and of how many."""
        b, config, anchor = self.b, self.config, self.anchor
        point = point | {anchor.column: panel * config.width}
        first = sizes.substitute(self.panel_start, point)
        vectors = [first + at for at in range(0, config.width, config.lanes)]
        following = first + self.length * config.width
        ahead = None if turn is None else share_of(b, self.right, following, config.width, self.length, *turn)
        tile = zero_tile(b, anchor.result.dtype, config.lanes, len(starts), config.vectors)
        lengths = extents(self.depth.axes) or (1,)
        step = sizes.axis("step", lengths[-1])
        for outer in b.nest("tap", lengths[:-1]):
            at = point | self.depth.bind((*outer, step)[: len(self.depth.axes)])
            left = _stream(self.left, starts, sizes.substitute(self.along_row, at), step)
            right = _stream(self.right, vectors, sizes.substitute(self.along_panel, at), step)
            if len(starts) <= _SHORT_TILE and turn is not None:
                multiply_from_memory(b, tile, step.extent, left, right)
            else:
                share = ahead and ahead.after(sizes.flatten((*outer, 0), lengths))
                multiply(b, tile, step.extent, left, right, share)

        def row_point(line: Size) -> dict[Symbol, Size]:
            return point | self._row_point(b.index("row", row + line, 0, self.rows - 1))

        self.epilogue.run(tile, row_point, panel)


def _stream(memory: Memory, starts: Iterable[Size], offset: Size, step: Symbol) -> Stream:
    split = sizes.linear(offset, step)
    assert split is not None
    return Stream(memory, [start + split[1] for start in starts], split[0])
