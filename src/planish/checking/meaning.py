"""The NumPy meaning of one part of a graph, on given inputs, and how far rounding may move it.

Judging a part on the inputs that it really got is what tells a fault from accumulated rounding: whatever went
before, a right part then differs from its meaning only by its own rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from planish.checking.comparison import (
    Comparison,
    Tolerance,
    compare,
    default_share,
    differences,
    finite,
    scale,
)
from planish.errors import PlanishError
from planish.ir.dtype import Array, DType
from planish.ir.expression import Fn
from planish.ir.graph import Graph, Node
from planish.ir.tensor import Value
from planish.ops import (
    Attention,
    Conv,
    CumSum,
    Elementwise,
    MatMul,
    Normalize,
    Pool,
    Recurrent,
    Reduce,
    Softmax,
)

_STEPS = {DType.F64: 2.0**-52, DType.F32: 2.0**-23, DType.F16: 2.0**-10, DType.BF16: 2.0**-7}
_SUMS = (Attention, Conv, CumSum, MatMul, Normalize, Pool, Recurrent, Reduce, Softmax)
_EXACT = (Fn.SELECT, Fn.MAX, Fn.MIN, Fn.NEG, Fn.ABS, Fn.FLOOR, Fn.CEIL, Fn.ROUND, Fn.SIGN)
_SHAKES = 8
_MARGIN = 8  # Over the spread that shaking shows.


class Meaning:
    def __init__(self, graph: Graph, sizes: Mapping[str, int], least_share: float = 0.0) -> None:
        """`least_share` widens the tolerances that the types give."""
        self.graph, self._sizes, self._least_share = graph, sizes, least_share
        self._places = {value: number for number, node in enumerate(graph.nodes) for value in node.outputs}

    def producer(self, value: Value) -> Node | None:
        return self.graph.nodes[self._places[value]] if value in self._places else None

    def part(self, value: Value, known: Container[Value]) -> list[Node]:
        """The nodes, in order, that compute a value from known ones."""
        found: set[int] = set()
        stack = [value]
        while stack:
            value = stack.pop()
            if value not in known and (place := self._places[value]) not in found:
                found.add(place)
                stack += self.graph.nodes[place].inputs
        return [self.graph.nodes[place] for place in sorted(found)]

    def judge(self, value: Value, got: Array, known: Mapping[Value, Array]) -> Comparison:
        """Compare with what the known values make of `value`, allowing for that part's own rounding."""
        nodes = self.part(value, known)
        expected = self._evaluate(nodes, value, known)
        involved = (
            dtype for node in nodes for dtype in (*(x.dtype for x in node.inputs), *computed_types(node))
        )
        share = max(default_share(involved), self._least_share)
        allowed = Tolerance().allowance(expected, share if value.dtype.is_float else 0.0)
        comparison = compare(value.name, got, expected, allowed)
        if comparison.ok:
            return comparison
        return compare(
            value.name, got, expected, allowed + _MARGIN * self._spread(nodes, value, known, expected)
        )

    def _spread(
        self, nodes: Sequence[Node], value: Value, known: Mapping[Value, Array], usual: Array
    ) -> Array:
        """How far each element moves when the part is rounded in other ways.

        That is far where terms cancel, or where a comparison, a floor or a cast meets a near tie.
        """
        random, spread = np.random.default_rng(0), np.zeros(usual.shape)

        def shake(node: Node, array: Array, is_result: bool) -> Array:
            is_sum = isinstance(node.op, _SUMS) or bool(node.op.bodies)
            rounds = is_sum or (
                is_result and isinstance(node.op, Elementwise) and node.op.function not in _EXACT
            )
            if not rounds or (step := _STEPS.get(DType.of(array.dtype))) is None:
                return array
            # A sum's error follows its terms, which may be much larger than the element itself.
            size = np.abs(finite(array)) + (scale(array) if is_sum and is_result else 0.0)
            with np.errstate(all="ignore"):
                return np.asarray(array + 2 * step * size * random.standard_normal(array.shape)).astype(
                    array.dtype
                )

        for _ in range(_SHAKES):
            try:
                shaken = self._evaluate(nodes, value, known, shake)
            except PlanishError:  # An index computed from floats was shaken out of its table.
                continue
            spread = np.maximum(spread, finite(differences(shaken, usual)))
        return spread

    def _evaluate(
        self,
        nodes: Sequence[Node],
        value: Value,
        known: Mapping[Value, Array],
        change: Callable[[Node, Array, bool], Array] = lambda node, array, is_result: array,
    ) -> Array:
        arrays: dict[Value, Array] = {}
        for node in nodes:
            inputs = [change(node, known[x] if x in known else arrays[x], False) for x in node.inputs]
            for output, result in zip(
                node.outputs, node.op.evaluate(inputs, self._known_sizes(node)), strict=True
            ):
                arrays[output] = change(node, np.asarray(result), True)
        return known[value] if value in known else arrays[value]

    def _known_sizes(self, node: Node) -> Mapping[str, int]:
        """Without those that the node's bodies are to measure afresh."""
        inner = {symbol.name for body in node.op.bodies for symbol in body.measured}
        return {name: n for name, n in self._sizes.items() if name not in inner} if inner else self._sizes


def computed_types(node: Node) -> set[DType]:
    """Those of a node's results, and of everything in its bodies."""
    inner = (computed_types(each) for body in node.op.bodies for each in body.nodes)
    return {value.dtype for value in node.outputs}.union(*inner)
