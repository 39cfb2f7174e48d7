"""Kinds of fault that model compilers are known for, each run through compiled code."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from support.onnx_models import (
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    assert_close,
    floats,
    integers,
    make_model,
    node,
    onnxruntime_outputs,
)

import planish


def check(nodes, feeds, want=None, constants=None, *, outputs="y", tolerance=1e-5):
    """`want` is the one output, or all of them by name, or None for what ONNX Runtime gives."""
    model = make_model(nodes, feeds, list(want) if isinstance(want, dict) else outputs, constants, opset=19)
    want = onnxruntime_outputs(model, feeds) if want is None else want
    with planish.compile(model) as module:
        got = module.run(feeds)
    for name, array in (want if isinstance(want, dict) else {"y": want}).items():
        assert_close(got[name], array, tolerance)


def test_resizing_clamps_coordinates_at_both_edges():
    nodes = [
        node("Resize", "x _ scales", "y", nearest_mode="floor"),
        node("Resize", "x _ scales", "z", nearest_mode="ceil"),
        node("Resize", "x _ scales", "w", mode="linear"),
    ]
    check(nodes, {"x": floats(1, 2, 3, 6)}, constants={"scales": [1, 1, 4, 2.5]}, outputs="y z w")


def test_no_pooling_window_lies_wholly_in_the_padding():
    window = {"kernel_shape": [3, 2], "strides": [3, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    nodes = [
        node("AveragePool", "x", "y", **window),
        node("AveragePool", "x", "z", count_include_pad=1, **window),
        node("MaxPool", "x", "w", **window),
    ]
    check(nodes, {"x": floats(2, 3, 11, 13)}, outputs="y z w")


def test_explicit_padding_takes_part_in_pooling():
    nodes = [
        node("Pad", "x pads", "p"),
        node("MaxPool", "p", "y", kernel_shape=[3, 2]),
        node("AveragePool", "p", "z", kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
    ]
    x = -1 - abs(floats(1, 9, 5, 6))
    check(nodes, {"x": x}, constants={"pads": [0, 0, 2, 1, 0, 0, 1, 0]}, outputs="y z")


def test_padding_is_not_passed_through_the_function_before_it():
    nodes = [
        node("Exp", "x", "e"),
        node("Pad", "e pads", "y"),
        node("Cos", "x", "c"),
        node("Conv", "c w", "z", pads=[1, 1, 1, 1]),
    ]
    constants = {"pads": [0, 1, 2, 0, 0, 0, 1, 3], "w": floats(4, 3, 3, 3)}
    check(nodes, {"x": floats(1, 3, 5, 7)}, constants=constants, outputs="y z")


@pytest.mark.parametrize(
    ("x", "code", "through"),
    [
        (floats(37) * 50, INT64, np.int64),
        (floats(37) * 3e4, TensorProto.FLOAT16, np.float16),
        (floats(37, dtype=np.float64) * 10.0 ** integers(-50, 50, 37), FLOAT, np.float32),
        (integers(-(2**40), 2**40, 37), INT32, np.int32),
        (integers(2**25, 2**30, 37), FLOAT, np.float32),
        (integers(-2, 3, 37), TensorProto.BOOL, np.bool_),
    ],
)
def test_a_cast_that_loses_information_is_kept(x, code, through):
    back = {"float32": FLOAT, "float64": DOUBLE, "int64": INT64}[x.dtype.name]
    with np.errstate(over="ignore"):
        want = x.astype(through).astype(x.dtype)
    check([node("Cast", "x", "t", to=code), node("Cast", "t", to=back)], {"x": x}, want, tolerance=0)


def test_an_addend_may_enlarge_a_product():
    a, b, c = floats(5, 7), floats(7, 1), floats(2, 1, 19)
    check([node("MatMul", "a b", "p"), node("Add", "p c")], {"a": a}, a @ b + c, {"b": b, "c": c})


def test_stacked_clamps_keep_the_tighter_bounds_and_float64():
    x, high = floats(41, dtype=np.float64), np.float64(0.7 + 1e-12)
    nodes = [node("Relu", "x", "r"), node("Clip", "r low high")]
    check(nodes, {"x": x}, x.clip(0, high), {"low": np.float64(-3), "high": high}, tolerance=0)


@pytest.mark.parametrize("folded", [False, True])
def test_remainders_and_quotients_keep_their_signs(folded):
    a, b = np.array([17, -17, 17, -17, 0, -6]), np.array([5, 5, -5, -5, -3, 3])
    nodes = [node("Mod", "a b", "y"), node("Mod", "a b", "z", fmod=1), node("Div", "a b", "w")]
    want = {"y": a % b, "z": np.fmod(a, b), "w": np.trunc(a / b).astype(np.int64)}
    operands = {"a": a, "b": b}
    check(nodes, {} if folded else operands, want, operands if folded else None)


def test_nan_passes_through_every_clamp():
    a, b = floats(43), floats(43, seed=1)
    a[[0, 9, 42]] = b[[3, 9, 41]] = np.nan
    nodes = [
        node("Max", "a b", "max"),
        node("Min", "a b", "min"),
        node("Relu", "a", "relu"),
        node("Clip", "b low high", "clip"),
        node("ReduceMax", "a", "peak"),
    ]
    want = {
        "max": np.maximum(a, b),
        "min": np.minimum(a, b),
        "relu": np.maximum(a, 0),
        "clip": b.clip(-1, 0.5),
    }
    check(
        nodes,
        {"a": a, "b": b},
        want | {"peak": a.max(keepdims=True)},
        {"low": -1.0, "high": 0.5},
        tolerance=0,
    )


def test_negative_indices_count_from_the_end():
    nodes = [
        node("Gather", "x i", "y", axis=1),
        node("GatherElements", "x i", "z"),
        node("GatherND", "x i", "w"),
    ]
    check(nodes, {"x": floats(5, 7), "i": integers(-5, 5, 9, 2)}, outputs="y z w", tolerance=0)


def test_empty_slices_are_empty_and_vanish_in_a_concat():
    x = floats(6, 3)
    nodes = [node("Slice", "x one four zero back", "none"), node("Concat", "none x e x", axis=0)]
    constants = {"one": [1], "four": [4], "zero": [0], "back": [-2]}
    check(nodes, {"x": x, "e": x[:0]}, {"none": x[:0], "y": np.vstack([x, x])}, constants)


def test_negative_axes_of_unsqueeze_count_in_the_result():
    x = floats(3, 5)
    check([node("Unsqueeze", "x axes")], {"x": x}, x[:, None, :, None], {"axes": [-1, -3]})


def test_a_bias_follows_the_columns_of_a_single_row():
    x, w, b = floats(1, 13), floats(21, 13), floats(21)
    check([node("Gemm", "x w b", transB=1)], {"x": x}, x @ w.T + b, {"w": w, "b": b})


def test_every_result_owns_its_storage():
    x, k = floats(4, 5), floats(3)
    nodes = [node("Div", "x one", "a"), node("Sub", "x zero", "b"), node("Identity", "x", "c")]
    model = make_model(nodes, {"x": x}, "a b c x k", {"one": 1.0, "zero": 0.0, "k": k})
    with planish.compile(model) as module:
        first = module.run({"x": x})
        first["k"][:] = 0
        second = module.run({"x": x})
    for name, array in second.items():
        assert_close(array, k if name == "k" else x, 0)
    arrays = [x, *first.values(), *second.values()]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_a_concat_of_very_many_inputs_keeps_their_order():
    feeds = {f"x{number}": floats(3, 1 + number % 2, seed=number) for number in range(700)}
    check(
        [node("Concat", list(feeds)[::-1], axis=1)], feeds, np.hstack(list(feeds.values())[::-1]), tolerance=0
    )


def test_a_very_long_chain_applies_every_node():
    x, k = integers(-99, 99, 11), integers(1, 99, 11, seed=1)
    nodes, want = [], x
    for number, choice in enumerate(integers(0, 3, 4000)):
        nodes.append(node(["Add", "Sub", "BitwiseXor"][choice], f"k v{number}", f"v{number + 1}"))
        want = [np.add, np.subtract, np.bitwise_xor][choice](k, want)
    check(nodes, {"v0": x}, {"v4000": want}, {"k": k})


def test_stacked_diamonds_do_not_multiply():
    nodes, want = [], floats(3, 7)
    for n in range(75):
        nodes += [
            node("Tanh", f"v{n}", f"a{n}"),
            node("Mul", f"v{n} k", f"b{n}"),
            node("Sub", f"a{n} b{n}", f"v{n + 1}"),
        ]
        want = np.tanh(want) - want * np.float32(0.03)
    check(nodes, {"v0": floats(3, 7)}, {"v75": want}, {"k": 0.03}, tolerance=1e-4)


def test_names_are_only_text():
    names = ["in:0", "in/0", "in_0", "while", "9", 'a*/"\\\n', "größe", "%3", "??/"]
    feeds = {name: floats(5, seed=seed) for seed, name in enumerate(names)}
    nodes = [node("Sub", [a, b], [f"{a}:out"], name=a) for a, b in itertools.pairwise(names)]
    check(nodes, feeds, {f"{a}:out": feeds[a] - feeds[b] for a, b in itertools.pairwise(names)}, tolerance=0)


def test_an_empty_piece_of_a_shape_adds_no_axis():
    nodes = [
        node("Shape", "x", "shape"),
        node("Slice", "shape start end", "nothing"),
        node("Concat", "nothing rest nothing", "target", axis=0),
        node("Reshape", "x target"),
    ]
    x = floats(2, 3, 5)
    check(nodes, {"x": x}, x.reshape(-1, 2), {"start": [7], "end": [9], "rest": [-1, 2]})


@pytest.mark.parametrize(("m", "k", "n"), [(23, 131, 53), (1, 7, 97), (101, 3, 2)])
def test_products_of_prime_sizes_are_right_to_the_last_element(m, k, n):
    a, b = floats(m, k), floats(k, n)
    nodes = [node("MatMul", "a b", "y"), node("MatMul", "a w", "z")]
    check(nodes, {"a": a, "b": b}, {"y": a @ b, "z": a @ -b}, {"w": -b}, tolerance=1e-4)


@pytest.mark.parametrize(("groups", "outputs"), [(3, 15), (12, 12), (12, 24)])
def test_convolution_honours_all_its_attributes_at_once(groups, outputs):
    conv = node("Conv", "x w b", group=groups, strides=[3, 2], dilations=[2, 3], pads=[4, 0, 1, 2])
    constants = {"w": floats(outputs, 12 // groups, 2, 3), "b": floats(outputs)}
    check([conv], {"x": floats(2, 12, 11, 17)}, constants=constants, tolerance=1e-4)


def test_an_output_survives_its_later_readers():
    nodes = [
        node("MatMul", "x w", "y"),
        node("Relu", "y", "z"),
        node("MatMul", "z w", "p"),
        node("Add", "p y", "q"),
    ]
    check(nodes, {"x": floats(7, 18)}, constants={"w": floats(18, 18)}, outputs="y z q", tolerance=1e-4)


def test_a_tensor_can_meet_its_own_transpose():
    nodes = [
        node("Transpose", "x", "xt"),
        node("Sub", "x xt", "y"),
        node("MatMul", "x w", "p"),
        node("Transpose", "p", "pt"),
        node("Sub", "p pt", "d"),
        node("MatMul", "d w", "z"),
    ]
    check(
        nodes, {"x": floats(19, 19)}, constants={"w": floats(19, 19, seed=1)}, outputs="y z", tolerance=1e-4
    )


def test_infinite_masks_give_no_weight_and_no_nan():
    mask = np.zeros((3, 301), np.float32)
    mask[0, :290] = mask[1, 1:] = mask[2, ::2] = -np.inf
    nodes = [
        node("Add", "x mask", "m"),
        node("Softmax", "m", "y"),
        node("MatMul", "q k", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights v", "z"),
    ]
    feeds = {
        "x": floats(3, 301),
        "mask": mask,
        "q": floats(2, 3, 8),
        "k": floats(2, 8, 301),
        "v": floats(2, 301, 5),
    }
    check(nodes, feeds, outputs="y z")


def test_a_small_variance_is_found_around_a_large_mean():
    x, scale = floats(3, 211) - 7000, floats(211)
    wide = x.astype(np.float64)
    want = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * scale
    check(
        [node("LayerNormalization", "x scale")],
        {"x": x},
        want.astype(np.float32),
        {"scale": scale},
        tolerance=1e-2,
    )


def test_an_epilogue_is_applied_once_to_the_finished_sum():
    x, w, b = floats(13, 6007), floats(6007, 21) / 80, floats(21)
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "s"), node("Sigmoid", "s")]
    check(nodes, {"x": x}, 1 / (1 + np.exp(-(x @ w + b))), {"w": w, "b": b}, tolerance=1e-4)


def test_an_initializer_listed_as_an_input_need_not_be_fed():
    x, k = floats(2, 9), floats(9)
    with planish.compile(make_model([node("Sub", "k x")], {"k": k, "x": x}, constants={"k": k})) as module:
        assert_close(module(x), k - x, 0)
        with pytest.raises(planish.PlanishError, match="'k'"):
            module.run({"x": x, "k": k})


def test_operands_of_one_shape_are_told_apart():
    a, b = floats(9, 9), floats(9, 9, seed=1)
    nodes = [
        node("Sub", "a b", "y"),
        node("Sub", "b a", "z"),
        node("MatMul", "a b", "p"),
        node("MatMul", "b a", "q"),
    ]
    with planish.compile(make_model(nodes, {"b": b, "a": a}, "y z p q")) as module:
        for got in (list(module.run({"a": a, "b": b}).values()), module(b, a)):
            for array, want in zip(got, (a - b, b - a, a @ b, b @ a), strict=True):
                assert_close(array, want)
