"""Depthwise convolution and pooling, with vectors across channels.

A tile of neighbouring outputs shares its loads. Tiles in the interior test no padding.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import loop
from planish.ir import size as sizes
from planish.ir.expression import Expr, Guard
from planish.ir.kernel import Stage, Window, extents
from planish.ir.loop import Intrinsic, Type
from planish.ir.size import Size, Symbol
from planish.schedules.builder import Lanes, call
from planish.schedules.emitter import Emitter
from planish.schedules.splitting import TASK_WORK, task_runs
from planish.schedules.template import (
    Machine,
    Staging,
    Template,
    arithmetic,
    is_direct,
    layout_for,
)

_MOST_UNROLLED_TAPS = 7
_LONGEST_PEELED_LINE = 4096  # Tiles.


@dataclass(frozen=True)
class WindowTemplate(Template):
    outputs: int  # In a tile.
    tiles: int  # In a task.

    @staticmethod
    def default(stage: Stage) -> WindowTemplate:
        anchor, line = stage.anchor, stage.axes[-1].extent
        assert isinstance(anchor, Window)
        outputs = 4 if ex.cost(*(store.value for store in stage.stores)) > 8 else 8
        if isinstance(line, int):
            outputs = -(-line // -(-line // outputs))
        work = outputs * sizes.typical(stage.axes[1].extent * sizes.product(extents(anchor.taps)))
        return WindowTemplate(outputs, max(2 * TASK_WORK // max(work, 1), 1))

    def stagings(self, stage: Stage) -> Mapping[int, Staging]:
        anchor, (batch, channel, *positions) = stage.anchor, stage.axes
        assert isinstance(anchor, Window)
        wanted = {}
        if not is_direct(stage.operands[0].element, channel):
            wanted[0] = Staging(layout_for(stage.operands[0], (batch, *positions, channel)))
        if len(stage.operands) > 1:
            wanted[1] = Staging(layout_for(stage.operands[1], (*anchor.taps, channel)))
        return wanted

    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        assert isinstance(stage.anchor, Window)
        return _Windows(self, stage, stage.anchor, b, machine).build()


class _Windows:
    def __init__(
        self, config: WindowTemplate, stage: Stage, anchor: Window, b: Emitter, machine: Machine
    ) -> None:
        self.config, self.stage, self.anchor, self.b = config, stage, anchor, b
        batch, self.channel, *middle, self.position = stage.axes
        self.outer = [batch, *middle]
        self.width = machine.lanes(anchor.result.dtype) if sizes.typical(self.channel.extent) >= 4 else 1
        self.nothing = ex.identity(anchor.function, anchor.result.dtype)
        self.source = stage.operands[0].element
        # Padding that changes no result is skipped rather than read.
        self.padding: tuple[Size, ...] = ()
        if isinstance(self.source, Guard) and self.source.outside is self.nothing:
            kept = [c for c in self.source.conditions if self.channel in sizes.symbols(c)]
            self.padding = tuple(c for c in self.source.conditions if c not in kept)
            self.source = ex.guard(kept, self.source.inside, self.nothing)
        self.sideways = [
            c for c in self.padding if not sizes.symbols(c).isdisjoint((self.position, anchor.taps[-1]))
        ]

    def build(self) -> Size:
        b, config = self.b, self.config
        shape = (*extents(self.outer), sizes.ceil_divide(self.position.extent, config.outputs))
        points = (
            config.tiles
            if sizes.typical(shape[-1]) > 4 * config.tiles
            else max(config.tiles, sizes.typical(shape[-1]))
        )
        for (*outer, first), count in task_runs(b, shape, points, 1):
            point = dict(zip(self.outer, outer, strict=True))
            for start, outputs in self._tiles(first, first + count):
                for at, lanes in b.vectors(self.channel.extent, self.width):
                    self._tile(point | {self.channel: at + lanes.symbol}, start, outputs, lanes)
        each = sizes.product(extents(self.anchor.taps)) * len(self.stage.operands)
        return sizes.product(extents(self.stage.axes)) * (each + arithmetic(*self.stage.expressions))

    def _interior(self, start: Size, outputs: int) -> list[Size]:
        """The conditions for no tap of a tile to fall in the padding at the line's ends."""
        tap = self.anchor.taps[-1]
        corners = [{self.position: start, tap: 0}, {self.position: start + outputs - 1, tap: tap.extent - 1}]
        straight = [
            c for c in self.sideways if None not in (sizes.stride(c, self.position), sizes.stride(c, tap))
        ]
        return [sizes.substitute(c, corner) for c in straight for corner in corners]

    def _tiles(self, first: Size, stop: Size) -> Iterator[tuple[Size, int]]:
        """Each tile's first output and number of outputs, such that the interior's tests fold away."""
        b, size, line = self.b, self.config.outputs, self.position.extent
        if isinstance(line, int) and line <= _LONGEST_PEELED_LINE * size:

            def kind(tile: int) -> tuple[int, int]:
                """Tiles of one kind share their code: the interior's, and each of the few at the ends."""
                outputs = min(size, line - tile * size)
                inside = all(sizes.at_most(0, c) for c in self._interior(tile * size, outputs))
                return outputs, -1 if inside else -2 if 1 < tile < -(-line // size) - 2 else tile

            for (outputs, _), group in itertools.groupby(range(-(-line // size)), kind):
                low, *_ = numbers = list(group)
                if len(numbers) == 1:
                    for _ in b.when(low - first, stop - 1 - low):
                        yield low * size, outputs
                    continue
                high = numbers[-1] + 1
                for tile in b.loop(
                    "tile", sizes.minimum(stop, high) - low, sizes.maximum(first - low, 0), below=high - low
                ):
                    yield (low + tile) * size, outputs
            return
        for tile in b.loop("tile", stop, first):
            for inside in b.branches([line - (tile + 1) * size, *self._interior(tile * size, size)]):
                if inside:
                    yield tile * size, size
                else:
                    for output in b.loop(
                        "x", sizes.minimum(line, (tile + 1) * size), tile * size, below=line
                    ):
                        yield output, 1

    def _tile(self, point: dict[Symbol, Size], start: Size, outputs: int, lanes: Lanes) -> None:
        b, anchor = self.b, self.anchor
        *others, last = anchor.taps
        nothing = loop.Number(self.nothing.value, Type(self.nothing.dtype, lanes.width))
        totals = [b.variable(nothing, "total") for _ in range(outputs)]
        for outer in b.nest("tap", extents(others)):
            at = point | dict(zip(others, outer, strict=True))
            for _ in b.when(*(sizes.substitute(c, at) for c in self.padding if c not in self.sideways)):
                few = isinstance(last.extent, int) and last.extent <= _MOST_UNROLLED_TAPS
                if few:
                    pairs = itertools.product(range(outputs), range(sizes.typical(last.extent)))
                    for output, tap in pairs:
                        self._add(totals[output], at | {self.position: start + output, last: tap}, lanes)
                else:
                    for step in b.loop("tap", last.extent):
                        for output, total in enumerate(totals):
                            self._add(total, at | {self.position: start + output, last: step}, lanes)
        for output, total in enumerate(totals):
            b.stores(
                self.stage.stores,
                point | {self.position: start + output},
                {anchor.result: b.slot(total)},
                lanes,
            )

    def _add(self, total: loop.Variable, point: dict[Symbol, Size], lanes: Lanes) -> None:
        b = self.b

        def value(expression: Expr) -> loop.Term:
            return b.value(ex.substitute(expression, point), lanes)

        for _ in b.when(*(sizes.substitute(c, point) for c in self.sideways)):
            if len(self.stage.operands) == 1:
                b.assign(total, call(self.anchor.function, total, value(self.source)))
            else:
                b.assign(
                    total,
                    call(Intrinsic.FMA, value(self.source), value(self.stage.operands[1].element), total),
                )
