import json
from pathlib import Path

import onnx
from support import faults


def test_profile_prints_a_table_and_writes_its_files(planish_command):
    onnx.save(faults.deep_model(2, rows="n"), "m.onnx")
    text = planish_command("profile", "m.onnx", "--runs=2", "--html=r.html", "--trace=t.json", "--threads=1")
    assert all(part in text for part in ("mix_1", "GFLOP/s", "between kernels", "median of 2 runs"))
    assert "norm_1" in Path("r.html").read_text() and json.loads(Path("t.json").read_text())["traceEvents"]

    planish_command("compile", "m.onnx")
    report = json.loads(
        planish_command("profile", "m.planish", "--dim=n=9", "--runs=1", "--threads=1", "--json")
    )
    assert report["inputs"] == {"x": [9, 19]} and report["kernels"][0]["origins"] == ["mix_0", "skip_0"]
    assert "overwrite" in planish_command("profile", "m.onnx", "--html", "m.onnx", status=2)
