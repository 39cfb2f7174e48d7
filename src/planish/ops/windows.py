"""The geometry that convolution and pooling share. Tensors are (batch, channel, positions...)."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from planish.ir import size as sizes
from planish.ir.dtype import Array
from planish.ir.expression import Expr
from planish.ir.kernel import Operand, axes_for
from planish.ir.size import Shape, Size
from planish.ir.tensor import Value
from planish.ops.base import concrete, require
from planish.ops.movement import padded


@dataclass(frozen=True)
class Sliding:
    """On each axis, tap `t` of output `o` reads position `o * stride + t * dilation - before`.

    There are `outputs` of them. Whatever lies outside the input, at either end, is padding.
    """

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    outputs: Shape

    def __str__(self) -> str:
        return f"(taps={self.taps}, strides={self.strides}, dilations={self.dilations}, before={self.before})"

    def verify(self, source: Value) -> None:
        lengths = {len(part) for part in (self.taps, self.strides, self.dilations, self.before, self.outputs)}
        fits = lengths == {source.rank - 2} and source.rank > 2
        require(fits, f"a window of {self.taps} does not fit a tensor of shape {source.shape}")
        require(min(self.taps + self.strides + self.dilations) >= 1, "taps, strides and dilations start at 1")
        require(not any(sizes.at_most(n, -1) for n in self.before + self.outputs), "a size is negative")

    @property
    def spans(self) -> Shape:
        """The extent of the padded input that the windows cover."""
        parts = zip(self.outputs, self.strides, self.taps, self.dilations, strict=True)
        return tuple(sizes.maximum((count - 1) * s + (taps - 1) * d + 1, 0) for count, s, taps, d in parts)

    def operand(
        self, source: Value, filling: Expr, leading: Shape, outputs: Sequence[Size], taps: Sequence[Size]
    ) -> Operand:
        """The padded source, read at a batch and channel (`leading`), an output and a tap."""
        axes = axes_for(source.shape[:2] + self.spans, "p")
        parts = zip(outputs, self.strides, taps, self.dilations, strict=True)
        index = leading + tuple(o * stride + t * dilation for o, stride, t, dilation in parts)
        return Operand(axes, padded(source, axes, (0, 0, *self.before), filling), index)

    def views(
        self, source: Array, filling: float, symbols: Mapping[str, int]
    ) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each tap, what it reads at every output."""
        before, outputs = concrete(self.before, symbols), concrete(self.outputs, symbols)
        ends = zip(before, concrete(self.spans, symbols), source.shape[2:], strict=True)
        amounts = [(0, 0), (0, 0), *((a, max(span - a - extent, 0)) for a, span, extent in ends)]
        whole = np.pad(source, amounts, constant_values=np.asarray(filling, source.dtype))
        for tap in itertools.product(*map(range, self.taps)):
            parts = zip(tap, self.dilations, self.strides, outputs, strict=True)
            reached = [slice(t * d, t * d + count * s, s) for t, d, s, count in parts]
            yield tap, whole[slice(None), slice(None), *reached]
