"""Prints the Loop form's statements and the size algebra as C."""

from __future__ import annotations

from collections.abc import Mapping

from planish.codegen import dialect
from planish.codegen.legalise import legalise
from planish.ir import loop
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.loop import Block, Statement, Term, Type
from planish.ir.size import Size, Symbol


class Printer:
    def __init__(self, names: Mapping[Symbol, str]) -> None:
        """`names` spells the model's symbols, whose own names are arbitrary text."""
        self.names = names

    def size(self, size: Size) -> str:
        match size:
            case int():
                return str(size)
            case Symbol():
                return size.name if isinstance(size, sizes.Axis) else self.names[size]
            case sizes.Quotient() | sizes.Remainder():
                # C's operators round toward zero, and trap on a zero divisor.
                if sizes.at_most(0, size.left) and sizes.at_most(1, size.right):
                    sign = "/" if isinstance(size, sizes.Quotient) else "%"
                    return f"({self._factor(size.left)} {sign} {self._factor(size.right)})"
        if isinstance(size, sizes.Binary):
            return f"pl_{type(size).__name__.lower()}({self.size(size.left)}, {self.size(size.right)})"
        text = ""
        for monomial, factor in sizes.terms(size).items():
            parts = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [*map(self.size, monomial)]
            text += (" - " if factor < 0 else " + ") + " * ".join(parts)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def _factor(self, size: Size) -> str:
        return f"({self.size(size)})" if isinstance(size, sizes.Sum) else self.size(size)

    def term(self, term: Term) -> str:
        return self._term(legalise(term))

    def _term(self, term: Term) -> str:
        match term:
            case loop.Variable():
                return term.name
            case loop.Number():
                return dialect.number(term.value, term.type)
            case loop.IndexValue():
                return self._factor(term.size)
            case loop.Read():
                element = f"{term.memory.name}[{self.size(term.offset)}]"
                if term.type.lanes == 1:
                    return element
                if term.type.dtype is not term.memory.dtype:
                    return f"pl_load_{dialect.suffix(Type(term.memory.dtype))}_as_vf(&{element})"
                if term.stride != 1:
                    return f"pl_load_strided_vf(&{element}, {self.size(term.stride)})"
                return self._vector_access("load", term.type, f"&{element}", term.count)
            case loop.Call():
                spelling = dialect.operation(term.function, tuple(x.type for x in term.arguments), term.type)
                return spelling.format(*map(self._term, term.arguments))

    def _vector_access(self, verb: str, kind: Type, arguments: str, count: Size | None) -> str:
        if count is None:
            return f"pl_{verb}_{dialect.suffix(kind)}({arguments})"
        return f"pl_{verb}_first_{dialect.suffix(kind)}({arguments}, {self.size(count)})"

    def block(self, block: Block) -> list[str]:
        return ["    " + line for statement in block for line in self._statement(statement)]

    def _statement(self, each: Statement) -> list[str]:
        match each:
            case loop.Declare():
                declared = f"{'const ' * (not each.mutable)}{dialect.type_name(each.variable.type)}"
                return [f"{declared} {each.variable.name} = {self.term(each.value)};"]
            case loop.Assign():
                if each.lane is None:
                    return [f"{each.variable.name} = {self.term(each.value)};"]
                sign = "-(int32_t)" * (each.variable.type.dtype is DType.BOOL)
                return [f"{each.variable.name}[{self.size(each.lane)}] = {sign}{self.term(each.value)};"]
            case loop.DeclareIndex():
                return [f"const int64_t {each.symbol.name} = {self.size(each.value)};"]
            case loop.CheckIndex():
                name, given, extent = each.symbol.name, self.term(each.position), self._factor(each.extent)
                return [
                    f"const int64_t {name} = {given} < 0 ? {given} + (int64_t){extent} : {given};",
                    f"if ({name} < 0 || {name} >= {extent}) {{",
                    f"    pl_bad_index(call, {given}, {extent});",
                    "    return;",
                    "}",
                ]
            case loop.Write():
                element, value = f"{each.memory.name}[{self.size(each.offset)}]", self.term(each.value)
                if each.value.type.lanes == 1:
                    return [f"{element} = {value};"]
                return [
                    self._vector_access("store", each.value.type, f"&{element}, {value}", each.count) + ";"
                ]
            case loop.Order():
                routine = f"pl_order_{dialect.suffix(Type(each.keys.dtype))}"
                numbers = ", ".join(
                    map(self.size, (each.length, each.count, each.room, int(each.descending)))
                )
                return [f"{routine}({each.keys.name}, {each.order.name}, {numbers});"]
            case loop.Prefetch():
                offset = self.size(each.offset * each.memory.dtype.bytes)
                return [f"pl_prefetch({each.memory.name}, {offset});"]
            case loop.FreeRegisters():
                return ["pl_free_registers();"]
            case loop.Once():
                return [
                    f"if (pl_is_new(call, worker, {self.size(each.key)})) {{",
                    *self.block(each.body),
                    "}",
                ]
            case loop.For():
                name, start, stop = each.symbol.name, self.size(each.start), self.size(each.stop)
                return [
                    *[f"PL_UNROLL({each.unroll})"] * (each.unroll > 1),
                    f"for (int64_t {name} = {start}; {name} < {stop}; ++{name}) {{",
                    *self.block(each.body),
                    "}",
                ]
            case loop.If():
                lines = [
                    f"if ({' && '.join(map(self._condition, each.conditions))}) {{",
                    *self.block(each.then),
                ]
                return [*lines, *(["} else {", *self.block(each.otherwise)] if each.otherwise else []), "}"]

    def _condition(self, size: Size) -> str:
        negative = sizes.from_terms({monomial: -c for monomial, c in sizes.terms(size).items() if c < 0})
        return f"{self.size(size + negative)} >= {self.size(negative)}"
