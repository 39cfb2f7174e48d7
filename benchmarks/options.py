"""The command line that the benchmarks share: their options and their exit status."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from benchmarks.suite import ALL_MODELS, Case, exported
from planish import PlanishError


@dataclass(frozen=True)
class Pace:
    """Each engine in a race gets `rounds` turns of about `seconds` each."""

    rounds: int
    seconds: float


def run_command(main: Callable[[], bool]) -> NoReturn:
    """Exit as `planish` does: 0 if the checks in `main` passed, 1 if not, and 2 if it could not run."""
    try:
        sys.exit(0 if main() else 1)
    except PlanishError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def positive_integer(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return value


def duration(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return value


def new_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {program}", description=description)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    return parser


def add_race_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", nargs="+", type=positive_integer, default=[1, 2], metavar="N", help="default: 1 2"
    )
    parser.add_argument(
        "--rounds", type=positive_integer, default=5, help="turns that each engine gets (default: 5)"
    )
    parser.add_argument("--seconds", type=duration, default=0.15, help="length of one turn (default: 0.15)")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", metavar="NAME", help=f"choose from: {' '.join(ALL_MODELS)}")
    parser.add_argument(
        "--folders",
        nargs="+",
        type=Path,
        default=[],
        metavar="FOLDER",
        help="your own models, each a folder with model.onnx, inputs.npz and expected.npz; "
        "they replace the default models, and add to --models",
    )


def chosen_cases(
    parser: argparse.ArgumentParser, options: argparse.Namespace, default: Sequence[str]
) -> list[Case]:
    """The models that `add_model_options` selects, exported if need be once all of them are known good."""
    names = options.models or ([] if options.folders else default)
    if unknown := [name for name in names if name not in ALL_MODELS]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(ALL_MODELS)}")
    own = [Case(folder.resolve()) for folder in options.folders]
    for case in own:
        if not case.is_complete():
            parser.error(f"{case.folder} must hold model.onnx, inputs.npz and expected.npz")
    return [exported(name) for name in names] + own
