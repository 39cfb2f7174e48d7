"""Random operators. Each bound is about five standard deviations of its statistic."""

import math

import numpy as np
import pytest
from onnx import TensorProto
from support.imported import run_graph, run_node
from support.onnx_models import floats, make_graph, make_model, node

import planish
from planish.frontends import import_model

COUNT = 200_000
BOUND = 5 / math.sqrt(COUNT)


def drawn(*nodes):
    return run_graph(import_model(make_model(nodes, {}, [each.output[0] for each in nodes], opset=22)), {})


def assert_uniform(samples):
    """Kolmogorov's test, and no correlation between neighbours."""
    assert np.abs(np.sort(samples) - np.linspace(0, 1, samples.size)).max() < BOUND / 2
    for lag in (1, 2, 8, 256):
        assert abs(np.corrcoef(samples[lag:], samples[:-lag])[0, 1]) < BOUND


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16])
def test_draws_have_their_distributions(dtype):
    found = drawn(
        node("RandomUniform", "", "u", shape=[COUNT], low=-2.0, high=6.0, dtype=dtype),
        node("RandomNormal", "", "n", shape=[COUNT], mean=1.0, scale=3.0, dtype=dtype),
    )
    assert_uniform((found["u"].astype(float) + 2) / 8)
    assert_uniform(0.5 + np.vectorize(math.erf)((found["n"].astype(float) - 1) / 3 / math.sqrt(2)) / 2)


def test_only_nodes_with_one_seed_are_correlated():
    seeds = {"a": {}, "b": {}, "c": {"seed": 1.0}, "d": {"seed": 2.0}, "e": {"seed": 2.0}}
    found = drawn(*(node("RandomUniform", "", name, shape=[COUNT], **seed) for name, seed in seeds.items()))
    assert np.abs(np.corrcoef([found[name] for name in "abcd"]) - np.eye(4)).max() < BOUND
    np.testing.assert_array_equal(found["d"], found["e"])


def test_compiled_noise_is_the_same_at_every_run_and_on_any_threads():
    model, x = make_model([node("RandomNormalLike", "x")], {"x": ("n", 301)}), floats(700, 301)
    alone, shared = (planish.compile(model, threads=threads) for threads in (1, 2))
    np.testing.assert_allclose(alone(x), run_graph(import_model(model), {"x": x})["y"], atol=1e-5)
    np.testing.assert_array_equal(alone(x), shared(x))


def test_each_iteration_of_a_loop_draws_afresh():
    inputs = {"i": np.int64(0), "go": np.True_}
    body = make_graph(
        [node("Identity", "go", "on"), node("RandomUniform", "", "u", shape=[500])], inputs, "on u"
    )
    model = make_model([node("Loop", "n t", body=body)], {"n": np.int64(0)}, "y", {"t": np.True_})
    assert_uniform(planish.compile(model)(np.int64(COUNT // 500)).ravel())


def test_bernoulli_follows_its_chances():
    chances = np.array([0, 0.1, 0.7, 1], np.float32)
    shares = run_node("Bernoulli", np.tile(chances, (COUNT, 1))).mean(0, np.float64)
    np.testing.assert_allclose(shares, chances, atol=BOUND / 2)
    assert (shares[0], shares[3]) == (0, 1)


@pytest.mark.parametrize("samples", [4, 2000])
def test_multinomial_follows_its_logits(samples):
    chances = np.array([0, 0.1, 0.45, 0, 0.25, 0.2, 0])
    with np.errstate(divide="ignore"):
        logits = np.tile(np.log(chances) + 300, (COUNT // samples, 1)).astype(np.float32)
    found = planish.compile(make_model([node("Multinomial", "x", sample_size=samples)], {"x": logits}))(
        logits
    )
    assert (found.dtype, found.shape) == (np.int32, (len(logits), samples))
    shares = np.bincount(found.ravel(), minlength=7) / COUNT
    np.testing.assert_allclose(shares, chances, atol=BOUND / 2)
    assert not shares[chances == 0].any()


def test_dropout_drops_and_rescales_only_when_training():
    x, ratio = floats(COUNT), np.float32(0.25)
    model = make_model([node("Dropout", "x r t", "y mask")], {"x": x, "r": ratio, "t": np.True_}, "y mask")
    module = planish.compile(model)
    y, mask = module(x, ratio, np.True_)
    assert abs(mask.mean() - 0.75) < BOUND / 2
    np.testing.assert_allclose(y, x * mask / 0.75, rtol=1e-6)
    y, mask = module(x, ratio, np.False_)
    assert mask.all()
    np.testing.assert_array_equal(y, x)
