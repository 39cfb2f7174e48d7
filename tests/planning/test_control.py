"""Branches, loops and measured sizes, compiled, against plain Python."""

import numpy as np
import pytest

import planish
from planish import ops, pipeline
from planish.errors import PlanishError
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Symbol
from planish.ir.tensor import Assumption, TensorType
from planish.module import Module
from planish.runtime.image import build_image

F32, I64, BOOL = DType.F32, DType.I64, DType.BOOL


def compiled(graph):
    target = planish.target()
    return Module(build_image(pipeline.compile_graph(graph, pipeline.Options(target)), target), 2)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_a_measured_size_shapes_later_tensors_and_their_scratch():
    b = ops.GraphBuilder()
    x, count = b.input("x", F32, (300, 9)), b.input("count", I64, ())
    n = Symbol("n", 0, 300)
    b.add(ops.Measure(n, "it slices 300 rows"), count)
    rows = b.apply(Fn.TANH, b.add(ops.Slice((0, 0), (1, 1), (n, 9)), x))
    module = compiled(b.finish({"y": b.add(ops.Attention(0.5), rows, rows, rows)}))

    data = normal(300, 9)
    for length in (5, 0, 300, 1):
        rows = np.tanh(data[:length].astype(np.float64))
        weights = np.exp(rows @ rows.T * 0.5)
        expected = weights / weights.sum(1, keepdims=True) @ rows
        np.testing.assert_allclose(module(data, np.int64(length)), expected, atol=1e-5, strict=False)
    for length in (-1, 301):
        with pytest.raises(PlanishError, match="it slices 300 rows"):
            module(data, np.int64(length))


def test_sizes_whose_product_wraps_around_are_refused():
    b = ops.GraphBuilder()
    x = b.input("x", F32, (6,))
    m, n = Symbol("m", 0, None), Symbol("n", 0, None)
    for symbol in (m, n):
        b.add(ops.Measure(symbol, "it is a length"), b.input(symbol.name, I64, ()))
    b.assumptions.append(Assumption(m * n, 6, True, "it reshapes six elements"))
    module = compiled(b.finish({"y": b.add(ops.Reduce(Fn.ADD, (0, 1)), b.reshape(x, (m, n)))}))

    data = normal(6)
    np.testing.assert_allclose(module(data, np.int64(3), np.int64(2)), [[data.sum()]], atol=1e-6)
    assert 274177 * 67280421310721 * 6 % 2**64 == 6
    with pytest.raises(PlanishError, match="six elements"):
        module(data, np.int64(274177 * 6), np.int64(67280421310721))


def test_each_branch_gives_its_own_shape():
    bodies = []
    for keep in (2, 5):
        inner = ops.GraphBuilder()
        part = inner.add(ops.Slice((0, 0), (1, 1), (3, keep)), inner.input("x", F32, (3, 7)))
        bodies.append(inner.finish({"y": inner.apply(Fn.MUL, part, float(keep))}))
    b, width = ops.GraphBuilder(), Symbol("width", 0, None)
    x, flag = b.input("x", F32, (3, 7)), b.input("flag", BOOL, ())
    chosen = b.add(ops.If(*bodies, (TensorType(F32, (3, width)),), (width,)), flag, b.apply(Fn.NEG, x))
    module = compiled(b.finish({"y": chosen, "t": b.transpose(chosen, (1, 0))}))

    data = normal(3, 7)
    for condition, keep in ((True, 2), (False, 5)):
        y, t = module(data, np.bool_(condition))
        np.testing.assert_array_equal(y, -data[:, :keep] * keep)
        np.testing.assert_array_equal(t, y.T)


def test_states_that_read_each_other_change_together():
    body, step = ops.GraphBuilder(), Symbol("step", 0, 5)
    first, second = body.input("a", F32, (4, 4)), body.input("b", F32, (4, 4))
    table = body.input("table", F32, (6, 4))
    row = body.add(ops.Slice((step, 0), (1, 1), (1, 4)), table)
    mixed = body.apply(Fn.TANH, body.apply(Fn.ADD, body.add(ops.MatMul(), first, second), row))
    results = {"go": body.constant(True), "a": body.transpose(second, (1, 0)), "b": mixed, "row": first}
    b = ops.GraphBuilder()
    x, y, z = b.input("x", F32, (4, 4)), b.input("y", F32, (4, 4)), b.input("z", F32, (6, 4))
    loop = ops.Loop(body.finish(results), step, 6, 2)
    trips, last, _, stack = b.add_all(loop, b.constant(True), x, y, b.apply(Fn.EXP, z))
    module = compiled(b.finish({"trips": trips, "last": last, "stack": stack}))

    inputs = normal(4, 4, seed=1), normal(4, 4, seed=2), normal(6, 4, seed=3)
    (p, q, _), seen = inputs, []
    for line in np.exp(inputs[2]):
        seen.append(p)
        p, q = q.T, np.tanh(p @ q + line)
    trips, last, stack = module(*inputs)
    assert trips == 6
    np.testing.assert_allclose(last, p, atol=1e-5)
    np.testing.assert_allclose(stack, seen, atol=1e-5)


def test_a_state_grows_from_nothing_until_the_data_says_stop():
    body, length = ops.GraphBuilder(), Symbol("length", 0, None)
    kept, value = body.input("kept", F32, (3, length)), body.input("value", F32, (3, 1))
    halved = body.apply(Fn.MUL, value, 0.5)
    peak = body.reshape(body.add(ops.Reduce(Fn.MAX, (0, 1)), halved), ())
    results = {
        "go": body.apply(Fn.LESS, 1.0, peak),
        "kept": body.add(ops.Concat(1), kept, value),
        "v": halved,
    }
    b = ops.GraphBuilder()
    x, start = b.input("x", F32, (3, 1)), b.input("start", BOOL, ())
    loop = ops.Loop(body.finish(results), Symbol("step", 0, None), None, 2, (length,))
    _, history, _ = b.add_all(loop, start, b.constant(np.zeros((3, 0), np.float32)), x)
    module = compiled(b.finish({"history": history}))

    for scale in (1e9, 3.0):
        value = np.abs(normal(3, 1)) * np.float32(scale)
        expected = [value]
        while (expected[-1] / 2).max() > 1:
            expected.append(expected[-1] / 2)
        np.testing.assert_array_equal(module(value, np.bool_(True)), np.hstack(expected))
    assert module(value, np.bool_(False)).shape == (3, 0)
