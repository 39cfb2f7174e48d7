from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support import dynamic_models
from support.onnx_models import assert_close, floats, node

import planish
from planish import compiling, specialising

X = floats(3, 4, 5)


@pytest.fixture
def builds(monkeypatch):
    """The graphs that have been compiled."""
    graphs, build = [], compiling.build_graph
    monkeypatch.setattr(compiling, "build_graph", lambda graph, *a: graphs.append(graph) or build(graph, *a))
    return graphs


def test_each_axis_is_compiled_once_and_data_never_is(builds):
    module = planish.compile(dynamic_models.summed())
    assert [x.name for x in module.inputs] == ["x", "axes"] and module.kernels == () and not builds
    for seed, axis in enumerate((0, 2, 0, 2)):
        x = floats(3, 4, 5, seed=seed)
        assert_close(module(x, [axis]), x.sum(axis))
    assert len(builds) == 2 and module.kernels


def test_threads_that_arrive_together_compile_once(builds):
    module = planish.compile(dynamic_models.summed())
    with ThreadPoolExecutor(4) as pool:
        for n, y in enumerate(pool.map(lambda n: module(X, [n % 2]), range(12))):
            assert_close(y, X.sum(n % 2))
    assert len(builds) == 2


def test_the_least_recently_used_variant_makes_way(builds, monkeypatch):
    monkeypatch.setattr(specialising, "MOST_VARIANTS", 2)
    module = planish.compile(dynamic_models.summed())
    counts = []
    for axis in (0, 1, 0, 2, 0, 1):
        module(X, [axis])
        counts.append(len(builds))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_an_input_without_a_rank_is_compiled_for_each_rank_not_each_shape(builds):
    module = planish.compile(dynamic_models.rankless("Exp"))
    assert module.inputs[0].shape is None
    for shape in ((3, 4), (5, 9), (7,), (), (0,)):
        assert_close(module(floats(*shape)), np.exp(floats(*shape)))
    assert len(builds) == 4


def test_an_unsupported_operator_is_reported_before_any_call():
    model = dynamic_models.rankless()
    model.graph.node.append(node("Mystery", "y", "z"))
    with pytest.raises(planish.PlanishError, match="Mystery"):
        planish.compile(model)


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"x": X}, "'axes' is missing"),
        ({"x": X, "axes": [0.5]}, "not truncated"),
        ({"x": X, "axes": [7]}, "axis"),
        ({"x": X, "axes": [0, 1]}, "shape"),
        ({"x": X, "axes": None}, "None"),
    ],
)
def test_a_bad_deciding_input_is_named_and_does_no_harm(inputs, complaint):
    module = planish.compile(dynamic_models.summed())
    with pytest.raises(planish.PlanishError, match=complaint):
        module.run(inputs)
    assert_close(module(X, [1]), X.sum(1))


def test_a_saved_variant_refuses_other_values(tmp_path):
    module, path = planish.compile(dynamic_models.summed()), tmp_path / "m.planish"
    with pytest.raises(planish.PlanishError, match="call it with the inputs"):
        module.save(path)
    module(X, [1])
    module.save(path)
    loaded = planish.load(path)
    assert_close(loaded(X, np.array([1])), X.sum(1))
    with pytest.raises(planish.PlanishError, match=r"holds \[2\], but this module was compiled for \[1\]"):
        loaded(X, np.array([2]))


def test_later_changes_to_the_model_never_reach_the_module(tmp_path):
    model, path = dynamic_models.summed(), tmp_path / "m.onnx"
    onnx.save(model, path)
    from_memory, from_file = planish.compile(model), planish.compile(path)
    model.graph.node[0].op_type = "ReduceProd"
    onnx.save(model, path)
    assert_close(from_memory(X, [0]), X.sum(0))
    with pytest.raises(planish.PlanishError, match="has changed or gone"):
        from_file(X, [0])


def test_a_closed_module_compiles_nothing():
    with planish.compile(dynamic_models.summed()) as module:
        assert module.profile({"x": X, "axes": [0]}, runs=1).kernels
    with pytest.raises(planish.PlanishError, match="closed"):
        module(X, [0])
    assert "closed" in repr(module)


def test_check_compiles_for_each_set_of_inputs():
    report = planish.check(dynamic_models.summed(), inputs=[{"x": X, "axes": [n]} for n in (0, 2)])
    assert report.ok and [trial.outputs[0].shape for trial in report.trials] == [(4, 5), (3, 4)]
    with pytest.raises(planish.PlanishError, match="pass inputs="):
        planish.check(dynamic_models.summed())


def test_a_deciding_input_of_the_wrong_shape_is_refused_as_any_other_input_is():
    with pytest.raises(planish.PlanishError, match=r"'axes' has shape \(2,\), but the model takes \(1,\)"):
        planish.compile(dynamic_models.summed())(X, [0, 1])
