"""Graphs for the back end's tests, each with seeded data for its inputs at any value of its symbols."""

import numpy as np

from planish import ops
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.size import Symbol
from planish.runtime.context import Status

N, M = Symbol("n", 0, None), Symbol("m", 1, None)


def random_array(generator, dtype, shape):
    if dtype.is_float:
        return np.asarray(generator.standard_normal(shape)).astype(dtype.numpy)
    low, high = (0, 2) if dtype is DType.BOOL else (-9 * dtype.is_signed_integer, 10)
    return np.asarray(generator.integers(low, high, shape)).astype(dtype.numpy)


def sliding(shape, taps, stride=1, dilation=1, before=0, after=None):
    """The windows over a tensor of this shape. A single number serves for every axis."""
    strides, dilations, befores, afters = (
        x if isinstance(x, tuple) else (x,) * len(taps)
        for x in (stride, dilation, before, before if after is None else after)
    )
    parts = zip(shape[2:], taps, strides, dilations, befores, afters, strict=True)
    outputs = tuple(sizes.maximum((n + a + b - (t - 1) * d - 1) // s + 1, 0) for n, t, s, d, a, b in parts)
    return ops.Sliding(tuple(taps), strides, dilations, befores, outputs)


class Sketch(ops.GraphBuilder):
    def __init__(self, seed=0):
        super().__init__()
        self.generator = np.random.default_rng(seed)
        self.outputs = {}
        self.tolerances = {}
        self._makers = {}

    def given(self, *shape, dtype=DType.F32, data=None):
        """A new input. `data` is its array, or makes one from a generator, a shape and the symbols."""
        value = self.input(f"x{len(self.inputs)}", dtype, shape)
        self._makers[value.name] = data
        return value

    def exactly(self, array):
        return self.given(*array.shape, dtype=DType.of(array.dtype), data=array)

    def positions(self, extent, *shape, dtype=DType.I64):
        """An input of valid indices into an axis, some of them negative."""

        def data(generator, shape, symbols):
            length = sizes.evaluate(extent, symbols)
            return generator.integers(-length, length, shape)

        return self.given(*shape, dtype=dtype, data=data)

    def weights(self, *shape, dtype=DType.F32, depth=1):
        """A constant, scaled so that a sum of `depth` products stays near 1."""
        array = random_array(self.generator, dtype, shape)
        return self.constant(array / max(depth, 1) ** 0.5 if dtype.is_float else array, dtype)

    def conv(self, x, channels, taps, groups=1, *, constant=True, **geometry):
        shape = channels, x.shape[1] // groups, *taps
        if constant:
            filters = self.weights(*shape, dtype=x.dtype, depth=sizes.product(shape[1:]))
        else:
            filters = self.given(*shape, dtype=x.dtype)
        return self.add(ops.Conv(sliding(x.shape, taps, **geometry), groups), x, filters)

    def pool(self, function, x, taps, **geometry):
        return self.add(ops.Pool(function, sliding(x.shape, taps, **geometry)), x)

    def matmul(self, left, right):
        return self.add(ops.MatMul(), left, right)

    def dense(self, x, columns):
        return self.matmul(x, self.weights(x.shape[-1], columns, dtype=x.dtype, depth=x.shape[-1]))

    def expect(self, name, value, tolerance=None):
        """Make an output. `tolerance` is relative and absolute; by default it suits long sums."""
        assert name not in self.outputs
        self.outputs[name], self.tolerances[name] = value, tolerance

    def graph(self):
        return self.finish(self.outputs)

    def feeds(self, **symbols):
        generator, arrays = np.random.default_rng([*symbols.values(), 0]), {}
        for value in self.inputs:
            shape, data = [sizes.evaluate(n, symbols) for n in value.shape], self._makers[value.name]
            if data is None:
                data = random_array(generator, value.dtype, shape)
            elif callable(data):
                data = data(generator, shape, symbols)
            arrays[value.name] = np.asarray(data).astype(value.dtype.numpy)
        return arrays

    def check(self, binary, examples):
        """Each example is inputs and their outputs. One worker must give those, and three the same bits."""
        results = binary.run(*((feeds, workers) for feeds, _ in examples for workers in (1, 3)))
        faults = []
        for (_, wanted), alone, shared in zip(examples, results[::2], results[1::2], strict=True):
            assert (alone.status, shared.status) == (Status.OK, Status.OK)
            for name, want in wanted.items():
                got = alone.outputs[name]
                if fault := difference(got, want, self.tolerances[name]):
                    faults.append(f"{name} {want.shape}: {fault}")
                elif got.tobytes() != shared.outputs[name].tobytes():
                    faults.append(f"{name} {want.shape}: the result depends on the number of workers")
        assert not faults, "\n".join(faults)


def difference(got, want, tolerance=None):
    """Where the arrays disagree, if they do. Integers, infinities and NaN must match exactly."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if DType.of(want.dtype).is_float:
        with np.errstate(invalid="ignore"):
            wide, wanted = got.astype(np.float64), want.astype(np.float64)
        if tolerance is None:
            share = 1e-11 if want.dtype == np.float64 else 5e-5
            tolerance = 0, share * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        wrong = ~np.isclose(wide, wanted, *tolerance, equal_nan=True)
    else:
        wrong = got.view(np.uint8) != want if want.dtype == bool else got != want
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    return f"{wrong.sum()} wrong, the first at {at}: got {got[at]!r}, wanted {want[at]!r}"
