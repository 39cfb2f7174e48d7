"""A model under check: each of its forms, and the very code that `planish.compile` would run."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto

from planish import compiling, hub
from planish.compiling import Step, silent
from planish.ir.program import Interface
from planish.options import CompileOptions
from planish.pipeline import Compilation
from planish.runtime.executable import Executable
from planish.runtime.image import Image, build_image


@dataclass(frozen=True)
class Subject:
    source: Path | ModelProto
    forms: Compilation
    threads: int

    @property
    def interface(self) -> Interface:
        return self.forms.program.interface

    @cached_property
    def image(self) -> Image:
        program = self.forms.program
        self.forms.step("compiling the C code")
        image = build_image(program, self.forms.options.target)
        if refusal := image.platform.refusal("the model"):
            raise refusal
        return image

    @cached_property
    def executable(self) -> Executable:
        return Executable(self.image, self.threads)


def open_subject(model: Any, options: CompileOptions, threads: int, step: Step = silent) -> Subject:
    source = hub.local_path(model) if isinstance(model, str | os.PathLike) else model
    graph = compiling.read_graph(source, options, step)
    return Subject(source, Compilation(graph, compiling.pipeline_options(options), step), threads)
