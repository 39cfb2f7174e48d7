"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.dtype import Array
from planish.ir.expression import Fn, Slot
from planish.ir.graph import Op
from planish.ir.kernel import Operand, Recurrence, Stage, Store, axes_for, operand
from planish.ir.tensor import TensorType, Value
from planish.ops.base import accumulating_dtype, require


@dataclass(frozen=True)
class Lstm(Op):
    """The sequential part of an LSTM; projecting its input is an ordinary matrix product before it.

    The inputs are the projected input with its bias (time, batch, 4 * units), the recurrent weights
    (units, 4 * units), and the first hidden and cell states (batch, units). The gates' order is input,
    output, forget, cell. The results are each step's hidden and cell states, both (time, batch, units).
    """

    reverse: bool = False

    def infer(self, *inputs: Value) -> tuple[TensorType, ...]:
        projected, weights, hidden, cell = inputs
        fits = projected.rank == 3 and hidden.rank == 2 and hidden.shape == cell.shape
        fits = fits and projected.shape[1:] == (hidden.shape[0], 4 * hidden.shape[1])
        fits = fits and weights.shape == (hidden.shape[1], 4 * hidden.shape[1])
        require(fits, f"the shapes {', '.join(str(value.shape) for value in inputs)} do not make an LSTM")
        states = TensorType(accumulating_dtype(inputs, floats_only=True), (projected.shape[0], *hidden.shape))
        return states, states

    def evaluate(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> tuple[Array, ...]:
        projected, weights, hidden, cell = inputs
        hiddens, cells = (np.empty((len(projected), *hidden.shape), hidden.dtype) for _ in range(2))
        with np.errstate(all="ignore"):
            for time in range(len(projected))[:: -1 if self.reverse else 1]:
                *gates, candidate = np.split(projected[time] + hidden @ weights, 4, axis=1)
                admit, emit, keep = (1 / (1 + np.exp(-gate)) for gate in gates)
                cells[time] = cell = keep * cell + admit * np.tanh(candidate)
                hiddens[time] = hidden = emit * np.tanh(cell)
        return hiddens, cells

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        projected, weights, hidden, cell = inputs
        dtype, units = hidden.dtype, hidden.shape[1]
        time, batch, unit = axes = axes_for(outputs[0].shape)
        gate, depth = sizes.axis("g", 4), sizes.axis("k", units)

        def by_gate(tensor: Value, index: tuple[sizes.Size, ...]) -> Operand:
            *leading, which, within = own = axes_for((*tensor.shape[:-1], 4, units), "p")
            return Operand(own, ex.load(tensor, (*leading, which * units + within)), (*index, gate, unit))

        gates = tuple(Slot(name, dtype) for name in ("admit", "emit", "keep", "candidate"))
        states = Slot("hidden", dtype), Slot("cell", dtype)
        admit, emit, keep = (ex.apply(Fn.SIGMOID, slot) for slot in gates[:3])
        fresh = ex.apply(Fn.MUL, admit, ex.apply(Fn.TANH, gates[3]))
        next_cell = ex.apply(Fn.ADD, ex.apply(Fn.MUL, keep, states[1]), fresh)
        updates = ex.apply(Fn.MUL, emit, ex.apply(Fn.TANH, next_cell)), next_cell
        operands = (
            by_gate(projected, (time, batch)),
            by_gate(weights, (depth,)),
            operand(hidden, (batch, unit)),
            operand(cell, (batch, unit)),
        )
        stores = tuple(Store(output, axes, state) for output, state in zip(outputs, states, strict=True))
        return (Stage(Recurrence(gate, depth, gates, states, updates, self.reverse), axes, operands, stores),)
