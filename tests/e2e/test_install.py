"""An installed Planish works away from the checkout, so no file it needs is left out of the package.

Only Planish itself is installed. Its dependencies and its build backend come from the environment
that runs the tests, which keeps these quick and off the network.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

CHECKOUT = Path(__file__).resolve().parents[2]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


def execute(*command: str | Path, folder: Path, environment: dict[str, str] | None = None) -> str:
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def write_dense_layer(folder: Path) -> np.ndarray:
    """Write `model.onnx` and its input `x.npy`, and return the output they should give."""
    random = np.random.default_rng(0)
    x = random.standard_normal((3, 20), dtype=np.float32)
    weights = random.standard_normal((20, 7), dtype=np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weights"], ["sums"]), helper.make_node("Tanh", ["sums"], ["y"])],
        "dense_layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (3, 20))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (3, 7))],
        [numpy_helper.from_array(weights, "weights")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), folder / "model.onnx")
    np.save(folder / "x.npy", x)
    return np.tanh(x @ weights)


def check_installation(requirement: str | Path, folder: Path) -> None:
    site = folder / "site"
    execute(*PIP, "install", *OFFLINE, "--target", site, requirement, folder=folder)
    environment = {**os.environ, "PYTHONPATH": str(site), "PLANISH_CACHE_DIR": str(folder / "cache")}

    locate = "import planish; print(planish.__file__)"
    location = execute(sys.executable, "-c", locate, folder=folder, environment=environment)
    assert Path(location.strip()).is_relative_to(site)
    assert (site / "planish" / "py.typed").is_file()

    expected = write_dense_layer(folder)
    arguments = ("run", "model.onnx", "--input", "x=x.npy", "-o", "outputs.npz")
    execute(site / "bin" / "planish", *arguments, folder=folder, environment=environment)
    with np.load(folder / "outputs.npz") as outputs:
        np.testing.assert_allclose(outputs["y"], expected, atol=1e-5)


def test_planish_runs_when_installed_from_a_wheel(tmp_path: Path) -> None:
    execute(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, CHECKOUT, folder=tmp_path)
    (wheel,) = tmp_path.glob("planish-*.whl")
    check_installation(wheel, tmp_path)


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="the source is not a git checkout")
@pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
def test_planish_runs_when_installed_from_git(tmp_path: Path) -> None:
    """This installs the last commit, so it also notices a file that was never added."""
    check_installation(f"git+{CHECKOUT.as_uri()}", tmp_path)
