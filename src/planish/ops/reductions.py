"""Ops that work along rows: reductions, softmax, normalisation and running sums."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.expression import Expr, Fn, Slot
from planish.ir.kernel import Reduction, Rows, Scan, Stage, Store, axes_for, operand, result_slot
from planish.ir.tensor import TensorType, Value
from planish.ops.base import SingleOp, accumulating_dtype, one_stage, require, require_axes

REDUCERS: dict[Fn, np.ufunc] = {Fn.ADD: np.add, Fn.MUL: np.multiply, Fn.MAX: np.maximum, Fn.MIN: np.minimum}


def _element(source: Value) -> Slot:
    return Slot("element", source.dtype)


def _reduction(name: str, function: Fn, value: Expr) -> Reduction:
    return Reduction(Slot(name, value.dtype), function, value)


def _rows(
    source: Value, output: Value, axes: Sequence[int], steps: Sequence[Reduction], value: Expr, *, whole: bool
) -> tuple[Stage]:
    """A stage that stores `value` for each element if `whole`, else for each row."""
    index = axes_for(source.shape)
    inner = tuple(index[axis] for axis in axes)
    kept = tuple(i for i in index if whole or i not in inner)
    store = Store(output, tuple(i if i in kept else 0 for i in index), value)
    return (Stage(Rows(inner, _element(source), tuple(steps)), kept, (operand(source, index),), (store,)),)


def _collapsed(source: Value, axes: Sequence[int], dtype: DType) -> TensorType:
    require_axes(source, axes)
    return TensorType(dtype, tuple(1 if axis in axes else n for axis, n in enumerate(source.shape)))


@dataclass(frozen=True)
class Reduce(SingleOp):
    """Reduces with ADD, MUL, MAX or MIN. The reduced axes stay, with extent 1."""

    function: Fn
    axes: tuple[int, ...]

    def result(self, inputs: Sequence[Value]) -> TensorType:
        require(self.function in REDUCERS, f"{self.function} is not a reduction")
        dtype = inputs[0].dtype if self.function in (Fn.MAX, Fn.MIN) else accumulating_dtype(inputs)
        return _collapsed(inputs[0], self.axes, dtype)

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        dtype = DType.of(inputs[0].dtype)
        wide = np.dtype(np.float64) if dtype.is_float else dtype.numpy
        start = ex.identity(self.function, dtype).value
        with np.errstate(all="ignore"):
            result = REDUCERS[self.function].reduce(inputs[0], self.axes, wide, keepdims=True, initial=start)
            return np.asarray(result).astype(dtype.numpy)

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        step = _reduction("result", self.function, _element(inputs[0]))
        return _rows(inputs[0], outputs[0], self.axes, [step], step.result, whole=False)


@dataclass(frozen=True)
class ArgReduce(SingleOp):
    """Where the first (or `last`) MAX or MIN lies on an axis that is not empty. NaN beats every number."""

    function: Fn
    axis: int
    last: bool = False

    def result(self, inputs: Sequence[Value]) -> TensorType:
        result = _collapsed(inputs[0], [self.axis], DType.I64)
        require(inputs[0].shape[self.axis] != 0, "an empty axis has no largest or smallest element")
        return result

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        find = np.argmax if self.function is Fn.MAX else np.argmin
        source = np.flip(inputs[0], self.axis) if self.last else inputs[0]
        found = np.asarray(find(source, self.axis, keepdims=True), np.int64)
        return np.asarray(source.shape[self.axis] - 1 - found) if self.last else found

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        x, choose = _element(inputs[0]), Fn.MAX if self.last else Fn.MIN
        best = _reduction("best", self.function, x)
        hit = ex.apply(Fn.OR, ex.apply(Fn.EQUAL, x, best.result), ex.apply(Fn.NOT, ex.apply(Fn.EQUAL, x, x)))
        position = ex.number(axes_for(inputs[0].shape)[self.axis], DType.I64)
        found = _reduction(
            "result", choose, ex.apply(Fn.SELECT, hit, position, ex.identity(choose, DType.I64))
        )
        return _rows(inputs[0], outputs[0], [self.axis], [best, found], found.result, whole=False)


def softmax(x: Array, axis: int, *, log: bool = False) -> Array:
    with np.errstate(all="ignore"):
        shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
        powers = np.exp(shifted)
        if log:
            rest = np.where(shifted == 0, 0, powers).sum(axis, np.float64, keepdims=True)
            ties = (shifted == 0).sum(axis, keepdims=True) - 1
            return np.asarray(shifted - np.log1p(rest + ties).astype(x.dtype))
        return np.asarray(powers / powers.sum(axis, np.float64, keepdims=True).astype(x.dtype))


@dataclass(frozen=True)
class Softmax(SingleOp):
    axis: int
    log: bool = False

    def result(self, inputs: Sequence[Value]) -> TensorType:
        require_axes(inputs[0], [self.axis])
        return TensorType(accumulating_dtype(inputs, floats_only=True), inputs[0].shape)

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        return softmax(inputs[0], self.axis, log=self.log)

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        x = _element(inputs[0])
        peak = _reduction("peak", Fn.MAX, x)
        shifted = ex.apply(Fn.SUB, x, peak.result)
        if self.log:  # The peak's own 1 stays out of the sum, where it would round a small rest away.
            zero, one = ex.literal(0, x.dtype), ex.literal(1, x.dtype)
            highest = ex.apply(Fn.EQUAL, shifted, zero)
            rest = _reduction("rest", Fn.ADD, ex.apply(Fn.SELECT, highest, zero, ex.apply(Fn.EXP, shifted)))
            peaks = _reduction("peaks", Fn.ADD, ex.apply(Fn.SELECT, highest, one, zero))
            others = ex.apply(Fn.ADD, rest.result, ex.apply(Fn.SUB, peaks.result, one))
            value = ex.apply(Fn.SUB, shifted, ex.apply(Fn.LOG1P, others))
            return _rows(inputs[0], outputs[0], [self.axis], [peak, rest, peaks], value, whole=True)
        total = _reduction("total", Fn.ADD, ex.apply(Fn.EXP, shifted))
        value = ex.apply(Fn.DIV, total.value, total.result)
        return _rows(inputs[0], outputs[0], [self.axis], [peak, total], value, whole=True)


@dataclass(frozen=True)
class Normalize(SingleOp):
    """`d / sqrt(mean(d * d) + epsilon)`, where `d` is the input, less its mean if `centre`.

    That is layer norm, or RMS norm without `centre`. Their scale and shift are ordinary elementwise ops.
    """

    axes: tuple[int, ...]
    epsilon: float
    centre: bool = True

    def result(self, inputs: Sequence[Value]) -> TensorType:
        require_axes(inputs[0], self.axes)
        return TensorType(accumulating_dtype(inputs, floats_only=True), inputs[0].shape)

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        x = inputs[0].astype(np.float64)
        if x.size:
            with np.errstate(all="ignore"):
                x = x - x.mean(self.axes, keepdims=True) if self.centre else x
                x = x / np.sqrt((x * x).mean(self.axes, keepdims=True) + self.epsilon)
        return np.asarray(x, inputs[0].dtype)

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        source, dtype = inputs[0], inputs[0].dtype
        count = ex.number(sizes.product(source.shape[axis] for axis in self.axes), dtype)
        x: Expr = _element(source)
        steps = []
        if self.centre:
            steps.append(_reduction("total", Fn.ADD, x))
            x = ex.apply(Fn.SUB, x, ex.apply(Fn.DIV, steps[0].result, count))
        steps.append(_reduction("squares", Fn.ADD, ex.apply(Fn.MUL, x, x)))
        spread = ex.apply(Fn.ADD, ex.apply(Fn.DIV, steps[-1].result, count), ex.literal(self.epsilon, dtype))
        scale = ex.apply(Fn.DIV, ex.literal(1, dtype), ex.apply(Fn.SQRT, spread))
        return _rows(source, outputs[0], self.axes, steps, ex.apply(Fn.MUL, x, scale), whole=True)


@dataclass(frozen=True)
class CumSum(SingleOp):
    """Each element becomes the sum of those up to and including it. Subclasses add up in other ways."""

    combine: ClassVar[np.ufunc] = np.add
    start: ClassVar[float] = 0
    axis: int

    def step(self, total: Expr, element: Expr) -> Expr:
        return ex.apply(Fn.ADD, total, element)

    def result(self, inputs: Sequence[Value]) -> TensorType:
        require_axes(inputs[0], [self.axis])
        dtype = accumulating_dtype(inputs, floats_only=math.isinf(self.start))
        return TensorType(dtype, inputs[0].shape)

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        with np.errstate(all="ignore"):
            return self.combine.accumulate(inputs[0], self.axis, inputs[0].dtype)

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        axes, x, result = axes_for(inputs[0].shape), _element(inputs[0]), result_slot(inputs[0].dtype)
        anchor = Scan(axes[self.axis], x, ex.literal(self.start, x.dtype), self.step(result, x), result)
        return one_stage(anchor, [operand(inputs[0], axes)], outputs[0], result)


@dataclass(frozen=True)
class CumProd(CumSum):
    combine: ClassVar[np.ufunc] = np.multiply
    start: ClassVar[float] = 1

    def step(self, total: Expr, element: Expr) -> Expr:
        return ex.apply(Fn.MUL, total, element)


@dataclass(frozen=True)
class LogCumSumExp(CumSum):
    combine: ClassVar[np.ufunc] = np.logaddexp
    start: ClassVar[float] = -math.inf

    def step(self, total: Expr, element: Expr) -> Expr:
        gap = ex.apply(Fn.NEG, ex.apply(Fn.ABS, ex.apply(Fn.SUB, total, element)))
        # Equal infinities would otherwise be NaN apart.
        gap = ex.apply(Fn.SELECT, ex.apply(Fn.EQUAL, total, element), ex.literal(0, gap.dtype), gap)
        return ex.apply(Fn.ADD, ex.apply(Fn.MAX, total, element), ex.apply(Fn.LOG1P, ex.apply(Fn.EXP, gap)))
