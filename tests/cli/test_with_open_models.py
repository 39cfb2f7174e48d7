"""The commands, on models whose code or sizes depend on their inputs, and on tiny element types."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import dynamic_models
from support.onnx_models import assert_close, floats, make_model, node

X = floats(3, 4, 5)


@pytest.fixture(autouse=True)
def files(planish_command):
    onnx.save(dynamic_models.summed(), "sum.onnx")
    np.savez("all.npz", x=X, axes=[2])
    np.save("axes.npy", [2])


@pytest.mark.parametrize("command", ["run", "compile", "inspect", "check", "profile", "bench"])
def test_a_deciding_input_is_asked_for_not_made_up(planish_command, command):
    assert "--input axes=" in planish_command(command, "sum.onnx", status=2)


def test_commands_compile_for_the_inputs_that_they_are_given(planish_command):
    planish_command("run", "sum.onnx", "--input", "all.npz", "-o", "y.npz")
    assert_close(np.load("y.npz")["y"], X.sum(2))
    assert "ok:" in planish_command("check", "sum.onnx", "--input", "all.npz")
    planish_command("compile", "sum.onnx", "--input", "axes=axes.npy")
    assert "the value of axes" in planish_command("inspect", "sum.planish")
    assert json.loads(planish_command("run", "sum.planish", "--json"))["outputs"][0]["shape"] == [3, 4]


def test_a_model_with_a_loop_can_be_inspected_and_run(planish_command):
    onnx.save(dynamic_models.recurrence(), "loop.onnx")
    assert "measures" in planish_command("inspect", "loop.onnx")
    assert "while" in planish_command("inspect", "loop.onnx", "--stage", "plan")
    assert "not fused" in planish_command("inspect", "loop.onnx", "--why", "mix", "after")
    assert "rows" in planish_command("run", "loop.onnx")


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.int4, ml_dtypes.uint2])
def test_tiny_types_come_from_pb_files_and_make_a_round_trip_through_npz(planish_command, dtype):
    x = np.random.default_rng(3).integers(0, 4, (3, 5)).astype(dtype)
    onnx.save(make_model([node("Transpose", "x")], {"x": x}, opset=25), "tiny.onnx")
    onnx.save_tensor(numpy_helper.from_array(x, "x"), "x.pb")
    planish_command("run", "tiny.onnx", "--input", "x.pb", "-o", "y.npz")
    np.save("x.npy", np.load("y.npz")["y"].T)
    planish_command("run", "tiny.onnx", "--input", "x.npy", "-o", "again.npz")
    np.testing.assert_array_equal(np.load("again.npz")["y"], x.T.astype(np.float32))
