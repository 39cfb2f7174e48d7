"""Why two source nodes are, or are not, in one kernel."""

from __future__ import annotations

import difflib
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

from planish.errors import PlanishError
from planish.ir.kernel import Kernel
from planish.ir.tensor import Value
from planish.pipeline import Compilation


def explain(forms: Compilation, first: str, second: str) -> dict[str, Any]:
    """The kernels of each node, and the tensors that reach memory on the shortest way between them."""
    names = {name for node in forms.imported.nodes for name in node.origins}
    for name in (first, second):
        if name not in names:
            close = difflib.get_close_matches(name, sorted(names), n=1)
            raise PlanishError(
                f"the model has no node named {name!r}, or it leaves nothing to compute",
                f"did you mean {close[0]!r}?"
                if close
                else "`planish inspect --stage imported` lists the nodes",
            )
    places = {
        name: [number for number, step in enumerate(forms.plan.dispatches) if name in step.origins]
        for name in (first, second)
    }
    shared = [number for number in places[first] if number in places[second]]
    way: list[Value] = []
    if shared:
        answer = f"{first!r} and {second!r} are fused, in kernel {shared[-1]}."
    elif absent := [name for name in places if not places[name]]:
        answer = f"{absent[0]!r} is in no kernel: it was folded into constants or simplified away."
    else:
        kernels = forms.fusion.kernels
        way = _way(kernels, first, second) or _way(kernels, second, first)
        both = " and ".join(f"{name!r} (kernel {numbers[-1]})" for name, numbers in places.items())
        answer = f"{both} are not fused{':' if way else ': neither reads what the other computes.'}"
    writers = {tensor: kernel.origins for kernel in forms.fusion.kernels for tensor in kernel.stage.writes}
    declined = forms.fusion.declined
    between = [
        {
            "tensor": x.name,
            "origins": writers[x],
            "reason": declined.get(x, "its reader needs all of it first"),
        }
        for x in way
    ]
    return {"fused": bool(shared), "kernels": places, "answer": answer, "between": between}


def _way(kernels: Sequence[Kernel], start: str, goal: str) -> list[Value]:
    reads: list[Collection[Value]] = [set(kernel.stage.reads) for kernel in kernels]
    ways: dict[int, list[Value]] = {n: [] for n, kernel in enumerate(kernels) if start in kernel.origins}
    queue = deque(ways)
    while queue:
        number = queue.popleft()
        if goal in kernels[number].origins:
            return ways[number]
        for tensor in kernels[number].stage.writes:
            for later in range(number + 1, len(kernels)):
                if later not in ways and tensor in reads[later]:
                    ways[later] = [*ways[number], tensor]
                    queue.append(later)
    return []
