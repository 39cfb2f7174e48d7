"""The Plan form: buffers, and the steps of one run."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TypeAlias

from planish.errors import InvalidIR
from planish.ir import loop
from planish.ir import size as sizes
from planish.ir.layout import Layout
from planish.ir.loop import Function
from planish.ir.program import Weights
from planish.ir.size import Size, Symbol
from planish.ir.tensor import Assumption, Value


class Storage(enum.StrEnum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    WEIGHTS = enum.auto()
    ARENA = enum.auto()


@dataclass(frozen=True)
class Buffer:
    value: Value  # What it holds.
    layout: Layout
    storage: Storage
    place: Size  # An input's or output's number; else the offset in bytes.

    @property
    def bytes(self) -> Size:
        return sizes.product(self.layout.stored_shape(self.value.shape)) * self.value.dtype.bytes


@dataclass(frozen=True)
class Binding:
    buffer: Buffer
    offset: int  # In elements.


@dataclass(frozen=True)
class Dispatch:
    """Run a function's tasks. `bindings` and `scalars` go to its own, by number."""

    function: Function
    bindings: tuple[Binding, ...]
    scalars: tuple[Symbol, ...]
    results: tuple[Buffer, ...]  # What it writes, wholly or in part. One may take an operand's place.
    origins: tuple[str, ...]

    def resolved(self, size: Size) -> Size:
        """One of the function's sizes, in the model's symbols."""
        return sizes.substitute(size, dict(zip(self.function.scalars, self.scalars, strict=True)))


@dataclass(frozen=True)
class Check:
    assumption: Assumption


Step: TypeAlias = Check | Dispatch


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]  # Under their public names.
    symbols: tuple[Symbol, ...]
    steps: tuple[Step, ...]
    arena_bytes: Size
    scratch_bytes: Size  # For each worker, after the arena.
    weights: Weights

    @property
    def dispatches(self) -> tuple[Dispatch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Dispatch))

    @property
    def functions(self) -> tuple[Function, ...]:
        return tuple(dict.fromkeys(step.function for step in self.dispatches))


def format_plan(plan: Plan) -> str:
    lines = [f"weights {plan.weights.nbytes}, arena {plan.arena_bytes}, scratch {plan.scratch_bytes} bytes"]
    for step in plan.steps:
        if isinstance(step, Check):
            lines.append(f"check {step.assumption}")
            continue
        tasks = step.resolved(step.function.task.extent)
        lines.append(
            f"dispatch {step.function.name}, {tasks} task(s)  # {', '.join(map(repr, step.origins))}"
        )
        for number, binding in enumerate(step.bindings):
            buffer = binding.buffer
            place = f"{buffer.storage} {buffer.place}" + f" + {binding.offset} elements" * bool(
                binding.offset
            )
            lines.append(f"  {number}: {buffer.value.name!r} {buffer.value.type} as {buffer.layout}, {place}")
    return "\n".join(lines)


def verify_plan(plan: Plan, max_buffers: int | None = None) -> None:
    """Check each dispatch against its function, and that no buffer is overwritten before its last use.

    Overlap is tested at one typical value of each symbolic size.
    """
    written = {function: loop.written(function) for function in plan.functions}
    last_use = {b.buffer.value: number for number, step in enumerate(plan.dispatches) for b in step.bindings}
    live: dict[Value, range] = {}
    for number, step in enumerate(plan.dispatches):
        name = step.function.name
        if [m.dtype for m in step.function.bindings] != [b.buffer.value.dtype for b in step.bindings]:
            raise InvalidIR(f"dispatch {number} does not fit the signature of {name}")
        if max_buffers is not None and len(step.bindings) + bool(step.scalars) > max_buffers:
            raise InvalidIR(f"{name} needs more than the target's {max_buffers} buffers")
        replaced = set()
        for memory, binding in zip(step.function.bindings, step.bindings, strict=True):
            buffer = binding.buffer
            if memory in written[step.function]:
                replaced.add(buffer.value)
                if buffer.storage in (Storage.INPUT, Storage.WEIGHTS):
                    raise InvalidIR(f"{name} writes to {buffer.storage}")
            elif buffer.storage is Storage.ARENA and buffer.value not in live:
                raise InvalidIR(f"{name} reads {buffer.value.name!r}, which nothing has written")
        for buffer in step.results:
            if buffer.storage is Storage.ARENA and buffer.value not in live:
                start = sizes.typical(buffer.place)
                span = range(start, start + max(sizes.typical(buffer.bytes), 0))
                for other, taken in live.items():
                    overlaps = max(span.start, taken.start) < min(span.stop, taken.stop)
                    if overlaps and not (other in replaced and last_use[other] == number):
                        raise InvalidIR(f"{buffer.value.name!r} overwrites {other.name!r}, which is in use")
                live[buffer.value] = span
        for binding in step.bindings:
            if last_use[binding.buffer.value] == number:
                live.pop(binding.buffer.value, None)
