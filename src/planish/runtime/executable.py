"""An image loaded into this process, and the general way to call it.

There are no locks. A run holds a reference to the executable, which holds the code, the weights and the idle
workspaces; so all of it is freed when the module is closed and the last run has returned.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from typing import NoReturn

from planish.errors import PlanishError
from planish.ir.dtype import Array
from planish.runtime import arguments, context, memory
from planish.runtime.binding import CallPlan, bind_sizes, plan_call
from planish.runtime.context import Status
from planish.runtime.image import Image
from planish.runtime.library import Library
from planish.runtime.support import load_support

_MAX_PLANS = 4096

Shapes = tuple[tuple[int, ...], ...]


class Executable:
    def __init__(self, image: Image, threads: int) -> None:
        self.interface = image.interface
        self.threads = threads
        self.support = load_support(image.support)
        self._image = image
        self._library = Library(image.code)
        self._plans: dict[Shapes, CallPlan] = {}

        # The launcher uses these too. Addresses first.
        self.entry = self._library.address("planish_entry")
        self.parallel_for = self.support.address("planish_pool_run")
        self.weights: int = image.weights.ctypes.data
        self.packed_plans: dict[bytes, bytes] = {}
        self.idle_workspaces: list[Array] = []

    def prepare(self, given: Sequence[object]) -> tuple[tuple[Array, ...], CallPlan]:
        """Check inputs, in the model's order, and convert them to what the code reads."""
        inputs = self.interface.inputs
        arrays = [arguments.as_array(value, item) for value, item in zip(inputs, given, strict=True)]
        plan = self._plan(tuple(item.shape for item in arrays))  # First: converting may allocate.
        return tuple(map(arguments.convert, inputs, arrays)), plan

    def run(self, inputs: Sequence[Array], plan: CallPlan, out: object = None) -> list[Array]:
        """The outputs for prepared inputs, in the model's order."""
        wanted = arguments.destinations(self.interface, plan.output_shapes, out)
        outputs, workspace = self.new_outputs(inputs, plan, wanted), self.take_workspace(plan.workspace_bytes)
        try:
            self.enter(self.new_context(inputs, outputs, plan, workspace))
        finally:
            self.idle_workspaces.append(workspace)
        return arguments.deliver(outputs, wanted)

    def new_outputs(
        self, inputs: Sequence[Array], plan: CallPlan, wanted: Sequence[Array | None]
    ) -> list[Array]:
        """The arrays that the code is to write: those that the caller wants filled, where it can."""
        return [
            given
            if given is not None and arguments.can_write_directly(given, inputs)
            else memory.new_output(shape, value.dtype.numpy, f"output {value.name!r}")
            for value, shape, given in zip(self.interface.outputs, plan.output_shapes, wanted, strict=True)
        ]

    def fail(self, code: int, where: int, value: int, limit: int) -> NoReturn:
        """Raise the error that the entry point reported."""
        if code == Status.BAD_INDEX:
            raise PlanishError(
                f"index {value} is out of range for an axis of length {limit}, in {self._dispatch(where)}",
                self._index_hint(),
            )
        if code == Status.NO_MEMORY:
            raise memory.out_of_memory(value, "a tensor whose size depends on the data")
        causes: dict[int, str] = {
            Status.BAD_CONTEXT: "it was built for another version of planish",
            Status.BAD_SIZE: f"the inputs' sizes fail its check number {where}",
            Status.SMALL_WORKSPACE: f"it needs a workspace of {limit} bytes and was given {value}",
        }
        raise PlanishError(f"the compiled code refused the call: {causes.get(code, f'status {code}')}")

    def _plan(self, shapes: Shapes) -> CallPlan:
        plan = self._plans.get(shapes)
        if plan is None:
            plan = plan_call(self.interface, bind_sizes(self.interface, shapes), self.threads)
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
                self.packed_plans.clear()
            words = [plan.workspace_bytes, *(size for shape in plan.output_shapes for size in shape)]
            self._plans[shapes] = plan
            self.packed_plans[array("q", plan.sizes).tobytes()] = array("q", words).tobytes()
        return plan

    def take_workspace(self, nbytes: int) -> Array:
        try:
            workspace = self.idle_workspaces.pop()
        except IndexError:
            return memory.allocate(nbytes, "the workspace")
        if len(workspace) >= nbytes:
            return workspace
        # Pages cost nothing until they are used, so leave room for a sequence that keeps growing.
        roomy = max(nbytes, min(len(workspace) * 3 // 2, nbytes + (256 << 20)))
        del workspace
        return memory.allocate(roomy, "the workspace")

    def new_context(
        self, inputs: Sequence[Array], outputs: Sequence[Array], plan: CallPlan, workspace: Array
    ) -> context.Context:
        """It holds only addresses, so the caller must keep the arrays."""
        return context.Context(
            bytes=ctypes.sizeof(context.Context),
            version=context.VERSION,
            inputs=_addresses(inputs),
            outputs=_addresses(outputs),
            sizes=(ctypes.c_int64 * len(plan.sizes))(*plan.sizes),
            weights=self.weights,
            workspace=workspace.ctypes.data,
            workspace_bytes=len(workspace),
            parallel_for=self.parallel_for,
            workers=self.threads,
        )

    def enter(self, call: context.Context) -> None:
        code = context.Entry(self.entry)(call)
        if code != Status.OK:
            self.fail(code, call.error.where, call.error.value, call.error.limit)

    def _dispatch(self, number: int) -> str:
        if not 0 <= number < len(self.interface.kernels):
            return "the model"
        kernel = self.interface.kernels[number]
        if not kernel.origins:
            return f"kernel {kernel.name}"
        return (
            f"{'node' if len(kernel.origins) == 1 else 'one of the nodes'} {arguments.listed(kernel.origins)}"
        )

    def _index_hint(self) -> str:
        limits = [f"{name!r} indexes a table of {limit}" for name, limit in self.interface.index_limits[:4]]
        return "check the inputs that hold indices" + (f" ({'; '.join(limits)})" if limits else "")


def _addresses(arrays: Sequence[Array]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(arrays))(*[item.ctypes.data for item in arrays])
