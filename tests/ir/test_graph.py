"""The Graph form's printer and verifier."""

import dataclasses

import pytest

from planish.errors import InvalidIR
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.graph import Node, format_graph, verify_graph
from planish.ir.size import Symbol
from planish.ir.tensor import Assumption, Value
from planish.ops import GraphBuilder, Iota

N = Symbol("n", 1, None)


def example(reserved=()):
    builder = GraphBuilder(reserved)
    x = builder.input("x", DType.F32, (N, 3))
    builder.assumptions.append(Assumption(N, 8, False, "a table has 8 rows"))
    doubled = builder.apply(Fn.MUL, x, 2)
    builder.origins = ("turn",)
    return builder.finish({"y": builder.transpose(doubled, (1, 0))})


def test_a_graph_prints_one_line_for_each_node():
    assert format_graph(example()).splitlines() == [
        "%0: float32[n, 3] = input 'x'",
        "assume n <= 8",
        "%1: float32[] = constant(value=2.0)",
        "%2: float32[n, 3] = mul(%0, %1)",
        "%3: float32[3, n] = transpose(%2, order=(1, 0))  # 'turn'",
        "output 'y' = %3",
    ]


def test_graphs_that_differ_only_in_names_print_alike():
    assert format_graph(example(reserved=["%2", "%3"])) == format_graph(example())


def test_a_built_graph_verifies():
    verify_graph(example())


def retyped(node):
    return dataclasses.replace(node, outputs=(dataclasses.replace(node.outputs[0], dtype=DType.F64),))


def unknown_length():
    length = Symbol("k", 1, None)
    return Node(Iota(length), (), (Value("range", DType.I64, (length,)),), ())


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda nodes: nodes[::-1], "used before it is defined"),
        (lambda nodes: nodes[:-1], "used before it is defined"),
        (lambda nodes: nodes + nodes[-1:], "defined twice"),
        (lambda nodes: (*nodes[:-1], retyped(nodes[-1])), "transpose does not give the type"),
        (lambda nodes: (*nodes, unknown_length()), "nothing gives the sizes"),
    ],
)
def test_the_verifier_says_what_is_wrong(damage, complaint):
    graph = example()
    with pytest.raises(InvalidIR, match=complaint):
        verify_graph(dataclasses.replace(graph, nodes=damage(graph.nodes)))
