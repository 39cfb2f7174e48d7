"""Give each tensor a layout, and each kernel a template.

Afterwards every load and store is at one offset into a flat buffer. An operand that its template cannot
read as it is gets staged: packed now if it is constant, else by a map just before.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from planish.ir import expression as ex
from planish.ir import size as sizes
from planish.ir.control import regions
from planish.ir.dtype import Array, DType
from planish.ir.expression import Expr, Load
from planish.ir.kernel import Axes, Kernel, Map, Operand, Stage, Store, axes_for
from planish.ir.layout import Layout
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.passes.constants import compact
from planish.planning.constants import constant_operand, transformed
from planish.planning.fusion import Fusion
from planish.planning.preferences import layout_following
from planish.schedules import Machine, Staging, Template, axis_order, choose_template


@dataclass(frozen=True)
class Placement:
    """What a flat tensor holds."""

    value: Value
    layout: Layout
    array: Array | None = None  # A constant's elements, as stored.

    @property
    def bytes(self) -> Size:
        return sizes.product(self.layout.stored_shape(self.value.shape)) * self.value.dtype.bytes


@dataclass(frozen=True)
class LaidOut:
    kernels: tuple[tuple[Kernel, Template], ...]
    placements: Mapping[str, Placement]  # By name, which a flat tensor shares with its value.


def lay_out(fusion: Fusion, inputs: Sequence[Value], machine: Machine) -> LaidOut:
    planner = _Planner(fusion, machine, (*inputs, *fusion.pinned, *_enlarged_into_outputs(fusion)))
    for kernel in fusion.kernels:
        planner.add(kernel)
    return LaidOut(tuple(planner.kernels), planner.placements)


def _enlarged_into_outputs(fusion: Fusion) -> list[Value]:
    """What a map enlarges into a row-major tensor, as a last upsampling does: better transposed first."""
    maps = (kernel.stage for kernel in fusion.kernels if isinstance(kernel.stage.anchor, Map))
    written = {stage.writes[0]: stage for stage in maps}
    return [
        tensor
        for output in fusion.pinned
        if output in written
        for tensor in written[output].reads
        if tensor in written and 2 * sizes.typical(tensor.count) <= sizes.typical(output.count)
    ]


def _is_wide(constant: Array | None) -> bool:
    """Whether a template may transform an operand. That would double 16-bit weights, and then some."""
    return constant is not None and not DType.of(constant.dtype).is_half


class _Planner:
    def __init__(self, fusion: Fusion, machine: Machine, public: Iterable[Value]) -> None:
        self.constants = fusion.constants
        self.machine = machine
        self.placements = {value.name: Placement(value, Layout.row_major(value.rank)) for value in public}
        self.kernels: list[tuple[Kernel, Template]] = []
        self.staged: dict[tuple[Axes, Expr, Staging, int | None], Operand] = {}
        self.region = regions(fusion.controls)
        self.names = {x.name for kernel in fusion.kernels for x in kernel.stage.reads + kernel.stage.writes}
        self.names.update(self.placements)

    def add(self, kernel: Kernel) -> None:
        logical = kernel.stage
        operands = tuple(dataclasses.replace(x, value=self._flat(x.value, x.axes)) for x in logical.operands)
        stage = dataclasses.replace(logical, operands=operands)
        probes = (dataclasses.replace(s, value=self._flat(s.value, None)) for s in stage.stores)
        order = axis_order(dataclasses.replace(stage, stores=tuple(probes)))
        for store in stage.stores:
            layout = layout_following(store.index, order)
            self.placements.setdefault(store.tensor.name, Placement(store.tensor, layout))
        stores = (Store(*self._at(s.tensor, s.index), self._flat(s.value, order)) for s in stage.stores)
        stage = dataclasses.replace(stage, stores=tuple(stores))

        arrays = [constant_operand(operand, self.constants) for operand in logical.operands]
        template = choose_template(stage, self.machine, [_is_wide(array) for array in arrays])
        ready = list(stage.operands)
        for number, staging in template.stagings(stage).items():
            operand = stage.operands[number]
            # What a kernel stages may never have run, or be out of date, beyond its own straight-line code.
            region = self.region[kernel.section] if arrays[number] is None else None
            key = operand.axes, operand.value, staging, region
            if key not in self.staged:
                self.staged[key] = self._stage(operand, staging, arrays[number], kernel)
            ready[number] = dataclasses.replace(self.staged[key], index=operand.index)
        stage = dataclasses.replace(stage, operands=tuple(ready))
        self.kernels.append((dataclasses.replace(kernel, stage=stage), template))

    def _stage(self, operand: Operand, staging: Staging, array: Array | None, reader: Kernel) -> Operand:
        used = ex.symbols_of(operand.value)
        if staging.transforms:
            assert array is not None
            array = transformed(array, staging.transforms)
            operand = dataclasses.replace(operand, axes=axes_for(array.shape, "p"))
            used = frozenset(operand.axes)
        layout = staging.layout
        kept = [a in used or (layout.width and layout.blocked == n) for n, a in enumerate(operand.axes)]
        index = tuple(a if keep and a.extent != 1 else 0 for a, keep in zip(operand.axes, kept, strict=True))
        shape = tuple(a.extent if keep else 1 for a, keep in zip(operand.axes, kept, strict=True))
        name = f"staged {len(self.staged)}"
        while name in self.names:
            name += "'"
        value = Value(name, operand.value.dtype if array is None else DType.of(array.dtype), shape)
        if array is not None:
            array = layout.pack(array[tuple(slice(None) if keep else slice(1) for keep in kept)])
        self.placements[name] = Placement(value, layout, array)
        tensor, offset = self._at(value, index)
        if array is None:
            axes = tuple(operand.axes[number] for number in layout.order if kept[number])
            stage = Stage(Map(), axes, (), (Store(tensor, offset, operand.value),))
            self.kernels.append(
                (dataclasses.replace(reader, stage=stage), choose_template(stage, self.machine, []))
            )
        return Operand(
            operand.axes, ex.cast(Load(tensor, offset, tensor.dtype), operand.value.dtype), operand.index
        )

    def _at(self, value: Value, index: Sequence[Size]) -> tuple[Value, tuple[Size]]:
        """The flat tensor that holds a value, and an element's offset in it."""
        placement = self.placements.get(value.name) or Placement(value, Layout.row_major(value.rank))
        shape = placement.value.shape
        flat = Value(value.name, value.dtype, (sizes.product(placement.layout.stored_shape(shape)),))
        at = [0 if extent == 1 else i for i, extent in zip(index, shape, strict=True)]
        return flat, (placement.layout.offset(at, shape),)

    def _flat(self, root: Expr, order: Axes | None) -> Expr:
        """Flatten loads. A constant is laid out for the first loops that read it, which `order` gives.

        Without an order, constants are left out, so that they have no say in choosing one.
        """

        def flatten(node: Expr) -> Expr:
            if not isinstance(node, Load):
                return node
            tensor = node.tensor
            if tensor in self.constants and order is None:
                return ex.literal(0, node.dtype)
            if tensor in self.constants and order is not None and tensor.name not in self.placements:
                array = compact(self.constants[tensor])
                layout = layout_following(node.index, order)
                self.placements[tensor.name] = Placement(
                    Value(tensor.name, tensor.dtype, array.shape), layout, layout.pack(array)
                )
            return Load(*self._at(tensor, node.index), node.dtype)

        return ex.rewrite(root, flatten)
