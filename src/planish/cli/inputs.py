"""The arrays that a command feeds to a model: from `--input`, or made up."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from planish.errors import PlanishError
from planish.files import as_path
from planish.ir.dtype import Array
from planish.ir.program import Interface
from planish.options import CompileOptions
from planish.runtime import arguments
from planish.runtime.binding import bind_sizes, plan_call
from planish.samples import sample_inputs
from planish.tensor_files import numbered_tensors, read_tensors


def gather_inputs(
    interface: Interface, flags: Sequence[str] | None, seed: int, options: CompileOptions | None
) -> dict[str, Array]:
    """Every input, checked and in the model's own type. Any `options` size the inputs that are made up."""
    if not flags:
        return sample_inputs(interface, seed, _pinned_sizes(interface, options) if options else None)
    arrays = [
        arguments.as_array(value, given)
        for value, given in zip(
            interface.inputs, arguments.by_name(interface, read_inputs(interface, flags)), strict=True
        )
    ]
    plan_call(interface, bind_sizes(interface, [array.shape for array in arrays]), 1)
    return {
        value.name: arguments.convert(value, x) for value, x in zip(interface.inputs, arrays, strict=True)
    }


@contextmanager
def blaming_made_up_inputs(flags: Sequence[str] | None) -> Iterator[None]:
    """Around a run, which may refuse values that the user never chose."""
    try:
        yield
    except PlanishError as error:
        if flags:
            raise
        raise PlanishError(
            error.message, error.hint or "the inputs were made up; pass your own with --input"
        ) from None


def _pinned_sizes(interface: Interface, options: CompileOptions) -> dict[str, int]:
    shapes, names = options.shapes or {}, [symbol.name for symbol in interface.symbols]
    arguments.check_input_names(interface, shapes)
    sizes = bind_sizes(interface, [shapes.get(value.name) for value in interface.inputs])
    for name, size in (options.dims or {}).items():
        if name not in names:
            hint = f"its symbolic sizes are {arguments.listed(names)}" if names else "all its sizes are fixed"
            raise PlanishError(f"the module has no symbolic size named {name!r}", hint)
        if not isinstance(size, int):
            raise PlanishError(
                f"the range of {name!r} was fixed when the module was compiled", "give one value"
            )
        sizes[name] = size
    return sizes


def read_inputs(interface: arguments.Callee, flags: Sequence[str]) -> dict[str, Array]:
    """Arrays without a name go, in order, to the inputs that are left."""
    names = [value.name for value in interface.inputs]
    named: dict[str, Array] = {}
    unnamed: list[Array] = []
    for name, array in itertools.chain.from_iterable(_tensors(flag, names) for flag in flags):
        if name is None:
            unnamed.append(array)
        elif named.setdefault(name, array) is not array:
            raise PlanishError(f"input {name!r} is given twice")
    left = [name for name in names if name not in named]
    if len(unnamed) > len(left):
        raise PlanishError(
            f"--input gives {len(named) + len(unnamed)} arrays, but the model takes {len(names)}",
            "say which is which, as in --input x=x.npy",
        )
    return named | dict(zip(left, unnamed, strict=False))


def _tensors(flag: str, names: Sequence[str]) -> Iterator[tuple[str | None, Array]]:
    if os.path.isdir(flag):
        if not (tensors := numbered_tensors(Path(flag), "input")):
            inner = Path(flag, "test_data_set_0")
            hint = f"did you mean {str(inner)!r}?" if os.path.isdir(inner) else None
            raise PlanishError(f"the folder {flag!r} has no input_0.pb", hint)
        # The standard matches these by number, so their names need not be the model's.
        yield from ((label if label in names else None, array) for label, array in tensors)
    elif os.path.exists(flag) or "=" not in flag:
        for n, (label, array) in enumerate(read_tensors(Path(flag))):
            unnamed = label == f"arr_{n}" and label not in names  # As `np.savez(file, x)` calls them.
            yield None if unnamed else label, array
    else:
        # Both a name and a path may hold "=".
        name = max((n for n in names if flag.startswith(f"{n}=")), key=len, default=flag.partition("=")[0])
        path = as_path(os.path.expanduser(flag[len(name) + 1 :]), f"input {name!r}")
        tensors = read_tensors(path)
        chosen = [array for label, array in tensors if label == name or len(tensors) == 1]
        if not chosen:
            raise PlanishError(f"{str(path)!r} has no array named {name!r}")
        yield name, chosen[0]
