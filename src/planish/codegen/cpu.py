"""Prints a plan as C files: the kernels, and one entry point that runs them in order."""

from __future__ import annotations

from importlib import resources

from planish.codegen import dialect
from planish.codegen.entry import entry_source, origins_comment
from planish.codegen.printer import Printer
from planish.ir import loop
from planish.ir.loop import Function, Type
from planish.ir.plan import Dispatch, Plan
from planish.ir.program import KERNEL_CLOSES, KERNEL_OPENS
from planish.targets import Target

_BYTES_IN_A_FILE = 60_000  # Of kernels' source. Several files compile at once.
_MOST_FILES = 8
_TASK = "void {}(void *closure, int64_t task, int32_t worker)"


def print_sources(plan: Plan, target: Target, *, checked: bool = False) -> tuple[tuple[str, str], ...]:
    """Each file's name and text.

    A `checked` build is for sanitizers. In place of the entry point it has `planish_kernels`, a table of
    `plan.functions`, and `call->scratch` points to the addresses of separate scratch arrays.
    """
    headers = [("planish.ir", "planish_context.h"), ("planish.codegen", "c/planish_kernel.h")]
    headers += [("planish.codegen", f"c/planish_{name}.h") for name in ("dispatch", "scalar")]
    headers += [
        ("planish.codegen", f"c/planish_{name}.h") for name in ("vector", "maths") if target.lanes > 1
    ]
    files = [
        (path.removeprefix("c/"), resources.files(package).joinpath(path).read_text("utf-8"))
        for package, path in headers
    ]
    first_use = {step.function: step for step in reversed(plan.dispatches)}
    kernels = [kernel_source(first_use[function], checked=checked) for function in plan.functions]
    opening = f'#define PL_LANES {target.lanes}\n#include "planish_kernel.h"\n'
    opening = "#define PL_CHECKED 1\n" * checked + opening
    entry = _table(plan) if checked else entry_source(plan)
    count = min(1 + sum(map(len, kernels)) // _BYTES_IN_A_FILE, _MOST_FILES, len(kernels))
    if count <= 1:
        return *files, ("model.c", "\n".join([opening, *kernels, entry]))
    groups: list[list[str]] = [[] for _ in range(count)]
    for text in sorted(kernels, key=len, reverse=True):
        min(groups, key=lambda group: sum(map(len, group))).append(text)
    for number, group in enumerate(groups):
        files.append((f"kernels_{number}.c", "\n".join([opening, *sorted(group, key=kernels.index)])))
    prototypes = "".join(_TASK.format(function.name) + ";\n" for function in plan.functions)
    return *files, ("model.c", "\n".join([prototypes and "#include <stdint.h>\n", prototypes, entry]))


def kernel_source(step: Dispatch, *, checked: bool = False) -> str:
    """The C of a dispatch's function, headed by where it comes from."""
    function = step.function
    printer = Printer({symbol: f"s{number}" for number, symbol in enumerate(function.scalars)})
    lines = [KERNEL_OPENS + function.name, origins_comment(step)]
    for memory, binding in zip(function.bindings, step.bindings, strict=True):
        lines.append(
            dialect.comment(f"{memory.name}: {binding.buffer.value.type} as {binding.buffer.layout}")
        )
    parameters, arguments = _signature(function, printer, checked)
    lines.append(f"static inline void {function.name}_task(\n    " + ",\n    ".join(parameters) + ")\n{")
    lines += ["    (void)call, (void)task, (void)worker;", *printer.block(function.body), "}", ""]
    lines += [_TASK.format(function.name), "{", "    pl_call *call = (pl_call *)closure;"]
    lines += [
        f"    const int64_t s{number} = call->scalars[{number}];" for number in range(len(function.scalars))
    ]
    lines.append("    char *scratch = call->scratch + worker * call->scratch_bytes;\n    (void)scratch;")
    lines += [f"    {function.name}_task({', '.join(arguments)});", "}", KERNEL_CLOSES + function.name, ""]
    return "\n".join(lines)


def _signature(function: Function, printer: Printer, checked: bool) -> tuple[list[str], list[str]]:
    """The parameters of a task's body, and the arguments that a dispatch gives them."""
    written = loop.written(function)
    pairs = [("pl_call *call", "call"), ("int64_t task", "task"), ("int32_t worker", "worker")]
    for number, memory in enumerate(function.bindings):
        pointer = f"{'const ' * (memory not in written)}{dialect.type_name(Type(memory.dtype))} *"
        pairs.append((f"{pointer}restrict {memory.name}", f"({pointer})call->bindings[{number}]"))
    for number, (memory, offset) in enumerate(function.scratch):
        pointer = f"{dialect.type_name(Type(memory.dtype))} *"
        address = f"((void **)scratch)[{number}]" if checked else f"(scratch + {printer.size(offset)})"
        pairs.append((f"{pointer}restrict {memory.name}", f"({pointer}){address}"))
    pairs += [(f"int64_t s{number}", f"s{number}") for number in range(len(function.scalars))]
    return [parameter for parameter, _ in pairs], [argument for _, argument in pairs]


def _table(plan: Plan) -> str:
    names = ", ".join([*(function.name for function in plan.functions), "NULL"])
    return f'#include "planish_context.h"\n\nconst planish_task planish_kernels[] = {{{names}}};\n'
