"""Where the values that a model should give come from."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from planish.checking.report import ONNX_RUNTIME
from planish.checking.subject import Subject
from planish.errors import PlanishError
from planish.files import as_path
from planish.frontends.onnx.signature import Signature
from planish.ir.dtype import Array, DType
from planish.ir.program import Interface
from planish.ir.tensor import Value
from planish.ops import evaluate_graph
from planish.peers import import_onnxruntime, onnxruntime_outputs
from planish.runtime import arguments
from planish.tensor_files import SUFFIXES, numbered_tensors, read_tensors

Inputs = Mapping[str, Any]
Expect = Callable[
    [dict[str, Array]], Any
]  # From the inputs to the outputs, in any form that `as_outputs` takes.
Case = tuple[Inputs, Expect]
MadeUp = Callable[[], Iterable[Inputs]]

_CHOICES = "give numpy, onnxruntime, file.py:function, a .pt2 or .npz file, or a test_data_set_N folder"


@dataclass(frozen=True)
class Computed:
    """A source that can answer for any inputs."""

    name: str
    start: Callable[[Subject], Expect]

    def cases(self, subject: Subject, given: Sequence[Inputs] | None, made_up: MadeUp) -> Iterator[Case]:
        hint = None if given else "the inputs were made up; choose their sizes with --dim, or pass --input"
        with _failing_as(self.name, None):
            compute = self.start(subject)

        def expect(inputs: dict[str, Array]) -> Any:
            with _failing_as(self.name, hint):
                return compute(inputs)

        return ((inputs, expect) for inputs in given or made_up())

    def split(self, declared: Signature, given: Sequence[Inputs] | None) -> list[tuple[Inputs, Golden]]:
        """Each set of inputs with a source for it alone, before the model is compiled."""
        return [(inputs, self) for inputs in given or ()]


@dataclass(frozen=True)
class Saved:
    """Outputs that were computed earlier, perhaps with their inputs."""

    name: str
    read: Callable[[Interface | Signature], list[tuple[Inputs, Any]]]

    def cases(self, subject: Subject, given: Sequence[Inputs] | None, made_up: MadeUp) -> Iterator[Case]:
        return ((inputs, _always(outputs)) for inputs, outputs in self._sets(subject.interface, given))

    def split(self, declared: Signature, given: Sequence[Inputs] | None) -> list[tuple[Inputs, Golden]]:
        return [(pair[0], Saved(self.name, _always([pair]))) for pair in self._sets(declared, given)]

    def _sets(
        self, interface: Interface | Signature, given: Sequence[Inputs] | None
    ) -> list[tuple[Inputs, Any]]:
        sets = self.read(interface)
        if given and len(given) != len(sets):
            raise PlanishError(f"{self.name} has outputs for {len(sets)} set(s) of inputs, not {len(given)}")
        if not given and interface.inputs and not all(inputs for inputs, _ in sets):
            raise PlanishError(f"{self.name} has no inputs", "pass those that gave its outputs, with --input")
        return [(given[n] if given else inputs, outputs) for n, (inputs, outputs) in enumerate(sets)]


Golden = Computed | Saved


def open_golden(choice: Any) -> Golden:
    """What can be refused without the model is refused here, before the slow work."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(choice, torch.nn.Module):
        return Computed("PyTorch", lambda subject: partial(_call_torch, torch, choice))
    if callable(choice):
        return Computed(
            f"the function {getattr(choice, '__name__', type(choice).__name__)}", lambda _: choice
        )
    if isinstance(choice, Mapping):
        return Saved("the given dict", lambda interface: [({}, choice)])
    if choice is None or (isinstance(choice, str) and choice == "numpy"):
        return Computed(
            "the model's NumPy meaning", lambda subject: partial(evaluate_graph, subject.forms.imported)
        )
    if not isinstance(choice, str | os.PathLike):
        raise PlanishError(f"golden values cannot come from a {type(choice).__name__}", _CHOICES)
    if choice == "onnxruntime":
        _require("onnxruntime", "pip install 'planish[onnxruntime]'")
        return Computed(ONNX_RUNTIME, _onnxruntime)
    return _from_path(as_path(choice, "the golden values"))


def as_outputs(result: Any, interface: Interface) -> dict[str, Array]:
    """Some or all of the outputs: a dict by name, a sequence in the model's order, or the first alone."""
    values = {value.name: value for value in interface.outputs}
    if not isinstance(result, Mapping):
        arrays = list(result) if isinstance(result, tuple | list) else [result]
        if len(arrays) != len(values) or result is None:
            found = "nothing" if result is None else f"{len(arrays)} outputs"
            raise PlanishError(
                f"the golden source gives {found}, but the model has {len(values)}", "return a dict"
            )
        result = dict(zip(values, arrays, strict=True))
    if (unknown := [name for name in result if name not in values]) or not result:
        found = f"{arguments.listed(unknown)}, which the model does not" if unknown else "no outputs"
        raise PlanishError(
            f"the golden source gives {found}", f"the model's outputs are {arguments.listed(values)}"
        )
    return {name: _as_array(value, result[name]) for name, value in values.items() if name in result}


