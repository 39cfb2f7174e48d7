"""One race between Planish and both its peers, reduced to the figures that the tables show."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.accuracy import TOLERANCE, output_error
from benchmarks.options import Pace
from benchmarks.report import error_cell, progress, ratio_cell, time_cell
from benchmarks.suite import Tensors
from planish import PlanishError
from planish.racing import race

PEERS = ("onnxruntime", "openvino")
ENGINES = ("planish", *PEERS)
COLUMNS = (*ENGINES, "speed-up", "error")


@dataclass(frozen=True)
class Standing:
    name: str
    threads: int
    rounds: dict[str, tuple[float, ...]]
    """For each engine, each round's median seconds for one run. Empty if the race failed."""
    errors: dict[str, float]
    failure: str | None = None

    @property
    def seconds(self) -> dict[str, float]:
        return {engine: statistics.median(times) for engine, times in self.rounds.items()}

    @property
    def speed_up(self) -> float | None:
        """The faster peer's time over Planish's: above 1, Planish leads."""
        if self.failure:
            return None
        return min(self.seconds[peer] for peer in PEERS) / self.seconds["planish"]

    @property
    def is_right(self) -> bool:
        return self.errors.get("planish", math.inf) <= TOLERANCE

    def cells(self) -> list[str]:
        if self.failure:
            return ["-"] * (len(COLUMNS) - 1) + ["FAILED"]
        times = [time_cell(self.seconds[engine]) for engine in ENGINES]
        return [*times, ratio_cell(self.speed_up), error_cell(self.errors["planish"])]

    def as_json(self) -> dict[str, object]:
        return {**asdict(self), "seconds": self.seconds, "speed_up": self.speed_up}


def run_race(
    name: str, model: str | Path, inputs: Tensors, expected: Tensors, threads: int, pace: Pace
) -> Standing:
    """Race one model. A failure is recorded and not raised, so that it costs no other model its figures."""
    heading = f"{name}, threads={threads}"
    try:
        results = race(
            model, inputs, engines=ENGINES, threads=threads, rounds=pace.rounds, seconds=pace.seconds
        )
    except PlanishError as error:
        progress(f"{heading}: {error}")
        return Standing(name, threads, {}, {}, failure=str(error))
    rounds = {engine: result.rounds for engine, result in results.items()}
    errors = {engine: output_error(result.outputs, expected) for engine, result in results.items()}
    standing = Standing(name, threads, rounds, errors)
    progress(f"{heading}: {ratio_cell(standing.speed_up)}, error {error_cell(errors['planish'])}")
    return standing


def mean_speed_up(standings: Iterable[Standing]) -> float | None:
    """The geometric mean, or None if a race failed: leaving that one out would flatter the rest."""
    ratios = [standing.speed_up for standing in standings]
    if not ratios or None in ratios:
        return None
    return statistics.geometric_mean(ratio for ratio in ratios if ratio is not None)
