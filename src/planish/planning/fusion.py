"""Fusion: which of a graph's tensors reach memory.

Maps are substituted into their readers' loads here; `epilogues` then moves what is left into anchors' stores.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.dtype import Array
from planish.ir.expression import Expr, Load
from planish.ir.graph import Graph
from planish.ir.kernel import Axes, Kernel, Map, Stage, Store, axes_for, extents
from planish.ir.tensor import Value
from planish.ops import Constant
from planish.planning.epilogues import fuse_epilogues
from planish.planning.limits import Limits

# Substituting reshapes and transposes into each other can double an index each time.
_HEAVIEST_INDEX = 200


@dataclass(frozen=True)
class Fusion:
    kernels: tuple[Kernel, ...]
    constants: Mapping[Value, Array]
    outputs: tuple[Value, ...]  # One tensor for each of the graph's outputs, all stored by kernels.
    declined: Mapping[Value, str]  # Why each tensor between two kernels reaches memory.


@dataclass(eq=False)
class _Draft:
    """A kernel, and the definitions of the loads that are to be substituted into it."""

    stage: Stage
    origins: list[tuple[str, ...]]  # Of each op in it, last first.
    tensors: set[Value]
    definitions: dict[Expr, Expr] = field(default_factory=dict)


@dataclass(frozen=True)
class _Read:
    draft: _Draft
    load: Load
    domain: Axes  # The load runs once for each point of these.


def fuse(graph: Graph, limits: Limits) -> Fusion:
    constants = {node.outputs[0]: node.op.array for node in graph.nodes if isinstance(node.op, Constant)}
    lowered, outputs = _lower(graph, constants)
    declined = dict.fromkeys(outputs, "it is an output of the model")
    kernels = _fuse_loads(lowered, limits, declined)
    return Fusion(fuse_epilogues(kernels, set(outputs), limits, declined), constants, outputs, declined)


def _lower(graph: Graph, constants: Mapping[Value, Array]) -> tuple[list[Kernel], tuple[Value, ...]]:
    """A kernel for each stage of each node, and a copy for each output that has no storage of its own."""
    kernels = [
        Kernel(stage, node.origins)
        for node in graph.nodes
        for stage in node.op.lower(node.inputs, node.outputs)
    ]
    unclaimed = {tensor for kernel in kernels for tensor in kernel.stage.writes}
    names = {value.name for value in (*graph.inputs, *constants, *unclaimed)}
    outputs = []
    for name, value in graph.outputs:
        if value in unclaimed:
            unclaimed.remove(value)
            outputs.append(value)
            continue
        while name in names:
            name += "'"
        names.add(name)
        outputs.append(Value(name, value.dtype, value.shape))
        axes = axes_for(value.shape)
        kernels.append(Kernel(Stage(Map(), axes, (), (Store(outputs[-1], axes, ex.load(value, axes)),)), ()))

    def shrink_constant(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor.count == 0:
            return ex.literal(0, node.dtype)  # Never reached, and nothing stores the tensor.
        if not isinstance(node, Load) or node.tensor not in constants:
            return node
        array = constants[node.tensor]
        index = tuple(0 if step == 0 else at for at, step in zip(node.index, array.strides, strict=True))
        if all(n == 1 or step == 0 for n, step in zip(array.shape, array.strides, strict=True)):
            return ex.literal(array[(0,) * array.ndim], node.dtype)
        return ex.load(node.tensor, index)

    return [
        Kernel(kernel.stage.rewritten(lambda value: ex.rewrite(value, shrink_constant)), kernel.origins)
        for kernel in kernels
        if 0 not in extents(kernel.stage.axes)
    ], tuple(outputs)


def _fuse_loads(
    kernels: list[Kernel], limits: Limits, declined: dict[Value, str]
) -> list[tuple[Kernel, int]]:
    """Go backwards, so that a tensor's readers are known when it is decided. Also counts kernels' ops."""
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
            elif reason := _repeats_work(store, readers, tensor in after_anchor):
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
        drafts.append(_Draft(stage, [kernel.origins], set(stage.writes)))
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
    return Kernel(draft.stage.rewritten(lambda value: ex.replace(value, expanded)), origins)
