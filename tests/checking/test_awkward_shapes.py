"""Each template, sanitized, on sizes that fill no vector and no tile."""

import numpy as np
import pytest
from support.onnx_models import floats, make_model, node, single_node
from support.sanitized import assert_sanitized


def convolution(channels, filters, size, group=1, **attributes):
    nodes = [node("Conv", "x w b", "c", group=group, **attributes), node("Relu", "c")]
    constants = {"w": floats(filters, channels // group, 3, 3), "b": floats(filters)}
    return make_model(nodes, {"x": (1, channels, *size)}, constants=constants)


def after_pointwise(channels, last, **constants):
    """The first convolution makes the tensor channels-last, as it is inside a network."""
    constants["p"] = floats(channels, 3, 1, 1)
    return make_model([node("Conv", "x p", "h"), last], {"x": (1, 3, 9, 7)}, constants=constants)


MODELS = {
    "matmul": lambda: single_node("MatMul", None, floats(13, 19), shape=("b", "rows", 13)),
    "matmul_of_inputs": lambda: make_model([node("MatMul", "a b")], {"a": (2, 7, 11), "b": (2, 11, 17)}),
    "conv": lambda: convolution(5, 9, (11, 7), pads=[1, 0, 1, 2], strides=[2, 1]),
    "wide_conv": lambda: convolution(33, 35, (13, 15), pads=[1] * 4),
    "depthwise": lambda: after_pointwise(
        11, node("Conv", "h w", group=11, pads=[1] * 4), w=floats(11, 1, 3, 3)
    ),
    "pool": lambda: after_pointwise(
        9, node("MaxPool", "h", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    ),
    "planar_pool": lambda: single_node("AveragePool", floats(1, 3, 7, 11), kernel_shape=[2, 3], pads=[1] * 4),
    "attention": lambda: make_model(
        [
            node("Transpose", "k", "kt", perm=[0, 2, 1]),
            node("MatMul", "q kt", "scores"),
            node("Softmax", "scores", "weights"),
            node("MatMul", "weights v"),
        ],
        {"q": (2, "n", 5), "k": (2, "m", 5), "v": (2, "m", 11)},
    ),
    "softmax_and_norm": lambda: make_model(
        [
            node("Softmax", "x", "a"),
            node("Softmax", "x", "b", axis=1),
            node("LayerNormalization", "x g", "c"),
        ],
        {"x": (2, "n", 13)},
        "a b c",
        {"g": floats(13)},
    ),
    "lstm": lambda: single_node(
        "LSTM", floats(4, 3, 5), floats(1, 44, 5) / 3, floats(1, 44, 11) / 3, floats(1, 88), hidden_size=11
    ),
    "maps": lambda: make_model(
        [
            node("Transpose", "x", "t", perm=[0, 2, 1]),
            node("Pad", "t pads", "p"),
            node("Erf", "p", "e"),
            node("Concat", "e t", axis=2),
            node("CumSum", "x axis", "sums"),
        ],
        {"x": (2, "n", 9)},
        "y sums",
        {"pads": [0, 0, 1, 0, 0, 2], "axis": 2},
    ),
    "gathers": lambda: make_model(
        [node("Gather", "table ids", "rows"), node("Gather", "table ids", "columns", axis=1)],
        {"ids": (np.int64, "n")},
        "rows columns",
        {"table": floats(7, 13)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_kernel_leaves_its_buffers(name):
    assert_sanitized(MODELS[name]())
