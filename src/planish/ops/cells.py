"""The cells of the usual recurrent layers, and the activations that they may be built with."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from planish.ir import expression as ex
from planish.ir.dtype import DType
from planish.ir.expression import Expr, Fn, Slot
from planish.ir.kernel import Cell, Product

Activation: TypeAlias = Callable[[Expr], Expr]


def apply(function: Fn, *arguments: Expr | float) -> Expr:
    """Plain numbers take the type of the last expression among the arguments."""
    dtype = [x for x in arguments if isinstance(x, Expr)][-1].dtype
    return ex.apply(function, *(x if isinstance(x, Expr) else ex.literal(x, dtype) for x in arguments))


def sigmoid(x: Expr) -> Expr:
    return apply(Fn.SIGMOID, x)


def tanh(x: Expr) -> Expr:
    return apply(Fn.TANH, x)


def _add(left: Expr, right: Expr) -> Expr:
    return apply(Fn.ADD, left, right)


def _times(left: Expr, right: Expr) -> Expr:
    return apply(Fn.MUL, left, right)


def _slots(dtype: DType, role: str, *gates: str) -> tuple[Slot, ...]:
    return tuple(Slot(f"{gate}_{role}", dtype) for gate in gates)


def simple(dtype: DType, squash: Activation = tanh) -> Cell:
    """Takes the projected input."""
    hidden, given, product = (Slot(name, dtype) for name in ("hidden", "input", "product"))
    return Cell((hidden,), (Product(hidden, (product,)),), ((given,),), (squash(_add(given, product)),))


def gru(dtype: DType, gate: Activation = sigmoid, squash: Activation = tanh, *, reset_last: bool) -> Cell:
    """Takes the projected input, for the update gate, the reset gate and the candidate.

    With `reset_last` the reset gate scales the candidate's product, and a bias that is given next.
    Otherwise it scales the state, which then needs a product of its own.
    """
    hidden, bias, names = Slot("hidden", dtype), Slot("bias", dtype), ("keep", "reset", "candidate")
    given, sums = _slots(dtype, "input", *names), _slots(dtype, "product", *names)
    keep, reset = gate(_add(given[0], sums[0])), gate(_add(given[1], sums[1]))
    candidate = squash(_add(given[2], _times(reset, _add(sums[2], bias)) if reset_last else sums[2]))
    update = _add(_times(apply(Fn.SUB, 1, keep), candidate), _times(keep, hidden))
    if reset_last:
        return Cell((hidden,), (Product(hidden, sums),), (given, (bias,)), (update,))
    products = Product(hidden, sums[:2]), Product(_times(reset, hidden), sums[2:])
    return Cell((hidden,), products, (given,), (update,))


def lstm(
    dtype: DType,
    gate: Activation = sigmoid,
    squash: Activation = tanh,
    finish: Activation = tanh,
    *,
    peepholes: bool = False,
    coupled: bool = False,
) -> Cell:
    """Takes the projected input, for the input, output and forget gates and the candidate; then peepholes.

    The states are the hidden one and the memory. A `coupled` cell forgets as much as it admits.
    """
    hidden, memory, names = (
        Slot("hidden", dtype),
        Slot("memory", dtype),
        ("admit", "emit", "keep", "candidate"),
    )
    given, sums = _slots(dtype, "input", *names), _slots(dtype, "product", *names)
    holes = _slots(dtype, "peephole", *names[:3])

    def opening(number: int, seen: Expr) -> Expr:
        total = _add(given[number], sums[number])
        return gate(_add(total, _times(holes[number], seen)) if peepholes else total)

    admit = opening(0, memory)
    keep = apply(Fn.SUB, 1, admit) if coupled else opening(2, memory)
    kept = _add(_times(keep, memory), _times(admit, squash(_add(given[3], sums[3]))))
    updates = _times(opening(1, kept), finish(kept)), kept
    return Cell(
        (hidden, memory), (Product(hidden, sums),), (given, holes) if peepholes else (given,), updates
    )


def pausing(cell: Cell) -> Cell:
    """The cell with one more input, a boolean: where that is false, the states stay as they are."""
    running = Slot("running", DType.BOOL)
    updates = (
        ex.apply(Fn.SELECT, running, new, old) for new, old in zip(cell.updates, cell.states, strict=True)
    )
    return Cell(cell.states, cell.products, (*cell.inputs, (running,)), tuple(updates))
