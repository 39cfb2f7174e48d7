"""The graph builder of front ends: it knows which values are constants or sizes, and records assumptions.

Kernels trust every shape. So whatever a type rule needs and the algebra cannot prove goes through
`assume_equal` or `assume_at_most`, and is checked at each call.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from planish import ops
from planish.errors import InvalidIR, NeedsValues, PlanishError
from planish.frontends import folding, tracing
from planish.frontends.dimensions import LARGEST_BOUND, Dimensions, differ, never_holds
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node, Op
from planish.ir.size import Shape, Size, Symbol, Symbolic
from planish.ir.tensor import Assumption, Value


class ModelBuilder(ops.GraphBuilder):
    def __init__(self, dimensions: Dimensions, reserved: Iterable[str]) -> None:
        super().__init__(reserved)
        self.subject = "the model"  # Who makes the assumptions recorded from now on.
        self.assumptions += dimensions.assumptions()
        self._dimensions = dimensions
        self._assumed: set[tuple[Size, bool]] = set()
        self._constants: dict[Value, Array | None] = {}  # None until somebody asks for the elements.
        self._symbolic: dict[Value, Array] = {}  # Arrays of `folding.Element`.
        self._labels: dict[Value, str] = {}
        self._measured: dict[tracing.Unknown, Size] = {}
        self._symbol_names = (name for n in itertools.count(1) if (name := f"size{n}") not in dimensions)
        self.definers: dict[Symbol, Value] = {}  # A result of the node that gives each symbol its value.
        for value in dimensions.inputs():
            self._labels[self.input(value.name, value.dtype, value.shape)] = value.name

    # Constants and sizes.

    def add_all(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        outputs = super().add_all(op, *inputs)
        self.definers.update((symbol, outputs[0]) for symbol in op.defines)
        known = all(value in self._constants or value in self._symbolic for value in inputs)
        if not known or not _is_static(op, outputs):
            return outputs
        if all(value in self._constants for value in inputs):
            self._constants.update(dict.fromkeys(outputs, op.array if isinstance(op, ops.Constant) else None))
        elif len(outputs) == 1 and all(map(tracing.is_small, (*inputs, *outputs))):
            arrays = [self._symbolic[x] if x in self._symbolic else self._evaluate(x) for x in inputs]
            folded = folding.fold(op, inputs, arrays, outputs[0].dtype)
            if folded is not None and not outputs[0].dtype.is_float:
                return (self.tensor_of_sizes(list(folded.flat), folded.shape, outputs[0].dtype),)
            if folded is not None and folded.size:
                self._symbolic[outputs[0]] = folded
        return outputs

    def tensor_of_sizes(
        self, values: Sequence[Size], shape: Sequence[int], dtype: DType = DType.I64
    ) -> Value:
        if all(isinstance(size, int) for size in values):
            return self.constant(np.array(values).reshape(shape), dtype)
        (value,) = super().add_all(ops.Sizes(tuple(values), tuple(shape)))
        if dtype is not DType.I64:
            (value,) = super().add_all(ops.Cast(dtype), value)
        if not dtype.is_float:
            self._symbolic[value] = np.array(values, object).reshape(shape)
        return value

    def scalar(self, size: Size, dtype: DType = DType.I64) -> Value:
        return self.tensor_of_sizes([size], (), dtype)

    def known_array(self, value: Value) -> Array | None:
        """The elements of a value that depends on no input and no symbol."""
        return self._evaluate(value) if value in self._constants else None

    def known_sizes(self, value: Value) -> list[Size] | None:
        """The elements, in row-major order, of a value that holds whole numbers known as sizes."""
        if value in self._symbolic:
            elements = list(self._symbolic[value].flat)
            if not value.dtype.is_float:
                return elements
            return [x.numerator for x in elements] if all(x.denominator == 1 for x in elements) else None
        array = self.known_array(value)
        if array is None or (
            value.dtype.is_float and not np.all(np.isfinite(array) & (array == np.floor(array)))
        ):
            return None
        return [int(number) for number in array.flat]

    def _evaluate(self, wanted: Value) -> Array:
        stack = [wanted]
        while (array := self._constants[wanted]) is None:
            node = self.producers[stack[-1]]
            arrays = [self._constants[value] for value in node.inputs]
            ready = [array for array in arrays if array is not None]
            if self._constants[stack[-1]] is not None:
                stack.pop()
            elif len(ready) < len(arrays):
                stack += [value for value in node.inputs if self._constants[value] is None]
            else:
                results = map(np.asarray, node.op.evaluate(ready, {}))
                self._constants.update(zip(node.outputs, results, strict=True))
        return array

    # Sizes that come from data.

    def symbol(self, low: int = 0, high: Size | None = None) -> Symbol:
        """A new symbol, for an op to define or bind."""
        return Symbol(next(self._symbol_names), low, high)

    def measure(
        self, value: Value, low: int = 0, high: Size | None = None, need: str = "needs a size"
    ) -> Size:
        """The one element of an integer tensor. Outside `low..high` it fails the run.

        Without `high`, a size that comes from data may be up to `LARGEST_BOUND`.
        """
        return self.measure_all(self.reshape(value, ()), low, high, need)[0]

    def measure_all(
        self, value: Value, low: int = 0, high: Size | None = None, need: str = "needs sizes"
    ) -> list[Size]:
        """Likewise each element of a tensor of fixed shape. Those that are known stay known."""
        found = []
        for element in tracing.elements(self, self.cast(value, DType.I64)):
            size = (
                self._measure(element, low, high, need) if isinstance(element, tracing.Unknown) else element
            )
            self.assume_at_most(low, size, need)
            if high is not None:
                self.assume_at_most(size, high, need)
            found.append(size)
        return found

    def partly_known(self, value: Value) -> list[Size | None]:
        """The elements of an integer tensor of fixed shape, with None for each that comes from data."""
        return [None if isinstance(x, tracing.Unknown) else x for x in tracing.elements(self, value)]

    def element(self, value: Value, position: int) -> Value:
        """One element as a scalar, by its row-major position."""
        if value.count != 1:
            value = self.take(self.reshape(value, [value.count]), 0, position, 1)
        return self.reshape(value, ())

    def _measure(self, element: tracing.Unknown, low: int, high: Size | None, need: str) -> Size:
        earlier = self._measured.get(element)
        if earlier is not None and sizes.at_most(low, earlier):
            return earlier
        high = LARGEST_BOUND if high is None else high
        least = tracing.lower_bound(self, element.value)
        if low < least and sizes.at_most(int(least), high):
            low = int(least)
        symbol = self.symbol(low, high)
        scalar = self.cast(self.element(element.value, element.position), DType.I64)
        self.add(ops.Measure(symbol, f"{self.subject} {need}"), scalar)
        self._measured.setdefault(element, symbol)
        return low if low == high else symbol

    def undecided(self, complaint: str, *values: Value) -> PlanishError:
        """The error for values that must be known when compiling, and are not."""
        if names := tracing.deciding_inputs(self, *values):
            listed = ", ".join(map(repr, names))
            return NeedsValues(names, complaint, f"it follows from {listed}; make that an initializer")
        return PlanishError(
            complaint,
            "make it an initializer or, if it comes from a symbolic size, pin that with shapes= or dims=",
        )

    # Assumptions. Each `need` continues a sentence about the node, such as "needs its window to fit".

    def assume_equal(self, left: Size, right: Size, need: str) -> Size:
        """Returns the simpler of the two."""
        if left != right and not (sizes.at_most(left, right) and sizes.at_most(right, left)):
            self._assume(left, right, True, need)
        return min(left, right, key=_complexity)

    def assume_at_most(self, left: Size, right: Size, need: str) -> None:
        if not sizes.at_most(left, right):
            self._assume(left, right, False, need)

    def _assume(self, left: Size, right: Size, equal: bool, need: str) -> None:
        if never_holds(left, right, equal):
            raise InvalidIR(f"it {need}, but {left} is {'not' if equal else 'more than'} {right}")
        if (left - right, equal) not in self._assumed:
            self._assumed |= {(left - right, equal), (right - left if equal else left - right, equal)}
            self.assumptions.append(Assumption(left, right, equal, f"{self.subject} {need}"))
            self._dimensions.learn(self.assumptions[-1])

    def conform(self, value: Value, shape: Sequence[Size], need: str) -> Value:
        """The same elements, under a shape that is assumed to be theirs."""
        if value.rank != len(shape):
            raise InvalidIR(f"it {need}, but the shape {value.shape} is not {tuple(shape)}")
        for extent, wanted in zip(value.shape, shape, strict=True):
            self.assume_equal(extent, wanted, need)
        return self.slice(value, (0,) * value.rank, (1,) * value.rank, shape)

    # Broadcasting.

    def common_shape(self, *shapes: Shape) -> Shape:
        """NumPy's rule. A symbolic extent is assumed to equal the others, and stretches only if it cannot."""
        rank = max(map(len, shapes))
        result: list[Size] = []
        for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
            distinct = sorted(dict.fromkeys(n for n in extents if n != 1), key=_complexity)
            rigid = [n for n in distinct if differ(n, 1)]
            chosen = distinct[0] if distinct else 1
            if rigid and differ(chosen, rigid[0]):
                chosen = rigid[0]
            for extent in distinct:
                if extent != chosen:
                    need = f"needs the shapes {' and '.join(map(str, dict.fromkeys(shapes)))} to broadcast"
                    stretches = differ(extent, chosen) and extent not in rigid
                    self.assume_equal(extent, 1 if stretches else chosen, need)
            result.append(chosen)
        return tuple(result)

    def aligned(self, value: Value, shape: Shape) -> Value:
        """The value, with each extent either 1 or the very size that the shape has there."""
        need = f"needs the shape {value.shape} to broadcast to {shape}"
        if value.rank > len(shape):
            raise InvalidIR(f"it {need}")
        pairs = zip(value.shape, shape[len(shape) - value.rank :], strict=True)
        wanted = [1 if n == 1 or (n != to and differ(n, to) and not differ(n, 1)) else to for n, to in pairs]
        return self.conform(value, wanted, need)

    def broadcast(self, value: Value, shape: Sequence[Size]) -> Value:
        value = self.aligned(value, tuple(shape))
        return value if value.shape == tuple(shape) else self.add(ops.Broadcast(tuple(shape)), value)

    def apply(self, function: Fn, *arguments: Value | float) -> Value:
        shapes = {x.shape: None for x in arguments if isinstance(x, Value) and x.rank}
        if len(shapes) > 1:
            shape = self.common_shape(*shapes)
            arguments = tuple(self.aligned(x, shape) if isinstance(x, Value) else x for x in arguments)
        return super().apply(function, *arguments)

    # Pieces that many decompositions share.

    def full(self, shape: Sequence[Size], number: float, dtype: DType) -> Value:
        return self.broadcast(self.constant(number, dtype), shape)

    def positions(self, length: Size, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, ... along one axis of a tensor whose other extents are 1."""
        return self.along(self.add(ops.Iota(length)), axis, rank)

    def along(self, vector: Value, axis: int, rank: int) -> Value:
        return self.reshape(vector, (1,) * axis + vector.shape + (1,) * (rank - axis - 1))

    def widen(self, value: Value) -> Value:
        """16-bit floats become float32, which is what sums and chains of functions are computed in."""
        return self.cast(value, DType.F32) if value.dtype.is_half else value

    def slice(
        self, value: Value, starts: Sequence[Size], steps: Sequence[int], shape: Sequence[Size]
    ) -> Value:
        if tuple(shape) == value.shape and all(at == 0 for at in starts) and all(s == 1 for s in steps):
            return value
        return self.add(ops.Slice(tuple(starts), tuple(steps), tuple(shape)), value)

    def take(self, value: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        """A slice of one axis, which the caller knows to lie inside it."""
        starts, steps = replaced((0,) * value.rank, axis, start), [1] * value.rank
        steps[axis] = step
        return self.slice(value, starts, steps, replaced(value.shape, axis, count))

    def flip(self, value: Value, axis: int) -> Value:
        return self.take(value, axis, value.shape[axis] - 1, value.shape[axis], -1)

    def pad(self, value: Value, before: Sequence[Size], after: Sequence[Size], filling: float = 0) -> Value:
        if all(amount == 0 for amount in (*before, *after)):
            return value
        return self.add(ops.Pad(tuple(before), tuple(after)), value, self.constant(filling, value.dtype))

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        shape, need = list(values[0].shape), f"needs its inputs to agree on all axes but axis {axis}"
        for value in values:
            if value.rank != len(shape):
                raise InvalidIR(f"it cannot join the shapes {values[0].shape} and {value.shape}")
            for number, extent in enumerate(value.shape):
                shape[number] = extent if number == axis else self.assume_equal(shape[number], extent, need)
        parts = [self.conform(x, replaced(shape, axis, x.shape[axis]), need) for x in values]
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        return parts[0] if len(parts) == 1 else self.add(ops.Concat(axis), *parts)

    def matmul(self, left: Value, right: Value) -> Value:
        """Both have at least two axes."""
        need = f"multiplies matrices of shapes {left.shape} and {right.shape}"
        depth = self.assume_equal(left.shape[-1], right.shape[-2], need)
        batch = self.common_shape(left.shape[:-2], right.shape[:-2])
        left = self.conform(left, (*left.shape[:-1], depth), need)
        right = self.conform(right, replaced(right.shape, right.rank - 2, depth), need)
        return self.add(ops.MatMul(), *(self.aligned(x, batch + x.shape[-2:]) for x in (left, right)))

    # The finished graph.

    def label(self, value: Value, name: str) -> None:
        """Name a value after the source's tensor. The name must be reserved; the first one given stays."""
        self._labels.setdefault(value, name)

    def finish(self, outputs: Mapping[str, Value], constant_inputs: Sequence[str] = ()) -> Graph:
        """The graph, with its labels as names, and without the nodes that only served to work out sizes."""
        graph = super().finish(outputs, constant_inputs)
        renamed = {value: Value(name, value.dtype, value.shape) for value, name in self._labels.items()}
        needed, nodes = set(outputs.values()), []
        for node in reversed(graph.nodes):
            if node.op.defines or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                reads, writes = (
                    tuple(renamed.get(x, x) for x in part) for part in (node.inputs, node.outputs)
                )
                nodes.append(Node(node.op, reads, writes, node.origins))
        results = tuple((name, renamed.get(value, value)) for name, value in graph.outputs)
        return dataclasses.replace(graph, nodes=tuple(reversed(nodes)), outputs=results)


def replaced(shape: Sequence[Size], axis: int, extent: Size) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _complexity(size: Size) -> int:
    return size.weight if isinstance(size, Symbolic) else 0


def _is_static(op: Op, outputs: Sequence[Value]) -> bool:
    """Whether the op can be evaluated without the symbols' values."""
    if op.defines or op.bodies:
        return False
    involved = [extent for value in outputs for extent in value.shape]
    match op:
        case ops.Slice():
            involved += op.starts
        case ops.Pad():
            involved += op.before
        case ops.Sizes():
            involved += op.values
        case ops.Conv() | ops.Pool():
            involved += op.window.before
    return all(isinstance(size, int) for size in involved)
