"""Control flow that is decided when compiling."""

from __future__ import annotations

from planish.errors import PlanishError
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.ir import size as sizes
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Control flow")


@family.converts("If", note="The condition must follow from constants and the ranges of sizes.")
def _if(g: ModelBuilder, node: Call) -> list[Value]:
    condition = g.known_sizes(node.scalar(0))
    if condition is None:
        raise PlanishError("its condition depends on data, but must be known when compiling")
    if not isinstance(condition[0], int):
        names = ", ".join(sorted(repr(symbol.name) for symbol in sizes.symbols(condition[0])))
        raise PlanishError(
            f"its condition depends on the size {names}, but must be known when compiling",
            "pin or bound that with shapes= or dims=, so that only one branch can be taken",
        )
    results = node.context.inline(node.attribute("then_branch" if condition[0] else "else_branch"))
    require(
        len(results) == len(node.results), f"its branch has {len(results)} outputs, not {len(node.results)}"
    )
    return results
