"""A graph's meaning in NumPy. It is a reference for checks; no compiled model runs through it."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from planish.ir.dtype import Array
from planish.ir.graph import Graph
from planish.ir.size import Symbol


def evaluate_values(graph: Graph, inputs: Mapping[str, Array], wanted: Collection[str]) -> dict[str, Array]:
    """The wanted values, by name. The inputs must have the graph's types and meet its assumptions."""
    symbols = {
        extent.name: given
        for value in graph.inputs
        for extent, given in zip(value.shape, inputs[value.name].shape, strict=True)
        if isinstance(extent, Symbol)
    }
    last_use = {value.name: number for number, node in enumerate(graph.nodes) for value in node.inputs}
    arrays = dict(inputs)
    for number, node in enumerate(graph.nodes):
        results = node.op.evaluate([arrays[value.name] for value in node.inputs], symbols)
        arrays.update((value.name, np.asarray(x)) for value, x in zip(node.outputs, results, strict=True))
        for value in node.inputs:
            if last_use[value.name] == number and value.name not in wanted:
                arrays.pop(value.name, None)
    return {name: arrays[name] for name in wanted}


def evaluate_graph(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's outputs, by their public names."""
    values = evaluate_values(graph, inputs, {value.name for _, value in graph.outputs})
    return {name: values[value.name] for name, value in graph.outputs}
