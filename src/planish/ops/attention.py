"""Scaled dot-product attention."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planish.ir import expression as ex
from planish.ir import kernel
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.expression import Expr, Fn, Slot
from planish.ir.kernel import Stage, axes_for, operand, result_slot
from planish.ir.tensor import TensorType, Value
from planish.ops.base import SingleOp, accumulating_dtype, broadcast_shapes, one_stage, require, trailing
from planish.ops.reductions import softmax


@dataclass(frozen=True)
class Attention(SingleOp):
    """`softmax(masked(scale * queries @ keys.T)) @ values`, with leading axes that broadcast.

    Queries are (..., m, d), keys (..., n, d) and values (..., n, e). One further input follows for each of
    `masks`, and broadcasts to the scores. They apply in order: where the entry is None, the input is added;
    where it is a number, the input is boolean and scores where it is false become that number.
    """

    scale: float
    masks: tuple[float | None, ...] = ()
    zero_undefined: bool = False  # A row whose softmax is NaN, as a fully masked one's is, gives zeros.

    def result(self, inputs: Sequence[Value]) -> TensorType:
        queries, keys, values = inputs[:3]
        fits = min(queries.rank, keys.rank, values.rank) >= 2
        fits = fits and queries.shape[-1] == keys.shape[-1] and keys.shape[-2] == values.shape[-2]
        require(fits, f"queries {queries.shape}, keys {keys.shape} and values {values.shape} do not fit")
        dtype = accumulating_dtype(inputs[:3], floats_only=True)
        batch = broadcast_shapes(*(value.shape[:-2] for value in inputs[:3]))
        scores = (*batch, queries.shape[-2], keys.shape[-2])
        require(len(inputs) == 3 + len(self.masks), "it needs one input for each mask")
        for mask, filling in zip(inputs[3:], self.masks, strict=True):
            fits = mask.dtype is (dtype if filling is None else DType.BOOL)
            require(
                fits and broadcast_shapes(mask.shape, scores) == scores, f"a mask of {mask.type} is unfit"
            )
        return TensorType(dtype, (*scores[:-1], values.shape[-1]))

    def compute(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> Array:
        queries, keys, values = inputs[:3]
        with np.errstate(all="ignore"):
            scores = queries @ keys.swapaxes(-1, -2) * self.scale
            for mask, filling in zip(inputs[3:], self.masks, strict=True):
                scores = scores + mask if filling is None else np.where(mask, scores, filling)
            weights = softmax(scores, -1)
            if self.zero_undefined:
                weights = np.where(np.isnan(weights), 0, weights)
            return np.asarray(weights @ values)

    def lower(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[Stage, ...]:
        dtype = outputs[0].dtype
        *batch, query, channel = axes_for(outputs[0].shape)
        key, depth = sizes.axis("n", inputs[1].shape[-2]), sizes.axis("k", inputs[1].shape[-1])
        pairs = [(query, depth), (key, depth), (key, channel), *[(query, key)] * len(self.masks)]
        operands = [operand(x, trailing((*batch, *at), x.rank)) for x, at in zip(inputs, pairs, strict=True)]
        extras = tuple(Slot(f"mask{number}", mask.dtype) for number, mask in enumerate(inputs[3:]))
        product, result = Slot("product", dtype), result_slot(dtype)
        if self.scale != 1:
            scaled = ex.apply(Fn.MUL, operands[0].value, ex.literal(self.scale, dtype))
            operands[0] = dataclasses.replace(operands[0], value=scaled)
        score: Expr = product
        for mask, filling in zip(extras, self.masks, strict=True):
            if filling is None:
                score = ex.apply(Fn.ADD, score, mask)
            else:
                score = ex.apply(Fn.SELECT, mask, score, ex.literal(filling, dtype))
        anchor = kernel.Attention(key, depth, product, extras, score, self.zero_undefined, result)
        return one_stage(anchor, operands, outputs[0], result)
