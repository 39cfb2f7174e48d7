"""Fusion: which of a graph's tensors reach memory.

Maps are substituted into their readers' loads here; `epilogues` then moves what is left into anchors' stores.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.control import regions
from planish.ir.expression import Expr, Load
from planish.ir.graph import Graph
from planish.ir.kernel import Axes, Kernel, Map, Stage, Store, extents
from planish.ir.tensor import Value
from planish.planning.epilogues import ACROSS_CONTROL, fuse_epilogues
from planish.planning.limits import Limits
from planish.planning.lowering import Lowered, lower

# Substituting reshapes and transposes into each other can double an index each time.
_HEAVIEST_INDEX = 200


@dataclass(frozen=True)
class Fusion(Lowered):
    declined: Mapping[Value, str]  # Why each tensor between two kernels reaches memory.


@dataclass(eq=False)
class _Draft:
    """A kernel, and the definitions of the loads that are to be substituted into it."""

    stage: Stage
    section: int
    origins: list[tuple[str, ...]]  # Of each op in it, last first.
    tensors: set[Value]
    definitions: dict[Expr, Expr] = field(default_factory=dict)


@dataclass(frozen=True)
class _Read:
    draft: _Draft
    load: Load
    domain: Axes  # The load runs once for each point of these.


def fuse(graph: Graph, limits: Limits) -> Fusion:
    lowered = lower(graph)
    declined, region = dict(lowered.pinned), regions(lowered.controls)
    counted = _fuse_loads(lowered, region, limits, declined)
    kernels = fuse_epilogues(counted, region, set(lowered.pinned), limits, declined)
    return Fusion(
        kernels,
        lowered.controls,
        lowered.constants,
        lowered.outputs,
        lowered.pinned,
        lowered.measured,
        declined,
    )


def _fuse_loads(
    lowered: Lowered, region: Sequence[int], limits: Limits, declined: dict[Value, str]
) -> list[tuple[Kernel, int]]:
    """Go backwards, so that a tensor's readers are known when it is decided. Also counts kernels' ops."""
    kernels = lowered.kernels
    writers = Counter(tensor for kernel in kernels for tensor in kernel.stage.writes)
    after_anchor = _after_anchors(kernels)
    reads: defaultdict[Value, dict[_Read, None]] = defaultdict(dict)
    drafts: list[_Draft] = []

    def note(draft: _Draft, value: Expr, domain: Axes) -> None:
        for load in ex.loads(value):
            reads[load.tensor][_Read(draft, load, domain)] = None
            draft.tensors.add(load.tensor)

    for kernel in reversed(kernels):
        stage, tensor = kernel.stage, kernel.stage.stores[0].tensor
        if isinstance(stage.anchor, Map) and tensor not in declined:
            store, readers = stage.stores[0], list(reads[tensor])
            if writers[tensor] > 1 or extents(stage.axes) != tensor.shape:
                declined[tensor] = "it is stored piece by piece"
            elif any(region[read.draft.section] != region[kernel.section] for read in readers):
                declined[tensor] = ACROSS_CONTROL
            elif not _widens(store.value, lowered) and (
                reason := _repeats_work(store, readers, tensor in after_anchor)
            ):
                declined[tensor] = reason
            else:
                bodies = [
                    ex.substitute(store.value, dict(zip(stage.axes, read.load.index, strict=True)))
                    for read in readers
                ]
                if reason := _exceeds(limits, stage, readers, bodies):
                    declined[tensor] = reason
                else:
                    for read, body in zip(readers, bodies, strict=True):
                        read.draft.definitions[read.load] = body
                        read.draft.tensors.discard(tensor)
                        note(read.draft, body, read.domain)
                    for draft in dict.fromkeys(read.draft for read in readers):
                        draft.origins.append(kernel.origins)
                    continue
        drafts.append(_Draft(stage, kernel.section, [kernel.origins], set(stage.writes)))
        for operand in stage.operands:
            note(drafts[-1], operand.value, operand.axes)
        for store in stage.stores:
            note(drafts[-1], store.value, stage.axes)
    return [(_finish(draft), len(draft.origins)) for draft in reversed(drafts)]


def _after_anchors(kernels: Iterable[Kernel]) -> set[Value]:
    """The tensors that an anchor's store could compute: its result, and maps of that of the same size."""
    found: set[Value] = set()
    for kernel in kernels:
        stage, count = kernel.stage, kernel.stage.stores[0].tensor.count
        if not isinstance(stage.anchor, Map) or any(x in found and x.count == count for x in stage.reads):
            found.update(stage.writes)
    return found


def _widens(value: Expr, lowered: Lowered) -> bool:
    """Whether it is a constant, cast. Each reader does that itself, so that no wide copy is ever made."""
    source = value.arguments[0] if isinstance(value, ex.Apply) and value.function is ex.Fn.CAST else None
    return isinstance(source, Load) and source.tensor in lowered.constants


def _repeats_work(store: Store, readers: list[_Read], after_anchor: bool) -> str | None:
    """Why computing a map's elements where they are read would be slower than storing them."""
    if not readers or not any(isinstance(node, ex.Apply | ex.Lookup) for node in ex.walk(store.value)):
        return None
    if len(readers) > 1:
        return "it would be computed again for each of its uses"
    (read,) = readers
    if sizes.typical(sizes.product(extents(read.domain))) >= 2 * max(sizes.typical(store.tensor.count), 1):
        return "it is broadcast, so each element would be computed many times"
    if after_anchor and not isinstance(read.draft.stage.anchor, Map):
        return "it is cheaper to compute as its source is stored than as it is read"
    return None


def _exceeds(limits: Limits, stage: Stage, readers: list[_Read], bodies: list[Expr]) -> str | None:
    for draft in dict.fromkeys(read.draft for read in readers):
        tensors = (draft.tensors | set(stage.reads)) - set(stage.writes)
        if reason := limits.exceeded(len(draft.origins) + 1, len(tensors)):
            return reason
    for size in (size for node in ex.walk(*bodies) for size in ex.own_sizes(node)):
        if isinstance(size, sizes.Symbolic) and size.weight > _HEAVIEST_INDEX:
            return "its index would take too long to compute"
    return None


def _finish(draft: _Draft) -> Kernel:
    # A definition was noted before those of the loads in it, so going backwards meets each one finished.
    expanded: dict[Expr, Expr] = {}
    for load, body in reversed(draft.definitions.items()):
        expanded[load] = ex.replace(body, expanded)
    origins = tuple(dict.fromkeys(name for group in reversed(draft.origins) for name in group))
    return Kernel(draft.stage.rewritten(lambda value: ex.replace(value, expanded)), origins, draft.section)
