"""`planish run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from planish.cli import flags, terminal
from planish.cli.inputs import blaming_made_up_inputs, gather_inputs
from planish.cli.models import names_saved_module, open_image, refuse_overwriting
from planish.errors import PlanishError
from planish.ir.dtype import Array
from planish.module import Module
from planish.options import thread_count
from planish.runtime.arguments import widened
from planish.tensor_files import write_npz
from planish.text import json_number, plain


def run(
    model: flags.Model,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the outputs to this .npz file."),
    ] = None,
    seed: flags.Seed = 0,
    threads: flags.Threads = None,
    target: flags.Target = "cpu",
    shapes: flags.Shapes = None,
    dims: flags.Dims = None,
    fast_algorithms: flags.FastAlgorithms = True,
    max_fused_ops: flags.MaxFusedOps = None,
    as_json: flags.Json = False,
) -> None:
    """Run a model once, and summarise or write its outputs."""
    options = flags.options_from(target, shapes, dims, fast_algorithms, max_fused_ops)
    count = thread_count(threads)
    if output:
        refuse_overwriting(model, output)
        if output.suffix in (".npy", ".pb"):
            raise PlanishError(
                f"the outputs are written as .npz, which {str(output)!r} would misname",
                f"write -o {output.with_suffix('.npz')}",
            )
    with terminal.progress() as step:
        image = open_image(model, options, inputs, step)
        fed = gather_inputs(image.interface, inputs, seed, options if names_saved_module(model) else None)
        step("running")
        with Module(image, count) as module, blaming_made_up_inputs(inputs):
            results = module.run(fed)
        if output:
            write_npz(output, results)

    report = {
        kind: [_summary(name, array) for name, array in arrays.items()]
        for kind, arrays in (("inputs", fed), ("outputs", results))
    }
    if as_json:
        terminal.show_json(
            {**report, "seed": None if inputs else seed, "file": str(output) if output else None}
        )
        return
    rows: list[list[object]] = [["", "name", "type", "shape", "min", "mean", "max", ""]]
    for kind, summaries in report.items():
        rows += [[kind.removesuffix("s"), *_cells(summary)] for summary in summaries]
    terminal.show_table(rows)
    if fed and not inputs:
        print(f"The inputs were made up, with seed {seed}; pass your own with --input.")
    print(f"Wrote {plain(output)}" if output else "To keep the outputs, add -o FILE.npz.")


def _summary(name: str, array: Array) -> dict[str, Any]:
    """The figures are those of the finite elements."""
    with np.errstate(all="ignore"):
        values = widened(array)
        finite = values[np.isfinite(values)].astype(np.float64)
        figures = {
            label: json_number(float(figure(finite))) if finite.size else None
            for label, figure in (("min", np.min), ("mean", np.mean), ("max", np.max))
        }
    facts = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
    return facts | figures | {"not_finite": array.size - finite.size}


def _cells(summary: dict[str, Any]) -> list[object]:
    figures = ["-" if summary[label] is None else f"{summary[label]:.6g}" for label in ("min", "mean", "max")]
    warning = f"{summary['not_finite']} NaN or infinite" if summary["not_finite"] else ""
    return [summary["name"], summary["dtype"], summary["shape"], *figures, warning]
