"""Pooling."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir.dtype import Array, DType
from planish.ir.expression import Fn
from planish.ir.kernel import Stage, Window, axes_for, result_slot
from planish.ir.tensor import TensorType, Value
from planish.ops.base import SingleOp, accumulating_dtype, one_stage, require
from planish.ops.reductions import REDUCERS
from planish.ops.windows import Sliding


@dataclass(frozen=True)
class Pool(SingleOp):
    """The MAX or the sum (ADD) of each window. Padding takes no part; an average divides afterwards."""

    function: Fn
    window: Sliding

    def result(self, inputs: Sequence[Value]) -> TensorType:
        self.window.verify(inputs[0])
        require(self.function in (Fn.MAX, Fn.ADD), f"there is no pooling by {self.function}")
        return TensorType(accumulating_dtype(inputs), inputs[0].shape[:2] + self.window.outputs)

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        nothing = ex.identity(self.function, DType.of(inputs[0].dtype)).value
        views = (view for _, view in self.window.views(inputs[0], nothing, symbols))
        return functools.reduce(REDUCERS[self.function], views)

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        axes, taps = axes_for(outputs[0].shape), axes_for(self.window.taps, "k")
        result = result_slot(outputs[0].dtype)
        source = self.window.operand(
            inputs[0], ex.identity(self.function, result.dtype), axes[:2], axes[2:], taps
        )
        return one_stage(Window(taps, self.function, result), [source], outputs[0], result)
