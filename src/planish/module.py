"""`compile`, `load`, and the `Module` that they return."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from planish import hub
from planish.errors import PlanishError
from planish.files import as_path
from planish.ir.dtype import Array
from planish.ir.program import KernelInfo
from planish.ir.tensor import Value
from planish.options import Dims, Shapes, compile_options, integer, thread_count
from planish.runtime import arguments
from planish.runtime.binding import most_workspace, shape_text
from planish.runtime.executable import Executable
from planish.runtime.image import Image
from planish.runtime.launcher import Launch, decline, new_launcher
from planish.runtime.saved import load_image, save_image
from planish.targets import Target

if TYPE_CHECKING:
    from planish.profiling import Profile


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a module."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]  # A symbolic size is its name, or an expression such as "2*seq".

    @staticmethod
    def of(value: Value) -> TensorInfo:
        shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
        return TensorInfo(value.name, value.dtype.numpy, shape)

    def __str__(self) -> str:
        return f"{self.name!r}: {self.dtype} {shape_text(self.shape)}"


class Module:
    """A compiled model, from `planish.compile` or `planish.load`. Many threads may run it at once."""

    def __init__(self, image: Image, threads: int) -> None:
        self._interface = image.interface
        self._threads = threads
        self._image: Image | None = image
        # Code for another machine can be inspected and saved, but is never loaded.
        self._executable = None if image.platform.refusal("") else Executable(image, threads)
        self._launch: Launch = new_launcher(self._executable) if self._executable else decline

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return tuple(map(TensorInfo.of, self._interface.inputs))

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return tuple(map(TensorInfo.of, self._interface.outputs))

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """One entry for each dispatch, in order."""
        return self._interface.kernels

    @property
    def workspace_bytes(self) -> int | None:
        """The most memory that one run needs besides weights, inputs and outputs; None if it has no bound."""
        return most_workspace(self._interface, self._threads)

    def run(self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """The outputs by name. Each is a new array, or the one that `out` gives for it."""
        results: dict[str, Array] | None = self._launch(inputs, out)
        if results is not None:
            return results
        executable = self._executable or self._refuse()
        arrays, plan = executable.prepare(arguments.by_name(self._interface, inputs))
        named = {value.name: array for value, array in zip(self._interface.inputs, arrays, strict=True)}
        converted: dict[str, Array] | None = self._launch(named, out)
        if converted is not None:
            return converted
        outputs = executable.run(arrays, plan, out)
        return {value.name: array for value, array in zip(self._interface.outputs, outputs, strict=True)}

    def __call__(self, *inputs: Any) -> Any:
        """Run with the inputs in the model's order. One output comes back alone, several as a tuple."""
        results = self._launch(inputs)
        if results is not None:
            return results
        executable = self._executable or self._refuse()
        arrays, plan = executable.prepare(arguments.by_position(self._interface, inputs))
        results = self._launch(arrays)
        if results is not None:
            return results
        outputs = executable.run(arrays, plan)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def profile(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None, runs: int | None = None
    ) -> Profile:
        """Time each kernel over `runs` runs; by default as many as fit in about a second."""
        from planish.profiling import profile

        image = self._image
        if image is None or self._executable is None:
            self._refuse()
        return profile(image, self._threads, inputs, out, None if runs is None else integer("runs", runs, 1))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file that `planish.load` opens without a compiler."""
        save_image(self._image or self._refuse(), as_path(path, "the saved module"))

    def close(self) -> None:
        """Free the code and the memory. Runs under way finish first; later ones are errors."""
        self._image = None
        self._launch = decline
        self._executable = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise PlanishError(
            "a module cannot be pickled or copied", "save it, and load it in the other process"
        )

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, tensors)) for tensors in (self.inputs, self.outputs))
        return f"<planish.Module {inputs} -> {outputs}{'' if self._image else ', closed'}>"

    def _refuse(self) -> NoReturn:
        image = self._image
        refusal = image.platform.refusal("this module") if image else None
        raise refusal or PlanishError("this module is closed", "compile or load it again")


def compile(
    model: Any,
    *,
    target: str | Target = "cpu",
    threads: int | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    fast_algorithms: bool = True,
    max_fused_ops: int | None = None,
) -> Module:
    """Compile a model to native code.

    Args:
        model: An ONNX file's path, `hf://owner/repo/file`, or an `onnx.ModelProto`.
        target: A name or a `planish.target`; by default the best that this machine runs.
        threads: How many threads one run may use; by default the usable physical cores.
        shapes: Pins inputs' shapes, as in `{"x": (1, 3, 224, 224)}`.
        dims: Pins or bounds symbolic sizes, as in `{"batch": 1, "seq": (1, 512)}`.
        fast_algorithms: Whether to allow methods that round differently, such as Winograd's.
        max_fused_ops: The most operations that one kernel may compute.
    """
    options = compile_options(target, shapes, dims, fast_algorithms, max_fused_ops)
    count = thread_count(threads)

    from planish.compiling import compile_model

    return Module(compile_model(model, options), count)


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Module:
    """Open what `Module.save` wrote. It holds native code: trust it as you would a shared library."""
    count = thread_count(threads)
    return Module(load_image(hub.local_path(path)), count)
