"""`compile`, `load`, and the `Module` that they return."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from planish import hub
from planish.errors import NeedsInputs, NeedsValues, PlanishError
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
    from planish.frontends.onnx.signature import Port
    from planish.profiling import Profile
    from planish.specialising import Variants


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a module."""

    name: str
    # Either is None only in a module that compiles at its calls, where the model does not declare it.
    dtype: np.dtype[Any] | None
    shape: tuple[int | str, ...] | None  # A symbolic size is its name, or an expression such as "2*seq".

    def __str__(self) -> str:
        dtype = "?" if self.dtype is None else self.dtype
        return f"{self.name!r}: {dtype} {'(...)' if self.shape is None else shape_text(self.shape)}"


def describe(value: Value) -> TensorInfo:
    shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
    return TensorInfo(value.name, value.dtype.numpy, shape)


def _declared(port: Port) -> TensorInfo:
    return TensorInfo(port.name, None if port.dtype is None else port.dtype.numpy, port.shape)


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
        return tuple(map(describe, self._interface.inputs))

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return tuple(map(describe, self._interface.outputs))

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
        return f"<planish.Module {inputs} -> {outputs}{', closed' * self._closed}>"

    @property
    def _closed(self) -> bool:
        return self._image is None

    def _refuse(self) -> NoReturn:
        image = self._image
        refusal = image.platform.refusal("this module") if image else None
        raise refusal or PlanishError("this module is closed", "compile or load it again")


class SpecialisingModule(Module):
    """A module whose code depends on its inputs' ranks or on a few small values. It compiles when called."""

    def __init__(self, variants: Variants[Module], need: str) -> None:
        self._signature, self._need = variants.model.signature, need
        self._variants: Variants[Module] | None = variants
        self._latest: Module | None = None
        self._image = None

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return tuple(map(_declared, self._signature.inputs))

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return tuple(map(_declared, self._signature.outputs))

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        """Those of the latest call; there are none before the first."""
        latest = self._latest
        return () if latest is None else latest.kernels

    @property
    def workspace_bytes(self) -> None:
        return None

    def run(self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        return self._select(inputs).run(inputs, out=out)

    def __call__(self, *inputs: Any) -> Any:
        given = zip(self._signature.inputs, arguments.by_position(self._signature, inputs), strict=True)
        return self._select({port.name: item for port, item in given})(*inputs)

    def profile(
        self, inputs: Mapping[str, Any], *, out: Mapping[str, Array] | None = None, runs: int | None = None
    ) -> Profile:
        return self._select(inputs).profile(inputs, out=out, runs=runs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the one variant that has been compiled. Once loaded, it refuses inputs that need another."""
        built = (self._variants or self._refuse()).built
        if len(built) != 1:
            raise PlanishError(
                f"a saved module holds one variant of the code, but this has {len(built)}: {self._need}",
                "compile the model, call it with the inputs that it is to serve, and save it then",
            )
        built[0].save(path)

    def close(self) -> None:
        self._variants = self._latest = None

    @property
    def _closed(self) -> bool:
        return self._variants is None

    def _select(self, inputs: Mapping[str, Any]) -> Module:
        variants = self._variants or self._refuse()
        arguments.by_name(self._signature, inputs)
        variant = variants.select(inputs)
        if not self._closed:
            self._latest = variant
        return variant


def specialised_inputs(module: Module) -> tuple[str, ...]:
    """The inputs whose values decided the code of a module's latest call."""
    latest = module._latest if isinstance(module, SpecialisingModule) else module
    return () if latest is None else tuple(name for name, _ in latest._interface.specialised)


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

    If the code depends on an input's rank, or on a small input that gives axes, pads or the like, the module
    compiles at its first call with each.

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

    try:
        return Module(compile_model(model, options), count)
    except NeedsInputs as error:
        what = "value" if isinstance(error, NeedsValues) else "rank"
        need = f"its code depends on the {what} of {arguments.listed(error.names)}"

    from planish.specialising import OpenModel, Variants

    variants = Variants(OpenModel(model, options), lambda image: Module(image, count))
    return SpecialisingModule(variants, need)


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Module:
    """Open what `Module.save` wrote. It holds native code: trust it as you would a shared library."""
    count = thread_count(threads)
    return Module(load_image(hub.local_path(path)), count)
