"""Recognition of softmax, the norms and GELU, and of things that only look like them."""

import math

import pytest

from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Symbol
from planish.ops import Normalize, Reduce, Sizes


def softmax(m, x, peak_axis, sum_axis, log=False):
    shifted = m.apply(Fn.SUB, x, m.add(Reduce(Fn.MAX, (peak_axis,)), x))
    powers = m.apply(Fn.EXP, shifted)
    total = m.add(Reduce(Fn.ADD, (sum_axis,)), powers)
    return m.apply(Fn.SUB, shifted, m.apply(Fn.LOG, total)) if log else m.apply(Fn.DIV, powers, total)


@pytest.mark.parametrize("log", [False, True])
def test_softmax_is_recognised_and_stands_for_all_its_parts(m, log):
    y = softmax(m, m.tensor(3, 4, 5), 1, 1, log)
    assert m.optimise(y) == ["softmax"]
    assert m.node("softmax").outputs == (y,)
    assert set(m.node("softmax").origins) == {node.origins[0] for node in m.nodes}


@pytest.mark.parametrize("centre", [True, False])
def test_group_norm_sums_each_channel_before_each_group(m, centre):
    x = m.tensor(Symbol("batch", 1, None), 12, 5, 7)
    grouped = m.add(Normalize((2,), 1e-3, centre), m.reshape(x, (x.shape[0], 3, 140)))
    assert "normalize" not in m.optimise(m.reshape(grouped, x.shape))


def test_layer_norm_of_flattened_pixels_is_no_group_norm(m):
    y = m.add(Normalize((2,), 1e-3), m.reshape(m.tensor(2, 6, 5, 7), (2, 30, 7)))
    assert "normalize" in m.optimise(y)


def test_a_maximum_over_another_axis_is_no_softmax(m):
    assert "softmax" not in m.optimise(softmax(m, m.tensor(4, 4), 0, 1))


SCALINGS = {
    "divide": lambda m, d, v: m.apply(Fn.DIV, d, m.apply(Fn.SQRT, v)),
    "reciprocal": lambda m, d, v: m.apply(Fn.MUL, m.apply(Fn.DIV, 1, m.apply(Fn.SQRT, v)), d),
    "power": lambda m, d, v: m.apply(Fn.MUL, d, m.apply(Fn.POW, v, -0.5)),
}


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("axes", [(2,), (1,), (1, 2)])
@pytest.mark.parametrize("centre", [False, True])
def test_norms_are_recognised_over_any_axes(m, scaling, axes, centre):
    x = m.tensor(2, 6, 8)
    d = m.apply(Fn.SUB, x, m.mean(x, *axes)) if centre else x
    variance = m.apply(Fn.ADD, 0.125, m.mean(m.apply(Fn.POW, d, 2), *axes))
    assert m.optimise(SCALINGS[scaling](m, d, variance)) == ["normalize"]
    assert m.node("normalize").op == Normalize(axes, 0.125, centre)


def test_a_norm_from_moments_with_its_gain_in_the_scale_is_recognised(m):
    x = m.tensor(3, 6)
    mean = m.mean(x, 1)
    variance = m.apply(Fn.SUB, m.mean(m.apply(Fn.MUL, x, x), 1), m.apply(Fn.MUL, mean, mean))
    scale = m.apply(Fn.POW, m.apply(Fn.ADD, m.apply(Fn.MAX, 0, variance), 1e-5), -0.5)
    y = m.apply(Fn.MUL, m.apply(Fn.SUB, x, mean), m.apply(Fn.MUL, scale, m.weights(6)))
    assert m.optimise(y) == ["normalize", "mul"]


def test_a_norm_over_a_symbolic_length_is_recognised(m):
    x = m.tensor(3, Symbol("seq", 1, None))
    count = m.cast(m.add(Sizes(x.shape[1:], ())), DType.F32)
    variance = m.apply(Fn.DIV, m.add(Reduce(Fn.ADD, (1,)), m.apply(Fn.MUL, x, x)), count)
    assert m.optimise(SCALINGS["divide"](m, x, variance)) == ["normalize"]


@pytest.mark.parametrize("fault", ["unbiased", "epsilon outside", "turned", "other tensor"])
def test_near_misses_are_no_norms(m, fault):
    x = m.tensor(6, 6)
    squares = m.add(Reduce(Fn.ADD, (1,)), m.apply(Fn.MUL, x, x))
    deviation = m.apply(Fn.SQRT, m.apply(Fn.DIV, squares, 5 if fault == "unbiased" else 6))
    if fault == "epsilon outside":
        deviation = m.apply(Fn.ADD, deviation, 0.1)
    if fault == "turned":
        deviation = m.reshape(deviation, (6,))
    y = m.apply(Fn.DIV, m.tensor(6, 6) if fault == "other tensor" else x, deviation)
    assert "normalize" not in m.optimise(y)


def formula(m, tree):
    """A nested tuple `(function, arguments...)` as nodes."""
    return m.apply(tree[0], *(formula(m, part) for part in tree[1:])) if isinstance(tree, tuple) else tree


SLOPE = math.sqrt(2 / math.pi)
GATES = [
    ("gelu", lambda x: (Fn.ERF, (Fn.DIV, x, 1.4142135))),
    ("gelu", lambda x: (Fn.ERF, (Fn.MUL, 0.70710678, x))),
    ("gelu_tanh", lambda x: (Fn.TANH, (Fn.MUL, (Fn.ADD, x, (Fn.MUL, (Fn.POW, x, 3), 0.044715)), SLOPE))),
    (
        "gelu_tanh",
        lambda x: (Fn.TANH, (Fn.MUL, (Fn.MUL, x, SLOPE), (Fn.ADD, 1, (Fn.MUL, (Fn.MUL, 0.044715, x), x)))),
    ),
    (None, lambda x: (Fn.ERF, (Fn.MUL, x, 0.7))),
    (None, lambda x: (Fn.TANH, (Fn.DIV, x, 1.4142135))),
    (None, lambda x: (Fn.ERF, (Fn.DIV, (Fn.ABS, x), 1.4142135))),
]
SPELLINGS = [
    lambda x, gate: (Fn.MUL, (Fn.MUL, x, (Fn.ADD, gate, 1)), 0.5),
    lambda x, gate: (Fn.MUL, (Fn.ADD, 1, gate), (Fn.DIV, x, 2)),
    lambda x, gate: (Fn.MUL, x, (Fn.ADD, 0.5, (Fn.MUL, gate, 0.5))),
    lambda x, gate: (Fn.ADD, (Fn.MUL, x, 0.5), (Fn.MUL, (Fn.MUL, x, 0.5), gate)),
]


@pytest.mark.parametrize(("name", "gate"), GATES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_gelu_is_recognised_in_any_spelling_but_only_with_its_own_constants(m, name, gate, spelling):
    x = m.apply(Fn.ADD, m.tensor(4, 5), m.tensor(5))
    left = m.optimise(formula(m, spelling(x, gate(x))))
    assert left == ["add", name] if name else not {"gelu", "gelu_tanh"} & set(left)
