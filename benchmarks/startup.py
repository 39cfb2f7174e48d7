"""Time a cold compile and a load with no compiler, and compare peak memory with ONNX Runtime's."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.accuracy import TOLERANCE
from benchmarks.options import add_model_options, chosen_cases, new_parser, positive_integer, run_command
from benchmarks.probe import Measurement
from benchmarks.report import error_cell, print_json, print_table, progress
from benchmarks.suite import PROJECT_ROOT, Case

DEFAULT_MODELS = ("resnet50", "minilm")


@dataclass(frozen=True)
class Startup:
    model: str
    compile: Measurement
    load: Measurement
    onnxruntime: Measurement

    @property
    def error(self) -> float:
        return max(self.compile.error, self.load.error)


def probe(step: str, case: Case, file: Path, threads: int, *, with_compiler: bool) -> Measurement:
    """Take one measurement in a fresh process with an empty compile cache."""
    command = [sys.executable, "-m", "benchmarks.probe", step, str(case.folder), str(file), str(threads)]
    progress(f"{case.name}: {step}")
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "PLANISH_CACHE_DIR": empty}
        if not with_compiler:
            environment |= {"PATH": empty, "CC": str(Path(empty, "no-compiler"))}
        result = subprocess.run(command, cwd=PROJECT_ROOT, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"{result.stderr}error: the '{step}' step failed on {case.name}")
    return Measurement(**json.loads(result.stdout))


def measure(case: Case, threads: int) -> Startup:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.planish")
        return Startup(
            case.name,
            compile=probe("compile", case, saved, threads, with_compiler=True),
            load=probe("load", case, saved, threads, with_compiler=False),
            onnxruntime=probe("onnxruntime", case, case.model_path, threads, with_compiler=False),
        )


def print_results(results: list[Startup]) -> None:
    headers = ["model", "cold compile", "import", "load", "peak", "ORT import", "ORT load", "ORT peak"]
    rows = [
        [
            result.model,
            f"{result.compile.seconds:.1f} s",
            *_load_cells(result.load),
            *_load_cells(result.onnxruntime),
            error_cell(result.error),
        ]
        for result in results
    ]
    print_table("Start-up, and peak memory of a load and one run", [*headers, "error"], rows)


def _load_cells(load: Measurement) -> list[str]:
    return [f"{load.import_seconds:.2f} s", f"{load.seconds:.2f} s", f"{load.peak_bytes / 2**20:.0f} MiB"]


def main() -> bool:
    parser = new_parser("benchmarks.startup", f"{__doc__} Default models: {' '.join(DEFAULT_MODELS)}.")
    add_model_options(parser)
    parser.add_argument("--threads", type=positive_integer, default=2, metavar="N", help="default: 2")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("peak memory is read from /proc, so this benchmark needs Linux")

    results = [measure(case, options.threads) for case in chosen_cases(parser, options, DEFAULT_MODELS)]
    if options.json:
        print_json({"threads": options.threads, "results": [asdict(result) for result in results]})
    else:
        print_results(results)
    return all(result.error <= TOLERANCE for result in results)


if __name__ == "__main__":
    run_command(main)
