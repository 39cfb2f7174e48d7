"""Converters from ONNX operators to core ops, one module for each family."""

import importlib
import pkgutil

from planish.frontends.onnx.call import Family

OLDEST_OPSET = 7

# Each module in this package that has a `family` adds its operators.
_MODULES = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
FAMILIES: tuple[Family, ...] = tuple(module.family for module in _MODULES if hasattr(module, "family"))

OPERATORS = {name: operator for family in FAMILIES for name, operator in family.operators.items()}
