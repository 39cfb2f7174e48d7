"""Recurrent layers: a task carries a few rows of the batch through all of time, in scratch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.expression import Expr, Load
from planish.ir.kernel import Recurrence, Stage, extents
from planish.ir.size import Size, Symbol
from planish.schedules.builder import Lanes
from planish.schedules.emitter import Emitter
from planish.schedules.splitting import row_tiles
from planish.schedules.template import Machine, Staging, Template, arithmetic, layout_for
from planish.schedules.tiles import SUMS_IN_FLIGHT, Stream, multiply, tallest_tile, zero_tile


@dataclass(frozen=True)
class RecurrenceTemplate(Template):
    height: int  # Rows of the batch in a task.
    vectors: int  # Of units, for each gate.
    lanes: int

    @staticmethod
    def default(stage: Stage, machine: Machine) -> RecurrenceTemplate:
        anchor = stage.anchor
        assert isinstance(anchor, Recurrence)
        gates, lanes = len(anchor.gates), machine.lanes(anchor.states[0].dtype)
        if isinstance(batch := stage.axes[1].extent, int) and batch > 2:
            return RecurrenceTemplate(tallest_tile(machine.target, gates), 1, lanes)
        return RecurrenceTemplate(1, -(-SUMS_IN_FLIGHT // gates), lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def stagings(self, stage: Stage) -> Mapping[int, Staging]:
        anchor, unit = stage.anchor, stage.axes[2]
        assert isinstance(anchor, Recurrence)
        return {
            1: Staging(layout_for(stage.operands[1], (unit, anchor.depth, anchor.gate), unit, self.width))
        }

    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        assert isinstance(stage.anchor, Recurrence)
        return _Recurrence(self, stage, stage.anchor, b).build()


class _Recurrence:
    def __init__(self, config: RecurrenceTemplate, stage: Stage, anchor: Recurrence, b: Emitter) -> None:
        self.config, self.stage, self.anchor, self.b = config, stage, anchor, b
        self.time, self.batch, self.unit = stage.axes
        self.dtype, self.whole = anchor.states[0].dtype, Lanes(config.lanes, config.lanes)
        self.blocks = sizes.ceil_divide(self.unit.extent, config.width)
        self.line = self.blocks * config.width
        self.states = [b.allocate("state", self.dtype, config.height * self.line) for _ in anchor.states]
        self.gates = [b.allocate("gate", self.dtype, config.height * self.line) for _ in anchor.gates]

    def build(self) -> Size:
        b, config, steps = self.b, self.config, self.time.extent
        (task,) = b.tasks(sizes.ceil_divide(self.batch.extent, config.height))
        for _, first, height in row_tiles(b, self.batch.extent, config.height, task, task + 1):
            for row in b.loop("row", height):
                for at, lanes in b.vectors(self.unit.extent, config.lanes):
                    point = {self.batch: first + row, self.unit: at + lanes.symbol}
                    for state, operand in zip(self.states, self.stage.operands[2:], strict=True):
                        b.write(
                            state, row * self.line + at, b.value(ex.substitute(operand.element, point), lanes)
                        )
            for step in b.loop("step", steps):
                for turn in b.loop("block", self.blocks):
                    # Every other step goes backwards, to start with the weights that are still in cache.
                    block = b.index(
                        "block", turn + step % 2 * (self.blocks - 1 - 2 * turn), 0, self.blocks - 1
                    )
                    self._multiply(height, block)
                for row in b.loop("row", height):
                    self._update(
                        {
                            self.time: steps - 1 - step if self.anchor.reverse else step,
                            self.batch: first + row,
                        },
                        row,
                    )
        each = 2 * len(self.gates) * self.anchor.depth.extent + arithmetic(*self.anchor.updates)
        return sizes.product(extents(self.stage.axes)) * each

    def _multiply(self, height: int, block: Size) -> None:
        b, config, anchor = self.b, self.config, self.anchor
        weights = self.stage.operands[1].element
        assert isinstance(weights, Load)
        columns = [
            (gate, at) for gate in range(len(self.gates)) for at in range(0, config.width, config.lanes)
        ]
        tile = zero_tile(b, self.dtype, config.lanes, height, len(columns))
        panel = sizes.substitute(weights.index[0], {anchor.depth: 0, self.unit: block * config.width})
        vectors = [sizes.substitute(panel, {anchor.gate: gate}) + at for gate, at in columns]
        left = Stream(self.states[0], [row * self.line for row in range(height)], 1)
        right = Stream(b.memories[weights.tensor], vectors, sizes.stride(weights.index[0], anchor.depth) or 0)
        multiply(b, tile, anchor.depth.extent, left, right)
        for row, sums in enumerate(tile):
            for (gate, at), total in zip(columns, sums, strict=True):
                b.write(self.gates[gate], row * self.line + block * config.width + at, total)

    def _update(self, point: dict[Symbol, Size], row: Size) -> None:
        b, anchor = self.b, self.anchor
        for at, lanes in b.vectors(self.unit.extent, self.config.lanes):
            here, place = point | {self.unit: at + lanes.symbol}, row * self.line + at
            slots: dict[Expr, Expr] = {
                slot: b.slot(b.read(memory, place, self.whole))
                for slot, memory in zip(anchor.states, self.states, strict=True)
            }
            for number, (slot, memory) in enumerate(zip(anchor.gates, self.gates, strict=True)):
                given = ex.substitute(self.stage.operands[0].element, here | {anchor.gate: number})
                slots[slot] = ex.apply(ex.Fn.ADD, given, b.slot(b.read(memory, place, self.whole)))
            updated = [b.value(ex.replace(update, slots), lanes) for update in anchor.updates]
            for memory, value in zip(self.states, updated, strict=True):
                b.write(memory, place, value)
            b.stores(
                self.stage.stores, here, dict(zip(anchor.states, map(b.slot, updated), strict=True)), lanes
            )
