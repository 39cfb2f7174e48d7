"""What most ops share: one result, and the common parts of type rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from planish.errors import InvalidIR
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.expression import Expr
from planish.ir.graph import Op
from planish.ir.kernel import Anchor, Axes, Map, Operand, Stage, Store, axes_for
from planish.ir.size import Shape, Size
from planish.ir.tensor import TensorType, Value


class SingleOp(Op):
    """An op with one result."""

    def result(self, inputs: Sequence[Value]) -> TensorType:
        raise NotImplementedError

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        raise NotImplementedError

    def infer(self, *inputs: Value) -> tuple[TensorType, ...]:
        return (self.result(inputs),)

    def evaluate(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> tuple[Array, ...]:
        return (self.compute(inputs, symbols),)


class MapOp(SingleOp):
    """An op each of whose result's elements is one expression of its inputs."""

    def element(self, inputs: Sequence[Value], output: Value, index: Axes) -> Expr:
        raise NotImplementedError

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        axes = axes_for(outputs[0].shape)
        return one_stage(Map(), (), outputs[0], self.element(inputs, outputs[0], axes))


def one_stage(anchor: Anchor, operands: Sequence[Operand], output: Value, value: Expr) -> tuple[Stage]:
    """A stage over `axes_for(output.shape)` that stores `value` there."""
    axes = axes_for(output.shape)
    return (Stage(anchor, axes, tuple(operands), (Store(output, axes, value),)),)


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise InvalidIR(complaint)


def common_dtype(inputs: Sequence[Value]) -> DType:
    found = list(dict.fromkeys(value.dtype for value in inputs))
    require(len(found) == 1, f"its inputs must have one type, but have {', '.join(map(str, found))}")
    return found[0]


def accumulating_dtype(inputs: Sequence[Value], *, floats_only: bool = False) -> DType:
    """The inputs' type, which must be fit to add up in: a front end widens 16-bit floats first."""
    dtype = common_dtype(inputs)
    fit = dtype is dtype.computed and (dtype.is_float if floats_only else dtype is not DType.BOOL)
    require(fit, f"it does not take {dtype}")
    return dtype


def require_axes(value: Value, axes: Sequence[int]) -> None:
    fit = list(axes) == sorted(set(axes)) and all(0 <= axis < value.rank for axis in axes)
    require(fit, f"axes {list(axes)} do not fit a tensor of type {value.type}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. Only a literal 1 stretches; other extents must be provably equal."""
    rank = max(map(len, shapes))
    result: list[Size] = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = {extent for extent in extents if extent != 1}
        require(len(distinct) <= 1, f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def trailing(index: Sequence[Size], rank: int) -> tuple[Size, ...]:
    """The part of a broadcast result's index that an input of this rank sees."""
    return tuple(index[len(index) - rank :])


def concrete(shape: Sequence[Size], symbols: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes.evaluate(extent, symbols) for extent in shape)
