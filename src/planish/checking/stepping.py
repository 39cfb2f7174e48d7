"""One run of compiled code in poisoned memory, which can be watched between its kernels.

It is the ordinary entry point with the ordinary arena, so a fault that needs memory to be reused still shows.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from planish.errors import PlanishError
from planish.ir.dtype import Array
from planish.ir.plan import Buffer, Storage
from planish.ir.size import evaluate
from planish.runtime.binding import concrete_shape
from planish.runtime.context import Status
from planish.runtime.executable import Executable, Run, Watcher

# Either is NaN in every float type. They differ so that a result of poison does not look unwritten.
_STALE = 0xFF
_UNWRITTEN = (0xFA, 0x7F)


def poison(block: Array) -> None:
    """Mark bytes as not written yet."""
    block[0::2], block[1::2] = _UNWRITTEN


def is_poison(array: Array) -> Array:
    """Which elements were never written."""
    if array.dtype.itemsize == 1:
        return np.isin(array.view(np.uint8), _UNWRITTEN)
    mark = int.from_bytes(bytes(_UNWRITTEN) * (array.dtype.itemsize // 2), "little")
    return np.asarray(array.view(f"u{array.dtype.itemsize}") == mark)


class PoisonedRun:
    def __init__(self, executable: Executable, inputs: Mapping[str, Array]) -> None:
        interface = executable.interface
        # Copies, since faulty code might write to them.
        self.inputs, plan = executable.prepare([np.array(inputs[value.name]) for value in interface.inputs])
        self._run = Run(executable, self.inputs, plan, [None] * len(interface.outputs))
        self.sizes = self._run.sizes  # Kept up to date as the run measures them.
        self.outputs: list[Array] = []  # Once it has finished.
        self._run.workspace[...] = _STALE
        for output in self._run.outputs:
            if output is not None:
                poison(_bytes_of(output))

    def run(self) -> None:
        self._run.enter()
        self._finish()

    def watch(self, watcher: Watcher) -> bool:
        """Run, calling the watcher around each dispatch. Returns whether the run came to its end."""

        def look(number: int, finished: bool) -> None:
            self.sizes.update(self._run.sizes)
            watcher(number, finished)

        try:
            self._run.watch(look)
        except PlanishError:
            if self._run.context.error.code == Status.OK:  # The watcher's own.
                raise
            return False  # The watcher has seen any kernel that stopped the run.
        self._finish()
        return True

    def _finish(self) -> None:
        self.sizes.update(self._run.sizes)
        self.outputs = self._run.results()

    def block(self, buffer: Buffer) -> Array:
        """The bytes of an input, an output or an intermediate tensor, in place."""
        run, place = self._run, evaluate(buffer.place, self.sizes)
        nbytes = max(evaluate(buffer.bytes, self.sizes), 0)
        if buffer.storage is Storage.ARENA:
            return run.workspace[place : place + nbytes]
        if buffer.storage is Storage.INPUT:
            return _bytes_of(self.inputs[place])
        if buffer.storage is Storage.OUTPUT and (output := run.outputs[place]) is not None:
            return _bytes_of(output)
        assert run.blocks is not None
        return run.blocks[place if buffer.storage is Storage.OUTPUT else -1 - place][:nbytes]

    def unpack(self, buffer: Buffer, block: Array) -> Array:
        """A new array of the elements in these bytes of a buffer: the inverse of `Layout.pack`."""
        shape = concrete_shape(buffer.value, self.sizes)
        array = np.empty(shape, buffer.value.dtype.numpy)
        numbers = buffer.layout.pack(np.arange(1, array.size + 1).reshape(shape)).ravel()  # Padding is 0.
        stored = block[: numbers.size * array.itemsize].view(array.dtype)
        array.reshape(-1)[numbers[numbers > 0] - 1] = stored[numbers > 0]
        return array


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
