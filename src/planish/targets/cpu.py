"""CPU targets: vector width, registers, caches and the compiler flags that select them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A machine to compile for. Get one from `planish.target`."""

    name: str
    architecture: str  # "x86_64", "aarch64", or "any" for plain C.
    features: tuple[str, ...]  # What a CPU must have to run the code.
    flags: tuple[str, ...]  # The C compiler's flags for those features.
    lanes: int  # float32 elements in a vector; 1 for scalar C.
    registers: int  # Vector registers.
    l1_bytes: int  # Data cache of one core.
    l2_bytes: int
    max_buffers: int | None = None  # Most tensors that one kernel may take.


_V3 = ("avx", "avx2", "fma", "f16c", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_KIB = 1024
_TARGETS = {
    t.name: t
    for t in (
        Target("x86-64-v4", "x86_64", _V4, tuple(f"-m{f}" for f in _V4), 16, 32, 32 * _KIB, 1024 * _KIB),
        Target("x86-64-v3", "x86_64", _V3, tuple(f"-m{f}" for f in _V3), 8, 16, 32 * _KIB, 512 * _KIB),
        Target("aarch64", "aarch64", ("asimd",), (), 4, 32, 64 * _KIB, 512 * _KIB),
        Target("generic", "any", (), (), 1, 16, 32 * _KIB, 256 * _KIB),
    )
}


def target_names() -> tuple[str, ...]:
    return ("cpu", *_TARGETS)


def host_features() -> frozenset[str]:
    return frozenset(_V3)


def target(name: str = "cpu") -> Target:
    return _TARGETS["x86-64-v3" if name == "cpu" else name]
