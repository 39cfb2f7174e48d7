"""Element types."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from planish.errors import InvalidIR

Array = NDArray[Any]


class DType(enum.Enum):
    """An element type. Its value is NumPy's name for it."""

    BOOL = "bool"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    U8 = "uint8"
    U16 = "uint16"
    U32 = "uint32"
    U64 = "uint64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        name = np.dtype(dtype).name
        try:
            return DType(name)
        except ValueError:
            raise InvalidIR(f"the element type {name} is not supported") from None

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BF16:
            import ml_dtypes  # noqa: F401  It teaches NumPy the name, and takes a second to import.
        return np.dtype(str(self))

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_half(self) -> bool:
        """Stored in 16 bits and computed in float32."""
        return self in (DType.F16, DType.BF16)

    @property
    def is_integer(self) -> bool:
        return "int" in self.value

    @property
    def is_signed_integer(self) -> bool:
        return self.value.startswith("int")

    @property
    def lowest(self) -> float:
        """The value that no other is below."""
        if self.is_float:
            return -np.inf
        return int(np.iinfo(self.numpy).min) if self.is_integer else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return np.inf
        return int(np.iinfo(self.numpy).max) if self.is_integer else 1

    def __str__(self) -> str:
        return self.value
