"""The Loop form: one kernel as loops over explicit vectors and memory spaces.

Indices stay in the size algebra. A vector of `BOOL` is a mask. Where a read or a write has a `count`, only
that many leading lanes touch memory, and the others read as zero.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TypeAlias

from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Size, Symbol


@dataclass(frozen=True)
class Type:
    dtype: DType
    lanes: int = 1

    def __str__(self) -> str:
        return f"{self.dtype}x{self.lanes}" if self.lanes > 1 else str(self.dtype)


class Space(enum.Enum):
    BINDING = "binding"  # A tensor that the dispatch is given.
    SCRATCH = "scratch"  # Private to a worker, and undefined when a task starts.


@dataclass(frozen=True)
class Memory:
    name: str
    dtype: DType
    space: Space


class Intrinsic(enum.StrEnum):
    """Operations that only templates use."""

    SPLAT = enum.auto()
    FMA = enum.auto()  # a * b + c
    LARGER = enum.auto()  # The maximum, if the first is not NaN.
    SMALLER = enum.auto()
    EXP_NEGATIVE = enum.auto()  # exp(x) for x <= 0, with subnormal results flushed to zero.
    LANE = enum.auto()  # The element of a vector at an index.
    LANES_BELOW = enum.auto()  # The mask of the lanes before an index.
    ACROSS_ADD = enum.auto()  # A vector's lanes, reduced to a scalar.
    ACROSS_MUL = enum.auto()
    ACROSS_MAX = enum.auto()
    ACROSS_MIN = enum.auto()


@dataclass(frozen=True)
class Variable:
    name: str
    type: Type


@dataclass(frozen=True)
class Number:
    value: float
    type: Type


@dataclass(frozen=True)
class IndexValue:
    size: Size
    type: Type = Type(DType.I64)


@dataclass(frozen=True)
class Read:
    memory: Memory
    offset: Size
    type: Type
    count: Size | None = None
    stride: Size = 1  # Between lanes.


@dataclass(frozen=True)
class Call:
    function: Fn | Intrinsic
    arguments: tuple[Term, ...]
    type: Type


Term: TypeAlias = Variable | Number | IndexValue | Read | Call


@dataclass(frozen=True)
class Declare:
    variable: Variable
    value: Term
    mutable: bool


@dataclass(frozen=True)
class Assign:
    variable: Variable
    value: Term
    lane: Size | None = None  # Set one lane from a scalar.


@dataclass(frozen=True)
class DeclareIndex:
    symbol: Symbol
    value: Size


@dataclass(frozen=True)
class CheckIndex:
    """Declare an index from data: count a negative one from the end, and fail the run if it is outside."""

    symbol: Symbol
    position: Term
    extent: Size


@dataclass(frozen=True)
class Write:
    memory: Memory
    offset: Size
    value: Term
    count: Size | None = None


@dataclass(frozen=True)
class Order:
    """Write at the start of `order` the positions of the first `count` of `length` keys, in a stable sort.

    Both memories are scratch. `order` has four elements for each of `room` candidates, more than `count`.
    """

    keys: Memory  # Of float32, float64, int64 or uint64.
    length: Size
    order: Memory
    count: Size
    room: Size
    descending: bool


@dataclass(frozen=True)
class Prefetch:
    """A hint for the second-level cache. The offset may lie outside the memory."""

    memory: Memory
    offset: Size


@dataclass(frozen=True)
class FreeRegisters:
    """A hint that the loop to come needs every vector register, so none should hold a value across it."""


@dataclass(frozen=True)
class Once:
    """Fills scratch. It may be skipped if the worker's last task in this dispatch had the same `key`."""

    key: Size
    body: Block


@dataclass(frozen=True)
class For:
    symbol: Symbol
    start: Size
    stop: Size
    body: Block
    unroll: int = 1  # How many times to repeat the body once registers are chosen.


@dataclass(frozen=True)
class If:
    conditions: tuple[Size, ...]  # `then` runs if none is negative.
    then: Block
    otherwise: Block = ()


Statement: TypeAlias = (
    Declare | Assign | DeclareIndex | CheckIndex | Write | Order | Prefetch | FreeRegisters | Once | For | If
)
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel: `body` runs once for each value of `task`, in any order or at once."""

    name: str
    bindings: tuple[Memory, ...]
    scalars: tuple[Symbol, ...]
    task: Symbol
    scratch: tuple[tuple[Memory, Size], ...]  # Each with its offset in bytes.
    scratch_bytes: Size
    body: Block
    operations: Size  # The arithmetic that all tasks together really execute, a multiply-add counting two.


def statements(block: Block) -> list[Statement]:
    """Every statement, at any depth, in the order written."""
    found: list[Statement] = []
    for statement in block:
        found.append(statement)
        if isinstance(statement, For | Once):
            found += statements(statement.body)
        elif isinstance(statement, If):
            found += statements(statement.then + statement.otherwise)
    return found


def written(function: Function) -> set[Memory]:
    return {statement.memory for statement in statements(function.body) if isinstance(statement, Write)}
