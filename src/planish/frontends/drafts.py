"""Nodes on their way to becoming a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from planish.ir.graph import Node
from planish.ir.tensor import Assumption, Value


@dataclass
class Draft:
    """A body whose nodes still read the tensors around it directly."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """Those that the outputs need, or that give a symbol its value."""
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if node.op.defines or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def renamed_nodes(nodes: Iterable[Node], renamed: Mapping[Value, Value]) -> tuple[Node, ...]:
    def each(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(renamed.get(value, value) for value in values)

    return tuple(Node(node.op, each(node.inputs), each(node.outputs), node.origins) for node in nodes)
