"""Decide where each tensor lives: among the weights, in the arena, or in a block allocated during the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from planish.ir import size as sizes
from planish.ir.control import Begin, Control, End, Read, regions
from planish.ir.dtype import Array
from planish.ir.kernel import Kernel
from planish.ir.plan import Storage
from planish.ir.program import ALIGNMENT, Weights
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.planning import arena
from planish.planning.binding import replaceable
from planish.planning.fusion import Fusion
from planish.planning.layouts import LaidOut


@dataclass(frozen=True)
class Memory:
    places: Mapping[str, tuple[Storage, Size]]  # By tensor name.
    replaced: tuple[Value | None, ...]  # For each kernel, the operand that its result overwrites.
    weights: Weights
    arena_bytes: Size
    blocks: int


def plan_memory(inputs: Sequence[Value], fusion: Fusion, laid: LaidOut) -> Memory:
    places: dict[str, tuple[Storage, Size]] = {}
    places.update((value.name, (Storage.INPUT, number)) for number, value in enumerate(inputs))
    places.update((value.name, (Storage.OUTPUT, number)) for number, value in enumerate(fusion.outputs))
    weights = _place_weights(laid, places)
    kernels = [kernel for kernel, _ in laid.kernels]
    spans = {name: span for name, span in _spans(kernels, fusion.controls).items() if name not in places}
    replaced = _replacements(kernels, fusion, spans)

    homes = {name: name for name in spans}  # The first of the tensors that take each other's place.
    for kernel, operand in zip(kernels, replaced, strict=True):
        if operand is not None:
            homes[kernel.stage.writes[0].name] = homes[operand.name]
    lifetimes: dict[str, arena.Lifetime] = {}
    for name, (first, last) in spans.items():
        first = lifetimes[homes[name]].first if homes[name] in lifetimes else first
        lifetimes[homes[name]] = arena.Lifetime(laid.placements[name].bytes, first, last)

    measured = set(fusion.measured)
    late = {
        name: life for name, life in lifetimes.items() if not measured.isdisjoint(sizes.symbols(life.bytes))
    }
    offsets, arena_bytes = arena.place({name: life for name, life in lifetimes.items() if name not in late})
    blocks, block_sizes = arena.share_slots(late)
    for name, home in homes.items():
        places[name] = (Storage.DYNAMIC, blocks[home]) if home in late else (Storage.ARENA, offsets[home])
    return Memory(places, tuple(replaced), weights, arena_bytes, len(block_sizes))


def in_order(kernels: Sequence[Kernel], controls: Sequence[Control]) -> list[int | Control]:
    """The kernels' numbers, with the controls between them."""
    order: list[int | Control] = []
    done = 0
    for number, kernel in enumerate(kernels):
        order += [*controls[done : kernel.section], number]
        done = kernel.section
    return [*order, *controls[done:]]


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


def _spans(kernels: Sequence[Kernel], controls: Sequence[Control]) -> dict[str, tuple[int, int]]:
    """When each tensor is first and last in use. One that a loop takes in lasts to the loop's end."""
    spans: dict[str, tuple[int, int]] = {}
    opened: list[tuple[int, bool, set[str]]] = []  # Each one's start, whether it repeats, and what it uses.

    def use(names: Iterable[str], now: int) -> None:
        for name in names:
            spans[name] = spans.get(name, (now,))[0], now
            if opened:
                opened[-1][2].add(name)

    for now, step in enumerate(in_order(kernels, controls)):
        match step:
            case int():
                use((tensor.name for tensor in kernels[step].stage.reads + kernels[step].stage.writes), now)
            case Read():
                use([step.tensor.name], now)
            case Begin():
                opened.append((now, step.repeats, set()))
            case End():
                start, repeats, used = opened.pop()
                use([name for name in used if repeats and spans[name][0] < start], now)
                if opened:
                    opened[-1][2].update(used)
    return spans


def _replacements(
    kernels: Sequence[Kernel], fusion: Fusion, spans: Mapping[str, tuple[int, int]]
) -> list[Value | None]:
    writers = Counter(tensor.name for kernel in kernels for tensor in kernel.stage.writes)
    pinned = {tensor.name for tensor in fusion.pinned}
    region = regions(fusion.controls)
    born: dict[str, int] = {}
    replaced: list[Value | None] = []
    for number, kernel in enumerate(kernels):
        now, result = number + kernel.section, kernel.stage.writes[0].name
        dying = [
            tensor
            for tensor in kernel.stage.reads
            if born.get(tensor.name) == region[kernel.section] and spans[tensor.name][1] == now
        ]
        free = result in spans and result not in pinned
        replaced.append(replaceable(kernel.stage, dying) if free and writers[result] == 1 else None)
        if free:
            born.update(
                (tensor.name, region[kernel.section])
                for tensor in kernel.stage.writes
                if tensor.name in spans
            )
    return replaced
