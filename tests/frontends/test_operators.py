"""Operators without windows, against ONNX Runtime or NumPy."""

import numpy as np
import pytest
from support.imported import check_node, matches_onnxruntime, ops_of, run_node
from support.onnx_models import INT32, assert_close, floats, integers, make_model, node, single_node

from planish import ops
from planish.errors import PlanishError
from planish.frontends import import_model

X = floats(2, 4, 3, 6)
WHOLE = integers(-9, 10, 3, 5, dtype=np.int32)
UNARY = """
    Abs Neg Sign Floor Ceil Round Sqrt Exp Log Reciprocal Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh
    Asinh Acosh Atanh IsNaN IsInf Relu Sigmoid Gelu Elu Selu Celu LeakyRelu ThresholdedRelu HardSigmoid
    HardSwish Softplus Softsign Mish Shrink Identity Dropout Flatten Transpose Shape Size Trilu
    MeanVarianceNormalization
"""
REDUCTIONS = "Sum Prod Max Min Mean SumSquare L1 L2 LogSum LogSumExp"


@pytest.mark.parametrize("op_type", UNARY.split())
def test_operators_of_one_input(op_type):
    check_node(op_type, X * 2, opset=20)


@pytest.mark.parametrize(
    ("op_type", "x", "constants", "attributes"),
    [
        *((name, X, [floats(3, 1)], {}) for name in ("Add", "Sub", "Mul", "Div", "Less", "Greater", "PRelu")),
        *((name, X, [floats(6), floats(4, 1, 1)], {}) for name in ("Max", "Min", "Sum", "Mean")),
        *(
            (name, WHOLE, [np.array([3, -4, 2, -1, 7], np.int32)], {})
            for name in ("Div", "Mod", "BitwiseAnd", "BitwiseXor", "Equal", "LessOrEqual", "GreaterOrEqual")
        ),
        ("Xor", X > 0, [floats(6) > 0], {}),
        ("Where", X > 0, [floats(6), floats(3, 1)], {}),
        ("BitShift", integers(0, 200, 5, dtype=np.uint8), [np.uint8(3)], {"direction": "LEFT"}),
        ("Cast", X * 9, [], {"to": INT32}),
        ("CastLike", X, [np.float16(0)], {}),
        ("Clip", X, [None, 0.3], {}),
        ("Clip", X, [0.5, -0.5], {}),
        ("Clip", X, [], {"min": -0.2, "opset": 9}),
        ("Gelu", X, [], {"approximate": "tanh", "opset": 20}),
        ("Celu", X, [], {"alpha": 0.4}),
        ("MatMul", floats(3), [X], {}),
        ("MatMul", X, [floats(6)], {}),
        ("MatMul", floats(6), [floats(6, seed=1)], {}),
        (
            "Gemm",
            floats(5, 3),
            [floats(4, 5), floats(3, 1)],
            {"transA": 1, "transB": 1, "alpha": 0.5, "beta": -2.0},
        ),
        ("BatchNormalization", X, [floats(4), floats(4, seed=1), floats(4, seed=2), floats(4) ** 2], {}),
        ("LayerNormalization", X, [floats(3, 6), floats(3, 6, seed=1)], {"axis": -2, "outputs": "y m s"}),
        ("RMSNormalization", X, [floats(6)], {"opset": 23, "epsilon": 0.1}),
        ("InstanceNormalization", X, [floats(4), floats(4, seed=1)], {}),
        ("GroupNormalization", X, [floats(4), floats(4, seed=1)], {"num_groups": 2, "opset": 21}),
        ("LpNormalization", X, [], {"axis": 1, "p": 1}),
        ("LRN", X, [], {"size": 3, "alpha": 0.5}),
        ("ArgMax", WHOLE // 5, [], {"axis": -1, "select_last_index": 1, "keepdims": 0}),
        ("ArgMin", WHOLE // 5, [], {}),
        ("ReduceMean", WHOLE, [[1]], {}),
        ("ReduceSum", X, [], {"noop_with_empty_axes": 1}),
        ("ReduceMax", floats(2, 0), [[1]], {}),
        ("CumSum", X, [-1], {"exclusive": 1, "reverse": 1}),
        ("CumSum", WHOLE, [0], {}),
        ("Reshape", X, [[0, -1, 0]], {}),
        ("Reshape", floats(3, 0), [[0, 5]], {"allowzero": 1}),
        ("Flatten", X, [], {"axis": 4}),
        ("Squeeze", floats(1, 3, 1), [], {}),
        ("Squeeze", floats(1, 3, 1), [], {"axes": [-1], "opset": 11}),
        ("Unsqueeze", X, [[-1, 0, 3]], {}),
        ("Expand", floats(3, 1), [[2, 1, 4]], {}),
        ("Slice", X, [], {"starts": [1, -4], "ends": [100, -1], "axes": [1, 3], "opset": 9}),
        ("Slice", X, [[-1, 9], [-99, 0], [3, 1], [-2, -(2**62)]], {}),
        ("Split", floats(7, 2), [], {"num_outputs": 3, "outputs": "y z w"}),
        ("Split", X, [], {"split": [1, 0, 5], "axis": -1, "outputs": "y z w", "opset": 11}),
        ("Concat", X, [floats(2, 4, 0, 6), floats(2, 4, 2, 6)], {"axis": -2}),
        ("Tile", X, [[2, 1, 3, 2]], {}),
        ("Pad", X, [], {"pads": [0, 1, 0, 2, 0, 0, 1, 0], "value": 1.5, "opset": 10}),
        ("Pad", X, [[2, -1, -2, 3], 0.5, [-1, 1]], {}),
        *(
            ("Pad", X, [[0, 0, 2, 1, 0, 0, 1, 3]], {"mode": m, "opset": 19})
            for m in ("edge", "reflect", "wrap")
        ),
        ("Trilu", X, [-1], {"upper": 0}),
        *(("DepthToSpace", floats(1, 8, 2, 3), [], {"blocksize": 2, "mode": m}) for m in ("DCR", "CRD")),
        ("SpaceToDepth", floats(2, 3, 4, 6), [], {"blocksize": 2}),
        ("CenterCropPad", floats(7, 3), [[4, 6]], {}),
        ("EyeLike", WHOLE, [], {"k": 1}),
        ("OneHot", integers(-5, 6, 3, 4), [4, [2.0, 5.0]], {"axis": 1}),
        ("Gather", X, [integers(-6, 6, 2, 5)], {"axis": -1}),
        ("Gather", X, [[-1, 0, 1]], {"axis": 1}),
        ("GatherElements", X, [integers(-3, 3, 2, 3, 5, 4)], {"axis": 2}),
        ("GatherND", X, [integers(-3, 3, 2, 5, 2)], {"batch_dims": 1}),
        ("ReverseSequence", X, [[1, 3]], {"batch_axis": 0, "time_axis": 1}),
        ("NegativeLogLikelihoodLoss", X, [integers(0, 4, 2, 3, 6), floats(4) ** 2], {"ignore_index": 1}),
        ("RotaryEmbedding", X, [floats(9, 3), floats(9, 3, seed=1), integers(0, 9, 2, 3)], {"opset": 23}),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_operators_with_operands_and_attributes(op_type, x, constants, attributes):
    check_node(op_type, x, *constants, **attributes)


@pytest.mark.parametrize("name", REDUCTIONS.split())
def test_reductions_take_axes_as_their_opset_gives_them(name):
    check_node(f"Reduce{name}", abs(X), axes=[-1, 1], keepdims=0, opset=11)
    check_node(f"Reduce{name}", abs(X), [2], shape=("batch", 4, "n", 6))
    check_node(f"Reduce{name}", abs(floats(2, 3)))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_the_softmax_family_flattens_only_in_old_opsets(op_type, opset):
    check_node(op_type, X, opset=opset)
    check_node(op_type, X, axis=2, opset=opset)


def test_large_and_infinite_values_do_not_overflow():
    x = np.array([[1000, 999], [-np.inf, -np.inf], [-200, np.inf]], np.float32)
    assert_close(run_node("ReduceLogSumExp", x, [1], keepdims=0), np.logaddexp(x[:, 0], x[:, 1]))
    assert_close(run_node("Softplus", x), np.logaddexp(x, np.float32(0)))


def test_a_power_of_mixed_types_loses_neither_operand():
    assert_close(run_node("Pow", np.array([4, 9, 17], np.int32), 0.5), np.array([2, 3, 4], np.int32))
    assert_close(run_node("Pow", np.float32([-1, 1]), 2**24 + 1), np.float32([-1, 1]))
    assert_close(run_node("Pow", np.array([3]), np.int32([39])), [3**39])
    assert not any(op.dtype.bytes > 4 for op in ops_of(check_node("Pow", X, 3), ops.Cast))


def test_half_precision_sums_are_taken_in_float32():
    x, weights = (floats(2, 3000) + 3).astype(np.float16), floats(3000, 2, dtype=np.float16)
    wide = x.astype(np.float64)
    assert_close(run_node("MatMul", x, weights), (wide @ weights).astype(np.float16), 1e-3)
    assert_close(
        run_node("ReduceMean", x * 20, [1]), (wide.mean(1, keepdims=True) * 20).astype(np.float16), 1e-3
    )


@pytest.mark.parametrize("indices", [-2, [1, 3, 5], [[5, 4], [3, 2]], [-3, -1]])
def test_evenly_spaced_indices_become_a_slice(indices):
    assert not ops_of(check_node("Gather", X, indices, axis=3), ops.Gather)


def test_a_constant_index_out_of_range_is_refused_when_compiling():
    with pytest.raises(PlanishError, match="reads index 6"):
        import_model(single_node("Gather", X, [0, 6, 1], axis=3))


@pytest.mark.parametrize("bounds", [(0.5, 3.1, 0.7), (9, -4, -3), (5, 2, 1)])
def test_constant_ranges(bounds):
    matches_onnxruntime(
        make_model([node("Range", "a b c")], constants=dict(zip("abc", bounds, strict=True))), {}
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("kj, ji", [(3, 4), (4, 5)]),
        ("...ij,...j->...i", [(2, 1, 3, 4), (5, 4)]),
        ("i,j->ji", [(3,), (4,)]),
        ("iji->j", [(3, 2, 3)]),
        ("ab,bc,cd,b->da", [(2, 3), (3, 4), (4, 5), (3,)]),
        ("ij,jk->", [(2, 1), (3, 4)]),
    ],
)
def test_einsum_matches_numpy(equation, shapes):
    arrays = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_close(run_node("Einsum", *arrays, equation=equation), np.einsum(equation, *arrays))


def lstm_inputs(directions):
    weights = [floats(directions, 12, 4), floats(directions, 12, 3), floats(directions, 24)]
    return weights, [floats(directions, 2, 3), floats(directions, 2, 3, seed=1)]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_lstm_runs_in_each_direction(direction):
    weights, states = lstm_inputs(2 if direction == "bidirectional" else 1)
    attributes = {"hidden_size": 3, "direction": direction, "outputs": "y h c"}
    check_node("LSTM", floats(5, 2, 4), *weights, np.int32([5, 5]), *states, **attributes)
    check_node("LSTM", floats(5, 2, 4), *weights[:2], shape=("time", "batch", 4), **attributes)


def test_lstm_takes_the_batch_first():
    x, (weights, states) = floats(5, 2, 4), lstm_inputs(2)
    want = run_node("LSTM", x, *weights, None, *states, direction="bidirectional").transpose(2, 0, 1, 3)
    swapped = [state.swapaxes(0, 1) for state in states]
    got = run_node("LSTM", x.swapaxes(0, 1), *weights, None, *swapped, direction="bidirectional", layout=1)
    assert_close(got, want)


@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1, "scale": 0.3}, {"softcap": 2.0}])
@pytest.mark.parametrize(
    "mask", [None, floats(3, 7), floats(2, 1, 3, 7) > -1], ids=["none", "added", "boolean"]
)
def test_attention_with_shared_heads_and_a_cache(mask, attributes):
    fresh, past = [floats(2, 2, 3, 6), floats(2, 2, 3, 5)], [floats(2, 2, 4, 6), floats(2, 2, 4, 5)]
    check_node("Attention", X, *fresh, mask, *past, outputs="y k v", opset=23, **attributes)


def test_attention_splits_heads_of_any_length():
    nodes = [node("Attention", "x x x", q_num_heads=2, kv_num_heads=2, is_causal=1)]
    model = make_model(nodes, {"x": ("batch", "seq", 8)}, opset=23)
    assert ops_of(matches_onnxruntime(model, {"x": floats(2, 5, 8)}, {"x": floats(1, 1, 8)}), ops.Attention)
