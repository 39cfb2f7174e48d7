"""Floats of up to eight bits and integers of fewer, in C, against ml_dtypes."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from support.native import SANITIZERS, Binary, Platform
from support.platforms import PLATFORMS
from support.sketches import Sketch

from planish import ops
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.pipeline import Options, compile_graph
from planish.targets import target

TINY = [dtype for dtype in DType if dtype.is_tiny]
CHECKED = {
    "gcc": PLATFORMS["gcc"],
    "c99-sanitized": Platform(target("generic"), flags=(*PLATFORMS["c99"].flags, *SANITIZERS)),
}


def every(dtype):
    return np.arange(1 << dtype.bits, dtype=f"u{dtype.bytes}").view(dtype.numpy)


def around_ties(dtype, wide):
    """Each value, each tie between two, the ties past the ends, and the neighbours of all those."""
    values = np.unique(every(dtype).astype(wide))
    values = values[np.isfinite(values)]
    past = values[-1] + (values[-1] - values[-2]) / 2
    points = np.concatenate(
        [values, values[:-1] / 2 + values[1:] / 2, [past, -past, np.inf, np.nan]], dtype=wide
    )
    return np.concatenate([points, -points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


def narrowed(x, dtype):
    if dtype is not DType.F8E8M0:
        return x.astype(dtype.numpy)
    powers = 2.0 ** np.arange(-127, 128)
    codes = np.searchsorted(1.5 * powers, x, side="right")
    return np.where((x >= powers[0]) & (x <= powers[-1]), codes, 255).astype(np.uint8).view(dtype.numpy)


@functools.cache
def conversions():
    g, wanted = Sketch(), {}

    def expect(name, value, array):
        g.expect(name, value)
        wanted[name] = array

    scattered = np.random.default_rng(0).integers(0, 1 << 32, 5000, dtype=np.uint32).view(np.float32)
    for dtype in TINY:
        codes = every(dtype)
        x, values = g.exactly(codes), codes.astype(np.float32)
        expect(f"{dtype} widened", g.cast(x, DType.F32), values)
        expect(f"{dtype} below 1", g.apply(Fn.LESS, x, 1), values < 1)
        padded = g.add(ops.Pad((2,), (0,)), x, g.constant(1, dtype))
        expect(f"{dtype} padded", padded, np.concatenate([np.ones(2).astype(dtype.numpy), codes]))
        twin = {2: DType.U2, 4: DType.U4, 6: DType.F6E2M3, 8: DType.I8}[dtype.bits]
        expect(f"{dtype} as {twin}", g.add(ops.BitCast(twin), x), codes.view(twin.numpy))
        whole = np.arange(-300, 300)
        sources = [whole]
        if dtype.is_float:
            sources += [np.concatenate([around_ties(dtype, np.float32), scattered])]
            sources += [around_ties(dtype, np.float64), every(DType.F16)]
        for source in sources:
            want = narrowed(source.astype(np.float64), dtype) if dtype.is_float else whole.astype(dtype.numpy)
            expect(f"{source.dtype} to {dtype}", g.cast(g.exactly(source), dtype), want)
    for source, result in ((DType.F32, DType.I32), (DType.I64, DType.F64), (DType.F16, DType.BF16)):
        x = g.given(9, dtype=source)
        expect(f"{source} as {result}", g.add(ops.BitCast(result), x), g.feeds()[x.name].view(result.numpy))
    return g, wanted


def assert_same_bits(got, wanted):
    """A NaN may be any NaN."""
    for name, want in wanted.items():
        assert got[name].dtype == want.dtype
        bits, numbers = f"u{want.itemsize}", ~np.isnan(want.astype(np.float64))
        np.testing.assert_array_equal(np.isnan(got[name].astype(np.float64)), ~numbers, name)
        np.testing.assert_array_equal(got[name].view(bits)[numbers], want.view(bits)[numbers], name)


@pytest.mark.parametrize("platform", CHECKED.values(), ids=CHECKED)
@np.errstate(all="ignore")
def test_compiled_conversions_give_the_same_bits(platform, tmp_path):
    g, wanted = conversions()
    binary = Binary(compile_graph(g.graph(), Options(platform.target)), platform, tmp_path)
    assert_same_bits(binary.run((g.feeds(), 1))[0].outputs, wanted)


@np.errstate(all="ignore")
def test_folded_conversions_give_the_same_bits():
    g, wanted = conversions()
    assert_same_bits(ops.evaluate_graph(g.graph(), g.feeds()), wanted)


@np.errstate(all="ignore")
def test_a_type_holds_another_only_if_every_value_survives():
    short = [dtype for dtype in DType if dtype.bytes <= 2 and dtype is not DType.BOOL]
    for narrow in short:
        values = every(narrow).astype(np.float64)
        assert values[np.isfinite(values)].max() == narrow.largest
        for wide in filter(lambda dtype: dtype.holds(narrow), DType):
            np.testing.assert_array_equal(values.astype(wide.numpy).astype(np.float64), values)


def test_describing_a_type_does_not_import_ml_dtypes():
    script = (
        "import sys, planish; from planish.ir.dtype import DType;"
        "[(dtype.bytes, dtype.largest) for dtype in DType]; assert 'ml_dtypes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
