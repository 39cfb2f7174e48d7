"""Branches and loops, built from functions that add a body's nodes to the builder.

A body is drafted in the builder that holds the graph around it, so whatever is known there is known inside.
Closing the draft copies in the constants and sizes that it reads, and captures its other outer tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.dimensions import LARGEST_BOUND
from planish.frontends.drafts import Draft, live_nodes, renamed_nodes
from planish.frontends.knowledge import Undecided
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.graph import Graph, Node
from planish.ir.size import Shape, Size, Symbol
from planish.ir.tensor import TensorType, Value
from planish.ops.base import require

_SPARE_BYTES = 1 << 26  # The most that is set aside for the results of trips that may never be made.


@dataclass(frozen=True)
class Trip:
    """What one run of a loop's body gives."""

    going: Value
    states: Sequence[Value]
    rows: Sequence[Value] = ()


Step: TypeAlias = Callable[[Size, Sequence[Value]], Trip]  # Takes the trip's number and the carried tensors.


def _known_nodes(g: ModelBuilder, values: Iterable[Value]) -> list[Node]:
    """The nodes behind values that follow from constants and sizes, each after those that it reads."""
    order: list[Node] = []
    done: set[Value] = set()
    stack = list(values)
    while stack:
        node = g.producers[stack[-1]]
        if stack[-1] in done:
            stack.pop()
        elif missing := [value for value in node.inputs if value not in done]:
            stack += missing
        else:
            done.update(node.outputs)
            order.append(node)
    return order


def _closed(g: ModelBuilder, drafts: Sequence[Draft]) -> tuple[list[Graph], list[Value]]:
    """The drafts as graphs, and the outer tensors that all of those take as their last inputs."""
    captured: dict[Value, None] = {}
    contents = []
    for draft in drafts:
        nodes = live_nodes(draft.nodes, draft.outputs)
        own = {*draft.inputs, *(value for node in nodes for value in node.outputs)}
        reads = [*(value for node in nodes for value in node.inputs), *draft.outputs]
        outer = [value for value in dict.fromkeys(reads) if value not in own]
        captured.update((value, None) for value in outer if not g.is_known(value))
        contents.append(_known_nodes(g, filter(g.is_known, outer)) + nodes)
    graphs = []
    for draft, nodes in zip(drafts, contents, strict=True):
        inputs = [*draft.inputs, *captured]
        fresh = {x: g.placeholder(x.type) for x in (*inputs, *(x for node in nodes for x in node.outputs))}
        graphs.append(
            Graph(
                tuple(fresh[value] for value in inputs),
                renamed_nodes(nodes, fresh),
                tuple((str(number), fresh[value]) for number, value in enumerate(draft.outputs)),
                tuple(draft.assumptions),
            )
        )
    return graphs, list(captured)


def choose(g: ModelBuilder, condition: Value, then: Draft, otherwise: Draft) -> Sequence[Value]:
    """The outputs of one of two drafts, which must agree in their types and ranks."""
    results, free = [], []
    for first, second in zip(then.outputs, otherwise.outputs, strict=True):
        require(first.dtype is second.dtype, f"its branches give {first.type} and {second.type}")
        shape = list(first.shape)
        for axis, (one, other) in enumerate(zip(first.shape, second.shape, strict=True)):
            if one != other:
                lows, highs = zip(sizes.interval(one), sizes.interval(other), strict=True)
                free.append(g.symbol(int(max(min(lows), 0)), None if math.inf in highs else int(max(highs))))
                shape[axis] = free[-1]
        results.append(TensorType(first.dtype, tuple(shape)))
    if not results:
        return []
    (yes, no), captured = _closed(g, [then, otherwise])
    return g.add_all(ops.If(yes, no, tuple(results), tuple(free)), condition, *captured)


@dataclass(frozen=True)
class _Body:
    draft: Draft
    trip: Trip
    index: Symbol
    limit: Size | None
    initial: Sequence[Value]
    free: dict[Symbol, Size]  # Each extent that changes between trips, with its first value.

    def first_shape(self, row: Value) -> Shape | None:
        """The shape that a result has on the first trip, unless that is measured in the body."""
        inner = {symbol for node in self.draft.nodes for symbol in node.op.defines}
        if any(inner & sizes.symbols(extent) for extent in row.shape):
            return None
        first = [sizes.substitute(extent, {self.index: 0, **self.free}) for extent in row.shape]
        return tuple(a if a == b else sizes.maximum(a, 0) for a, b in zip(first, row.shape, strict=True))


