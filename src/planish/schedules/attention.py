"""Attention that never stores its matrix of scores.

Vectors run across a block of queries, so the softmax's running maximum and sum are vectors too, and nothing
is reduced across lanes. Keys are taken a block at a time; earlier blocks' results are rescaled when the
maximum grows.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from planish.ir import expression as ex
from planish.ir import loop
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Expr, Fn, Load
from planish.ir.kernel import Attention, Stage, extents
from planish.ir.loop import Intrinsic, Memory, Type, Variable
from planish.ir.size import Size, Symbol
from planish.schedules.builder import Lanes, call, splat, zero
from planish.schedules.emitter import Emitter
from planish.schedules.splitting import even_size, row_tiles
from planish.schedules.template import Machine, Staging, Template, arithmetic, layout_for
from planish.schedules.tiles import Stream, multiply, panel_stream, tallest_tile, zero_tile

_MASKED = -1e30  # A mask that adds less than this leaves a key no weight at all.


@dataclass(frozen=True)
class AttentionTemplate(Template):
    height: int
    vectors: int  # Of queries in a block, and of channels in a panel of values.
    lanes: int
    keys: int  # In a block; a multiple of `height`.
    blocks: int  # Of queries in a task.
    skips: bool  # Whether to stop after the last key that the masks let a block of queries see.

    @staticmethod
    def default(stage: Stage, machine: Machine) -> AttentionTemplate:
        anchor = stage.anchor
        assert isinstance(anchor, Attention)
        lanes, vectors = machine.lanes(anchor.result.dtype), 2 if machine.target.lanes > 4 else 4
        height, width = tallest_tile(machine.target, vectors), vectors * lanes
        keys = even_size(
            anchor.key.extent, machine.target.l1_bytes // (2 * width * anchor.result.dtype.bytes), height
        )
        blocks = even_size(sizes.ceil_divide(stage.axes[-2].extent, width), max(128 // width, 1))
        skips = machine.fast_algorithms and bool(anchor.extras) and sizes.at_most(1, anchor.key.extent)
        return AttentionTemplate(height, vectors, lanes, keys, blocks, skips)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def stagings(self, stage: Stage) -> Mapping[int, Staging]:
        anchor, query = stage.anchor, stage.axes[-2]
        assert isinstance(anchor, Attention)
        wanted = {}
        for number, mask in enumerate(stage.operands[3:], 3):
            if query in ex.symbols_of(mask.element):
                wanted[number] = Staging(layout_for(mask, (*stage.axes[:-1], anchor.key), query, self.width))
            elif not isinstance(mask.value, Load | ex.Literal):
                wanted[number] = Staging(layout_for(mask, (*stage.axes[:-2], anchor.key)))
        return wanted

    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        assert isinstance(stage.anchor, Attention)
        return _Attention(self, stage, stage.anchor, b).build()


class _Attention:
    def __init__(self, config: AttentionTemplate, stage: Stage, anchor: Attention, b: Emitter) -> None:
        self.config, self.stage, self.anchor, self.b = config, stage, anchor, b
        *self.batch, self.query, self.channel = stage.axes
        self.dtype, width = anchor.result.dtype, config.width
        self.whole = Lanes(config.lanes, config.lanes)
        self.starts = range(0, width, config.lanes)  # Of the vectors in a row of a tile.
        self.length, self.depth = anchor.key.extent, anchor.depth.extent
        self.panels = sizes.ceil_divide(self.channel.extent, width)
        self.keys = b.allocate("keys", self.dtype, self.length * self.depth)  # By key, then depth.
        self.values = b.allocate("values", self.dtype, self.panels * self.length * width)  # By panel, key.
        self.queries = b.allocate("queries", self.dtype, self.depth * width)  # By depth, then query.
        self.scores = b.allocate("scores", self.dtype, config.keys * width)  # By key, then query.
        self.sums = b.allocate("sums", self.dtype, width * self.panels * width)  # By query, then channel.
        self.factors = b.allocate("factors", self.dtype, width)  # One for each query.
        self.point: dict[Symbol, Size] = {}

    def build(self) -> Size:
        b, config = self.b, self.config
        blocks = sizes.ceil_divide(self.query.extent, config.width)
        parts = sizes.ceil_divide(blocks, config.blocks)
        *index, part = b.tasks(*extents(self.batch), parts)
        self.point = dict(zip(self.batch, index, strict=True))
        for _ in b.once(b.task // parts):
            self._copy_keys_and_values()
        first, count = b.piece(part, config.blocks, blocks)
        for block in b.loop("block", first + count, first, below=blocks):
            self._queries(*b.piece(block, config.width, self.query.extent))
        scores = sizes.product(extents(self.stage.axes[:-1])) * self.length
        return scores * (2 * (self.depth + self.channel.extent) + 4 + arithmetic(self.anchor.score))

    def _element(self, number: int, point: Mapping[Symbol, Size]) -> Expr:
        return ex.substitute(self.stage.operands[number].element, {**self.point, **point})

    def _copy_keys_and_values(self) -> None:
        b, anchor, width = self.b, self.anchor, self.config.width
        for key in b.loop("key", self.length):
            for at, lanes in b.vectors(self.depth, self.config.lanes):
                value = self._element(1, {anchor.key: key, anchor.depth: at + lanes.symbol})
                b.write(self.keys, key * self.depth + at, b.value(value, lanes), lanes)
            for at, lanes in b.vectors(self.channel.extent, self.config.lanes):
                value = self._element(2, {anchor.key: key, self.channel: at + lanes.symbol})
                b.write(
                    self.values, (at // width * self.length + key) * width + at % width, b.value(value, lanes)
                )

    def _queries(self, first: Size, count: Size) -> None:
        b, config, width = self.b, self.config, self.config.width
        if count != width:
            self._clear(self.queries, self.depth * width)
        for query in b.loop("query", count):
            for step in b.loop("k", self.depth):
                value = self._element(0, {self.query: first + query, self.anchor.depth: step})
                b.write(self.queries, step * width + query, b.value(value))
        self._clear(self.sums, width * self.panels * width)
        # Starting from a finite maximum keeps a run of -inf scores from giving NaN.
        lowest = loop.Number(float(np.finfo(self.dtype.numpy).min), Type(self.dtype, config.lanes))
        peaks = [b.variable(lowest, "peak") for _ in range(config.vectors)]
        totals = [b.variable(zero(self.dtype, config.lanes), "total") for _ in peaks]
        length = self._visible_keys(first, count) if config.skips else self.length
        for block in b.loop("keys", sizes.ceil_divide(length, config.keys)):
            start, keys = b.piece(block, config.keys, length, config.height)
            before = [b.variable(peak, "before") for peak in peaks]
            self._score(first, start, keys, peaks)
            self._exponentiate(keys, before, peaks, totals)
            self._weigh_values(start, keys)
        self._store(first, count, totals)

    def _clear(self, memory: Memory, count: Size) -> None:
        for at, _ in self.b.vectors(count, self.config.lanes):
            self.b.write(memory, at, zero(self.dtype, self.config.lanes))

    def _scored(self, product: Expr, query: Size, key: Size) -> Expr:
        """The scores of a vector of queries, given their products with a key."""
        point = {self.anchor.key: key, self.query: query + self.whole.symbol}
        slots: dict[Expr, Expr] = {
            slot: self._element(n, point) for n, slot in enumerate(self.anchor.extras, 3)
        }
        return ex.replace(self.anchor.score, slots | {self.anchor.product: product})

    def _visible_keys(self, first: Size, count: Size) -> Size:
        """How many keys it takes to reach the last that one of the queries sees; all, if one sees none.

        A causal mask hides about half of them, and a padding mask the end of a short sequence.
        """
        b, lanes, kind = self.b, self.config.lanes, Type(self.dtype, self.config.lanes)
        nothing, floor = ex.literal(0, self.dtype), ex.literal(_MASKED, self.dtype)
        hidden = [b.variable(zero(self.dtype, lanes), "hidden") for _ in range(self.config.vectors)]
        for key in b.loop("key", self.length):
            for number, run in enumerate(hidden):
                masked = ex.apply(Fn.LESS, self._scored(nothing, first + number * lanes, key), floor)
                longer = call(Fn.ADD, run, loop.Number(1, kind))
                b.assign(run, call(Fn.SELECT, b.value(masked, self.whole), longer, zero(self.dtype, lanes)))
        for number, run in enumerate(hidden):
            b.write(self.factors, number * lanes, run)
        last = ex.number(self.length - 1, DType.I64)
        fewest = b.variable(b.value(last), "fewest")
        for query in b.loop("query", count):
            run_length = ex.cast(b.slot(b.read(self.factors, query)), DType.I64)
            spare = ex.apply(
                Fn.SELECT, ex.apply(Fn.LESS, last, run_length), ex.literal(0, DType.I64), run_length
            )
            b.assign(fewest, call(Fn.MIN, fewest, b.value(spare)))
        found = sizes.axis(b.name("last"), self.length)
        b.emit(loop.CheckIndex(found, b.let(call(Fn.SUB, b.value(last), fewest)), self.length))
        return found + 1

    def _score(self, first: Size, start: Size, keys: Size, peaks: list[Variable]) -> None:
        b, config = self.b, self.config
        for _, row, height in row_tiles(b, keys, config.height, 0, sizes.ceil_divide(keys, config.height)):
            tile = zero_tile(b, self.dtype, config.lanes, height, config.vectors)
            rows = Stream(self.keys, [(start + row + line) * self.depth for line in range(height)], 1)
            multiply(b, tile, self.depth, rows, panel_stream(self.queries, 0, config.vectors, config.lanes))
            for key, line in enumerate(tile):
                for at, product, peak in zip(self.starts, line, peaks, strict=True):
                    score = b.value(self._scored(b.slot(product), first + at, start + row + key), self.whole)
                    b.write(self.scores, (row + key) * config.width + at, score)
                    b.assign(peak, call(Intrinsic.LARGER, peak, score))

    def _exponentiate(
        self, keys: Size, before: list[Variable], peaks: list[Variable], totals: list[Variable]
    ) -> None:
        b, config = self.b, self.config
        for number, (old, peak, total) in enumerate(zip(before, peaks, totals, strict=True)):
            factor = b.let(call(Intrinsic.EXP_NEGATIVE, call(Fn.SUB, old, peak)))
            b.write(self.factors, number * config.lanes, factor)
            b.assign(total, call(Fn.MUL, total, factor))
        for key in b.loop("key", keys):
            for number, (peak, total) in enumerate(zip(peaks, totals, strict=True)):
                at = key * config.width + number * config.lanes
                weight = b.let(
                    call(Intrinsic.EXP_NEGATIVE, call(Fn.SUB, b.read(self.scores, at, self.whole), peak))
                )
                b.write(self.scores, at, weight)
                b.assign(total, call(Fn.ADD, total, weight))

    def _weigh_values(self, start: Size, keys: Size) -> None:
        b, config, width = self.b, self.config, self.config.width
        tiles = sizes.ceil_divide(width, config.height)
        for panel in b.loop("panel", self.panels):
            values = panel_stream(
                self.values, (panel * self.length + start) * width, config.vectors, config.lanes
            )
            for _, row, height in row_tiles(b, width, config.height, 0, tiles):
                queries = [row + line for line in range(height)]
                places = [(query * self.panels + panel) * width for query in queries]
                b.emit(loop.FreeRegisters())
                tile = [self._rescaled(query, place) for query, place in zip(queries, places, strict=True)]
                multiply(b, tile, keys, Stream(self.scores, queries, width), values)
                for sums, place in zip(tile, places, strict=True):
                    for total, at in zip(sums, self.starts, strict=True):
                        b.write(self.sums, place + at, total)

    def _rescaled(self, query: Size, place: Size) -> list[Variable]:
        b = self.b
        factor = b.let(splat(b.read(self.factors, query), self.config.lanes))
        sums = (b.read(self.sums, place + at, self.whole) for at in self.starts)
        return [b.variable(call(Fn.MUL, total, factor), "sum") for total in sums]

    def _store(self, first: Size, count: Size, totals: list[Variable]) -> None:
        b, config = self.b, self.config
        for number, total in enumerate(totals):
            b.write(self.factors, number * config.lanes, total)
        one, nothing = ex.literal(1, self.dtype), ex.literal(0, self.dtype)
        for query in b.loop("query", count):
            weight = b.slot(b.read(self.factors, query))
            scale = b.slot(b.value(ex.apply(Fn.DIV, one, weight)))
            for at, lanes in b.vectors(self.channel.extent, config.lanes):
                summed = b.slot(b.read(self.sums, query * self.panels * config.width + at, self.whole))
                result = ex.apply(Fn.MUL, summed, scale)
                if self.anchor.zero_undefined:
                    result = ex.apply(Fn.SELECT, ex.apply(Fn.LESS, nothing, weight), result, nothing)
                point = self.point | {self.query: first + query, self.channel: at + lanes.symbol}
                filled = ex.guard([self.length - 1], result, nothing)
                b.stores(self.stage.stores, point, {self.anchor.result: filled}, lanes)
