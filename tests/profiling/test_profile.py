import json
import re

import handmade
import numpy as np
import pytest
from support.onnx_models import assert_close, floats, integers, make_model, node

import planish

TABLE, WEIGHTS = floats(1000, 32), floats(32, 48)


@pytest.fixture(scope="module")
def module():
    nodes = [node("Gather", "table ids", "rows", name="embed"), node("Softmax", "rows", "p", name="softmax")]
    nodes.append(node("MatMul", "p w", name="dense"))
    model = make_model(nodes, {"ids": (np.int64, "n")}, constants={"table": TABLE, "w": WEIGHTS})
    return planish.compile(model, threads=1)


def test_work_is_counted_at_the_sizes_of_the_call(module):
    for count in (12, 96):
        profile = module.profile({"ids": integers(0, 1000, count)}, runs=2)
        assert [(k.name, k.origins) for k in profile.kernels] == [(k.name, k.origins) for k in module.kernels]
        dense = profile.kernels[-1]
        assert 1 <= dense.operations / (2 * count * 32 * 48) < 1.5
        assert dense.bytes == 4 * (count * 32 + 32 * 48 + count * 48)
        assert 4 * count * 32 < profile.kernels[0].bytes < TABLE.nbytes, (
            "only some rows of the table are read"
        )


def test_the_figures_follow_from_one_another(module):
    profile = module.profile({"ids": integers(0, 1000, 50)}, runs=3)
    assert profile.runs == 3 and profile.between_seconds >= 0 and profile.roofline.gflops > 0
    assert sum(kernel.share for kernel in profile.kernels) == pytest.approx(1)
    for kernel in profile.kernels:
        assert kernel.gflops * kernel.seconds * 1e9 == pytest.approx(kernel.operations)
        assert kernel.gbps * kernel.seconds * 1e9 == pytest.approx(kernel.bytes)
        assert kernel.of_roofline > 0 and kernel.bound in ("compute", "memory")
    assert "softmax" in str(profile) and json.dumps(profile.as_dict(), allow_nan=False)


def test_outputs_go_where_they_would_in_a_run(module):
    inputs, strided = {"ids": integers(0, 1000, 5)}, np.zeros((48, 5), np.float32).T
    module.profile(inputs, out={"y": strided}, runs=1)
    assert_close(strided, module.run(inputs)["y"])


def test_a_saved_module_is_profiled_without_a_compiler(module, tmp_path):
    module.save(tmp_path / "m.planish")
    code = """import planish, sys
profile = planish.load(sys.argv[1], threads=1).profile({"ids": [3, 4]}, runs=1)
profile.write_html(sys.argv[2])
print(profile.kernels[-1].operations >= 4 * 32 * 48, profile.roofline, "needs a C" in str(profile))"""
    printed = handmade.python(code, tmp_path / "m.planish", tmp_path / "r.html", CC="absent")
    assert printed == "True None True"
    assert f"void {module.kernels[-1].name}(" in (tmp_path / "r.html").read_text()


def test_bad_calls_are_refused_as_in_a_run(module):
    for inputs, options, complaint in (
        ({}, {}, "missing"),
        ({"ids": [1000]}, {}, "index 1000"),
        ({"ids": [1]}, {"runs": 0}, "runs"),
    ):
        with pytest.raises(planish.PlanishError, match=complaint):
            module.profile(inputs, **options)


def test_a_model_without_kernels_has_a_profile(tmp_path):
    module = planish.compile(make_model([node("Relu", "x")], {"x": (0, 3)}), threads=1)
    profile = module.profile({"x": floats(0, 3)}, runs=1)
    profile.write_html(tmp_path / "r.html")
    profile.write_trace(tmp_path / "t.json")
    assert profile.kernels == () and "0 kernels" in str(profile)


def test_the_trace_nests_on_each_thread_and_keeps_nanoseconds(hostile_profile, hostile_names, tmp_path):
    hostile_profile.write_trace(tmp_path / "t.json")
    events = [e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert {"load", "allocate", "copy in", "copy out", "wait"} <= {event["name"] for event in events}
    assert {name for e in events if e["cat"] == "kernel" for name in e["args"]["origins"]} == set(
        hostile_names
    )
    assert all(any(name in event["name"] for event in events) for name in hostile_names)

    origin = min(span.begin for span in hostile_profile.spans)
    found = [(e["tid"], int(e["ts"] * 1000), int(e["ts"] * 1000) + int(e["dur"] * 1000)) for e in events]
    assert sorted(found) == sorted(
        (s.thread + 1, s.begin - origin, s.end - origin) for s in hostile_profile.spans
    )
    open_until = {}
    for thread, begin, end in found:
        stack = open_until[thread] = [stop for stop in open_until.get(thread, []) if stop > begin]
        assert all(end <= stop for stop in stack)
        stack.append(end)


def test_names_stay_inside_the_comments_of_the_c(hostile_profile):
    source = "".join(hostile_profile.sources.values())
    assert "/* </script><b> */" in source and r"/* *\/ */" in source
    code = re.sub(r"/\*.*?\*/", "", source, flags=re.DOTALL)
    assert "script" not in code and "img" not in code and "*/" not in code
