"""Front ends: a model in some source format becomes a Graph."""

from __future__ import annotations

import os
from collections.abc import Mapping

from onnx import ModelProto

from planish.errors import PlanishError
from planish.frontends.dimensions import Bounds, Shapes
from planish.frontends.onnx import import_onnx
from planish.ir.dtype import Array
from planish.ir.graph import Graph

__all__ = ["import_model"]


def import_model(
    model: str | os.PathLike[str] | ModelProto,
    *,
    shapes: Shapes | None = None,
    dims: Mapping[str, Bounds] | None = None,
    values: Mapping[str, Array] | None = None,
) -> Graph:
    """Read a model, which is left as it is. `shapes` pins inputs; `dims` pins or bounds symbolic sizes.

    The inputs in `values` are read as those constants. They stay among the graph's inputs.
    """
    if not isinstance(model, str | os.PathLike | ModelProto):
        raise PlanishError(
            f"an object of type {type(model).__name__} is not a model",
            "pass the path of an ONNX file, or an onnx.ModelProto",
        )
    for option, given in (("shapes", shapes), ("dims", dims), ("values", values)):
        if given is not None and not isinstance(given, Mapping):
            raise PlanishError(f"{option} must be a dict keyed by name, not {given!r}")
    return import_onnx(model, shapes or {}, dims or {}, values or {})
