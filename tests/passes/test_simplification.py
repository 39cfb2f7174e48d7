"""Constant folding, repeated code and the local rules."""

import random

import numpy as np
import pytest

from planish.errors import PlanishError
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.graph import format_graph
from planish.ir.size import Symbol
from planish.ops import (
    Broadcast,
    Concat,
    Conv,
    Gather,
    GatherElements,
    GatherND,
    Iota,
    MatMul,
    Pad,
    Pool,
    Reduce,
    Sizes,
    Slice,
    Sliding,
)
from planish.passes.simplification import simplify

BATCH, SEQ = Symbol("batch", 1, None), Symbol("seq", 1, None)


def test_a_folded_value_keeps_its_name_and_dead_code_goes(m):
    x = m.tensor(3)
    m.apply(Fn.EXP, x)
    root = m.apply(Fn.SQRT, m.constant([1, 4, 9], DType.F32))
    m.optimise(m.apply(Fn.SUB, x, root))
    assert m.node("constant").outputs == (root,)
    assert format_graph(m.graph).splitlines()[1:] == [
        "%1: float32[3] = constant(value=[1.0, 2.0, 3.0])",
        "%2: float32[3] = sub(%0, %1)  # 'node3'",
        "output 'y0' = %2",
    ]


def test_views_of_weights_share_their_memory(m):
    weights = m.weights(5, 7)
    m.optimise(m.add(Broadcast((4, 7, 5)), m.transpose(weights, (1, 0))))
    assert np.shares_memory(m.node("constant").op.array, m.array_of(weights))


def test_arithmetic_on_a_huge_broadcast_stores_one_row(m):
    wide = m.add(Broadcast((1 << 20, 1 << 20, 3)), m.weights(3))
    (node,) = simplify(m.finish({"y": m.reshape(m.apply(Fn.EXP, wide), (1 << 40, 3))})).nodes
    assert node.op.array.strides == (0, 4)


def test_a_fold_that_would_fill_memory_is_left_for_run_time(m):
    table = m.apply(Fn.MUL, m.weights(50_000, 1), m.weights(50_000))
    assert simplify(m.finish({"y": table})).nodes[-1].op.name == "mul"


def test_large_constants_stay_narrow(m):
    large, small = (m.constant(m.rng.normal(size=n), DType.F16) for n in (100_000, 10))
    assert m.optimise(m.cast(large, DType.F32), m.cast(small, DType.F32)) == ["cast"]


def test_a_bad_constant_index_names_its_node(m):
    y = m.add(Gather(0), m.weights(4), m.constant([1, 9]))
    with pytest.raises(PlanishError, match=r"node 'node2'.*index 9"):
        simplify(m.finish({"y": y}))


def test_repeated_code_is_shared_and_remembers_both_origins(m):
    x, weights = m.tensor(300), m.weights(300)
    twin = m.constant(m.array_of(weights).copy())
    assert m.optimise(m.apply(Fn.ADD, x, weights), m.apply(Fn.ADD, twin, x)) == ["add"]
    assert m.node("add").origins == ("node2", "node3")


def test_constants_that_differ_in_one_element_or_one_sign_stay_apart(m):
    x, weights = m.tensor(3000), m.weights(3000)
    other = m.array_of(weights).copy()
    other[1] += 1
    divisors = [weights, m.constant(other), 0.0, -0.0]
    assert m.optimise(*(m.apply(Fn.DIV, x, divisor) for divisor in divisors)) == ["div"] * 4


@pytest.mark.parametrize(
    ("function", "number", "left"),
    [
        (Fn.MUL, 1, []),
        (Fn.DIV, 1, []),
        (Fn.ADD, 0, []),
        (Fn.POW, 1, []),
        (Fn.MIN, np.inf, []),
        (Fn.MUL, 0, ["mul"]),
        (Fn.DIV, 8, ["mul"]),
        (Fn.DIV, 3, ["div"]),
        (Fn.DIV, 2.0**-140, ["div"]),
        (Fn.POW, 2, ["mul"]),
        (Fn.POW, 3, ["mul", "mul"]),
        (Fn.POW, 0.5, ["sqrt"]),
        (Fn.POW, -1, ["div"]),
        (Fn.POW, 2.5, ["pow"]),
    ],
)
def test_arithmetic_with_a_number(m, function, number, left):
    x = m.tensor(5, data=[np.nan, np.inf, -1.5, 0.25, 7])
    assert m.optimise(m.apply(function, x, number)) == left


