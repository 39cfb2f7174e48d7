import json
from pathlib import Path

import handmade
import numpy as np
import onnx
import pytest
from support import faults
from support.onnx_models import floats, make_model, node

import planish


@pytest.mark.parametrize(
    ("plant", "origin"),
    [
        (faults.swapped_bindings, "mix_17"),
        (faults.wrong_constant, "mix_21"),
        (faults.skipped_kernel, "norm_13"),
        (faults.unwritten_tail, "mix_19"),
    ],
)
def test_a_fault_deep_in_a_model_is_traced_to_its_kernel(planish_command, monkeypatch, plant, origin):
    onnx.save(faults.deep_model(), "deep.onnx")
    kernels = planish.compile("deep.onnx").kernels
    number = next(n for n, kernel in enumerate(kernels) if origin in kernel.origins)
    assert len(kernels) >= 50

    plant(monkeypatch, origin)
    text = planish_command("check", "deep.onnx", "--reproducer", "case", status=1)
    assert f"kernel {number} ({kernels[number].name})" in text and repr(origin) in text
    assert origin in [each.name for each in onnx.load("case/model.onnx").graph.node]
    report = json.loads(planish_command("check", "deep.onnx", "--json", status=1))
    assert not report["ok"] and (report["fault"]["cause"], report["fault"]["kernel"]) == ("kernel", number)


def test_a_function_in_a_file_gives_the_golden_values(planish_command):
    onnx.save(make_model([node("Neg", "x")], {"x": ("n", 3)}), "neg.onnx")
    Path("mine.py").write_text(
        "def right(fed): return {'y': -fed['x']}\ndef wrong(fed): return {'y': fed['x']}\n"
    )
    np.save("x.npy", floats(6, 3))
    assert "x (6, 3)" in planish_command("check", "neg.onnx", "--golden", "mine.py:right", "-i", "x.npy")
    assert "worst element" in planish_command("check", "neg.onnx", "--golden", "mine.py:wrong", status=1)
    planish_command("check", "neg.onnx", "--golden", "mine.py:wrong", "--atol", "100")
    assert "no function 'other'" in planish_command(
        "check", "neg.onnx", "--golden", "mine.py:other", status=2
    )
    assert "mine.py:function" in planish_command("check", "neg.onnx", "--golden", "mine.py", status=2)


def test_a_saved_module_is_refused(planish_command):
    handmade.module(handmade.copy()).save("m.planish")
    assert "original model" in planish_command("check", "m.planish", status=2)


def test_inspect_says_why_two_nodes_are_not_fused(planish_command):
    nodes = [node("MatMul", "x w", "a", name="dense"), node("Relu", "a", "b", name="relu")]
    nodes += [
        node("Softmax", "b", "c", name="softmax"),
        node("Identity", "c", "d"),
        node("MatMul", "d w", name="last"),
    ]
    nodes += [node("Exp", "x", "z", name="aside")]
    onnx.save(make_model(nodes, {"x": (3, 5)}, "y z", {"w": floats(5, 5)}), "m.onnx")

    def why(*arguments, status=0):
        return planish_command("inspect", "m.onnx", "--why", *arguments, status=status)

    assert "are fused, in kernel 0" in why("dense", "relu")
    assert "more than 1 op" in why("dense", "relu", "--max-fused-ops", "1")
    assert "neither reads" in why("dense", "aside")
    assert "did you mean 'dense'" in why("dence", "relu", status=2)
    report = json.loads(why("last", "dense", "--json"))
    assert not report["fused"] and [item["tensor"] for item in report["between"]] == ["b", "c"]
    assert all(item["reason"] for item in report["between"])
