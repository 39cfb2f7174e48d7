"""How compile time and memory grow with the number of nodes, and a concat of thousands of inputs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import planish
from benchmarks.options import new_parser, positive_integer, run_command
from benchmarks.probe import peak_resident_bytes
from benchmarks.report import print_json, print_table, progress
from benchmarks.suite import PROJECT_ROOT, Tensors

Example = tuple[onnx.ModelProto, Tensors, np.ndarray]  # A model, its inputs and its expected output.


def _example(nodes: list[onnx.NodeProto], weights: Tensors, inputs: Tensors, result: np.ndarray) -> Example:
    graph = helper.make_graph(
        nodes,
        "scaling",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in inputs.items()],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, result.shape)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), inputs, result


def chain(count: int) -> Example:
    """Elementwise nodes in random order, so that no two kernels are alike."""
    random = np.random.default_rng(0)
    x = start = random.normal(size=(4, 4)).astype(np.float32)
    step = random.uniform(0.5, 1, (4, 4)).astype(np.float32)
    nodes = []
    for number, kind in enumerate(random.choice(["Add", "Mul", "Neg"], count)):
        nodes.append(helper.make_node(kind, [f"v{number}", *["step"] * (kind != "Neg")], [f"v{number + 1}"]))
        x = x + step if kind == "Add" else x * step if kind == "Mul" else -x
    return _example(nodes, {"step": step}, {"v0": start}, x)


def layers(count: int) -> Example:
    """Residual layers of four nodes, each with weights of its own."""
    random = np.random.default_rng(0)
    x = start = random.normal(size=(4, 16)).astype(np.float32)
    nodes, weights = [], {}
    for n in range(count // 4):
        weights[f"w{n}"] = w = random.normal(size=(16, 16)).astype(np.float32) / 64
        weights[f"b{n}"] = b = random.normal(size=16).astype(np.float32)
        nodes += [
            helper.make_node("MatMul", [f"v{n}", f"w{n}"], [f"product{n}"]),
            helper.make_node("Add", [f"product{n}", f"b{n}"], [f"biased{n}"]),
            helper.make_node("Add", [f"biased{n}", f"v{n}"], [f"sum{n}"]),
            helper.make_node("Tanh", [f"sum{n}"], [f"v{n + 1}"]),
        ]
        x = np.tanh(x @ w + b + x)
    return _example(nodes, weights, {"v0": start}, x)


def concat(count: int) -> Example:
    random = np.random.default_rng(0)
    inputs = {f"x{n}": random.normal(size=(2, 1 + n % 5)).astype(np.float32) for n in range(count)}
    node = helper.make_node("Concat", list(inputs), ["y"], axis=1)
    return _example([node], {}, inputs, np.concatenate(list(inputs.values()), 1))


KINDS: dict[str, Callable[[int], Example]] = {"chain": chain, "layers": layers, "concat": concat}


def probe(kind: str, count: int) -> dict[str, float]:
    model, inputs, expected = KINDS[kind](count)
    start = time.perf_counter()
    module = planish.compile(model)
    seconds = time.perf_counter() - start
    error = np.abs(module(*inputs.values()) - expected).max() / np.abs(expected).max()
    return {"seconds": seconds, "peak_bytes": peak_resident_bytes(), "error": float(error)}


def measure(kind: str, count: int) -> dict[str, float]:
    """In a fresh process, with an empty cache."""
    progress(f"{kind} of {count}")
    command = [sys.executable, "-m", "benchmarks.scaling", "--probe", kind, "--nodes", str(count)]
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "PLANISH_CACHE_DIR": empty}
        result = subprocess.run(
            command, cwd=PROJECT_ROOT, env=environment, stdout=subprocess.PIPE, check=True
        )
    return dict(json.loads(result.stdout))


def main() -> bool:
    parser = new_parser("benchmarks.scaling", __doc__)
    parser.add_argument("--nodes", nargs="+", type=positive_integer, default=[10_000, 100_000], metavar="N")
    parser.add_argument("--probe", choices=KINDS, help="take one measurement in this process")
    options = parser.parse_args()
    if options.probe:
        print(json.dumps(probe(options.probe, options.nodes[0])))
        return True
    cases = [(kind, count) for kind in ("chain", "layers") for count in options.nodes] + [("concat", 5000)]
    results = {f"{kind} of {count:,}": measure(kind, count) for kind, count in cases}
    if options.json:
        print_json({"results": results})
    else:
        rows = [
            [name, f"{x['seconds']:.1f} s", f"{x['peak_bytes'] / 2**20:.0f} MiB", f"{x['error']:.1e}"]
            for name, x in results.items()
        ]
        print_table("Cold compiles of large graphs", ["graph", "time", "peak memory", "error"], rows)
    return all(result["error"] <= 1e-4 for result in results.values())


if __name__ == "__main__":
    run_command(main)