def test_adding_larger_zeros_still_enlarges(m):
    assert m.optimise(m.apply(Fn.ADD, m.tensor(3, 1), m.constant(np.zeros(4, np.float32)))) == ["broadcast"]


@pytest.mark.parametrize("function", [Fn.AND, Fn.OR, Fn.XOR, Fn.EQUAL])
@pytest.mark.parametrize("known", [False, True])
def test_logic_with_a_known_operand(m, function, known):
    assert m.optimise(m.apply(function, m.constant([known] * 9), m.tensor(9, dtype=DType.BOOL))) in (
        [],
        ["not"],
    )


@pytest.mark.parametrize(
    ("types", "casts"),
    [
        ((DType.F32, DType.I32, DType.F32), 2),
        ((DType.F64, DType.F32, DType.F64), 2),
        ((DType.I64, DType.F64, DType.I64), 2),
        ((DType.I8, DType.U32, DType.I64), 2),
        ((DType.F16, DType.F32, DType.F16), 0),
        ((DType.BOOL, DType.I64, DType.F32), 1),
    ],
)
def test_only_exact_casts_are_skipped(m, types, casts):
    assert m.optimise(m.cast(m.cast(m.tensor(9, dtype=types[0]), types[1]), types[2])) == ["cast"] * casts


@pytest.mark.parametrize("seed", range(40))
def test_chains_of_views_keep_their_elements(m, seed):
    rng = random.Random(seed)
    x = m.tensor(2, 3, 4)
    for _ in range(8):
        shape = list(x.shape)
        at = rng.randrange(x.rank)
        match rng.choice(["transpose", "transpose", "split", "merge", "slice", "broadcast"]):
            case "transpose":
                x = m.transpose(x, rng.sample(range(x.rank), x.rank))
            case "split":
                factor = rng.choice([n for n in (1, 2, 3) if shape[at] % n == 0])
                x = m.reshape(x, [*shape[:at], factor, shape[at] // factor, *shape[at + 1 :]])
            case "merge":
                x = m.reshape(x, [*shape[:at], int(np.prod(shape[at : at + 2])), *shape[at + 2 :]])
            case "slice":
                starts, steps = [0] * x.rank, [1] * x.rank
                starts[at], steps[at] = shape[at] - 1, rng.choice([-1, -2])
                shape[at] = len(range(starts[at], -1, steps[at]))
                x = m.add(Slice(tuple(starts), tuple(steps), tuple(shape)), x)
            case "broadcast":
                x = m.add(Broadcast((2, *(3 if n == 1 else n for n in shape))), x)
    assert len(m.optimise(x)) <= 10


def test_transposing_keys_through_three_axes_is_one_transpose(m):
    flat = m.transpose(m.reshape(m.tensor(BATCH, 2, SEQ, 4), (BATCH * 2, SEQ, 4)), (0, 2, 1))
    assert m.optimise(m.reshape(flat, (BATCH, 2, 4, SEQ))) == ["transpose"]


def test_empty_pieces_vanish_and_nested_concats_merge(m):
    a, b, c = m.tensor(SEQ, 2), m.tensor(SEQ, 3), m.tensor(SEQ, 1)
    nothing = m.apply(Fn.EXP, m.add(Slice((0, 0), (1, 1), (SEQ, 0)), a))
    assert m.optimise(m.add(Concat(1), c, m.add(Concat(1), a, nothing, b))) == ["concat"]
    assert m.node("concat").inputs == (c, a, b)


def test_a_slice_of_one_piece_skips_the_concat(m):
    joined = m.add(Concat(0), m.tensor(3), m.tensor(4))
    assert m.optimise(m.add(Slice((3,), (1,), (4,)), joined)) == []
    assert m.optimise(m.add(Slice((2,), (1,), (4,)), joined)) == ["concat", "slice"]


@pytest.mark.parametrize(
    ("positions", "left"),
    [
        ([1, 3, 5], ["slice"]),
        ([4, 3, 2], ["slice"]),
        (-1, ["slice", "reshape"]),
        ([[0, 1], [2, 3]], ["slice", "reshape"]),
        ([2, 2], ["slice", "broadcast"]),
        ([-1, 0, 1], ["gather"]),
        ([0, 1, 3], ["gather"]),
        ([[0, 2], [1, 3]], ["gather"]),
        ([4, 5, 6, 5], ["gather"]),
    ],
)
def test_evenly_spaced_positions_need_no_lookup(m, positions, left):
    assert m.optimise(m.add(Gather(1), m.tensor(2, 7, 3), m.constant(positions))) == left


def test_gathered_elements_on_a_diagonal_stay_a_lookup(m):
    assert m.optimise(m.add(GatherElements(1), m.tensor(3, 3), m.constant([[0], [1], [2]]))) == [
        "gatherelements"
    ]


def test_a_table_read_by_a_range_must_be_long_enough(m):
    m.tensor(SEQ)
    assert m.optimise(m.add(Gather(0), m.weights(12, 3), m.add(Iota(SEQ)))) == ["slice"]
    assert list(map(str, m.graph.assumptions)) == ["seq <= 12"]


@pytest.mark.parametrize("flat", [False, True])
def test_a_padding_mask_is_never_widened_to_every_query(m, flat):
    mask, scores = m.tensor(BATCH, SEQ, dtype=DType.BOOL), m.tensor(BATCH, 2, SEQ, SEQ)
    rows = m.reshape(m.add(Iota(BATCH)), (BATCH, 1, 1, 1))
    columns = m.reshape(m.add(Iota(SEQ)), (1, 1, 1, SEQ))
    if flat:
        length = m.add(Sizes((SEQ,), ()))
        positions = m.apply(Fn.ADD, columns, m.apply(Fn.MUL, rows, length))
        picked = m.add(Gather(0), m.reshape(mask, (BATCH * SEQ,)), positions)
    else:
        shape = (BATCH, 1, 1, SEQ)
        pairs = (m.reshape(m.add(Broadcast(shape), x), (*shape, 1)) for x in (rows, columns))
        picked = m.add(GatherND(), mask, m.add(Concat(4), *pairs))
    always = m.apply(Fn.LESS_EQUAL, 0, m.reshape(m.add(Iota(SEQ)), (SEQ, 1)))
    wide = m.add(Broadcast((BATCH, 1, SEQ, SEQ)), m.apply(Fn.AND, always, picked))
    bias = m.apply(Fn.SELECT, wide, m.constant(0, DType.F32), -np.inf)
    assert m.optimise(m.apply(Fn.ADD, scores, bias)) == ["reshape", "select", "add"]
    assert m.node("select").outputs[0].shape == (BATCH, 1, 1, SEQ)


def test_a_causal_comparison_is_not_decided(m):
    m.tensor(SEQ)
    steps = m.add(Iota(SEQ))
    assert "less_equal" in m.optimise(m.apply(Fn.LESS_EQUAL, steps, m.reshape(steps, (SEQ, 1))))


def test_a_broadcast_that_is_summed_over_stays(m):
    wide = m.add(Broadcast((4, 3)), m.tensor(1, 3))
    outputs = m.add(Reduce(Fn.ADD, (0,)), wide), m.add(MatMul(), m.tensor(2, 4), wide)
    assert m.optimise(*outputs) == ["broadcast", "reduce", "matmul"]


@pytest.mark.parametrize(
    ("filling", "pool", "left"),
    [(0, False, ["conv"]), (1, False, ["pad", "conv"]), (0, True, ["pad", "pool"])],
)
def test_only_zeros_before_a_sum_become_implicit_padding(m, filling, pool, left):
    x = m.add(Pad((0, 0, 2), (0, 0, 1)), m.tensor(1, 3, 6), m.constant(filling, DType.F32))
    window = Sliding((3,), (2,), (1,), (1,), (5,))
    y = m.add(Pool(Fn.MAX, window), x) if pool else m.add(Conv(window), x, m.weights(4, 3, 3))
    assert m.optimise(y) == left
