"""Prints docs/operators.md: `python -m planish.frontends.onnx.reference > docs/operators.md`."""

from __future__ import annotations

from planish.frontends.onnx.operators import FAMILIES, OLDEST_OPSET, OPERATORS
from planish.frontends.onnx.tensors import DTYPES

_INTRODUCTION = """\
# ONNX operators

<!-- Generated: python -m planish.frontends.onnx.reference > docs/operators.md -->

Planish imports {count} standard operators, each with its own opset's meaning, from opset {oldest} to
the newest that the installed `onnx` package knows. Functions defined inside a model are expanded. A
model that uses other operators is refused, with all of them listed.

Element types: {types}.

An input that decides a shape (the target of `Reshape`, the bounds of `Slice`, the amounts of `Pad`)
must follow from constants and from the shapes of other tensors. One marked *constant* below may not
depend on a symbolic size either.

## Symbolic sizes

A named dimension is a symbol that is at least 1, unless `dims=` says otherwise. A dimension without a
name, or of `-1`, is named after its input and axis, such as `x_0`. What the operators need of the
symbols is checked at each call, and an error names the node that needs it.

| The model | Consequence |
|---|---|
| slices or gathers `seq` rows from a table of 512 | `seq` is at most 512 |
| convolves `height` pixels with an unpadded window of 5 | `height` is at least 5 |
| adds tensors of `a` and `b` rows | `a` and `b` become one symbol; to broadcast `b`, pin it to 1 |
| adds tensors of `a` and 3 rows | `a` is 3 |
| reshapes `n` elements to `(-1, 4)` | `n` must be a multiple of 4 |
"""


def operator_table() -> str:
    types = ", ".join(map(str, DTYPES.values()))
    lines = [_INTRODUCTION.format(count=len(OPERATORS), oldest=OLDEST_OPSET, types=types)]
    for family in FAMILIES:
        by_note: dict[str, list[str]] = {}
        for name, operator in sorted(family.operators.items()):
            by_note.setdefault(operator.note, []).append(f"`{name}`")
        lines += [f"## {family.title}", "", "| Operators | Limits |", "|---|---|"]
        lines += [f"| {', '.join(names)} | {note} |" for note, names in sorted(by_note.items())]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(operator_table(), end="")
