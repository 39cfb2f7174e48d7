"""ONNX Runtime as checks and races use it. No compiled model ever calls it."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

from planish.ir.dtype import Array, DType

# It gives the bytes of these types as uint8.
_FLOAT8 = {f"tensor({d.value.replace('_', '')})": d for d in DType if d.is_float and d.bits == 8}


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def onnxruntime_outputs(session: Any, results: Sequence[Any]) -> dict[str, Array]:
    """The results of `session.run`, named and typed as `Module.run` gives them."""
    outputs: dict[str, Array] = {}
    for port, result in zip(session.get_outputs(), results, strict=True):
        if isinstance(result, list):
            outputs |= {f"{port.name}[{n}]": item for n, item in enumerate(result)}
        elif result is not None:
            outputs[port.name] = result.view(_FLOAT8[port.type].numpy) if port.type in _FLOAT8 else result
    return outputs
