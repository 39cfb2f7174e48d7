"""Running totals, one line of elements at a time."""

from __future__ import annotations

from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.expression import Expr
from planish.ir.kernel import Scan, Stage, extents
from planish.ir.size import Size
from planish.schedules.builder import SCALAR
from planish.schedules.emitter import Emitter
from planish.schedules.splitting import TASK_WORK, task_runs
from planish.schedules.template import Machine, Template, arithmetic


@dataclass(frozen=True)
class ScanTemplate(Template):
    def build(self, stage: Stage, b: Emitter, machine: Machine) -> Size:
        anchor = stage.anchor
        assert isinstance(anchor, Scan)
        others = [axis for axis in stage.axes if axis is not anchor.along]
        lines = max(TASK_WORK // (8 * max(sizes.typical(anchor.along.extent), 1)), 1)
        for (*outer, start), length in task_runs(b, extents(others) or (1,), lines, 1):
            for line in b.loop("line", length):
                total = b.variable(b.value(anchor.start), "total")
                for step in b.loop("j", anchor.along.extent):
                    point = dict(zip(others, (*outer, start + line), strict=False)) | {anchor.along: step}
                    slots: dict[Expr, Expr] = {
                        anchor.result: b.slot(total),
                        anchor.element: ex.substitute(stage.operands[0].element, point),
                    }
                    b.assign(total, b.value(ex.replace(anchor.step, slots)))
                    b.stores(stage.stores, point, {anchor.result: b.slot(total)}, SCALAR)
        return sizes.product(extents(stage.axes)) * arithmetic(anchor.step, *stage.expressions)
