import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import handmade
import numpy as np
import onnx
import pytest

from planish.ir.dtype import DType

A, B = np.random.default_rng(7).standard_normal((2, 6)).astype(np.float32)


@pytest.fixture
def files(planish_command):
    handmade.module(handmade.reverse_and_subtract()).save("pair.planish")
    handmade.module(handmade.lookup()).save("lookup.planish")
    np.save("a.npy", A)
    np.save("b=1.npy", B.astype(np.float64))
    np.savez("both.npz", b=B, a=A)
    os.mkdir("set")
    onnx.save_tensor(onnx.numpy_helper.from_array(A), "set/input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(B, "b"), "set/input_1.pb")


@pytest.mark.parametrize(
    "inputs",
    [
        ["b=b=1.npy", "a=a.npy"],
        ["a.npy", "b=1.npy"],
        ["both.npz"],
        ["b=both.npz", "a.npy"],
        ["set/input_1.pb", "set/input_0.pb"],
        ["set"],
    ],
)
def test_run_reads_each_kind_of_input_file(planish_command, files, inputs):
    planish_command("run", "pair.planish", *(f"--input={flag}" for flag in inputs), "-o", "out.npz")
    with np.load("out.npz") as results:
        np.testing.assert_array_equal(results["difference"], A - B, strict=True)
        np.testing.assert_array_equal(results["reversed"], A[::-1])


def test_run_makes_up_valid_inputs_of_the_size_asked_for(planish_command, files):
    report = json.loads(planish_command("run", "lookup.planish", "--dim", "seq=300", "--json"))
    assert report["outputs"][0]["shape"] == [1, 300, 4] and 0 < report["inputs"][0]["max"] < 50
    assert "(2, 5, 4)" in planish_command("run", "lookup.planish", "--shape", "ids=2,5")


@pytest.mark.parametrize("name", ["file", "allow_pickle", "a/b:0", "[red]y[/red]", "é"])
def test_any_output_name_is_printed_and_written_as_it_is(planish_command, name):
    handmade.module(handmade.copy(DType.BF16, names=("x", name))).save("m.planish")
    assert name in planish_command("run", "m.planish", "-o", "out.npz")
    with np.load("out.npz") as results:
        assert results.files == [name] and results[name].dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run absent.planish", "cannot read 'absent.planish'"),
        ("run pair.planish -i a=a.npy", "input 'b' is missing"),
        ("run pair.planish -i both.npz -i c=a.npy", "no input named 'c'"),
        ("run pair.planish -i both.npz -i a=a.npy", "given twice"),
        ("run pair.planish -i both.npz -i a.npy", "gives 3 arrays"),
        ("run pair.planish -i a=absent.npy", "cannot read 'absent.npy'"),
        ("run pair.planish -i pickled.npy", "not a valid .npy file"),
        ("run pair.planish -i junk.npz", "not a valid .npz file"),
        ("run pair.planish -i junk.pb", "not a valid .pb file"),
        ("run pair.planish -i pair.planish", "use a .npy"),
        ("run pair.planish -o absent/out.npz", "cannot write"),
        ("run pair.planish --threads 0", "threads must be"),
        ("run pair.planish --shape a", "cannot read --shape"),
        ("run pair.planish --dim n=x", "cannot read --dim"),
        ("run pair.planish --dim m=3", "no symbolic size named 'm'"),
        ("run pair.planish --max-fused-ops 2", "already compiled"),
        ("run lookup.planish --dim seq=513", "512 positions"),
        ("compile pair.planish", "already compiled"),
        ("inspect pair.planish --stage graph", "keeps no stages"),
        ("bench pair.planish --against abacus", "no engine 'abacus'"),
    ],
)
def test_a_bad_call_exits_with_2_and_one_message(planish_command, files, arguments, message):
    np.save("pickled.npy", np.array([{}], object))
    for junk in ("junk.npz", "junk.pb"):
        Path(junk).write_bytes(b"\xff junk")
    printed = planish_command(*arguments.split(), status=2)
    assert printed.startswith("error: ") and message in printed


def test_inspect_summarises_and_defuses_control_characters(planish_command, files):
    text = planish_command("inspect", "lookup.planish")
    assert "ids: int64 (batch, seq)" in text and "seq <= 512" in text
    assert "[bold]\\x1b[2J" in text and "\x1b" not in text
    report = json.loads(planish_command("inspect", "lookup.planish", "--json"))
    assert report["workspace_bytes"] is None and report["weights_bytes"] == 864
    assert report["kernels"][0] == {"name": "gather_0", "buffers": 3, "origins": ["embed"]}


def test_bench_times_a_saved_module(planish_command, files):
    report = json.loads(planish_command("bench", "pair.planish", "--rounds=2", "--seconds=0.01", "--json"))
    assert report["ok"] and len(report["engines"]["planish"]["rounds"]) == 2


def test_targets_says_which_run_here(planish_command):
    runs = {t["name"]: t["runs_here"] for t in json.loads(planish_command("targets", "--json"))["targets"]}
    assert runs["cpu"] and runs["generic"] and not (runs["aarch64"] and runs["x86-64-v3"])
    assert "x86-64-v4" in planish_command("targets")


def test_progress_shows_only_on_a_terminal(files):
    command = [sys.executable, "-m", "planish", "run", "pair.planish", "--json"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, device = pty.openpty()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=device, env=os.environ | {"TERM": "xterm"}
    ) as run:
        os.close(device)
        shown = b""
        with suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
        os.close(screen)
        assert b"running" in shown and json.load(run.stdout)["outputs"]
