"""The MODEL argument: a model to compile, or a module that was saved."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from planish import hub
from planish.errors import PlanishError
from planish.options import CompileOptions, compile_options
from planish.runtime.image import Image
from planish.runtime.saved import is_saved_module, load_image

SUFFIX = ".planish"
_MODEL_SUFFIXES = (".onnx", ".pb", ".tflite", ".pt2")


def names_saved_module(model: str) -> bool:
    """A saved module is native code, so a file that passes for a model is never run as one."""
    suffix = Path(model).suffix.lower()
    return suffix == SUFFIX or (suffix not in _MODEL_SUFFIXES and is_saved_module(Path(model)))


def refuse_options(model: str, options: CompileOptions) -> None:
    if options != compile_options():
        raise PlanishError(
            f"{model!r} is already compiled, so the compiler's flags cannot apply to it",
            "leave them out, or give the original model",
        )


def refuse_overwriting(model: str, path: Path) -> None:
    if os.path.realpath(path) == os.path.realpath(model):
        raise PlanishError(f"writing {str(path)!r} would overwrite the model", "give the file another name")


def open_image(model: str, options: CompileOptions, step: Callable[[str], None]) -> Image:
    """The model, ready to run. For a saved module, shapes and dims only size the inputs that are made up."""
    if names_saved_module(model):
        refuse_options(model, replace(options, shapes=None, dims=None))
        return load_image(hub.local_path(model))

    from planish.compiling import compile_model

    return compile_model(model, options, step)
