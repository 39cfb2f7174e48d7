"""Scattered updates. Every task goes through all of them in order, and changes its own part of each slice."""

from __future__ import annotations

from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import loop
from planish.ir import size as sizes
from planish.ir.axes import Nest, sizes_in
from planish.ir.kernel import Stage, Store, Updates, extents
from planish.ir.size import Size, Symbol
from planish.schedules.emitter import Emitter
from planish.schedules.splitting import TASK_WORK, task_runs
from planish.schedules.template import Machine, Template, arithmetic

_SHORTEST_RUN = 256  # Elements of a slice. Tasks with fewer would keep taking cache lines from each other.


@dataclass(frozen=True)
class UpdatesTemplate(Template):
    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        anchor, (target,) = stage.anchor, stage.stores
        assert isinstance(anchor, Updates)
        assert isinstance(anchor.part.extent, int)
        assert target.value is anchor.result, "a store that runs once for each update can have no epilogue"
        addressed, within = stage.axes[: anchor.part.extent], stage.axes[anchor.part.extent :]
        position, value = (operand.element for operand in stage.operands)
        if anchor.function is not None:
            value = ex.apply(anchor.function, ex.Load(target.tensor, target.index, value.dtype), value)
        store = Store(target.tensor, target.index, value)
        nest = Nest.of(within, sizes_in((), [store])).split().following(store.index[0]).merged()
        shape, updates = extents(nest.axes) or (1,), sizes.product(extents(anchor.each))
        width = machine.lanes(value.dtype) if 2 * sizes.typical(shape[-1]) >= machine.target.lanes else 1
        points = max(TASK_WORK // max(sizes.typical(updates), 1), _SHORTEST_RUN)
        for (*outer, start), length in task_runs(b, shape, points, width):
            for update in b.nest("update", extents(anchor.each)):
                point: dict[Symbol, Size] = dict(zip(anchor.each, update, strict=True))
                for number, axis in enumerate(addressed):
                    given = b.value(ex.substitute(position, point | {anchor.part: number}))
                    point[axis] = found = sizes.axis(b.name("found"), axis.extent)
                    b.emit(loop.CheckIndex(found, given, axis.extent))
                for at, lanes in b.vectors(length, width):
                    index = (*outer, start + at + lanes.symbol)[: len(nest.axes)]
                    b.store(store, point | nest.bind(index), {}, lanes)
        return updates * sizes.product(shape) * arithmetic(value)
