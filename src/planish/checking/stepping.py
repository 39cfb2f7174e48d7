"""One run of compiled code in poisoned memory, which can be watched between its kernels.

It is the ordinary entry point with the ordinary arena, so a fault that needs memory to be reused still shows.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from planish.errors import PlanishError
from planish.ir.dtype import Array
from planish.ir.plan import Buffer, Storage
from planish.ir.size import evaluate
from planish.runtime import context
from planish.runtime.binding import concrete_shape
from planish.runtime.executable import Executable, Run

# Either is NaN in every float type. They differ so that a result of poison does not look unwritten.
_STALE = 0xFF
_UNWRITTEN = (0xFA, 0x7F)

Watcher = Callable[[int, bool], None]  # Told a dispatch's number, and whether it has finished or is to start.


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
        self.outputs = [output for output in self._run.outputs if output is not None]
        self.sizes = self._run.sizes
        self._workspace = self._run.workspace
        self._workspace[...] = _STALE
        for output in self.outputs:
            poison(_bytes_of(output))
        self._call = self._run.context

    def run(self) -> None:
        self._run.enter()
        self.outputs = self._run.results()

    def watch(self, watcher: Watcher) -> None:
        """Run, calling the watcher around each dispatch: see "a trace with no room" in planish_dispatch.h."""
        raised: list[BaseException] = []
        started: set[int] = set()

        def clock() -> int:
            number = self._call.error.where
            try:
                if not raised:
                    watcher(number, number in started)
            except BaseException as error:  # It cannot pass through C.
                raised.append(error)
            started.add(number)
            return 0

        callback = context.Clock(clock)
        trace = context.Trace(ctypes.cast(callback, ctypes.c_void_p))
        self._call.trace = ctypes.addressof(trace)
        with suppress(PlanishError):  # The watcher has seen the kernel that stopped the run.
            self.run()
        self._call.trace = None
        if raised:
            raise raised[0]

    def block(self, buffer: Buffer) -> Array:
        """The bytes of an input, an output or an intermediate tensor, in place."""
        place = evaluate(buffer.place, self.sizes)
        if buffer.storage is Storage.ARENA:
            return self._workspace[place : place + evaluate(buffer.bytes, self.sizes)]
        return _bytes_of((self.inputs if buffer.storage is Storage.INPUT else self.outputs)[place])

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
