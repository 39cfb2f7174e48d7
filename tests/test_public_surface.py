"""What has shipped must be kept. These lists may grow, with the docs, but nothing may leave or change."""

import inspect
import json
import re
from pathlib import Path

import onnx
import pytest
import typer
from support import dynamic_models
from support.onnx_models import floats, make_model, node

import planish
from planish.cli import app, main

DOCS = "\n".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").glob("*.md"))
MODEL = make_model([node("Neg", "x")], {"x": ("n", 3)})

OPTIONS = "target='cpu', threads=None, shapes=None, dims=None, fast_algorithms=True, max_fused_ops=None"
CHECKS = (
    "golden=None, inputs=None, seed=0, tolerance=None, rtol=None, atol=None, every_kernel=True, "
    "sanitize=False, reproducer=None"
)
SIGNATURES = {
    "compile": f"(model, *, {OPTIONS})",
    "check": f"(model, *, {CHECKS}, {OPTIONS})",
    "load": "(path, *, threads=None)",
    "target": "(name='cpu', *, max_buffers=None)",
    "onnx_backend.prepare": "(model, device='CPU', **kwargs)",
    "onnx_backend.run_model": "(model, inputs, device='CPU', **kwargs)",
    "onnx_backend.run_node": "(node, inputs, device='CPU', outputs_info=None, **kwargs)",
    "onnx_backend.is_compatible": "(model, device='CPU', **kwargs)",
    "onnx_backend.supports_device": "(device)",
}
METHODS = {
    "__call__": "(*inputs)",
    "run": "(inputs, *, out=None)",
    "profile": "(inputs, *, out=None, runs=None)",
    "save": "(path)",
    "close": "()",
}

SHARED = "--target --shape --dim --fast-algorithms --no-fast-algorithms --max-fused-ops --input -i --json"
FLAGS = {
    "run": f"{SHARED} --threads --seed --output -o",
    "compile": f"{SHARED} --output -o",
    "check": f"{SHARED} --threads --seed --golden --tolerance --rtol --atol --every-kernel "
    "--no-every-kernel --sanitize --reproducer -o",
    "bench": f"{SHARED} --threads --seed --against --rounds --seconds --tolerance",
    "profile": f"{SHARED} --threads --seed --html --trace --runs --top",
    "inspect": f"{SHARED} --threads --stage --why",
    "targets": "--json",
}
JSON_KEYS = {
    "run m.onnx": "inputs outputs seed file",
    "compile m.onnx": "file bytes target kernels seconds",
    "check m.onnx": "model ok golden kernels nested_kernels sanitized trials fault reproducer",
    "bench m.onnx --rounds 1 --seconds 0.001": "model threads inputs engines tolerance ok",
    "profile m.onnx --runs 1": "model target threads inputs runs disturbed run_seconds kernel_seconds "
    "between_seconds roofline kernels",
    "inspect m.onnx": "target inputs outputs sizes assumptions measured allocates specialised weights_bytes "
    "threads workspace_bytes kernels",
}


def spelled(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(item):
    return {name for name in dir(item) if not name.startswith("_")}


def has(item, names):
    return set(names.split()) <= members(item)


def test_the_package_s_names():
    assert planish.__all__ == ["Module", "PlanishError", "Target", "check", "compile", "load", "target"]
    assert has(planish.PlanishError("cause", "way out"), "message hint")
    assert has(planish.target(), "name max_buffers")


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_s_arguments(name):
    owner = planish.onnx_backend if "." in name else planish
    assert spelled(getattr(owner, name.rpartition(".")[2])) == SIGNATURES[name]


@pytest.mark.parametrize("model", [MODEL, dynamic_models.summed()], ids=["compiled", "specialising"])
def test_every_module_has_the_same_members(model):
    module = planish.compile(model)
    assert isinstance(module, planish.Module)
    assert members(module) == {*METHODS, "inputs", "outputs", "kernels", "workspace_bytes"} - {"__call__"}
    assert {name: spelled(getattr(module, name)) for name in METHODS} == METHODS
    assert members(module.inputs[0]) == members(module.outputs[0]) == {"name", "dtype", "shape"}


def test_the_members_of_kernels_and_profiles():
    module = planish.compile(MODEL, threads=1)
    assert members(module.kernels[0]) == {"name", "buffers", "origins"}
    profile = module.profile({"x": floats(2, 3)}, runs=1)
    assert has(profile, "kernels kernel_seconds between_seconds run_seconds disturbed roofline as_dict")
    assert has(profile.kernels[0], "number name origins calls seconds share gflops operations gbps bytes")
    assert has(profile.kernels[0], "of_roofline bound")
    assert [spelled(method) for method in (profile.as_text, profile.write_trace, profile.write_html)] == [
        "(top=None)",
        "(path)",
        "(path, *, title='Profile')",
    ]


def test_the_members_of_a_check_s_report():
    report = planish.check(MODEL, golden=lambda fed: fed["x"])
    assert has(report, "ok trials fault kernels nested_kernels reproducer as_dict")
    assert has(report.fault, "cause summary kernel kernel_name origins comparison log")
    assert set(type(report.fault.cause)) == {"kernel", "sanitizer", "pass", "unstable", "golden", "rounding"}
    assert has(report.trials[0], "shapes ok outputs")
    (comparison,) = report.trials[0].outputs
    assert has(comparison, "name shape expected_shape wrong error worst")
    assert has(comparison.worst, "index got expected allowed")


def test_the_commands_and_their_flags():
    found = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)} - {"model"}
        for name, command in typer.main.get_command(app).commands.items()
    }
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_the_docs_name_every_flag():
    named = set(re.findall(r"--?[a-z-]+", DOCS))
    flags = {flag for flags in FLAGS.values() for flag in flags.split()}
    assert not {flag for flag in flags if not {flag, f"--no-{flag[2:]}"} & named}


@pytest.mark.parametrize("command", JSON_KEYS)
def test_the_keys_of_a_json_report(command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    with pytest.raises(SystemExit):
        main([*command.split(), "--json"])
    assert set(json.loads(capsys.readouterr().out)) == set(JSON_KEYS[command].split())
