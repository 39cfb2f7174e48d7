import importlib.util
import json
import shutil
from dataclasses import replace

import handmade
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from planish.cli import bench

WEIGHT = np.random.default_rng(8).standard_normal((5, 7)).astype(np.float32)
X = np.random.default_rng(9).standard_normal((3, 5)).astype(np.float32)
QUICK = ("--rounds=1", "--seconds=0.01")

needs_peer = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs onnxruntime")


@pytest.fixture(autouse=True)
def model(planish_command):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"], "dense"), helper.make_node("Relu", ["h"], ["y"])]
    x, y = (
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["batch", k])
        for n, k in [("x", 5), ("y", 7)]
    )
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(WEIGHT, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), "net.onnx")
    np.save("x.npy", X)


def test_a_model_and_its_saved_module_give_the_right_outputs(planish_command):
    assert "net.planish" in planish_command("compile", "net.onnx", "--dim", "batch=1:8")
    for source in ("net.onnx", "net.planish"):
        planish_command("run", source, "--input", "x=x.npy", "-o", "out.npz")
        with np.load("out.npz") as results:
            np.testing.assert_allclose(results["y"], np.maximum(X @ WEIGHT, 0), atol=1e-5)
    assert "at most 8" in planish_command("run", "net.planish", "--dim", "batch=9", status=2)


def test_compile_never_overwrites_the_model(planish_command):
    assert "overwrite" in planish_command("compile", "net.onnx", "-o", "./net.onnx", status=2)


def test_inspect_applies_the_flags_and_prints_every_stage(planish_command):
    report = json.loads(planish_command("inspect", "net.onnx", "--shape", "x=4,5", "--json"))
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": [4, 7]}]
    assert any("dense" in kernel["origins"] for kernel in report["kernels"])
    for stage in planish_command("inspect", "net.onnx", "--stage", "list").split():
        assert planish_command("inspect", "net.onnx", "--stage", stage).strip()
    assert "choose one of" in planish_command("inspect", "net.onnx", "--stage", "nonesuch", status=2)


def test_native_code_that_passes_for_a_model_is_not_run(planish_command):
    handmade.module(handmade.copy()).save("m.planish")
    shutil.copy("m.planish", "disguised.onnx")
    assert "is a saved module" in planish_command("run", "disguised.onnx", status=2)


def test_a_missing_model_is_named(planish_command):
    assert "absent.onnx" in planish_command("run", "absent.onnx", status=2)


@needs_peer
def test_bench_agrees_with_a_peer(planish_command):
    report = json.loads(planish_command("bench", "net.onnx", "--against", "onnxruntime", *QUICK, "--json"))
    assert report["ok"] and report["engines"]["onnxruntime"]["difference"] < 1e-5


@needs_peer
def test_bench_exits_with_1_when_a_peer_disagrees(planish_command, monkeypatch):
    def skewed(*arguments, race=bench.race, **options):
        results = race(*arguments, **options)
        ours = results["planish"]
        return results | {"planish": replace(ours, outputs={"y": ours.outputs["y"] + 0.1})}

    monkeypatch.setattr(bench, "race", skewed)
    assert "outputs differ" in planish_command("bench", "net.onnx", "--against=onnxruntime", *QUICK, status=1)
