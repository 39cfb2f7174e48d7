"""What generated code refuses, and what it makes of a model's names."""

import dataclasses

import numpy as np
import pytest
from support.native import Binary
from support.platforms import PLATFORMS
from support.sketches import N, Sketch

from planish import ops
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Symbol
from planish.ir.tensor import Assumption
from planish.pipeline import Options, compile_graph
from planish.runtime.context import Status


def built(g, folder, name="gcc", change=lambda program: program):
    platform = PLATFORMS[name]
    return Binary(change(compile_graph(g.graph(), Options(platform.target))), platform, folder)


@pytest.mark.parametrize("platform", ["gcc", "c99", "aarch64"])
def test_a_bad_index_is_an_error_wherever_its_gather_is_fused(platform, tmp_path):
    g = Sketch()

    def rows():
        return g.add(ops.Gather(0), g.weights(7, 19), g.positions(7, 5))

    g.expect("rows", rows())
    g.expect("product", g.dense(rows(), 3))
    g.expect("residual", g.apply(Fn.ADD, g.dense(g.weights(5, 3), 19), rows()))
    g.expect("softmax", g.add(ops.Softmax(1), rows()))
    g.expect("elements", g.add(ops.GatherElements(1), g.weights(3, 7), g.positions(7, 3, 20011)))
    g.expect("tuples", g.add(ops.GatherND(), g.weights(7, 7, 2), g.positions(7, 4, 2)))
    good, calls, wanted = g.feeds(), [], []
    for name, index in ((name, i) for name in good for i in (7, -8, 2**32, 2**63 - 1, -(2**63))):
        bad = good[name].copy()
        bad.flat[-1] = index
        calls.append((good | {name: bad}, 3))
        wanted.append((Status.BAD_INDEX, index, 7))
    *failed, last = built(g, tmp_path, platform).run(*calls, (good, 3))
    assert [(result.status, result.value, result.limit) for result in failed] == wanted
    assert last.status is Status.OK


@pytest.mark.parametrize("length", [0, 1, N])
def test_an_index_into_an_empty_or_unit_axis_is_checked(length, tmp_path):
    g = Sketch()
    g.expect("y", g.add(ops.Gather(0), g.given(length, 9), g.exactly(np.array([1]))))
    (result,) = built(g, tmp_path).run((g.feeds(n=0), 1))
    assert (result.status, result.value) == (Status.BAD_INDEX, 1)


def test_an_index_whose_element_is_only_padding_is_not_read(tmp_path):
    g = Sketch()
    rows = g.add(ops.Gather(0), g.weights(7), g.positions(7, N))
    g.expect("y", g.add(ops.Pad((11,), (13,)), rows, g.constant(2, DType.F32)))
    examples = [g.feeds(n=n) for n in (0, 1, 9)]
    g.check(built(g, tmp_path), [(feeds, ops.evaluate_graph(g.graph(), feeds)) for feeds in examples])


def test_sizes_outside_their_ranges_or_assumptions_are_refused(tmp_path):
    g, bounded = Sketch(), Symbol("b", 2, 9)
    g.expect("y", g.add(ops.Concat(0), g.given(bounded), g.given(N)))
    g.assumptions.append(Assumption(N, bounded, False, "the test says so"))
    cases = {(2, 2): Status.OK, (9, 0): Status.OK} | dict.fromkeys([(1, 0), (10, 0), (3, 4)], Status.BAD_SIZE)
    results = built(g, tmp_path).run(*((g.feeds(b=b, n=n), 1) for b, n in cases))
    assert [result.status for result in results] == list(cases.values())


def test_a_short_workspace_is_refused(tmp_path):
    def understated(program):
        interface = dataclasses.replace(program.interface, arena_bytes=program.interface.arena_bytes - 64)
        return dataclasses.replace(program, interface=interface)

    g = Sketch()
    g.expect("y", g.add(ops.CumSum(0), g.add(ops.Softmax(1), g.given(9, 11))))
    (result,) = built(g, tmp_path, change=understated).run((g.feeds(), 1))
    assert (result.status, result.limit - result.value) == (Status.SMALL_WORKSPACE, 64)


@pytest.mark.parametrize("name", ["*/ not C /*", "a\n#error\\", "??/", "{0} %s \0 é", "task", "lane", "i0"])
def test_a_models_names_are_only_text(name, tmp_path):
    g = Sketch()
    g.origins = (name,)
    g.expect(name, g.add(ops.Softmax(1), g.given(3, Symbol(name, 0, 40))))
    feeds = g.feeds(**{name: 21})
    g.check(built(g, tmp_path, "c99"), [(feeds, ops.evaluate_graph(g.graph(), feeds))])


def test_a_model_of_many_dispatches_runs_them_all(tmp_path):
    g = Sketch()
    x = g.given(3, 5)
    for number in range(150):
        x = g.add(ops.Normalize((number % 2,), 0.5), g.apply(Fn.ADD, x, g.weights(3, 5)))
    g.expect("y", x)
    g.check(built(g, tmp_path), [(g.feeds(), ops.evaluate_graph(g.graph(), g.feeds()))])


def test_a_model_with_nothing_to_compute_runs(tmp_path):
    g = Sketch()
    g.expect("y", g.apply(Fn.EXP, g.given(0, 3)))
    g.check(built(g, tmp_path, "c99"), [(g.feeds(), {"y": np.zeros((0, 3), np.float32)})])
