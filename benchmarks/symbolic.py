"""Compile MiniLM once for every batch and length: check that it is right, and see what that costs in speed.

The exit status is 1 if a check fails. Speed does not affect it.
"""

import os
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import onnxruntime  # type: ignore[import-untyped]

import planish
from benchmarks.accuracy import TOLERANCE, output_error
from benchmarks.options import Pace, add_race_options, new_parser, run_command
from benchmarks.report import error_cell, print_json, print_table, progress, ratio_cell, time_cell
from benchmarks.standings import COLUMNS, ENGINES, Standing, run_race
from benchmarks.suite import Tensors
from planish import hub
from planish.racing import require_installed
from planish.racing.lane import time_round

MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
VOCABULARY = 30522
POSITIONS = 512
CHECKED_SHAPES = ((1, 1), (1, 7), (3, 129), (8, 256), (1, POSITIONS))
TIMED_SHAPES = ((1, 16), (1, 128), (8, 128))


@dataclass(frozen=True)
class Checks:
    errors: dict[str, float]
    refusal: str | None
    """The error raised for one token too many, if there was one."""
    processes_started: int
    """After the compile. A second call to the C compiler would be one."""

    @property
    def ok(self) -> bool:
        right = all(error <= TOLERANCE for error in self.errors.values())
        return right and self.refusal is not None and self.processes_started == 0


@dataclass(frozen=True)
class Pinning:
    """Seconds for one run of the symbolic module, and of one compiled for this shape alone."""

    name: str
    threads: int
    symbolic: float
    pinned: float


def tokens(batch: int, length: int) -> Tensors:
    """Seeded inputs in which each row has more padding than the one before."""
    random = np.random.default_rng([batch, length])
    lengths = length - np.arange(1, batch + 1) * length // (2 * batch + 2)
    return {
        "input_ids": random.integers(VOCABULARY, size=(batch, length)),
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": random.integers(2, size=(batch, length)),
    }


def reference_outputs(shapes: tuple[tuple[int, int], ...]) -> dict[tuple[int, int], Tensors]:
    session = onnxruntime.InferenceSession(hub.local_path(MODEL), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return {shape: dict(zip(names, session.run(names, tokens(*shape)), strict=True)) for shape in shapes}


def check(module: planish.Module) -> Checks:
    expected = reference_outputs(CHECKED_SHAPES)
    launches: list[str] = []

    def note_launch(event: str, _: tuple[object, ...]) -> None:
        if event in ("subprocess.Popen", "os.posix_spawn", "os.system"):
            launches.append(event)

    sys.addaudithook(note_launch)
    errors = {
        f"{batch}x{length}": output_error(module.run(tokens(batch, length)), outputs)
        for (batch, length), outputs in expected.items()
    }
    refusal = None
    try:
        module.run(tokens(1, POSITIONS + 1))
    except planish.PlanishError as error:
        refusal = str(error)
    return Checks(errors, refusal, len(launches))


def time_pinning(name: str, inputs: Tensors, threads: int, pace: Pace) -> Pinning:
    """The two modules share one thread pool, so they can take turns in this process."""
    shapes = {input_name: array.shape for input_name, array in inputs.items()}
    with (
        planish.compile(MODEL, threads=threads) as symbolic,
        planish.compile(MODEL, threads=threads, shapes=shapes) as pinned,
    ):
        runs = [partial(module.run, inputs) for module in (symbolic, pinned)]
        rounds = [[time_round(run, pace.seconds) for run in runs] for _ in range(pace.rounds)]
    return Pinning(name, threads, *map(statistics.median, zip(*rounds, strict=True)))


def print_results(checks: Checks, standings: list[Standing], pinnings: list[Pinning]) -> None:
    rows = [[shape, error_cell(error)] for shape, error in checks.errors.items()]
    print_table("One module, against ONNX Runtime's outputs", ["shape", "error"], rows)
    print(f"Processes started after the compile: {checks.processes_started}")
    print(f"Length {POSITIONS + 1}: {checks.refusal or 'WRONGLY ACCEPTED'}\n")

    rows = [[standing.name, str(standing.threads), *standing.cells()] for standing in standings]
    print_table("Every engine with symbolic shapes", ["shape", "threads", *COLUMNS], rows)

    rows = [
        [
            pinning.name,
            str(pinning.threads),
            time_cell(pinning.symbolic),
            time_cell(pinning.pinned),
            ratio_cell(pinning.symbolic / pinning.pinned),
        ]
        for pinning in pinnings
    ]
    print_table("Planish against itself", ["shape", "threads", "symbolic", "pinned", "symbolic/pinned"], rows)


def main() -> bool:
    parser = new_parser("benchmarks.symbolic", __doc__)
    add_race_options(parser)
    options = parser.parse_args()
    require_installed(ENGINES)
    pace = Pace(options.rounds, options.seconds)

    standings, pinnings = [], []
    with tempfile.TemporaryDirectory() as cache:
        # A warm cache could hide a second compile.
        os.environ["PLANISH_CACHE_DIR"] = cache
        progress(f"compiling and checking {MODEL}")
        with planish.compile(MODEL) as module:
            checks = check(module)
        for (batch, length), expected in reference_outputs(TIMED_SHAPES).items():
            name, inputs = f"{batch}x{length}", tokens(batch, length)
            for threads in options.threads:
                standings.append(run_race(name, MODEL, inputs, expected, threads, pace))
                pinnings.append(time_pinning(name, inputs, threads, pace))

    if options.json:
        results = [standing.as_json() for standing in standings]
        print_json({"checks": asdict(checks), "results": results, "pinning": list(map(asdict, pinnings))})
    else:
        print_results(checks, standings, pinnings)
    return checks.ok and all(standing.is_right for standing in standings)


if __name__ == "__main__":
    run_command(main)
