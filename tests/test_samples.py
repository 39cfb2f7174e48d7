import handmade
import numpy as np
import pytest

from planish import PlanishError
from planish.ir.dtype import DType
from planish.ir.size import Symbol
from planish.ir.tensor import Assumption, Value
from planish.samples import sample_inputs, sample_sizes

BATCH, PAST, NEW, TOTAL = (Symbol(name, 1, None) for name in ("batch", "past", "new", "total"))


def interface(shape, *rules, outputs=()):
    assumptions = tuple(Assumption(*rule, "because") for rule in rules)
    return handmade.program("", [Value("x", DType.F32, shape)], outputs, assumptions=assumptions).interface


def test_samples_are_seeded_varied_and_valid():
    types = {"ids": DType.I64, "mask": DType.I64, "flags": DType.BOOL, "pixels": DType.U8, "x": DType.BF16}
    inputs = [Value(name, dtype, (BATCH, NEW)) for name, dtype in types.items()] + [Value("n", DType.I32, ())]
    model = handmade.program("", inputs, [], index_limits=(("ids", 5),)).interface
    first, again, other = (sample_inputs(model, seed) for seed in (0, 0, 1))
    for name, dtype in types.items():
        assert (first[name].dtype, first[name].shape) == (dtype.numpy, (1, 32))
        assert len(np.unique(first[name])) > 1
        assert np.array_equal(first[name], again[name]) and not np.array_equal(first[name], other[name])
    assert set(first["ids"].flat) == {0, 1, 2, 3, 4} and set(first["mask"].flat) == {0, 1}
    assert first["n"].shape == () and first["n"] == 1


def test_sizes_keep_to_their_ranges():
    shape = (Symbol("batch", 4, None), Symbol("short", 1, 9), Symbol("long", 100, 200))
    assert sample_sizes(interface(shape), {}) == {"batch": 4, "short": 9, "long": 100}


def test_sizes_meet_the_assumptions_around_those_that_are_fixed():
    model = interface((BATCH, PAST, NEW, TOTAL), (PAST + NEW, TOTAL, True), (NEW % 14, 0, True))
    sizes = sample_sizes(model, {"past": 1000})
    assert sizes["past"] == 1000 and sizes["total"] == 1000 + sizes["new"] and sizes["new"] % 14 == 0


def test_sizes_grow_until_no_output_is_empty():
    model = interface((BATCH, NEW), outputs=[Value("y", DType.F32, (NEW // 50,))])
    assert sample_sizes(model, {})["new"] == 50


def test_impossible_sizes_ask_for_the_users_choice():
    with pytest.raises(PlanishError, match="--dim"):
        sample_sizes(interface((NEW,), (NEW * NEW, 2, True)), {})
