"""Planish compiles trained neural networks into native code.

Only the names here are public. Every other module is internal, and may change in any release.
"""

import importlib
from types import ModuleType

from planish.checking import check
from planish.errors import PlanishError
from planish.module import Module, compile, load
from planish.targets import Target, target

__all__ = ["Module", "PlanishError", "Target", "check", "compile", "load", "target"]
__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    """`planish.onnx_backend` is imported on first use, since a saved module runs without importing onnx."""
    if name == "onnx_backend":
        return importlib.import_module("planish.onnx_backend")
    raise AttributeError(f"module 'planish' has no attribute {name!r}")
