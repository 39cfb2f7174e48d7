"""What commands print: reports on standard output; progress and errors on standard error."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

EXIT_CHECK_FAILED = 1
EXIT_BAD_CALL = 2


def plain(text: object) -> str:
    """The text with control characters spelled out, so that no name from a model can steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def plain_lines(text: str) -> str:
    return "\n".join(line if line.isprintable() else plain(line) for line in text.split("\n"))


def show_error(message: str) -> None:
    print(f"error: {plain_lines(message)}", file=sys.stderr)


def show_table(rows: Sequence[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped or cut, so that a name can be copied or searched for."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def show_json(report: object) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def json_number(number: float) -> float | None:
    """JSON has no infinity and no NaN."""
    return number if math.isfinite(number) else None


def describe_seconds(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds / 1e-6:.2f} us"


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A function that names the step under way. It shows only on a terminal, and leaves nothing behind."""
    if not sys.stderr.isatty():
        yield lambda step: None
        return

    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    # Redrawn seldom, since it shares the machine with whatever is being timed.
    display = Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    )
    with display:
        task = display.add_task("starting", total=None)
        yield lambda step: display.update(task, description=plain(step), refresh=True)
