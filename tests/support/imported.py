"""Runs an imported graph through its NumPy meaning, as strictly as a compiled module would."""

import numpy as np
from support.onnx_models import assert_close, onnxruntime_outputs, single_node

from planish.frontends import import_model
from planish.ir import size as sizes
from planish.ir.graph import verify_graph
from planish.ops.interpreter import evaluate_values


def symbol_values(graph, feeds):
    """Each symbol's value; None if the feeds break the inputs' shapes, a range or an assumption."""
    values = {}
    for value in graph.inputs:
        for extent, given in zip(value.shape, np.shape(feeds[value.name]), strict=True):
            low, high = sizes.interval(extent)
            if not low <= given <= high or values.setdefault(str(extent), given) != given:
                return None
    for assumption in graph.assumptions:
        left, right = (sizes.evaluate(side, values) for side in (assumption.left, assumption.right))
        if left > right or (assumption.equal and left != right):
            return None
    return values


def run_graph(graph, feeds):
    """The outputs. Kernels trust every declared shape, so each value's is compared with its real one."""
    verify_graph(graph)
    symbols = symbol_values(graph, feeds)
    assert symbols is not None, "the graph refuses these sizes"
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    arrays = evaluate_values(graph, {k: np.asarray(x) for k, x in feeds.items()}, {x.name for x in values})
    for value in values:
        assert arrays[value.name].shape == tuple(sizes.evaluate(n, symbols) for n in value.shape)
        assert arrays[value.name].dtype == value.dtype.numpy
    return {name: arrays[value.name] for name, value in graph.outputs}


def matches_onnxruntime(model, *feeds, tolerance=1e-5, **options):
    """Import once, and compare for each set of feeds. Returns the graph."""
    graph = import_model(model, **options)
    for feed in feeds:
        got = run_graph(graph, feed)
        for name, want in onnxruntime_outputs(model, feed).items():
            assert_close(got[name], want, tolerance)
    return graph


def check_node(op_type, x, *constants, tolerance=1e-5, **attributes):
    return matches_onnxruntime(
        single_node(op_type, x, *constants, **attributes), {"x": x}, tolerance=tolerance
    )


def run_node(op_type, x, *constants, **attributes):
    return run_graph(import_model(single_node(op_type, x, *constants, **attributes)), {"x": x})["y"]


def ops_of(graph, kind):
    return [node.op for node in graph.nodes if isinstance(node.op, kind)]
