"""Put a plan together: schedule each distinct kernel once, then place the weights and the arena."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from planish.ir import size as sizes
from planish.ir.dtype import Array
from planish.ir.graph import Graph
from planish.ir.kernel import Stage
from planish.ir.loop import Function
from planish.ir.plan import Binding, Buffer, Check, Dispatch, Plan, Step, Storage
from planish.ir.program import ALIGNMENT, Weights
from planish.ir.size import Size
from planish.ir.tensor import Assumption, Value
from planish.planning import arena
from planish.planning.binding import Bound, bind, replaceable
from planish.planning.layouts import LaidOut
from planish.schedules import Machine, Template, schedule


def assemble(graph: Graph, outputs: Sequence[Value], laid: LaidOut, machine: Machine, *, reuse: bool) -> Plan:
    """Without `reuse`, every intermediate tensor is still intact after a run."""
    places: dict[str, tuple[Storage, Size]] = {}
    places.update((value.name, (Storage.INPUT, number)) for number, value in enumerate(graph.inputs))
    places.update((value.name, (Storage.OUTPUT, number)) for number, value in enumerate(outputs))
    weights = _place_weights(laid, places)
    bounds, arena_bytes = _place_intermediates(laid, places, reuse)

    def buffer(name: str) -> Buffer:
        placement = laid.placements[name]
        return Buffer(placement.value, placement.layout, *places[name])

    functions: dict[tuple[Stage, Template], Function] = {}
    steps: list[Step] = [Check(assumption) for assumption in _assumptions(graph)]
    for (kernel, template), bound in zip(laid.kernels, bounds, strict=True):
        key = bound.stage, template
        if key not in functions:
            name = f"{template.name}_{len(functions)}"
            functions[key] = schedule(name, bound.stage, template, bound.parameters, graph.symbols, machine)
        bindings = tuple(Binding(buffer(name), offset) for name, offset in bound.arguments)
        results = tuple(buffer(tensor.name) for tensor in kernel.stage.writes)
        steps.append(Dispatch(functions[key], bindings, functions[key].scalars, results, kernel.origins))
    return Plan(
        graph.inputs,
        tuple(Value(name, value.dtype, value.shape) for name, value in graph.outputs),
        graph.symbols,
        tuple(steps),
        arena_bytes,
        arena.largest([function.scratch_bytes for function in functions.values()]),
        weights,
    )


def _assumptions(graph: Graph) -> list[Assumption]:
    """The model's own, and the symbols' ranges, which the generated code relies on just as much."""
    ranges = []
    for symbol in graph.symbols:
        ranges.append(Assumption(symbol.low, symbol, False, "it was compiled for no smaller size"))
        if symbol.high is not None:
            ranges.append(Assumption(symbol, symbol.high, False, "it was compiled for no larger size"))
    return [*graph.assumptions, *ranges]


def _place_weights(laid: LaidOut, places: dict[str, tuple[Storage, Size]]) -> Weights:
    """In order of first use, so that prefetching past one kernel's weights brings in the next's."""
    pieces: list[tuple[int, Array]] = []
    end = 0
    for kernel, _ in laid.kernels:
        for tensor in sorted(kernel.stage.reads, key=lambda tensor: sizes.typical(tensor.count)):
            array = laid.placements[tensor.name].array
            if array is not None and tensor.name not in places:
                places[tensor.name] = Storage.WEIGHTS, end
                pieces.append((end, array))
                end += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
    return Weights(end, tuple(pieces))


def _place_intermediates(
    laid: LaidOut, places: dict[str, tuple[Storage, Size]], reuse: bool
) -> tuple[list[Bound], Size]:
    stages = [kernel.stage for kernel, _ in laid.kernels]
    reads = [[tensor for tensor in stage.reads if tensor.name not in places] for stage in stages]
    last_use = {tensor: number for number, tensors in enumerate(reads) for tensor in tensors}
    writers = Counter(tensor for stage in stages for tensor in stage.writes)
    lifetimes: dict[str, arena.Lifetime] = {}
    blocks: dict[str, str] = {}  # The block that each tensor lives in, named after its first.
    bounds = []
    for number, stage in enumerate(stages):
        results = [tensor for tensor in stage.writes if tensor.name not in places]
        replaced = None
        if reuse and results and writers[results[0]] == 1:
            replaced = replaceable(stage, [tensor for tensor in reads[number] if last_use[tensor] == number])
        bounds.append(bind(stage, replaced))
        for tensor in reads[number] + results:
            shares = replaced is not None and tensor in results
            block = blocks.setdefault(
                tensor.name, blocks[replaced.name] if replaced and shares else tensor.name
            )
            first = lifetimes[block].first if block in lifetimes else number
            last = number if reuse else len(stages)
            lifetimes[block] = arena.Lifetime(tensor.count * tensor.dtype.bytes, first, last)
    offsets, total = arena.place(lifetimes)
    places.update((name, (Storage.ARENA, offsets[block])) for name, block in blocks.items())
    return bounds, total
