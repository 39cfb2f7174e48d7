"""From a user's model to its graph, and on to a built image. Importing this imports the compiler."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from planish import hub, pipeline
from planish.errors import PlanishError
from planish.frontends import import_model
from planish.ir.graph import Graph
from planish.ir.program import Program
from planish.options import CompileOptions
from planish.runtime.image import Image, build_image
from planish.runtime.saved import is_saved_module

Step = Callable[[str], None]  # Told of each long step as it starts.


def silent(step: str) -> None:
    """The `Step` of a caller that shows no progress."""


def read_graph(model: Any, options: CompileOptions, step: Step = silent) -> Graph:
    if isinstance(model, str | os.PathLike):
        model = hub.local_path(model)
        if is_saved_module(model):
            raise PlanishError(
                f"{str(model)!r} is a saved module, not a model",
                "if you trust its native code, open it with planish.load, or name it *.planish for a command",
            )
    step("reading the model")
    return import_model(model, shapes=options.shapes, dims=options.dims)


def pipeline_options(options: CompileOptions) -> pipeline.Options:
    return pipeline.Options(
        options.target, fast_algorithms=options.fast_algorithms, max_fused_ops=options.max_fused_ops
    )


def compile_program(model: Any, options: CompileOptions, step: Step = silent) -> Program:
    return pipeline.compile_graph(read_graph(model, options, step), pipeline_options(options), step=step)


def compile_model(model: Any, options: CompileOptions, step: Step = silent) -> Image:
    program = compile_program(model, options, step)
    step("compiling the C code")
    return build_image(program, options.target)
