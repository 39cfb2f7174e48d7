"""Recurrent layers."""

from __future__ import annotations

from planish import ops
from planish.errors import PlanishError
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.ir.expression import Fn
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Recurrent layers")


def _require_plain(g: ModelBuilder, node: Call, directions: int, steps: Size) -> None:
    """Refuse what the core op cannot express."""
    usual = [b"sigmoid", b"tanh", b"tanh"] * directions
    activations = [name.lower() for name in node.attribute("activations", usual)]
    require(activations == usual, "only the activations Sigmoid, Tanh, Tanh are supported")
    require("clip" not in node.attributes, "the attribute 'clip' is not supported")
    require(not node.flag("input_forget"), "coupled input and forget gates are not supported")
    if (peepholes := node.optional(7)) is not None:
        array = g.known_array(peepholes)
        require(array is not None and not array.any(), "peepholes are not supported")
    if (lengths := node.optional(4)) is not None:
        while (source := g.producers.get(lengths)) and isinstance(source.op, ops.Broadcast | ops.Cast):
            lengths = source.inputs[0]
        known = g.known_sizes(lengths)
        if known is None:
            raise PlanishError(
                "sequences of different lengths are not supported", "export it without packing"
            )
        for length in known:
            g.assume_equal(length, steps, "supports only sequences that fill the time axis")


@family.converts("LSTM", note="Default activations; no peepholes, `clip`, `input_forget` or ragged lengths.")
def _lstm(g: ModelBuilder, node: Call) -> list[Value]:
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    order = (1, 0, 2) if node.flag("layout") else (0, 1, 2)
    x = g.transpose(g.widen(node.input(0, 3)), order)
    (steps, batch, _), count, units = x.shape, len(backwards), node.input(2, 3).shape[2]
    require(node.integer("hidden_size", 0) in (0, units), f"its hidden_size is not its weights' {units}")
    _require_plain(g, node, count, steps)
    g.assume_at_most(1, steps, "needs at least one time step")

    def part(number: int, at: int, *shape: Size) -> Value:
        """One direction's share of an input; zeros if the input is left out."""
        if node.optional(number) is None:
            return g.full(shape, 0, x.dtype)
        whole = g.widen(node.input(number, len(shape) + 1))
        whole = g.transpose(whole, order) if number in (5, 6) else whole
        need = f"needs its input {node.schema.inputs[number].name!r} to have the shape {(count, *shape)}"
        return g.reshape(g.take(g.conform(whole, (count, *shape), need), 0, at, 1), shape)

    sequences, hiddens, cells = [], [], []
    for at, reverse in enumerate(backwards):
        projected = g.matmul(x, g.transpose(part(1, at, 4 * units, node.input(1, 3).shape[2]), (1, 0)))
        if node.optional(3) is not None:
            both = part(3, at, 8 * units)
            bias = g.apply(Fn.ADD, g.take(both, 0, 0, 4 * units), g.take(both, 0, 4 * units, 4 * units))
            projected = g.apply(Fn.ADD, projected, bias)
        weights = g.transpose(part(2, at, 4 * units, units), (1, 0))
        first = part(5, at, batch, units), part(6, at, batch, units)
        hidden, cell = g.add_all(ops.Lstm(reverse), projected, weights, *first)
        sequences.append(g.reshape(hidden, (steps, 1, batch, units)))
        hiddens.append(g.take(hidden, 0, 0 if reverse else steps - 1, 1))
        cells.append(g.take(cell, 0, 0 if reverse else steps - 1, 1))
    y = g.transpose(g.concat(sequences, 1), (2, 0, 1, 3) if node.flag("layout") else (0, 1, 2, 3))
    results = y, g.transpose(g.concat(hiddens, 0), order), g.transpose(g.concat(cells, 0), order)
    return [g.cast(result, node.input(0).dtype) for result in results]
