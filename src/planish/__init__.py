"""Planish compiles trained neural networks into native code.

Only the names here are public. Every other module is internal, and may change in any release.
"""

from planish.checking import check
from planish.errors import PlanishError
from planish.module import Module, compile, load
from planish.targets import Target, target

__all__ = ["Module", "PlanishError", "Target", "check", "compile", "load", "target"]
__version__ = "0.1.0"
