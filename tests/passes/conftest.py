"""What every test of a pass needs: a graph to build, and a check that the passes keep its meaning."""

import numpy as np
import pytest

from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.graph import verify_graph
from planish.ops import Constant, GraphBuilder, Reduce
from planish.ops.interpreter import evaluate_values
from planish.passes import PASSES


class Model(GraphBuilder):
    """Each node's origin is its own name, and each input comes with seeded data."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(7)
        self.feeds = {}
        self.sizes = {"batch": 3, "seq": 5}

    def add_all(self, op, *inputs):
        self.origins = (f"node{len(self.nodes)}",)
        return super().add_all(op, *inputs)

    def tensor(self, *shape, dtype=DType.F32, data=None):
        value = self.input(f"x{len(self.inputs)}", dtype, shape)
        if data is None:
            data = self.rng.normal(size=[sizes.evaluate(extent, self.sizes) for extent in shape])
            data = data > -0.5 if dtype is DType.BOOL else data * (9 if dtype.is_integer else 1)
        self.feeds[value.name] = np.asarray(data).astype(dtype.numpy)
        return value

    def weights(self, *shape):
        return self.constant(self.rng.normal(size=shape), DType.F32)

    def mean(self, x, *axes):
        return self.apply(Fn.DIV, self.add(Reduce(Fn.ADD, axes), x), sizes.product(x.shape[a] for a in axes))

    def optimise(self, *outputs):
        """Run the passes, checking that each value that keeps its name keeps its contents."""
        graph = self.finish({f"y{number}": value for number, value in enumerate(outputs)})
        seen, results = {}, None
        for step in (lambda graph: graph, *PASSES):
            graph = step(graph)
            verify_graph(graph)
            names = {value.name for node in graph.nodes for value in node.outputs} | set(self.feeds)
            values = evaluate_values(graph, self.feeds, names)
            for name, array in values.items():
                assert_same(array, seen.setdefault(name, array))
            results = results or {name: values[value.name] for name, value in graph.outputs}
            for name, value in graph.outputs:
                assert_same(values[value.name], results[name])
        self.graph = graph
        self.steps = [node for node in graph.nodes if not isinstance(node.op, Constant)]
        return [node.op.name for node in self.steps]

    def node(self, name):
        """The optimised graph's only node of a kind."""
        (found,) = (node for node in self.graph.nodes if node.op.name == name)
        return found


def assert_same(got, wanted):
    tolerance = 2e-5 if wanted.dtype.kind == "f" else 0
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)


@pytest.fixture
def m():
    return Model()
