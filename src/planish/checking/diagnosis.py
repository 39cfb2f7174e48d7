"""Why a run's outputs are not the golden ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from planish.checking.comparison import Comparison, Tolerance, compare, default_share
from planish.checking.kernels import KernelJudge
from planish.checking.report import Cause, Fault
from planish.checking.rewrites import all_values, wrong_pass
from planish.checking.subject import Subject
from planish.ir.dtype import Array
from planish.ir.tensor import Value

Tensors = Mapping[str, Array]
Comparer = Callable[[Tensors, Tensors], list[Comparison]]  # Of outputs with expected ones.

_FAR_APART = 10  # The ratio of two errors past which one cannot be explained as the other is.


def diagnose(
    subject: Subject, judge: KernelJudge, inputs: Tensors, got: Tensors, golden: Tensors, comparer: Comparer
) -> Fault:
    """For outputs that are wrong although the judge found no wrong kernel."""
    graph = subject.forms.imported
    names = [name for name, _ in graph.outputs]
    again = dict(zip(names, judge.run.outputs, strict=True))
    if any(got[name].tobytes() != again[name].tobytes() for name in names):
        summary = "two runs on the same inputs gave different outputs: threads race, or stale memory is read"
        return Fault(Cause.UNSTABLE, summary)

    values = all_values(graph, inputs)
    meant = {name: values[value] for name, value in graph.outputs}
    drift = comparer(got, {name: meant[name] for name in golden})
    if not all(item.ok for item in drift) and (fault := wrong_pass(subject.forms, inputs, judge.run.sizes)):
        return fault
    dtypes = {name: value.dtype for name, value in graph.outputs}
    for ours, theirs in zip(drift, comparer(meant, golden), strict=True):
        # Rounding that moves the golden values so far would have moved the compiled ones too.
        if not theirs.ok and theirs.error > max(_FAR_APART * ours.error, default_share([dtypes[ours.name]])):
            summary = (
                f"the code computes the model as planish reads it, but the golden {ours.name!r} differs: "
                "either the golden values are not this model's, or planish misreads it"
            )
            return Fault(Cause.GOLDEN, summary)
    return _rounding(subject, judge, values)


def _rounding(subject: Subject, judge: KernelJudge, meant: Mapping[Value, Array]) -> Fault:
    summary = "no kernel is wrong: each is right on the inputs that it got, and their rounding adds up"
    for value, number in judge.made_by.items():
        if value in meant:
            allowed = Tolerance().allowance(meant[value], default_share([value.dtype]))
            comparison = compare(value.name, judge.known[value], meant[value], allowed)
            if not comparison.ok:
                step = subject.forms.plan.dispatches[number]
                summary += f"; it first passes the usual tolerance in kernel {number} ({step.function.name})"
                return Fault(Cause.ROUNDING, summary, number, step.function.name, step.origins, comparison)
    return Fault(Cause.ROUNDING, summary)
