"""Control flow, and sizes that come from data.

A body is a graph of its own. It gets the outer tensors that it needs as its last inputs, and may use every
symbol that is known outside it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planish.errors import PlanishError
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.graph import Graph, Op
from planish.ir.size import Size, Symbol
from planish.ir.tensor import TensorType, Value
from planish.ops.base import concrete, require
from planish.ops.interpreter import evaluate_body


def _require_scalar(value: Value, dtype: DType, role: str) -> None:
    require(value.type == TensorType(dtype, ()), f"{role} must be one {dtype}, not {value.type}")


def _fits(actual: TensorType, declared: TensorType, free: Sequence[Symbol]) -> bool:
    """Whether the types agree, but for the extents that `declared` leaves to a free symbol."""
    pairs = zip(actual.shape, declared.shape, strict=False)
    same_kind = actual.dtype is declared.dtype and len(actual.shape) == len(declared.shape)
    return same_kind and all(extent == wanted or wanted in free for extent, wanted in pairs)


def _require_types(
    actual: Sequence[Value], declared: Sequence[TensorType], free: Sequence[Symbol] = ()
) -> None:
    fit = len(actual) == len(declared) and all(
        map(_fits, (x.type for x in actual), declared, [free] * len(actual))
    )
    given, wanted = (", ".join(map(str, types)) for types in ([x.type for x in actual], declared))
    require(fit, f"a body has ({given}) where ({wanted}) is needed")


@dataclass(frozen=True)
class Measure(Op):
    """Gives `symbol` the value of an int64 scalar. A value outside the symbol's range fails the run.

    The result is the input again, and need not be used.
    """

    symbol: Symbol
    reason: str  # Why the range holds, as in an `Assumption`.

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.symbol,)

    @property
    def attributes(self) -> dict[str, object]:
        return {"symbol": self.symbol}

    def infer(self, *inputs: Value) -> tuple[TensorType, ...]:
        _require_scalar(inputs[0], DType.I64, "a size")
        return (inputs[0].type,)

    def evaluate(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> tuple[Array, ...]:
        value, high = int(inputs[0]), self.symbol.high
        if value < self.symbol.low or (high is not None and value > sizes.evaluate(high, symbols)):
            raise PlanishError(f"a size of {value} is out of range: {self.reason}")
        return (inputs[0],)

    def defined(self, results: Sequence[Array]) -> dict[str, int]:
        return {self.symbol.name: int(results[0])}


@dataclass(frozen=True, eq=False)
class If(Op):
    """Runs one of two bodies. The inputs are a boolean scalar, and then those of both bodies.

    Where the bodies' results differ in an extent, `results` has a symbol of its own there, listed in `free`.
    """

    then: Graph
    otherwise: Graph
    results: tuple[TensorType, ...]
    free: tuple[Symbol, ...] = ()

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.free

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return dataclasses.replace(self, then=bodies[0], otherwise=bodies[1])

    @property
    def attributes(self) -> dict[str, object]:
        return {}

    def infer(self, *inputs: Value) -> tuple[TensorType, ...]:
        _require_scalar(inputs[0], DType.BOOL, "the condition")
        for body in self.bodies:
            _require_types(body.inputs, [value.type for value in inputs[1:]])
            _require_types([value for _, value in body.outputs], self.results, self.free)
        return self.results

    def evaluate(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> tuple[Array, ...]:
        return tuple(evaluate_body(self.then if inputs[0] else self.otherwise, inputs[1:], symbols))

    def defined(self, results: Sequence[Array]) -> dict[str, int]:
        return _extents(self.results, results, self.free)


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """Runs a body while a condition holds, at most `trips` times, with `index` counting from zero.

    The inputs are the first condition, the first values of the `carried` tensors, and the body's other
    inputs. The body takes all but the condition. It gives the next condition, the next carried values, and
    any further results, whose shapes may not change. The op gives the number of trips made, the last carried
    values, and each further result stacked along a first axis of `trips`; rows past the trips made are zero.

    Where a carried tensor's extent changes, the body's input has a symbol of its own there, listed in `free`.
    After the loop that symbol is the last value's extent. `trips` is not negative, and a loop with no stacked
    results may leave it None.
    """

    body: Graph
    index: Symbol
    trips: Size | None
    carried: int
    free: tuple[Symbol, ...] = ()

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.free

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return self.index, *self.free

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_bodies(self, bodies: Sequence[Graph]) -> Op:
        return dataclasses.replace(self, body=bodies[0])

    @property
    def attributes(self) -> dict[str, object]:
        return {"index": self.index, "trips": self.trips, "carried": self.carried}

    @property
    def _states(self) -> list[TensorType]:
        return [value.type for value in self.body.inputs[: self.carried]]

    @property
    def _rows(self) -> list[Value]:
        return [value for _, value in self.body.outputs[1 + self.carried :]]

    def infer(self, *inputs: Value) -> tuple[TensorType, ...]:
        condition, *results = (value for _, value in self.body.outputs)
        for value in (inputs[0], condition):
            _require_scalar(value, DType.BOOL, "the condition")
        _require_types(inputs[1 : 1 + self.carried], self._states, self.free)
        _require_types(results[: self.carried], self._states, self.free)
        _require_types(self.body.inputs[self.carried :], [value.type for value in inputs[1 + self.carried :]])
        changing = {*self.binds, *self.body.measured}
        stacks = []
        for row in self._rows:
            fixed = all(changing.isdisjoint(sizes.symbols(extent)) for extent in row.shape)
            require(fixed, f"a result of shape {row.shape} cannot be stacked, as that changes between trips")
            require(self.trips is not None, "results can be stacked only if the trips have a limit")
            stacks.append(TensorType(row.dtype, (self.trips or 0, *row.shape)))
        return TensorType(DType.I64, ()), *self._states, *stacks

    def evaluate(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> tuple[Array, ...]:
        going, states, others = inputs[0], inputs[1 : 1 + self.carried], inputs[1 + self.carried :]
        limit = None if self.trips is None else sizes.evaluate(self.trips, symbols)
        stacks = [
            np.zeros((limit or 0, *concrete(row.shape, symbols)), row.dtype.numpy) for row in self._rows
        ]
        trip = 0
        while going and (limit is None or trip < limit):
            known = {**symbols, self.index.name: trip, **_extents(self._states, states, self.free)}
            going, *results = evaluate_body(self.body, [*states, *others], known)
            states = results[: self.carried]
            for stack, row in zip(stacks, results[self.carried :], strict=True):
                stack[trip] = row
            trip += 1
        return np.asarray(trip, np.int64), *states, *stacks

    def defined(self, results: Sequence[Array]) -> dict[str, int]:
        return _extents(self._states, results[1:], self.free)


def _extents(types: Sequence[TensorType], arrays: Sequence[Array], free: Sequence[Symbol]) -> dict[str, int]:
    return {
        extent.name: length
        for declared, array in zip(types, arrays, strict=False)
        for extent, length in zip(declared.shape, array.shape, strict=True)
        if isinstance(extent, Symbol) and extent in free
    }
