"""Prints a plan as C files: the kernels, and one entry point that runs them in order."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

from planish.codegen import dialect
from planish.codegen.printer import Printer
from planish.ir import loop
from planish.ir.loop import Function, Type
from planish.ir.plan import Binding, Check, Dispatch, Plan, Storage
from planish.ir.program import KERNEL_CLOSES, KERNEL_OPENS
from planish.targets import Target

_BYTES_IN_A_FILE = 60_000  # Of kernels' source. Several files compile at once.
_MOST_FILES = 8
_DISPATCHES_IN_A_FUNCTION = 64  # C compilers take more than linear time over a long function.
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
    entry = _table(plan) if checked else _entry(plan)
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


def _origins(step: Dispatch) -> str:
    shown = ", ".join(step.origins[:12]) + f" and {len(step.origins) - 12} more" * (len(step.origins) > 12)
    return dialect.comment(shown or "a copy")


def kernel_source(step: Dispatch, *, checked: bool = False) -> str:
    """The C of a dispatch's function, headed by where it comes from."""
    function = step.function
    printer = Printer({symbol: f"s{number}" for number, symbol in enumerate(function.scalars)})
    lines = [KERNEL_OPENS + function.name, _origins(step)]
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


def _entry(plan: Plan) -> str:
    printer = Printer({symbol: f"sizes[{number}]" for number, symbol in enumerate(plan.symbols)})
    lines = ['#include "planish_dispatch.h"', ""]
    starts = range(0, len(plan.dispatches), _DISPATCHES_IN_A_FUNCTION)
    dispatches = plan.dispatches
    for start in starts:
        lines += _part(printer, start, dispatches[start : start + _DISPATCHES_IN_A_FUNCTION])
    lines += [
        "PL_PUBLIC int32_t planish_entry(planish_context *context)",
        "{",
        "    if (!pl_begin(context)) return PLANISH_BAD_CONTEXT;",
        "    const int64_t *sizes = context->sizes;\n    (void)sizes;",
    ]
    for number, step in enumerate(step for step in plan.steps if isinstance(step, Check)):
        left, right = printer.size(step.assumption.left), printer.size(step.assumption.right)
        failed = f"{left} {'!=' if step.assumption.equal else '>'} {right}"
        lines.append(
            f"    if ({failed}) return pl_fail(context, PLANISH_BAD_SIZE, {number}, {left}, {right});"
        )
    lines += [
        "    pl_call call;",
        f"    const int64_t arena_bytes = {printer.size(plan.arena_bytes)};",
        f"    if (!pl_prepare(context, &call, arena_bytes, {printer.size(plan.scratch_bytes)}))",
        "        return context->error.code;",
        *(f"    if (!run_from_{start}(context, &call)) return context->error.code;" for start in starts),
        "    return PLANISH_OK;",
        "}",
        "",
    ]
    return "\n".join(lines)


def _part(printer: Printer, start: int, dispatches: Sequence[Dispatch]) -> list[str]:
    lines = [
        f"PL_SEPARATE int run_from_{start}(planish_context *context, pl_call *call)",
        "{",
        "    const char *weights = (const char *)context->weights;",
        "    const char *arena = (const char *)context->workspace;",
        "    const int64_t *sizes = context->sizes;",
        "    (void)weights, (void)arena, (void)sizes;",
    ]
    for number, step in enumerate(dispatches, start):
        bindings = ", ".join(_address(printer, binding) for binding in step.bindings)
        scalars = (
            f"(const int64_t[]){{{', '.join(map(printer.size, step.scalars))}}}" if step.scalars else "NULL"
        )
        tasks = printer.size(step.resolved(step.function.task.extent))
        lines += [
            f"    {_origins(step)}",
            f"    if (!pl_dispatch(context, call, {number}, {step.function.name}, {tasks},",
            f"                     (const void *const[]){{{bindings}}}, {scalars})) return 0;",
        ]
    return [*lines, "    return 1;", "}", ""]


def _address(printer: Printer, binding: Binding) -> str:
    buffer = binding.buffer
    offset = binding.offset * buffer.value.dtype.bytes
    if buffer.storage in (Storage.WEIGHTS, Storage.ARENA):
        return f"{buffer.storage} + {printer.size(buffer.place + offset)}"
    base = f"context->{buffer.storage}s[{buffer.place}]"
    return f"(const char *){base} + {offset}" if offset else base
