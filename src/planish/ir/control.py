"""What happens between kernels: checks, sizes found during a run, and the marks of branches and loops.

Planning keeps kernels in one flat list, with these between them. The plan nests them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from planish.ir.size import Size, Symbol
from planish.ir.tensor import Assumption, Value


@dataclass(frozen=True)
class Check:
    assumption: Assumption


@dataclass(frozen=True)
class Read:
    """Set a symbol from an int64 scalar."""

    symbol: Symbol
    tensor: Value


@dataclass(frozen=True)
class Assign:
    symbol: Symbol
    size: Size


@dataclass(frozen=True)
class Begin:
    """What follows, up to its `Else` or `End`, runs if no condition is negative, or while none is."""

    conditions: tuple[Size, ...]
    repeats: bool


@dataclass(frozen=True)
class Else:
    pass


@dataclass(frozen=True)
class End:
    pass


Control: TypeAlias = Check | Read | Assign | Begin | Else | End


def regions(controls: Sequence[Control]) -> list[int]:
    """For each section, the stretch of straight-line code that it is in. Work may move later within one."""
    found = [0]
    for control in controls:
        found.append(found[-1] + (not isinstance(control, Check | Read)))
    return found
