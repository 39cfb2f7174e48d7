"""Each op's result type, and its reason for refusing inputs."""

import pytest
from support.sketches import M, N, sliding

from planish import ops
from planish.errors import InvalidIR
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.tensor import TensorType, Value
from planish.ops import cells


def tensors_of(dtype):
    return lambda *shape: Value("x", dtype, shape)


f32, f16, i64, u8, flag = map(tensors_of, (DType.F32, DType.F16, DType.I64, DType.U8, DType.BOOL))
WINDOW = sliding((1, 6, 9), (3,), stride=2)


@pytest.mark.parametrize(
    ("op", "inputs", "result"),
    [
        (ops.Elementwise(Fn.ADD), (f32(N, 1, 3), f32(M, 1)), f32(N, M, 3)),
        (ops.Elementwise(Fn.LESS), (i64(0, 1), i64(3)), flag(0, 3)),
        (ops.Elementwise(Fn.SELECT), (flag(N, 1), f16(), f16(3)), f16(N, 3)),
        (ops.Cast(DType.U8), (f32(N),), u8(N)),
        (ops.Reshape((2 * N, 3)), (f32(N, 6),), f32(2 * N, 3)),
        (ops.Transpose((2, 0, 1)), (f32(2, N, 5),), f32(5, 2, N)),
        (ops.Slice((4,), (-2,), (3,)), (f32(5),), f32(3)),
        (ops.Broadcast((N, 3)), (u8(1),), u8(N, 3)),
        (ops.Pad((1, M), (2, 0)), (f32(N, 3), f32()), f32(N + 3, M + 3)),
        (ops.Concat(1), (f32(2, N), f32(2, 3), f32(2, N)), f32(2, 2 * N + 3)),
        (ops.Gather(1), (f16(2, 9, 3), i64(N, 4)), f16(2, N, 4, 3)),
        (ops.GatherElements(0), (f32(9, 3), i64(N, 2)), f32(N, 2)),
        (ops.GatherND(1), (f32(2, 9, 8, 3), i64(2, N, 2)), f32(2, N, 3)),
        (ops.Reduce(Fn.MAX, (0, 2)), (flag(N, 3, 4),), flag(1, 3, 1)),
        (ops.ArgReduce(Fn.MIN, 1), (f32(3, M),), i64(3, 1)),
        (ops.MatMul(), (f32(2, 1, N, M), f32(3, M, 5)), f32(2, 3, N, 5)),
        (ops.Conv(WINDOW, 2), (f32(N, 6, 9), f32(10, 3, 3)), f32(N, 10, 4)),
        (ops.Pool(Fn.MAX, WINDOW), (u8(N, 6, 9),), u8(N, 6, 4)),
        (ops.Attention(1, (0.0,)), (f32(2, N, 4), f32(M, 4), f32(M, 5), flag(M)), f32(2, N, 5)),
        (
            ops.Recurrent(cells.lstm(DType.F32)),
            (f32(2, 3), f32(2, 3), f32(3, 12), f32(N, 2, 12)),
            f32(N, 2, 3),
        ),
    ],
)
def test_the_result_has_this_type(op, inputs, result):
    assert set(op.infer(*inputs)) == {TensorType(result.dtype, result.shape)}


@pytest.mark.parametrize(
    ("op", "inputs", "complaint"),
    [
        (ops.Elementwise(Fn.ADD), (f32(N), f32(M)), "do not broadcast"),
        (ops.Elementwise(Fn.ADD), (f32(2), i64(2)), "one type"),
        (ops.Elementwise(Fn.ADD), (f32(2),), "takes 2 inputs"),
        (ops.Elementwise(Fn.EXP), (i64(2),), "does not take int64"),
        (ops.Elementwise(Fn.XOR), (f32(), f32()), "does not take float32"),
        (ops.Elementwise(Fn.SELECT), (u8(), f32(), f32()), "must be bool"),
        (ops.Reshape((7,)), (f32(2, 3),), "cannot take the shape"),
        (ops.Transpose((0, 0)), (f32(2, 2),), "not an order"),
        (ops.Slice((1,), (2,), (3,)), (f32(5),), "leaves the tensor"),
        (ops.Slice((1,), (-1,), (3,)), (f32(5),), "leaves the tensor"),
        (ops.Broadcast((1,)), (f32(3),), "does not broadcast"),
        (ops.Pad((-1,), (0,)), (f32(3), f32()), "negative"),
        (ops.Pad((1,), (0,)), (f32(3), f32(1)), "scalar"),
        (ops.Pad((1,), (0,), "edge"), (f32(0),), "empty"),
        (ops.Concat(0), (f32(2, 3), f32(2, N)), "differ on other axes"),
        (ops.Gather(0), (f32(3), u8(2)), "signed integers"),
        (ops.Gather(1), (f32(3), i64(2)), "do not fit"),
        (ops.GatherElements(0), (f32(3, 2), i64(3, 3)), "do not fit"),
        (ops.GatherND(), (f32(3), i64(2)), "do not fit"),
        (ops.Reduce(Fn.SUB, (0,)), (f32(3),), "not a reduction"),
        (ops.Reduce(Fn.ADD, (0,)), (f16(3),), "does not take float16"),
        (ops.Reduce(Fn.ADD, (1, 0)), (f32(3, 3),), "do not fit"),
        (ops.ArgReduce(Fn.MAX, 0), (f32(0),), "empty axis"),
        (ops.Softmax(0), (i64(3),), "does not take int64"),
        (ops.MatMul(), (f32(2, N), f32(M, 2)), "cannot be multiplied"),
        (ops.MatMul(), (f32(2), f32(2, 2)), "cannot be multiplied"),
        (ops.Conv(WINDOW, 2), (f32(1, 6, 9), f32(9, 3, 3)), "do not fit"),
        (ops.Conv(WINDOW), (f32(1, 6, 9), f32(4, 6, 2)), "do not fit"),
        (ops.Pool(Fn.MAX, WINDOW), (f32(1, 6, 9, 9),), "does not fit"),
        (ops.Pool(Fn.MUL, WINDOW), (f32(1, 6, 9),), "no pooling"),
        (ops.Attention(1), (f32(2, 4), f32(3, 4), f32(5, 4)), "do not fit"),
        (ops.Attention(1, (None,)), (f32(2, 4), f32(3, 4), f32(3, 4), flag(3)), "unfit"),
        (ops.Recurrent(cells.simple(DType.F32)), (f32(2, 3), f32(3, 4), f32(5, 2, 3)), "do not fit its cell"),
    ],
)
def test_unfit_inputs_are_refused_with_the_reason(op, inputs, complaint):
    with pytest.raises(InvalidIR, match=complaint):
        op.infer(*inputs)
