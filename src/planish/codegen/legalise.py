"""Rewrite operations that C lacks in terms of those it has, so that the printer decides nothing."""

from __future__ import annotations

import math

import numpy as np

from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.loop import Call, Intrinsic, Number, Term, Type

_SINGLE = Type(DType.F32)
_ONE_SIDED: dict[Fn | Intrinsic, Intrinsic] = {Fn.MAX: Intrinsic.LARGER, Fn.MIN: Intrinsic.SMALLER}


def legalise(term: Term) -> Term:
    """16-bit floats are only bits in C: all but moving them goes through float32.

        add(a: float16, b: float16)      ->      float16(add(float32(a), float32(b)))

    Machines' own maximum passes NaN from one side only, which is enough beside a number.

        max(x, 0)      ->      larger(0, x)
    """
    if isinstance(term, Number) and term.type.dtype.is_half:
        bits = np.asarray(term.value, term.type.dtype.numpy).view(np.uint16)
        return Number(int(bits), term.type)
    if not isinstance(term, Call):
        return term
    arguments = tuple(map(legalise, term.arguments))
    if term.function in _ONE_SIDED and term.type.dtype in (DType.F32, DType.F64):
        for bound, other in (arguments, arguments[::-1]):
            if isinstance(bound, Number) and not math.isnan(bound.value):
                return Call(_ONE_SIDED[term.function], (bound, other), term.type)
    if term.function is Fn.SELECT or not any(x.type.dtype.is_half for x in (term, *arguments)):
        return Call(term.function, arguments, term.type)
    wide = tuple(_cast(x, _SINGLE) if x.type.dtype.is_half else x for x in arguments)
    if term.function is Fn.CAST:
        # Rounding to float32 first could land on a tie, so wider values go through float64.
        narrow = term.type.dtype.is_half and wide[0].type != _SINGLE
        return _cast(_cast(wide[0], Type(DType.F64)) if narrow else wide[0], term.type)
    return _cast(Call(term.function, wide, _SINGLE if term.type.dtype.is_half else term.type), term.type)


def _cast(term: Term, to: Type) -> Term:
    return term if term.type == to else Call(Fn.CAST, (term,), to)
