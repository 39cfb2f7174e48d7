import numpy as np
import pytest
from onnx import helper
from support.onnx_models import FLOAT, assert_close, floats, make_model, node

import planish

A, B = floats(3, 4), floats(4)


def test_inputs_go_by_position_or_name_and_so_do_outputs():
    model = make_model([node("Sub", "a b"), node("Neg", "b", "z")], {"a": A, "b": B}, "y z")
    prepared = planish.onnx_backend.prepare(model, "CPU", threads=1, rtol=1e-3)
    assert_close(prepared.run([A, B])[0], A - B)
    assert_close(prepared.run({"b": B, "a": A})["z"], -B)
    assert_close(planish.onnx_backend.run_model(model, [A, B]).y, A - B)


def test_a_node_runs_alone_with_an_input_left_out():
    (y,) = planish.onnx_backend.run_node(node("Clip", "x _ top"), [A, np.float32(0.25)])
    assert_close(y, np.minimum(A, np.float32(0.25)))
    (y,) = planish.onnx_backend.run_node(node("Squeeze", "x", axes=[0]), [A[None]], opset_version=11)
    assert_close(y, A)


def test_a_sequence_may_change_its_length_between_runs():
    model = make_model([node("SequenceInsert", "items b")], {"b": B})
    model.graph.input.append(helper.make_tensor_sequence_value_info("items", FLOAT, None))
    prepared = planish.onnx_backend.prepare(model)
    for items in ([floats(2), floats(5)], [], [floats(6), floats(3)]):
        (result,) = prepared.run([B, items])
        for got, want in zip(result, [*items, B], strict=True):
            assert_close(got, want)


def test_only_the_cpu_is_supported():
    assert planish.onnx_backend.supports_device("CPU") and not planish.onnx_backend.supports_device("CUDA:1")
    with pytest.raises(planish.PlanishError, match="CUDA"):
        planish.onnx_backend.prepare(make_model([node("Neg", "x")], {"x": A}), "CUDA")
