"""The arguments that several commands share, and their meaning as options."""

from __future__ import annotations

from typing import Annotated

import typer

from planish.errors import PlanishError
from planish.options import CompileOptions, compile_options

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model, hf://owner/repo/file, or a saved module.")
]
Target = Annotated[
    str, typer.Option("--target", metavar="NAME", help="What to compile for; see `planish targets`.")
]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Threads for one run. [default: usable cores]")
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=N,N...", help="Pin an input's shape. Repeatable.")
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N|LOW:HIGH", help="Pin or bound a symbolic size. Repeatable."),
]
FastAlgorithms = Annotated[
    bool, typer.Option("--fast-algorithms/--no-fast-algorithms", help="Allow methods such as Winograd's.")
]
MaxFusedOps = Annotated[
    int | None, typer.Option("--max-fused-ops", metavar="N", help="The most operations in one kernel.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A .npy, .npz or ONNX .pb file, or a folder of input_N.pb. Repeatable. [default: seeded inputs]",
    ),
]
DecidingInputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="An input whose value or rank decides the code. Repeatable.",
    ),
]
Seed = Annotated[
    int, typer.Option("--seed", metavar="N", min=0, help="The seed for inputs that are made up.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def options_from(
    target: str,
    shapes: list[str] | None,
    dims: list[str] | None,
    fast_algorithms: bool,
    max_fused_ops: int | None,
) -> CompileOptions:
    return compile_options(
        target, dict(map(_shape, shapes or ())), dict(map(_dim, dims or ())), fast_algorithms, max_fused_ops
    )


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    try:
        name, sizes = text.rsplit("=", 1)
        return name, tuple(int(size) for size in sizes.split(",")) if sizes else ()
    except ValueError:
        raise PlanishError(f"cannot read --shape {text!r}", "write it as in --shape x=1,3,224,224") from None


def _dim(text: str) -> tuple[str, int | tuple[int, int | None]]:
    try:
        name, size = text.rsplit("=", 1)
        if ":" not in size:
            return name, int(size)
        low, high = size.split(":")
        return name, (int(low or 1), int(high) if high else None)
    except ValueError:
        hint = "write it as in --dim batch=1 or --dim seq=1:512"
        raise PlanishError(f"cannot read --dim {text!r}", hint) from None
