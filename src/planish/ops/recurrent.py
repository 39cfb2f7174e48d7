"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.dtype import Array
from planish.ir.expression import Expr
from planish.ir.graph import Op
from planish.ir.kernel import Cell, Operand, Recurrence, Stage, Store, axes_for, operand
from planish.ir.kernel_text import format_cell
from planish.ir.tensor import TensorType, Value
from planish.ops.base import accumulating_dtype, require
from planish.ops.elementwise import Elementwise


@dataclass(frozen=True)
class Recurrent(Op):
    """The sequential part of a recurrent layer; projecting its input is an ordinary matrix product before it.

    The inputs are each state's first value (batch, units), each product's weights (units, gates * units), and
    each of the cell's inputs (time, batch, gates * units). All but the first of those may broadcast.
    The results are each state after each step, (time, batch, units). `planish.ops.cells` has the usual cells.
    """

    cell: Cell
    reverse: bool = False

    @property
    def attributes(self) -> dict[str, object]:
        return {"cell": f"{{{'; '.join(format_cell(self.cell))}}}", "reverse": self.reverse}

    def infer(self, *inputs: Value) -> tuple[TensorType, ...]:
        states, weights, given = self.cell.divide(inputs)
        complaint = f"the types {', '.join(str(value.type) for value in inputs)} do not fit its cell"
        require(len(given) == len(self.cell.inputs) and (states[0].rank, given[0].rank) == (2, 3), complaint)
        steps, (batch, units) = given[0].shape[0], states[0].shape
        dtype = accumulating_dtype([*states, *weights], floats_only=True)
        wanted = [TensorType(slot.dtype, (batch, units)) for slot in self.cell.states]
        wanted += [TensorType(dtype, (units, len(part.gates) * units)) for part in self.cell.products]
        for number, (value, slots) in enumerate(zip(given, self.cell.inputs, strict=True)):
            pairs = zip((*value.shape, 0, 0, 0), (steps, batch, len(slots) * units), strict=False)
            wanted.append(
                TensorType(slots[0].dtype, tuple(1 if number and n == 1 else to for n, to in pairs))
            )
        require([value.type for value in inputs] == wanted, complaint)
        return (TensorType(dtype, (steps, batch, units)),) * len(states)

    def evaluate(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> tuple[Array, ...]:
        cell = self.cell
        states, weights, given = cell.divide(inputs)
        steps, (batch, units) = len(given[0]), states[0].shape
        results = tuple(np.empty((steps, batch, units), state.dtype) for state in states)
        for time in range(steps)[:: -1 if self.reverse else 1]:
            known: dict[Expr, Array] = dict(zip(cell.states, states, strict=True))
            for slots, array in zip(cell.inputs, given, strict=True):
                now = np.broadcast_to(array, (steps, batch, len(slots) * units))[time]
                known.update(zip(slots, np.split(now, len(slots), 1), strict=True))
            for product, matrix in zip(cell.products, weights, strict=True):
                with np.errstate(all="ignore"):
                    sums = _evaluate(product.source, known) @ matrix
                known.update(zip(product.gates, np.split(sums, len(product.gates), 1), strict=True))
            states = [_evaluate(update, known) for update in cell.updates]
            for result, state in zip(results, states, strict=True):
                result[time] = state
        return results

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        cell = self.cell
        states, weights, given = cell.divide(inputs)
        time, batch, unit = axes = axes_for(outputs[0].shape)
        gate, depth = sizes.axis("g", max(map(len, cell.groups))), sizes.axis("k", unit.extent)

        def by_gate(tensor: Value, gates: int, *index: sizes.Size) -> Operand:
            *leading, which, within = own = axes_for((*tensor.shape[:-1], gates, unit.extent), "p")
            return Operand(
                own, ex.load(tensor, (*leading, which * unit.extent + within)), (*index, gate, unit)
            )

        operands = (
            *(operand(state, (batch, unit)) for state in states),
            *(by_gate(x, len(part.gates), depth) for x, part in zip(weights, cell.products, strict=True)),
            *(by_gate(x, len(slots), time, batch) for x, slots in zip(given, cell.inputs, strict=True)),
        )
        stores = tuple(Store(output, axes, state) for output, state in zip(outputs, cell.states, strict=True))
        return (Stage(Recurrence(gate, depth, cell, self.reverse), axes, operands, stores),)


def _evaluate(root: Expr, known: dict[Expr, Array]) -> Array:
    """Adds to `known` what it computes."""
    for node in ex.walk(root):
        if isinstance(node, ex.Literal):
            known[node] = np.asarray(node.value, node.dtype.numpy)
        elif isinstance(node, ex.Apply) and node not in known:
            known[node] = Elementwise(node.function).compute([known[x] for x in node.arguments], {})
    return known[root]
