import re
from dataclasses import replace

import handmade
import numpy as np
import pytest

from planish import PlanishError
from planish.ir.dtype import DType
from planish.ir.size import Symbol
from planish.ir.tensor import Value
from planish.runtime.binding import bind_sizes, plan_call


def vectors(*lengths):
    return [np.random.default_rng(n).standard_normal(n).astype(np.float32) for n in lengths]


def test_one_module_serves_every_size():
    module = handmade.module(handmade.lookup())
    for batch, seq in [(1, 1), (3, 129), (1, 7), (129, 3), (40, 512), (3, 129), (1, 1)]:
        ids = handmade.ids(batch, seq)
        np.testing.assert_array_equal(module(ids), 2 * handmade.TABLE[ids], strict=True)


def test_a_broken_assumption_names_the_input_the_symbol_and_the_reason():
    with pytest.raises(PlanishError) as caught:
        handmade.module(handmade.lookup())(handmade.ids(2, 513))
    assert str(caught.value) == (
        "input 'ids' has shape (2, 513), so seq = 513, but the model needs seq <= 512: "
        "node 'positions' adds a table of 512 positions"
    )


def test_inputs_must_agree_on_a_symbol():
    module = handmade.module(handmade.reverse_and_subtract())
    module(*vectors(4, 4)), module(*vectors(5, 5))
    with pytest.raises(PlanishError, match=r"input 'b' has shape \(5,\).*'n' is 4 in input 'a'"):
        module(*vectors(4, 5))


def test_a_size_outside_its_range_says_how_to_widen_it():
    module = handmade.module(handmade.reverse_and_subtract(1, 6))
    with pytest.raises(PlanishError, match=r"at least 1\n.*dims=\{'n': \(0, 6\)\}"):
        module(*vectors(0, 0))
    with pytest.raises(PlanishError, match=r"at most 6\n.*dims=\{'n': \(1, 7\)\}"):
        module(*vectors(7, 7))


def test_empty_inputs_work_when_the_range_allows_them():
    module = handmade.module(handmade.reverse_and_subtract(0))
    assert [result.shape for result in (*module([], []), *module(*vectors(0, 0)))] == [(0,)] * 4


@pytest.mark.parametrize(
    ("shape", "hint"),
    [
        ((1, 8, 9, 3), "the array looks channels-last; pass x.transpose(0, 3, 1, 2)"),
        ((3, 8, 9), "the array lacks the batch axis; pass x[None]"),
        ((8, 9, 3), "the array looks like one channels-last image; pass x.transpose(2, 0, 1)[None]"),
        ((1, 2, 3, 8, 9), "the array has one axis too many; pass x[0]"),
        ((1, 3, 8, 10), None),
    ],
)
def test_a_wrong_shape_suggests_the_likely_cure(shape, hint):
    image = Value("pixels", DType.F32, (Symbol("batch", 1, None), 3, 8, 9))
    message = f"input 'pixels' has shape {shape}, but the model takes (batch, 3, 8, 9)"
    with pytest.raises(PlanishError, match=re.escape(message)) as caught:
        bind_sizes(handmade.program("", [image], []).interface, [shape])
    assert caught.value.hint == hint


@pytest.mark.parametrize(("length", "message"), [(2**45, "this machine has"), (2**55, "past the limit")])
def test_absurd_sizes_are_refused_before_anything_is_allocated(length, message):
    huge = np.broadcast_to(np.float32(1), (length,))
    with pytest.raises(PlanishError, match=message):
        handmade.module(handmade.reverse_and_subtract())(huge, huge)


def test_an_input_too_small_to_give_an_output_is_refused():
    interface = handmade.reverse_and_subtract().interface
    interface = replace(interface, outputs=(Value("y", DType.F32, (interface.symbols[0] - 4,)),))
    with pytest.raises(PlanishError, match="n = 2, which is too small: output 'y'"):
        plan_call(interface, {"n": 2}, 1)
