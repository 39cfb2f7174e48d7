"""Find the sliding windows in a contraction's indices."""

from __future__ import annotations

from dataclasses import dataclass

from planish.ir import size as sizes
from planish.ir.kernel import Contraction, Stage
from planish.ir.size import Size, Symbol
from planish.schedules.bilinear import MOST_PRODUCTS


@dataclass(frozen=True)
class Slide:
    """The left operand's axis `own` is read at `output * stride + tap * dilation`; one of the two is 1."""

    own: int
    output: Symbol
    tap: Symbol
    taps: int
    stride: int
    dilation: int

    def patch_sizes(self) -> range:
        """How many outputs one of Winograd's algorithms can give at once."""
        if self.taps <= self.stride:
            return range(1, 2)
        return range(2, min(MOST_PRODUCTS + 1 - -(-self.taps // self.stride), 4) + 1)

    def patches(self, size: int) -> Size:
        """A patch's outputs lie `dilation` apart, so that they share inputs."""
        return sizes.ceil_divide(self.output.extent, size * self.dilation) * self.dilation

    def first_output(self, patch: Size, size: int) -> Size:
        return patch // self.dilation * size * self.dilation + patch % self.dilation


def slides_of(stage: Stage, anchor: Contraction) -> list[Slide]:
    """One for each axis of the depth but the last, which is the channel; or none if they do not all slide."""
    index, found = stage.operands[0].index, []
    for tap in anchor.depth[:-1]:
        own = next((number for number, at in enumerate(index) if tap in sizes.symbols(at)), None)
        output = next((x for x in anchor.rows if own is not None and x in sizes.symbols(index[own])), None)
        if own is None or output is None:
            return []
        stride, dilation = sizes.stride(index[own], output), sizes.stride(index[own], tap)
        if not (isinstance(stride, int) and isinstance(dilation, int) and isinstance(tap.extent, int)):
            return []
        if min(stride, dilation) != 1 or index[own] != output * stride + tap * dilation:
            return []
        found.append(Slide(own, output, tap, tap.extent, stride, dilation))
    return found
