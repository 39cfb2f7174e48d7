"""Where tensors lie: the arena, reuse in place, layouts and weights."""

import itertools
import random

import numpy as np
import pytest
from support.kernel_cases import relu
from support.native import Binary, Platform
from support.sketches import M, N, Sketch

from planish import ops
from planish.ir import size as sizes
from planish.ir.expression import Fn
from planish.ir.layout import Layout
from planish.ir.program import ALIGNMENT
from planish.pipeline import Compilation, Options
from planish.planning.arena import Lifetime, place
from planish.targets import target


def compiled(g, y, **options):
    g.expect("y", y)
    return Compilation(g.graph(), Options(target("cpu"), **options))


@pytest.mark.parametrize("seed", range(6))
def test_blocks_in_use_together_never_overlap_at_any_size(seed):
    pick, lifetimes = random.Random(seed), {}
    for number in range(60):
        first, factor = pick.randrange(150), pick.choice([1, 1, 1, N, M, N * M, sizes.maximum(N - 70, 0)])
        lifetimes[str(number)] = Lifetime(factor * pick.randrange(500), first, first + pick.randrange(80))
    offsets, total = place(lifetimes)
    for n, m in [(0, 1), (1, 300), (300, 1), (7, 9)]:
        symbols, spans = {"n": n, "m": m}, []
        for name, life in lifetimes.items():
            start = sizes.evaluate(offsets[name], symbols)
            spans.append((start, start + sizes.evaluate(life.bytes, symbols), life))
        assert all(start % ALIGNMENT == 0 for start, _, _ in spans)
        assert max(stop for _, stop, _ in spans) <= sizes.evaluate(total, symbols)
        for (a, a_stop, one), (b, b_stop, other) in itertools.combinations(spans, 2):
            assert max(a, b) >= min(a_stop, b_stop) or one.last < other.first or other.last < one.first


def layers(g, rows, count):
    x = g.given(rows, 32)
    for _ in range(count):
        x = relu(g, g.dense(x, 32))
    return x


@pytest.mark.parametrize("rows", [50, N])
def test_a_chain_of_layers_needs_room_for_two(rows):
    g = Sketch()
    assert sizes.evaluate(compiled(g, layers(g, rows, 9)).plan.arena_bytes, {"n": 50}) <= 2 * 50 * 32 * 4


def test_a_map_overwrites_an_operand_that_it_is_the_last_to_read():
    g = Sketch()
    x = g.given(1024)
    for function in (Fn.SIN, Fn.TANH, Fn.EXP, Fn.COS):
        x = g.apply(function, x)
    assert compiled(g, x, max_fused_ops=1).plan.arena_bytes == 4096


@pytest.mark.parametrize("most", [None, 1, 2])
def test_no_operand_is_overwritten_while_it_is_needed(most, tmp_path):
    """Each step reads a dying tensor of its result's type, at other places than the one that it writes."""
    g = Sketch()
    square = g.add(ops.Softmax(1), g.given(24, 24))
    steps = [
        lambda x: g.transpose(x, (1, 0)),
        lambda x: g.add(ops.Slice((0, 23), (1, -1), (24, 24)), x),
        lambda x: g.add(ops.Slice((0, 0), (1, 1), (1, 24)), x),
        lambda x: g.add(ops.Gather(0), x, g.positions(24, 24)),
        lambda x: g.dense(x, 24),
        lambda x: g.add(ops.CumSum(0), x),
        lambda x: g.add(ops.Reduce(Fn.MAX, (0,)), x),
    ]
    for step in steps:
        square = g.add(ops.Normalize((1,), 0.25), g.apply(Fn.ADD, step(square), square))
    forms, feeds = compiled(g, square, max_fused_ops=most), g.feeds()
    binary = Binary(forms.program, Platform(target("cpu"), flags=("-O0",)), tmp_path)
    g.check(binary, [(feeds, ops.evaluate_graph(g.graph(), feeds))])


def test_convolutions_pass_their_results_on_without_a_conversion():
    def dispatches(count):
        g = Sketch()
        x = g.given(1, 24, 6, 6)
        for _ in range(count):
            x = g.pool(Fn.MAX, relu(g, g.conv(x, 24, (1, 1))), (3, 3), before=1)
        return len(compiled(g, x).plan.dispatches)

    assert dispatches(5) - dispatches(2) <= 6


def test_weights_are_packed_when_compiling_and_stored_once():
    g = Sketch()
    weights = g.transpose(g.weights(192, 40), (1, 0))
    products = (g.matmul(g.given(12, 40), weights) for _ in range(2))
    plan = compiled(g, g.apply(Fn.MUL, *products)).plan
    assert len(plan.dispatches) == 2
    assert plan.weights.nbytes < 2 * 192 * 40 * 4


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize(("blocked", "width"), [(0, 0), (0, 2), (1, 4), (2, 8)])
def test_a_layouts_offsets_find_what_it_packed(order, blocked, width):
    layout, array = Layout(order, blocked, width), np.arange(1, 106).reshape(3, 5, 7)
    packed = layout.pack(array)
    assert packed.shape == layout.stored_shape(array.shape)
    found = [packed.flat[layout.offset(index, array.shape)] for index in np.ndindex(array.shape)]
    assert found == list(range(1, 106))
