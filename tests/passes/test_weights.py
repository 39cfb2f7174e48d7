"""The passes around convolutions and matrix products: batch norm, siblings and epilogues."""

import numpy as np
import pytest

from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ops import Conv, MatMul, Slice, Sliding


def conv(m, groups=1):
    window = Sliding((3,), (1,), (1,), (1,), (4,))
    return m.add(Conv(window, groups), m.tensor(2, 4, 4), m.weights(4, 4 // groups, 3))


def batch_norm(m, x, *shape):
    deviation = m.apply(Fn.EXP, m.weights(*shape))
    x = m.apply(Fn.DIV, m.apply(Fn.SUB, x, m.weights(*shape)), deviation)
    return m.apply(Fn.ADD, m.weights(*shape), m.apply(Fn.MUL, m.weights(*shape), x))


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_batch_norm_folds_into_a_convolution_and_its_bias(m, groups):
    plain = conv(m, groups)
    y = batch_norm(m, m.apply(Fn.ADD, plain, m.weights(4, 1)), 1, 4, 1)
    assert m.optimise(y) == ["conv", "add"]
    assert m.node("add").outputs == (y,)
    assert m.node("conv").outputs != (plain,)
    assert m.producers[plain].origins[0] in m.node("conv").origins


def test_batch_norm_folds_into_a_matrix_product(m):
    assert m.optimise(batch_norm(m, m.add(MatMul(), m.tensor(3, 5), m.weights(5, 3)), 3)) == ["matmul", "add"]


def test_a_scale_along_another_axis_stays_out_of_the_weights(m):
    assert m.optimise(batch_norm(m, conv(m), 4)) == ["conv", "mul", "add"]
    rows = batch_norm(m, m.add(MatMul(), m.tensor(3, 5), m.weights(5, 3)), 3, 1)
    assert m.optimise(rows) == ["matmul", "mul", "add"]


def test_a_convolution_that_others_read_keeps_its_weights(m):
    plain = conv(m)
    assert m.optimise(batch_norm(m, plain, 4, 1), plain) == ["conv", "mul", "add"]


@pytest.mark.parametrize("extreme", [np.inf, np.nan, 3e38])
def test_a_scale_that_would_spoil_the_weights_is_not_folded(m, extreme):
    scale = m.constant([[1], [2], [extreme], [3]], DType.F32)
    assert m.optimise(m.apply(Fn.MUL, conv(m), scale)) == ["conv", "mul"]


def test_rounding_by_a_large_number_survives(m):
    assert m.optimise(m.apply(Fn.SUB, m.apply(Fn.ADD, m.tensor(9), 12582912), 12582912)) == ["add", "sub"]


def projection(m, x, width, bias=True):
    y = m.add(MatMul(), x, m.weights(x.shape[-1], width))
    return m.apply(Fn.ADD, y, m.weights(width)) if bias else y


@pytest.mark.parametrize("biases", [(True, True, True), (False, False, False), (True, False, True)])
def test_projections_of_one_tensor_merge(m, biases):
    x = m.tensor(2, 3, 5)
    parts = [projection(m, x, width, bias) for width, bias in zip((8, 4, 4), biases, strict=True)]
    left = m.optimise(*(m.transpose(part, (0, 2, 1)) for part in parts))
    assert left == ["matmul"] + ["add"] * any(biases) + ["slice"] * 3 + ["transpose"] * 3
    products = {node.origins[0] for node in m.nodes if node.op == MatMul()}
    assert products <= set(m.node("matmul").origins)


def test_the_two_halves_of_a_gate_stay_apart(m):
    x = m.tensor(6, 5)
    gate, up = (m.reshape(projection(m, x, 8), (2, 3, 8)) for _ in range(2))
    assert m.optimise(m.apply(Fn.MUL, m.apply(Fn.SIGMOID, gate), up)).count("matmul") == 2


def test_an_activation_moves_above_a_slice_to_meet_its_convolution(m):
    part = m.add(Slice((0, 0, 0), (1, 1, 1), (2, 4, 3)), conv(m))
    y = m.apply(Fn.MAX, m.apply(Fn.ADD, part, m.weights(4, 1)), 0)
    assert m.optimise(y) == ["conv", "add", "max", "slice"]


def test_an_activation_stays_below_a_slice_of_an_input(m):
    assert m.optimise(m.apply(Fn.TANH, m.add(Slice((1,), (1,), (8,)), m.tensor(9)))) == ["slice", "tanh"]


def test_a_product_over_flattened_rows_gets_its_axes_back(m):
    flat = projection(m, m.reshape(m.tensor(2, 3, 5), (6, 5)), 4)
    assert m.optimise(m.apply(Fn.TANH, m.reshape(flat, (2, 3, 4)))) == ["matmul", "add", "tanh"]