def _as_array(value: Value, given: object) -> Array:
    try:
        array = arguments.as_array(value, given)
        if arguments.widened(array).dtype.kind in "biuf":
            return array
    except PlanishError:
        pass
    raise PlanishError(
        f"the golden {value.name!r}, a {type(given).__name__}, is not an array of real numbers"
    )


def _always(outputs: Any) -> Callable[[Any], Any]:
    return lambda inputs: outputs


@contextmanager
def _failing_as(name: str, hint: str | None) -> Iterator[None]:
    """Around other people's code, whose printing must stay out of a JSON report."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except PlanishError as error:
        raise PlanishError(f"{name} failed: {error.message}", error.hint or hint) from error
    except (Exception, SystemExit) as error:
        raise PlanishError(f"{name} failed: {type(error).__name__}: {error}", hint) from error


def _require(package: str, hint: str) -> None:
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        raise PlanishError(f"{package} is not installed", hint)


def _from_path(path: Path) -> Golden:
    name = repr(str(path))
    script, _, function = str(path).rpartition(":")
    if script.endswith(".py"):
        loaded = _load_function(script, function)
        return Computed(name, lambda _: loaded)
    if path.suffix == ".py":
        raise PlanishError(f"{name} names no function", f"write {path}:function")
    if not os.path.exists(path):
        raise PlanishError(f"there is no golden source {name}", _CHOICES)
    if path.is_dir():
        return Saved(name, partial(_read_test_sets, path))
    if path.suffix == ".pt2":
        _require("torch", "pip install torch")
        return Computed(f"PyTorch ({name})", lambda subject: _load_exported(path))
    if path.suffix not in SUFFIXES:
        raise PlanishError(f"golden values cannot come from {name}", _CHOICES)
    return Saved(name, partial(_read_file, read_tensors(path)))


def _load_function(script: str, name: str) -> Expect:
    folder = os.path.dirname(os.path.abspath(script))
    with _importing_from(folder), _failing_as(repr(script), None):
        function: Expect | None = runpy.run_path(script).get(name)
    if not callable(function):
        raise PlanishError(f"{script!r} defines no function {name!r}")
    return _importing_from(folder)(function)


@contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    """A script finds the modules beside it, as when Python runs it."""
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _read_file(
    tensors: list[tuple[str | None, Array]], interface: Interface | Signature
) -> list[tuple[Inputs, Any]]:
    named = {name or interface.outputs[0].name: array for name, array in tensors}
    inputs = {value.name: named[value.name] for value in interface.inputs if value.name in named}
    passed_through = {value.name for value in interface.outputs}
    return [(inputs, {name: x for name, x in named.items() if name not in inputs or name in passed_through})]


def _read_test_sets(folder: Path, interface: Interface | Signature) -> list[tuple[Inputs, Any]]:
    def read(files: Path, kind: str, values: Sequence[arguments.Named]) -> dict[str, Array]:
        tensors, names = numbered_tensors(files, kind), [value.name for value in values]
        if len(tensors) > len(names):
            raise PlanishError(f"{str(files)!r} has {len(tensors)} {kind}s, but the model has {len(names)}")
        if not tensors and kind == "output":
            raise PlanishError(f"{str(files)!r} has no output_0.pb, and no test_data_set_N folder")
        return {name if name and name in names else names[n]: x for n, (name, x) in enumerate(tensors)}

    sets = sorted(folder.glob("test_data_set_*"), key=lambda path: (len(path.name), path.name)) or [folder]
    return [(read(each, "input", interface.inputs), read(each, "output", interface.outputs)) for each in sets]


def _onnxruntime(subject: Subject) -> Expect:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    # Its own rewrites have faults too.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = subject.threads, 4
    model = str(subject.source) if isinstance(subject.source, Path) else subject.source.SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: onnxruntime_outputs(session, session.run(None, inputs))


def _load_exported(path: Path) -> Expect:
    torch = importlib.import_module("torch")
    return partial(_call_torch, torch, torch.export.load(path).module())


def _call_torch(torch: Any, network: Any, inputs: dict[str, Array]) -> list[Any]:
    """Inputs go by name if `forward` has those names, else by position. Outputs are flattened."""
    tensors = {
        name: torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        if x.dtype.name == DType.BF16.value
        else torch.from_numpy(x)
        for name, x in inputs.items()
    }
    signature = inspect.signature(network.forward).parameters
    by_name = tensors.keys() <= signature.keys() and list(tensors) != list(signature)[: len(tensors)]
    training = [part for part in network.modules() if part.training]
    try:
        for part in training:  # Not `eval`, which an exported program refuses.
            part.training = False
        with torch.no_grad():
            stack = [network(**tensors) if by_name else network(*tensors.values())]
    finally:
        for part in training:
            part.training = True
    outputs = []
    while stack:
        item = stack.pop()
        if isinstance(item, Mapping | tuple | list):
            stack += reversed([*item.values()] if isinstance(item, Mapping) else item)
        elif isinstance(item, torch.Tensor):
            outputs.append(item)
    return outputs
