"""One step of an optimiser. The inputs are a rate, a step's number, and then one list after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import defs

from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Optimisers")

_DOMAIN = "ai.onnx.preview.training"

# From the rate and the step's number (float64), a gradient and its states, to a change and the new states.
Rule = Callable[[ModelBuilder, Call, Value, Value, Value, Sequence[Value]], Sequence[Value]]


def _optimiser(name: str, states: int) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        @family.converts(f"{_DOMAIN}.{name}", schema=defs.get_schema(name, 1, _DOMAIN))
        def convert(g: ModelBuilder, node: Call) -> list[Value]:
            rate, step = (g.cast(node.scalar(number), DType.F64) for number in (0, 1))
            count, extra = divmod(len(node.inputs) - 2, 2 + states)
            require(not extra, f"it needs {2 + states} inputs for each tensor that it updates")
            updated = []
            for first in range(count):
                x, gradient, *old = node.inputs[2 + first :: count]
                gradient = _mixed(g, x, node.number("norm_coefficient"), gradient, 1)
                change, *new = rule(g, node, rate, step, gradient, old)
                kept = 1 - node.number("norm_coefficient_post", 0)
                updated.append([g.apply(Fn.MUL, g.apply(Fn.SUB, x, change), kept), *new])
            return [value for kind in zip(*updated, strict=True) for value in kind]

        return rule

    return register


def _mixed(g: ModelBuilder, x: Value, a: float, y: Value, b: Value | float) -> Value:
    return g.apply(Fn.ADD, g.apply(Fn.MUL, x, a), g.apply(Fn.MUL, y, b))


def _adapted(g: ModelBuilder, node: Call, rate: Value, direction: Value, squares: Value) -> Value:
    spread = g.apply(Fn.ADD, g.apply(Fn.SQRT, squares), node.number("epsilon"))
    return g.apply(Fn.MUL, g.cast(rate, direction.dtype), g.apply(Fn.DIV, direction, spread))


@_optimiser("Adagrad", 1)
def _adagrad(
    g: ModelBuilder, node: Call, rate: Value, step: Value, gradient: Value, old: Sequence[Value]
) -> list[Value]:
    rate = g.apply(Fn.DIV, rate, g.apply(Fn.ADD, g.apply(Fn.MUL, step, node.number("decay_factor")), 1))
    squares = _mixed(g, old[0], 1, gradient, gradient)
    return [_adapted(g, node, rate, gradient, squares), squares]


@_optimiser("Adam", 2)
def _adam(
    g: ModelBuilder, node: Call, rate: Value, step: Value, gradient: Value, old: Sequence[Value]
) -> list[Value]:
    alpha, beta = node.number("alpha"), node.number("beta")
    velocity = _mixed(g, old[0], alpha, gradient, 1 - alpha)
    squares = _mixed(g, old[1], beta, g.apply(Fn.MUL, gradient, gradient), 1 - beta)
    first, second = (g.apply(Fn.SUB, 1, g.apply(Fn.POW, decay, step)) for decay in (alpha, beta))
    corrected = g.apply(Fn.DIV, g.apply(Fn.MUL, rate, g.apply(Fn.SQRT, second)), first)
    rate = g.apply(Fn.SELECT, g.apply(Fn.LESS, 0, step), corrected, rate)
    return [_adapted(g, node, rate, velocity, squares), velocity, squares]


@_optimiser("Momentum", 1)
def _momentum(
    g: ModelBuilder, node: Call, rate: Value, step: Value, gradient: Value, old: Sequence[Value]
) -> list[Value]:
    alpha, beta = node.number("alpha"), g.constant(node.number("beta"), gradient.dtype)
    velocity = _mixed(g, old[0], alpha, gradient, g.apply(Fn.SELECT, g.apply(Fn.LESS, 0, step), beta, 1))
    ahead = node.choice("mode", "standard", "nesterov") == "nesterov"
    direction = _mixed(g, velocity, alpha, gradient, 1) if ahead else velocity
    return [g.apply(Fn.MUL, g.cast(rate, direction.dtype), direction), velocity]
