"""A check from start to end: choose inputs, run, compare, and explain the first failure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from planish.checking.comparison import Comparison, Tolerance, compare, default_share
from planish.checking.diagnosis import Tensors, diagnose
from planish.checking.golden import Golden, as_outputs
from planish.checking.kernels import KernelJudge, nested_dispatches
from planish.checking.meaning import computed_types
from planish.checking.report import Cause, Fault, Report, Trial
from planish.checking.reproducer import write_reproducer
from planish.checking.sanitizer import Sanitizer
from planish.checking.stepping import PoisonedRun
from planish.checking.subject import Subject
from planish.compiling import Step, pipeline_options, silent
from planish.errors import PlanishError
from planish.ir.dtype import Array
from planish.ir.graph import Graph
from planish.ir.tensor import Value
from planish.ops import evaluate_graph
from planish.pipeline import Compilation
from planish.runtime import arguments
from planish.runtime.binding import bind_sizes, plan_call
from planish.samples import sample_inputs, varied_sizes
from planish.specialising import OpenModel


@dataclass(frozen=True)
class Settings:
    tolerance: Tolerance
    seed: int
    every_kernel: bool
    sanitize: bool
    reproducer: Path | None


@dataclass(frozen=True)
class _Outcome:
    outputs: Sequence[Comparison]
    fault: Fault | None
    known: Mapping[Value, Array]  # Intermediate tensors, as the run had them.


def run_trials(subject: Subject, golden: Golden, inputs: object, settings: Settings) -> Report:
    """It stops at the first set of inputs that fails."""
    trials: list[Trial] = []
    fault = reproducer = None
    cases = golden.cases(subject, _given(inputs), lambda: _made_up(subject, settings.seed))
    sanitizer = Sanitizer(subject) if settings.sanitize else None
    for given, expect in cases:
        fed = _prepared(subject, given)
        subject.forms.step(f"computing the golden values for run {len(trials) + 1}")
        expected = as_outputs(
            expect({name: np.array(array) for name, array in fed.items()}), subject.interface
        )
        fault = sanitizer.run(fed) if sanitizer else None  # First: what it finds could crash this process.
        outcome = _Outcome((), fault, {}) if fault else _try(subject, fed, expected, settings)
        fault = outcome.fault
        trials.append(
            Trial({name: array.shape for name, array in fed.items()}, tuple(outcome.outputs), not fault)
        )
        if fault:
            if (
                settings.reproducer
                and fault.cause is not Cause.GOLDEN
                and (fault.origins or fault.comparison)
            ):
                subject.forms.step("writing the reproducer")
                write_reproducer(settings.reproducer, subject, fault, fed, outcome.known)
                reproducer = settings.reproducer
            break
    kernels, nested = len(subject.interface.kernels), len(nested_dispatches(subject.forms.plan))
    return Report(golden.name, kernels, nested, settings.sanitize, tuple(trials), fault, reproducer)


def run_specialised(
    model: OpenModel, golden: Golden, inputs: object, settings: Settings, threads: int, step: Step = silent
) -> Report | None:
    """For a model whose code depends on its inputs: compile it for each set. None if there are no inputs."""
    report = None
    for given, source in golden.split(model.signature, _given(inputs)):
        arguments.check_input_names(model.signature, given)
        graph, _ = model.read(given, step)
        subject = Subject(model.source, Compilation(graph, pipeline_options(model.options), step), threads)
        latest = run_trials(subject, source, given, settings)
        report = replace(latest, trials=(*(report.trials if report else ()), *latest.trials))
        if not report.ok:
            break
    return report


def _try(subject: Subject, inputs: Tensors, expected: Tensors, settings: Settings) -> _Outcome:
    graph = subject.forms.imported
    comparer = partial(_compare_outputs, _default_shares(graph), settings.tolerance)
    run = PoisonedRun(subject.executable, inputs)
    subject.forms.step("running")
    try:
        run.run()
    except PlanishError:
        evaluate_graph(graph, inputs)  # It raises too if the inputs are at fault.
        judge = KernelJudge(subject, inputs)
        if judge.fault is None:
            raise
        return _Outcome((), judge.fault, judge.known)
    got = {value.name: array for value, array in zip(subject.interface.outputs, run.outputs, strict=True)}
    outputs = comparer(got, expected)
    agree = all(item.ok for item in outputs)
    if agree and not settings.every_kernel:
        return _Outcome(outputs, None, {})
    subject.forms.step("judging each kernel")
    # What the user accepts in outputs that agree is no fault in a kernel either.
    judge = KernelJudge(subject, inputs, (settings.tolerance.share or 0.0) if agree else 0.0)
    if judge.fault or agree:
        return _Outcome(outputs, judge.fault, judge.known)
    subject.forms.step("judging each pass")
    return _Outcome(outputs, diagnose(subject, judge, inputs, got, expected, comparer), judge.known)


def _default_shares(graph: Graph) -> dict[str, float]:
    """For each output, the tolerance of the narrowest float that is computed on the way to it."""
    shares = dict.fromkeys(graph.inputs, 0.0)
    for node in graph.nodes:
        varying = [shares[value] for value in node.inputs if value in shares]
        if varying:
            shares.update(dict.fromkeys(node.outputs, max(default_share(computed_types(node)), *varying)))
    return {
        name: max(shares.get(value, 0.0), default_share([value.dtype])) if value.dtype.is_float else 0.0
        for name, value in graph.outputs
    }


def _compare_outputs(
    shares: Mapping[str, float], tolerance: Tolerance, got: Tensors, expected: Tensors
) -> list[Comparison]:
    return [compare(name, got[name], x, tolerance.allowance(x, shares[name])) for name, x in expected.items()]


def _given(inputs: object) -> list[Mapping[str, Any]] | None:
    if inputs is None:
        return None
    several: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not several or not all(isinstance(item, Mapping) for item in several):
        raise PlanishError("inputs must be a dict from input names to arrays, or a list of such dicts")
    return several


def _made_up(subject: Subject, seed: int) -> Iterator[Tensors]:
    for sizes in varied_sizes(subject.interface):
        yield (inputs := sample_inputs(subject.interface, seed, sizes))
    # Flags are made up true, which would leave the other branches untried.
    flags = {name: np.asarray(~x) for name, x in inputs.items() if x.dtype == np.bool_ and x.size == 1}
    if flags and nested_dispatches(subject.forms.plan):
        yield inputs | flags


def _prepared(subject: Subject, given: Mapping[str, Any]) -> Tensors:
    interface = subject.interface
    arrays = list(map(arguments.as_array, interface.inputs, arguments.by_name(interface, given)))
    plan_call(interface, bind_sizes(interface, [array.shape for array in arrays]), subject.threads)
    return {
        value.name: arguments.convert(value, x) for value, x in zip(interface.inputs, arrays, strict=True)
    }
