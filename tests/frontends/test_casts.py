"""The standard's rules for storing and casting tiny types."""

import math

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.imported import run_graph, run_node
from support.onnx_models import make_model, node

from planish import PlanishError
from planish.frontends import import_model
from planish.frontends.onnx.tensors import TYPE_CODES, TensorReader
from planish.ir.dtype import DType

INF, NAN = math.inf, math.nan


def cast(values, to, opset=25, **attributes):
    return run_node("Cast", np.array(values, np.float32), to=to, opset=opset, **attributes).astype(np.float64)


@pytest.mark.parametrize(
    ("name", "largest", "overflow"),
    [("E4M3FN", 448, NAN), ("E4M3FNUZ", 240, NAN), ("E5M2", 57344, INF), ("E5M2FNUZ", 57344, NAN)],
)
def test_float8_saturates_as_each_opset_says(name, largest, overflow):
    to, values = getattr(TensorProto, f"FLOAT8{name}"), [-1e6, INF, NAN, largest * 1.01, -1.3]
    np.testing.assert_array_equal(cast(values, to), [-largest, largest, NAN, largest, -1.25])
    np.testing.assert_array_equal(cast(values, to, saturate=0), [-overflow, overflow, NAN, largest, -1.25])
    np.testing.assert_array_equal(cast(values, to, 21)[:2], [-largest, NAN if "UZ" in name else largest])
    assert np.signbit(cast([-0.0], to)[0]) == ("UZ" not in name)


@pytest.mark.parametrize(
    ("mode", "powers"), [("up", [4, 4, 4, 0.5]), ("down", [2, 2, 4, 0.25]), ("nearest", [2, 4, 4, 0.25])]
)
def test_e8m0_rounds_by_its_mode(mode, powers):
    values, low, high = [2.9, 3, 4, 0.26, NAN, 0, 1e-40, 3e38, INF], 2.0**-127, 2.0**127
    for saturate, ends in ((1, [low, low, high, high]), (0, [NAN] * 4)):
        got = cast(values, TensorProto.FLOAT8E8M0, round_mode=mode, saturate=saturate)
        np.testing.assert_array_equal(got, [*powers, NAN, *ends])


def test_floats_outside_a_tiny_integers_range_become_zero_and_integers_wrap():
    np.testing.assert_array_equal(cast([-9, -8, -1.9, 7, 8, NAN], TensorProto.INT4), [0, -8, -1, 7, 0, 0])
    wrapped = run_node("Cast", np.array([-9, 8, 23]), to=TensorProto.INT4, opset=25)
    np.testing.assert_array_equal(wrapped.astype(int), [7, -8, 7])


@pytest.mark.parametrize("dtype", [dtype for dtype in TYPE_CODES if dtype.is_tiny], ids=str)
@pytest.mark.parametrize("shape", [(3, 7), (2,), (0, 2), ()], ids=str)
def test_stored_tensors_are_unpacked(dtype, shape, tmp_path):
    codes = np.random.default_rng(0).integers(0, min(1 << dtype.bits, 120), shape, np.uint8)
    array, reader = codes.view(dtype.numpy), TensorReader(tmp_path / "model.onnx")
    raw = numpy_helper.from_array(array, "w")
    listed = TensorProto(name="w", data_type=raw.data_type, dims=shape)
    listed.int32_data.extend(codes.ravel().tolist() if dtype.bits == 6 else list(raw.raw_data))
    external = TensorProto(name="w", data_type=raw.data_type, dims=shape, data_location=TensorProto.EXTERNAL)
    external.external_data.append(onnx.StringStringEntryProto(key="location", value="data"))
    (tmp_path / "data").write_bytes(raw.raw_data)
    for tensor in (raw, listed, external):
        got = reader.read(tensor)
        assert got.dtype == array.dtype
        np.testing.assert_array_equal(got.view(np.uint8), codes, strict=True)
    raw.raw_data += b"\0"
    with pytest.raises(PlanishError, match="does not make"):
        reader.read(raw)


def test_tiny_types_are_moved_but_not_added():
    x = np.arange(-6, 6).reshape(3, 4).astype(DType.I4.numpy)
    moved = run_graph(import_model(make_model([node("Transpose", "x")], {"x": x}, opset=25)), {"x": x})["y"]
    np.testing.assert_array_equal(moved.astype(int), x.T.astype(int))
    with pytest.raises(PlanishError, match="int4"):
        import_model(make_model([helper.make_node("Add", ["x", "x"], ["y"])], {"x": x}, opset=25))


def test_a_bit_cast_needs_equal_widths():
    with pytest.raises(PlanishError, match="number of bits"):
        run_node("BitCast", np.array([3, 9], np.uint8), to=TensorProto.UINT4, opset=26)
