"""From a user's model to its graph, and on to a built image. Importing this imports the compiler."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from planish import hub, pipeline
from planish.errors import PlanishError
from planish.frontends import import_model
from planish.ir.dtype import Array
from planish.ir.graph import Graph
from planish.options import CompileOptions
from planish.runtime.image import Image, build_image
from planish.runtime.saved import is_saved_module

Step = Callable[[str], None]  # Told of each long step as it starts.


@dataclass(frozen=True)
class Choices:
    """What a call's inputs settle, for a model that leaves it open."""

    values: Mapping[str, Array] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)  # None stays symbolic.


def silent(step: str) -> None:
    """The `Step` of a caller that shows no progress."""


def read_graph(
    model: Any, options: CompileOptions, step: Step = silent, choices: Choices | None = None
) -> Graph:
    if isinstance(model, str | os.PathLike):
        model = hub.local_path(model)
        if is_saved_module(model):
            raise PlanishError(
                f"{str(model)!r} is a saved module, not a model",
                "if you trust its native code, open it with planish.load, or name it *.planish for a command",
            )
    step("reading the model")
    choices = choices or Choices()
    shapes = {**choices.shapes, **(options.shapes or {})}
    return import_model(model, shapes=shapes, dims=options.dims, values=choices.values)


def pipeline_options(options: CompileOptions) -> pipeline.Options:
    return pipeline.Options(
        options.target, fast_algorithms=options.fast_algorithms, max_fused_ops=options.max_fused_ops
    )


def build_graph(graph: Graph, options: CompileOptions, step: Step = silent) -> Image:
    program = pipeline.compile_graph(graph, pipeline_options(options), step=step)
    step("compiling the C code")
    return build_image(program, options.target)


def compile_model(model: Any, options: CompileOptions, step: Step = silent) -> Image:
    return build_graph(read_graph(model, options, step), options, step)
