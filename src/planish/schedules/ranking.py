"""Sorting: each line's elements go to scratch, where one routine finds their order."""

from __future__ import annotations

from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import loop
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.kernel import Ranking, Stage, extents
from planish.ir.size import Size
from planish.schedules.builder import SCALAR
from planish.schedules.emitter import Emitter
from planish.schedules.splitting import TASK_WORK, task_runs
from planish.schedules.template import Machine, Template, arithmetic

_SPARE_CANDIDATES = 24  # So that a small count is not sorted again after every few elements.


def _key_dtype(dtype: DType) -> DType:
    """One of the routine's four types, which holds every value of this one."""
    if dtype in (DType.F64, DType.U64):
        return dtype
    return DType.F32 if dtype.is_float else DType.I64


@dataclass(frozen=True)
class RankingTemplate(Template):
    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        anchor = stage.anchor
        assert isinstance(anchor, Ranking)
        length, count = anchor.source.extent, anchor.along.extent
        element = ex.cast(stage.operands[0].element, _key_dtype(stage.operands[0].value.dtype))
        room = 2 * count + _SPARE_CANDIDATES if count != length else length + 1
        keys, order = b.allocate("keys", element.dtype, length), b.allocate("order", DType.I64, 4 * room)
        others = [axis for axis in stage.axes if axis is not anchor.along]
        lines = max(TASK_WORK // (16 * max(sizes.typical(length), 1)), 1)
        for (*outer, start), run in task_runs(b, extents(others) or (1,), lines, 1):
            for line in b.loop("line", run):
                point = dict(zip(others, (*outer, start + line), strict=False))
                for at, lanes in b.vectors(length, machine.lanes(element.dtype)):
                    key = ex.substitute(element, point | {anchor.source: at + lanes.symbol})
                    b.write(keys, at, b.value(key, lanes), lanes)
                b.emit(loop.Order(keys, length, order, count, room, anchor.descending))
                for rank in b.loop("rank", count):
                    found = b.slot(b.read(order, rank))
                    b.stores(stage.stores, point | {anchor.along: rank}, {anchor.result: found}, SCALAR)
        return sizes.product(extents(others)) * length * (1 + arithmetic(*stage.expressions))
