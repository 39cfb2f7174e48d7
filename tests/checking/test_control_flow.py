from dataclasses import replace

import ml_dtypes
import pytest
from onnx import TensorProto
from support import dynamic_models, faults
from support.onnx_models import floats, make_model, node

import planish
from planish import passes
from planish.checking import sanitizer
from planish.ir.expression import Fn
from planish.ops import Elementwise


def test_both_branches_are_tried_and_the_report_says_how_they_were_judged():
    report = planish.check(dynamic_models.recurrence())
    assert report.ok and len(report.trials) == 2
    assert 0 < report.nested_kernels < report.kernels and "branches and loops" in str(report)


def test_loops_of_any_length_pass_under_the_sanitizers():
    inputs = [dynamic_models.recurrence_inputs(trips, trips == 5) for trips in (0, 1, 5)]
    assert planish.check(dynamic_models.recurrence(), inputs=inputs, sanitize=True).ok


def test_measured_sizes_pass_under_the_sanitizers_even_when_empty():
    inputs = [{"x": floats(67)}, {"x": -abs(floats(5))}]
    assert planish.check(dynamic_models.positives(), inputs=inputs, sanitize=True).ok


@pytest.mark.parametrize(("wrong", "blamed"), [("mix", "repeat"), ("taken", "choose"), ("after", "after")])
def test_a_wrong_kernel_in_a_body_is_traced_to_its_loop_or_branch(monkeypatch, wrong, blamed):
    faults.skipped_kernel(monkeypatch, wrong)
    report = planish.check(dynamic_models.recurrence(), inputs=dynamic_models.recurrence_inputs())
    assert report.fault.cause == "kernel" and blamed in report.fault.origins


def test_a_pass_that_changes_a_body_is_not_taken_for_rounding(monkeypatch):
    def negate(graph):
        nodes = (
            replace(n, op=Elementwise(Fn.NEG)) if n.op == Elementwise(Fn.TANH) else n for n in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes))

    monkeypatch.setattr(passes, "PASSES", (negate, *passes.PASSES))
    fault = planish.check(dynamic_models.recurrence(), inputs=dynamic_models.recurrence_inputs()).fault
    assert fault.cause == "pass" and "repeat" in fault.origins


def test_a_wrong_kernel_of_measured_size_is_found_and_cut_out(monkeypatch, tmp_path):
    faults.skipped_kernel(monkeypatch, "soften")
    report = planish.check(dynamic_models.positives(), reproducer=tmp_path)
    assert "soften" in report.fault.origins
    monkeypatch.undo()
    assert planish.check(tmp_path / "model.onnx", golden=tmp_path).ok


def test_the_sanitizer_sees_a_step_past_a_buffer_inside_a_loop(monkeypatch):
    class Shifted(sanitizer.Driver):
        def _dispatch(self, step):
            if "mix" in step.origins:
                shifted = replace(
                    step, bindings=tuple(replace(b, offset=b.offset + 16) for b in step.bindings)
                )
                self._dispatches[id(shifted)], step = self._dispatches[id(step)], shifted
            super()._dispatch(step)

    monkeypatch.setattr(sanitizer, "Driver", Shifted)
    inputs = dynamic_models.recurrence_inputs()
    fault = planish.check(dynamic_models.recurrence(), inputs=inputs, sanitize=True).fault
    assert fault.cause == "sanitizer" and "mix" in fault.origins and "outside" in fault.summary


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.int4])
def test_inputs_of_tiny_types_are_made_up_and_compared(dtype):
    nodes = [node("Cast", "x", to=TensorProto.FLOAT), node("Transpose", "x", "z")]
    assert planish.check(make_model(nodes, {"x": (dtype, 3, 19)}, "y z", opset=24)).ok
