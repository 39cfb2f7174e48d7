"""The compiler's steps, in order: Graph, Kernel, Loop and Plan, then C."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from planish.codegen import print_sources
from planish.errors import PlanishError
from planish.ir.graph import Graph, format_graph, verify_graph
from planish.ir.kernel_text import format_kernel, verify_kernels
from planish.ir.loop_text import format_function, verify_function
from planish.ir.plan import Plan, format_plan, verify_plan
from planish.ir.program import Program
from planish.passes import optimise
from planish.planning.assembly import assemble
from planish.planning.fusion import Fusion, fuse
from planish.planning.interface import describe
from planish.planning.layouts import lay_out
from planish.planning.limits import Limits
from planish.schedules import Machine
from planish.targets import Target


@dataclass(frozen=True)
class Options:
    target: Target
    fast_algorithms: bool = True
    max_fused_ops: int | None = None


def _quiet(step: str) -> None:
    pass


@dataclass(frozen=True)
class Compilation:
    """Each form of one model, made and verified when first asked for. `step` is told of each as it starts."""

    imported: Graph
    options: Options
    step: Callable[[str], None] = _quiet

    @cached_property
    def optimised(self) -> Graph:
        self.step("simplifying the graph")
        graph = optimise(self.imported)
        verify_graph(graph)
        return graph

    @cached_property
    def fusion(self) -> Fusion:
        graph = self.optimised
        self.step("fusing kernels")
        has_scalars = bool(graph.symbols or graph.measured)
        fusion = fuse(graph, Limits.of(self.options.max_fused_ops, self.options.target, has_scalars))
        passed_on = fusion.pinned if fusion.controls else ()  # A loop's state may start out empty.
        verify_kernels(
            fusion.kernels, (*graph.inputs, *fusion.constants, *passed_on), graph.symbols + fusion.measured
        )
        return fusion

    @cached_property
    def plan(self) -> Plan:
        graph, fusion, options = self.optimised, self.fusion, self.options
        self.step("scheduling loops")
        machine = Machine(options.target, options.fast_algorithms)
        laid = lay_out(fusion, graph.inputs, machine)
        plan = assemble(graph, fusion, laid, machine)
        for function in plan.functions:
            verify_function(function)
        verify_plan(plan, options.target.max_buffers)
        return plan

    @cached_property
    def program(self) -> Program:
        plan = self.plan
        self.step("writing C")
        return Program(describe(plan, self.imported), print_sources(plan, self.options.target), plan.weights)


_PRINTERS: dict[str, Callable[[Compilation], str]] = {
    "imported": lambda forms: format_graph(forms.imported),
    "graph": lambda forms: format_graph(forms.optimised),
    "kernel": lambda forms: "\n".join(map(format_kernel, forms.fusion.kernels)),
    "loop": lambda forms: "\n\n".join(map(format_function, forms.plan.functions)),
    "plan": lambda forms: format_plan(forms.plan),
    "c": lambda forms: "\n".join(text for name, text in forms.program.sources if name.endswith(".c")),
}
STAGES = tuple(_PRINTERS)


def compile_graph(graph: Graph, options: Options, step: Callable[[str], None] = _quiet) -> Program:
    return Compilation(graph, options, step).program


def stage_text(graph: Graph, options: Options, stage: str) -> str:
    if stage not in _PRINTERS:
        raise PlanishError(f"there is no stage {stage!r}", f"the stages are {', '.join(STAGES)}")
    return _PRINTERS[stage](Compilation(graph, options))
