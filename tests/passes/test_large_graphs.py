"""Graphs that a recursive or quadratic pass would never finish."""

from planish.ir.expression import Fn
from planish.ops import Broadcast, Concat
from planish.passes import PASSES


def optimised(m, output):
    graph = m.finish({"y": output})
    for step in PASSES:
        graph = step(graph)
    return graph


def test_a_long_chain_keeps_every_step(m):
    x, number = m.add(Broadcast((2, 3)), m.tensor(3)), m.constant(1.001, m.inputs[0].dtype)
    for step in range(3000):
        x = m.apply(Fn.NEG, x) if step % 3 == 2 else m.apply([Fn.ADD, Fn.MUL][step % 3], x, number)
    graph = optimised(m, x)
    assert len(graph.nodes) == 3002
    assert max(len(node.origins) for node in graph.nodes) <= 3


def test_a_long_chain_of_views_becomes_one(m):
    x = m.tensor(2, 3, 4)
    for _ in range(3001):
        x = m.transpose(x, (1, 2, 0))
    (node,) = optimised(m, x).nodes
    assert node.op.order == (1, 2, 0)


def test_stacked_diamonds_are_not_expanded(m):
    x = m.apply(Fn.TANH, m.tensor(3))
    for _ in range(60):
        x = m.apply(Fn.MUL, m.apply(Fn.ADD, x, 0.3), m.apply(Fn.DIV, x, 0.7))
    assert len(optimised(m, m.apply(Fn.MUL, m.apply(Fn.ERF, x), x)).nodes) == 185


def test_pieces_joined_one_at_a_time_become_one_concat(m):
    x = m.tensor(1, 2)
    for _ in range(2000):
        x = m.add(Concat(0), x, m.tensor(1, 2))
    (node,) = optimised(m, x).nodes
    assert node.inputs == tuple(m.inputs)
