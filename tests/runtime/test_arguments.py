import handmade
import ml_dtypes
import numpy as np
import pytest

from planish import PlanishError
from planish.ir.dtype import DType

X = np.random.default_rng(1).standard_normal((2, 3)).astype(np.float32)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    moved[...] = array
    return moved


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(scope="module")
def floats():
    return handmade.module(handmade.copy())


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        np.ma.masked_array,
        memoryview,
        read_only,
        misaligned,
        OnlyDLPack,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
    ],
)
def test_inputs_work_as_people_pass_them(floats, form):
    floats(-X)  # So that the launcher, too, gets to see the input.
    for result in (floats(form(X)), floats.run({"x": form(X)})["y"]):
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, X, strict=True)


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.U8, DType.I64, DType.F16, DType.BF16, DType.F64])
def test_each_element_type_passes_through(dtype):
    module = handmade.module(handmade.copy(dtype))
    values = [[1, 0, 1], [0, 0, 1]] if dtype is DType.BOOL else [[3, 0, 7], [100, 2, 9]]
    want = np.array(values).astype(dtype.numpy)
    for given in (want, values, np.array(values, np.int32), want):
        np.testing.assert_array_equal(module(given), want, strict=True)


def test_bfloat16_and_float16_widen(floats):
    for narrow in (X.astype(ml_dtypes.bfloat16), X.astype(np.float16)):
        np.testing.assert_array_equal(floats(narrow), narrow.astype(np.float32))


def test_torch_tensors_are_read_through_dlpack(floats):
    torch = pytest.importorskip("torch")
    for tensor in (
        torch.tensor(X, requires_grad=True),
        torch.tensor(X.T.copy()).T,
        torch.tensor(X).bfloat16(),
    ):
        np.testing.assert_array_equal(floats(tensor), tensor.detach().float().numpy())
    with pytest.raises(PlanishError, match="cannot read input 'x'"):
        floats(torch.empty(2, 3, device="meta"))


def test_a_scalar_input_may_be_a_python_number():
    module = handmade.module(handmade.copy(shape=()))
    for given in (2.5, np.float32(2.5), np.array(2.5, np.float32)):
        np.testing.assert_array_equal(module(given), np.array(2.5, np.float32), strict=True)


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        (DType.I64, X, r"holds float32 values, but the model takes int64\n.*astype\('int64'\)"),
        (DType.U8, [[1, 2, 3], [4, 5, 300]], r"holds 300, which does not fit the model's uint8 \(0 to 255\)"),
        (DType.U8, [[1, 2, 3], [4, 5, -1]], "holds -1"),
        (DType.I64, np.full((2, 3), 2**63, np.uint64), f"holds {2**63}"),
        (DType.I64, [[1, 2, 3], [4, 5, 2**70]], f"holds {2**70}"),
        (DType.BOOL, [[1, 0, 1], [0, 2, 0]], "holds 2"),
        (DType.F32, X * 1j, "complex64"),
        (DType.F32, [["1", "2", "3"]] * 2, "real numbers"),
        (DType.F32, [[1, 2, None]] * 2, "real numbers"),
        (DType.F32, [[1, 2, 3], [4]], "equal lengths"),
        (DType.F32, None, "is None"),
    ],
)
def test_values_that_would_change_are_refused(dtype, given, message):
    with pytest.raises(PlanishError, match=message):
        handmade.module(handmade.copy(dtype))(given)


def test_wrong_names_and_counts_say_what_the_model_takes():
    module, ids = handmade.module(handmade.lookup()), handmade.ids(1, 3)
    module(ids)
    for call, message in [
        (lambda: module.run({}), "input 'ids' is missing"),
        (lambda: module.run({"id": ids}), "no input named 'id'\n.*input is 'ids'"),
        (lambda: module.run({"ids": ids, "mask": ids}), "no input named 'mask'"),
        (lambda: module.run({"ids": ids, "table": ids}), "'table' is a constant"),
        (lambda: module.run((ids,)), "run takes a dict"),
        (lambda: module(), "takes 1 input, but the call has 0"),
        (lambda: module(ids, ids), "takes 1 input, but the call has 2"),
        (lambda: module({"ids": ids}), "pass a dict to module.run"),
    ]:
        with pytest.raises(PlanishError, match=message):
            call()


@pytest.fixture(scope="module")
def pair():
    a, b = np.random.default_rng(2).standard_normal((2, 9)).astype(np.float32)
    module = handmade.module(handmade.reverse_and_subtract())
    module(a, b)
    return module, a, b


@pytest.mark.parametrize("step", [1, 2])
def test_out_receives_some_outputs_and_is_returned(pair, step):
    module, a, b = pair
    out = np.zeros(9 * step, np.float32)[::step]
    results = module.run({"b": b, "a": a}, out={"difference": out})
    assert list(results) == ["reversed", "difference"] and results["difference"] is out
    np.testing.assert_array_equal(out, a - b)
    np.testing.assert_array_equal(results["reversed"], a[::-1])


@pytest.mark.parametrize("shift", [0, 1, 8])
def test_out_may_overlap_an_input(pair, shift):
    module, a, b = pair
    both = np.concatenate([a, a])
    results = module.run({"a": both[:9], "b": b}, out={"reversed": both[shift : shift + 9]})
    np.testing.assert_array_equal(both[shift : shift + 9], a[::-1])
    np.testing.assert_array_equal(results["difference"], a - b)


def test_an_unfit_out_is_refused(pair):
    module, a, b = pair
    good = np.zeros(9, np.float32)
    for out, message in [
        ([good], "out takes a dict"),
        ({"reverse": good}, "no output named 'reverse'\n.*did you mean 'reversed'"),
        ({"reversed": [0.0] * 9}, "must be a NumPy array"),
        ({"reversed": np.zeros(9)}, "type float64"),
        ({"reversed": good[:8]}, r"shape \(8,\)"),
        ({"reversed": read_only(good)}, "read-only"),
        ({"reversed": good, "difference": good}, "share memory"),
    ]:
        with pytest.raises(PlanishError, match=message):
            module.run({"a": a, "b": b}, out=out)
    assert not good.any()


def test_a_file_s_name_is_not_taken_for_its_array():
    with pytest.raises(PlanishError, match="text or a path"):
        handmade.module(handmade.copy())("x.npy")
