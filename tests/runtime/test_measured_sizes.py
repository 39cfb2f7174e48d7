from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper
from support import dynamic_models
from support.onnx_models import assert_close, floats, node

import planish
from planish.runtime import memory


@pytest.fixture(scope="module")
def positives():
    return planish.compile(dynamic_models.positives(), threads=1)


def softmax_of_positives(x):
    powers = np.exp(x[x > 0])
    return powers / powers.sum()


def test_each_run_gets_an_output_of_its_own_length(positives):
    inputs = [floats(50), floats(7), -np.abs(floats(9)), floats(40_000), floats(50, seed=1)]
    results = [positives(x)[0] for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, softmax_of_positives(x))
        assert y.flags.writeable
    assert isinstance(positives.outputs[0].shape[0], str)


def test_a_second_run_allocates_no_block_again(monkeypatch):
    model = dynamic_models.positives()
    model.graph.node.append(node("TopK", "y two", "best _"))
    model.graph.initializer.append(numpy_helper.from_array(np.array([2]), "two"))
    model.graph.output[0].name = "best"
    module, inputs = planish.compile(model), {"x": floats(50)}
    module.run(inputs)
    asked, allocate = [], memory.new_block
    monkeypatch.setattr(
        memory, "new_block", lambda *a, lasting: asked.append(lasting) or allocate(*a, lasting=lasting)
    )
    module.run(inputs)
    assert not asked and module.workspace_bytes is None


def test_threads_do_not_share_blocks(positives):
    inputs = [floats(3000 + n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y, _) in zip(inputs, pool.map(positives, inputs), strict=True):
            assert_close(y, softmax_of_positives(x))


def test_out_takes_a_measured_output_only_in_its_exact_shape(positives):
    x = floats(50)
    y = np.empty((x > 0).sum(), np.float32)
    assert positives.run({"x": x}, out={"y": y})["y"] is y
    assert_close(y, softmax_of_positives(x))
    with pytest.raises(planish.PlanishError, match="depends on the data"):
        positives.run({"x": x}, out={"y": np.empty(50, np.float32)})


def test_a_saved_module_explains_a_size_that_the_data_gets_wrong(tmp_path):
    planish.compile(dynamic_models.reshaped()).save(tmp_path / "m.planish")
    module, x = planish.load(tmp_path / "m.planish"), floats(12)
    with pytest.raises(planish.PlanishError, match=r"but has (15 and 12|12 and 15).*'mould'"):
        module(x, [3, 5])
    assert_close(module(x, [3, 4]), x.reshape(3, 4))


@pytest.mark.parametrize("side", [2**22, 2**40])
def test_an_absurd_size_is_refused_and_the_module_lives_on(side):
    module, x = planish.compile(dynamic_models.expanded()), floats(1, 1)
    with pytest.raises(planish.PlanishError, match=r"depends on the data|the model needs"):
        module(x, [side, side])
    assert_close(module(x, [2, 3]), np.broadcast_to(x, (2, 3)))