def _drafted(g: ModelBuilder, step: Step, limit: Size | None, initial: Sequence[Value]) -> _Body:
    """Draft the body again for as long as that finds more carried extents that change."""
    changing: set[tuple[int, int]] = set()
    while True:
        index = g.symbol(0, None if limit is None else 0 if limit == 0 else limit - 1)
        symbols = {place: g.symbol() for place in sorted(changing)}
        with g.nested() as draft:
            for number, value in enumerate(initial):
                shape = tuple(symbols.get((number, axis), n) for axis, n in enumerate(value.shape))
                draft.inputs.append(g.placeholder(TensorType(value.dtype, shape)))
            with g.trip(index):
                trip = step(index, draft.inputs)
            draft.outputs += [trip.going, *trip.states, *trip.rows]
        for number, (before, after) in enumerate(zip(draft.inputs, trip.states, strict=True)):
            change = f"a carried tensor changes from {before.type} to {after.type}"
            require(before.dtype is after.dtype, change)
            if before.rank != after.rank:
                raise Undecided(f"{change}, so the number of trips must be known when compiling")
            changing |= {(number, axis) for axis, n in enumerate(before.shape) if n != after.shape[axis]}
        if len(changing) == len(symbols):
            free = {symbol: initial[number].shape[axis] for (number, axis), symbol in symbols.items()}
            return _Body(draft, trip, index, limit, initial, free)


def _run(g: ModelBuilder, body: _Body, going: Value) -> tuple[Value, list[Value], list[Value]]:
    """The number of trips made, the last carried tensors, and the stacked results."""
    (graph,), captured = _closed(g, [body.draft])
    carried = len(body.initial)
    loop = ops.Loop(graph, body.index, body.limit, carried, tuple(body.free))
    made, *results = g.add_all(loop, going, *body.initial, *captured)
    return made, results[:carried], results[carried:]


def _rehearsed(
    g: ModelBuilder, step: Step, body: _Body, limit: Size | None, going: Value
) -> tuple[Value, list[Shape]]:
    """Run the loop without keeping its results, to learn the number of trips and the results' shapes."""
    shapes = [body.first_shape(row) for row in body.trip.rows]
    unknown = [number for number, shape in enumerate(shapes) if shape is None]
    carried = len(body.initial)

    def rehearse(index: Size, states: Sequence[Value]) -> Trip:
        trip = step(index, states[:carried])
        extents = [g.tensor_of_sizes(trip.rows[n].shape, [trip.rows[n].rank]) for n in unknown]
        return Trip(trip.going, [*trip.states, *extents])

    zeros = [g.full([body.trip.rows[number].rank], 0, DType.I64) for number in unknown]
    made, states, _ = _run(g, _drafted(g, rehearse, limit, [*body.initial, *zeros]), going)
    for number, extents in zip(unknown, states[carried:], strict=True):
        shapes[number] = tuple(
            n if isinstance(n, int) else g.measure(g.element(extents, axis))
            for axis, n in enumerate(body.trip.rows[number].shape)
        )
    return made, [shape or () for shape in shapes]


def repeat(
    g: ModelBuilder,
    step: Step,
    initial: Sequence[Value],
    limit: Size | None,
    going: Value | None = None,
    *,
    modest: bool = True,
) -> tuple[list[Value], list[Value]]:
    """Take steps while they say to go on, up to a limit. Gives the last states, and the rows stacked.

    Stacks are made as long as the limit, and then cut. If it is huge, or is not known to be `modest`, the
    loop runs twice instead: once to count its trips, and once to fill the stacks.
    """
    going = g.constant(True) if going is None else going
    body = _drafted(g, step, limit, initial)
    rows, never_stops = body.trip.rows, g.known_sizes(body.trip.going) == [1]
    if not rows:
        return _run(g, body, going)[1], []
    row_bytes = sum(sizes.typical(row.count) * row.dtype.bytes for row in rows)
    affordable = modest and not (isinstance(limit, int) and limit * max(row_bytes, 1) > _SPARE_BYTES)
    exact = never_stops and g.known_sizes(going) == [1]
    first_shapes = [body.first_shape(row) for row in rows]
    shapes = [shape for shape in first_shapes if shape is not None]
    counted = limit is None or not (never_stops or affordable)
    if limit is None or counted:
        made, shapes = _rehearsed(g, step, body, limit, going)
        limit, exact = g.measure(made, need="stacks its results, so its trips must be countable"), True
    elif None in first_shapes:
        shapes = _rehearsed(g, step, body, sizes.minimum(limit, 1), going)[1]
    if not modest:
        g.assume_at_most(limit, LARGEST_BOUND, "stacks a result for each of its trips")

    def fill(index: Size, states: Sequence[Value]) -> Trip:
        trip, need = step(index, states), "stacks results, whose shapes may not change between trips"
        alike = [g.conform(row, shape, need) for row, shape in zip(trip.rows, shapes, strict=True)]
        return Trip(g.constant(True) if counted else trip.going, trip.states, alike)

    if counted or shapes != [row.shape for row in rows]:
        body = _drafted(g, fill, limit, initial)
    made, states, stacks = _run(g, body, going)
    length = limit if exact else g.measure(made, 0, limit)
    return states, [g.take(stack, 0, 0, length) for stack in stacks]
