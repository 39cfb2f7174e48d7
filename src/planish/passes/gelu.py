"""GELU, from its parts. Both sides of the erf or tanh are multiplied out, so any spelling will do."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection

from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.passes.matching import applies, close
from planish.passes.rewriting import Rewriter, rewrite

Polynomial = dict[tuple[str, ...], float]  # For each sorted product of values' names, its coefficient.

_ARITHMETIC = (Fn.ADD, Fn.SUB, Fn.MUL, Fn.DIV)
_DEPTH = 5  # No spelling nests deeper on either side of the gate.
_SLOPE = math.sqrt(2 / math.pi)
# For each gate: the function that it makes, and its argument's coefficient for each power of x.
_FORMS = {
    Fn.ERF: (Fn.GELU, {1: math.sqrt(0.5)}),
    Fn.TANH: (Fn.GELU_TANH, {1: _SLOPE, 3: _SLOPE * 0.044715}),
}


def recognise_gelu(graph: Graph) -> Graph:
    """Find GELU and its tanh approximation.

    e = erf(div(x, 1.4142135))
    y = mul(mul(x, add(e, 1.0)), 0.5)     ->     y = gelu(x)
    """
    # For a value a few steps of arithmetic after a gate: that gate, and the number of steps.
    gates: dict[str, tuple[Node, int]] = {}

    def rule(sweep: Rewriter, node: Node) -> Value | None:
        if applies(node, *_FORMS):
            gates[node.outputs[0].name] = node, 0
        elif applies(node, *_ARITHMETIC):
            near = [gates[x.name] for x in node.inputs if x.name in gates and sweep.single_use(x)]
            for gate, _ in near:
                if result := _gelu(sweep, node, gate):
                    return result
            if near and (nearest := min(near, key=lambda item: item[1]))[1] < _DEPTH:
                gates[node.outputs[0].name] = nearest[0], nearest[1] + 1
        return None

    return rewrite(graph, rule) if any(applies(node, *_FORMS) for node in graph.nodes) else graph


def _gelu(graph: Rewriter, node: Node, gate: Node) -> Value | None:
    function, powers = next(form for kind, form in _FORMS.items() if applies(gate, kind))
    switch = gate.outputs[0].name
    for x in _shared_sources(graph, gate.inputs[0]):
        inside = {(x.name,) * power: coefficient for power, coefficient in powers.items()}
        outside = {(x.name,): 0.5, tuple(sorted((x.name, switch))): 0.5}
        if (
            x.type == node.outputs[0].type
            and _agree(_expand_node(graph, node, {x.name, switch}, _DEPTH), outside)
            and _agree(_expand(graph, gate.inputs[0], {x.name}, _DEPTH + 1), inside)
        ):
            return graph.apply(function, x)
    return None


def _shared_sources(graph: Rewriter, value: Value) -> list[Value]:
    """The candidates for x, which is read on both sides of the gate: nearest first."""
    found: list[Value] = []
    level = [value]
    for _ in range(_DEPTH):
        nodes = [node for x in level if (node := graph.producer(x)) and applies(node, *_ARITHMETIC)]
        level = list(dict.fromkeys(x for node in nodes for x in node.inputs if graph.uniform(x) is None))
        found += [x for x in level if not graph.single_use(x)]
    return list(dict.fromkeys(found))


def _expand(graph: Rewriter, value: Value, variables: Collection[str], depth: int) -> Polynomial | None:
    if value.name in variables:
        return {(value.name,): 1}
    if (number := graph.uniform(value)) is not None:
        return {(): number}
    node = graph.producer(value)
    return _expand_node(graph, node, variables, depth) if node else None


def _expand_node(graph: Rewriter, node: Node, variables: Collection[str], depth: int) -> Polynomial | None:
    if depth == 0 or not applies(node, *_ARITHMETIC):
        return None
    left = _expand(graph, node.inputs[0], variables, depth - 1)
    right = left and _expand(graph, node.inputs[1], variables, depth - 1)
    if not left or not right:
        return None
    if applies(node, Fn.DIV):
        return (
            {term: a / right[()] for term, a in left.items()} if len(right) == 1 and right.get(()) else None
        )
    result: Polynomial = defaultdict(float)
    if applies(node, Fn.MUL):
        for first, a in left.items():
            for second, b in right.items():
                result[tuple(sorted(first + second))] += a * b
    else:
        result.update(left)
        for term, b in right.items():
            result[term] += b if applies(node, Fn.ADD) else -b
    return dict(result) if max(map(len, result)) <= 3 else None


def _agree(found: Polynomial | None, wanted: Polynomial) -> bool:
    return (
        found is not None and found.keys() == wanted.keys() and all(close(found[x], wanted[x]) for x in found)
    )
