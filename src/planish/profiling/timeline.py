"""What each thread did and when, and that as Chrome trace JSON, which Perfetto and Tracy read."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from planish.ir.dtype import Array
from planish.ir.program import KernelInfo
from planish.text import first_few


@dataclass(frozen=True)
class Span:
    name: str
    category: str  # "runtime", "kernel", "tasks" or "wait".
    thread: int  # The caller is 0.
    begin: int  # Nanoseconds.
    end: int
    details: Mapping[str, object] = field(default_factory=dict)


def now() -> int:
    """The clock that the compiled code reads."""
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


@contextmanager
def timed(spans: list[Span], name: str) -> Iterator[None]:
    """Record some of the runtime's own work."""
    begin = now()
    yield
    spans.append(Span(name, "runtime", 0, begin, now()))


def kernel_spans(kernels: Sequence[KernelInfo], events: Array) -> list[Span]:
    """Each dispatch on the caller's thread; for a parallel one, also each worker's tasks and its waits."""
    spans = []
    for number, worker, begin, end in events.tolist():
        kernel = kernels[number]
        if worker < 0:  # It comes before its workers.
            name = f"{kernel.name}: {first_few(kernel.origins)}" if kernel.origins else kernel.name
            whole = Span(name, "kernel", 0, begin, end, {"number": number, "origins": kernel.origins})
            spans.append(whole)
            continue
        spans.append(Span(kernel.name, "tasks", worker, begin, end, {"number": number}))
        waits = ((whole.begin, begin), (end, whole.end))
        spans += [Span("wait", "wait", worker, start, stop) for start, stop in waits if start < stop]
    return spans


def chrome_trace(spans: Sequence[Span]) -> str:
    origin = min(span.begin for span in spans)
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "tid": 1, "args": {"name": "planish"}}
    ]
    for thread in sorted({span.thread for span in spans}):
        label = f"worker {thread}" if thread else "caller"
        events.append(
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread + 1, "args": {"name": label}}
        )
    # Viewers need a span before those inside it. They truncate to nanoseconds, hence the quarter.
    events += [
        {
            "ph": "X",
            "name": span.name,
            "cat": span.category,
            "pid": 1,
            "tid": span.thread + 1,
            "ts": (span.begin - origin + 0.25) / 1000,
            "dur": (span.end - span.begin + 0.25) / 1000,
            "args": span.details,
        }
        for span in sorted(spans, key=lambda span: (span.begin, -span.end))
    ]
    return '{"displayTimeUnit": "ns", "traceEvents": [\n' + ",\n".join(map(json.dumps, events)) + "\n]}\n"
