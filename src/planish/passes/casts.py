"""Move casts so that tables stay narrow in memory. Values stay the same to the bit."""

from __future__ import annotations

from planish.ir.graph import Node
from planish.ir.tensor import Value
from planish.ops import Cast, Gather, GatherElements, GatherND, Reshape, Slice, Transpose
from planish.passes.rewriting import Rewriter

_SELECTIONS = (Gather, GatherElements, GatherND, Reshape, Slice, Transpose)


def sink_widening_casts(graph: Rewriter, node: Node) -> Value | None:
    """Widen after selecting, so that only the selected elements are converted.

    wide = cast(table, f32)             rows = gather(table, ids)
    y = gather(wide, ids)        ->     y = cast(rows, f32)
    """
    cast = graph.made_by(node.inputs[0], Cast) if isinstance(node.op, _SELECTIONS) else None
    if cast is None or cast[1][0].dtype.bytes >= cast[0].dtype.bytes:
        return None
    return graph.add(cast[0], graph.add(node.op, cast[1][0], *node.inputs[1:]))


def fold_narrowing_casts(graph: Rewriter, node: Node) -> Value | None:
    """Narrow a constant table itself, if nothing needs it wide. A run-time table is never converted whole.

    rows = gather(table, ids)           narrow = constant(...)
    y = cast(rows, f16)          ->     y = gather(narrow, ids)
    """
    if not isinstance(node.op, Cast) or node.op.dtype.bytes >= node.inputs[0].dtype.bytes:
        return None
    value, steps = node.inputs[0], []
    while graph.single_use(value) and (step := graph.producer(value)) and isinstance(step.op, _SELECTIONS):
        steps.append(step)
        value = step.inputs[0]
    if not steps or graph.array_of(value) is None or not graph.single_use(value):
        return None
    value = graph.add(node.op, value)
    for step in reversed(steps):
        value = graph.add(step.op, value, *step.inputs[1:])
    return value
