"""Maps: one pass over the stored elements, in the order that they lie in memory."""

from __future__ import annotations

from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.axes import Nest, sizes_in
from planish.ir.dtype import DType
from planish.ir.kernel import Stage, extents
from planish.ir.size import Size
from planish.schedules.builder import SCALAR
from planish.schedules.emitter import Emitter, has_vector_form
from planish.schedules.splitting import TASK_WORK, task_runs
from planish.schedules.template import Machine, Template, arithmetic


@dataclass(frozen=True)
class MapTemplate(Template):
    points: int  # In a task.

    @staticmethod
    def default(stage: Stage) -> MapTemplate:
        return MapTemplate(max(2 * TASK_WORK // (4 + ex.cost(*stage.expressions)), 64))

    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        (store,) = stage.stores
        nest = Nest.of(stage.axes, sizes_in((), stage.stores)).split().following(store.index[0]).merged()
        work = sizes.product(extents(stage.axes)) * arithmetic(store.value)
        if not nest.axes:
            b.store(store, nest.bind(()), {}, SCALAR)
            return work
        gains = has_vector_form(store.value) and store.value.dtype is not DType.BOOL
        width = (
            machine.target.lanes
            if gains and 2 * sizes.typical(nest.axes[-1].extent) >= machine.target.lanes
            else 1
        )
        moving = sizes.axis("moving", nest.axes[-1].extent)
        for (*outer, start), length in task_runs(b, extents(nest.axes), self.points, width):
            b.hoist(ex.substitute(store.value, nest.bind((*outer, moving))), [moving])
            for at, lanes in b.vectors(length, width):
                b.store(store, nest.bind((*outer, start + at + lanes.symbol)), {}, lanes)
        return work
