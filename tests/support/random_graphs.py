"""Small random graphs of every op, with awkward, unit, empty and symbolic sizes."""

import random

import numpy as np
from support.sketches import M, N, Sketch

from planish import ops
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Symbol
from planish.ops import cells

_EXTENTS = (1, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33)
_MOST_ELEMENTS = 60_000
_LARGEST_SYMBOL = 19


class RandomGraph(Sketch):
    """Each `_op` method applies something to a tensor, or returns None if it does not fit."""

    def __init__(self, seed, steps):
        super().__init__(seed)
        self.random = pick = random.Random(seed)
        self.symbols = pick.choice([(), (), (N,), (M,), (N, M), (Symbol("m", 1, _LARGEST_SYMBOL),)])
        self.empty = pick.random() < 0.12
        self.favourite = pick.choice(_EXTENTS)  # Axes of equal length are the easiest to confuse.
        self.rounded = set()  # Values that may differ in their last bits, so that no step may follow them.
        self.values = [self._first()]
        methods = self._methods()
        while len(self.values) <= steps:
            x = self.values[-1] if pick.random() < 0.75 else pick.choice(self.values)
            before = len(self.nodes)
            y = pick.choice(methods)(x)
            self._note_rounding(self.nodes[before:])
            if y is not None and self._most(y.count) <= _MOST_ELEMENTS and y.rank <= 5:
                self.values.append(y)
        read = {value for node in self.nodes for value in node.inputs}
        for number, value in enumerate(self.values):
            if value not in read or number == steps or pick.random() < 0.08:
                self.expect(f"y{number}", value)

    def symbol_values(self):
        """A few choices, which start with the smallest."""
        chosen = [{s.name: s.low for s in self.symbols}]
        for most in (4, _LARGEST_SYMBOL, _LARGEST_SYMBOL) if self.symbols else ():
            chosen.append({s.name: self.random.randint(1, most) for s in self.symbols})
        return chosen

    def _methods(self):
        common = [self._op_binary, self._op_reshape, self._op_transpose, self._op_conv, self._op_unary]
        return [getattr(self, name) for name in dir(self) if name.startswith("_op_")] + common * 2

    def _note_rounding(self, nodes):
        exact = {Fn.NEG, Fn.ABS, Fn.MAX, Fn.MIN, Fn.SELECT, Fn.FLOOR}
        moves = ops.Reshape, ops.Transpose, ops.Slice, ops.Broadcast, ops.Pad, ops.Concat, ops.Gather
        for node in nodes:
            plain = isinstance(node.op, (*moves, ops.Constant, ops.Cast))
            plain = plain or getattr(node.op, "function", None) in exact
            if not plain or not self.rounded.isdisjoint(node.inputs):
                self.rounded.update(value for value in node.outputs if value.dtype.is_float)

    def _most(self, size):
        return sizes.evaluate(size, {s.name: _LARGEST_SYMBOL for s in self.symbols})

    def _chance(self, probability):
        return self.random.random() < probability

    def _fixed(self):
        if self.empty and self._chance(0.15):
            return 0
        return self.favourite if self._chance(0.25) else self.random.choice(_EXTENTS)

    def _extent(self):
        return self.random.choice(self.symbols) if self.symbols and self._chance(0.3) else self._fixed()

    def _first(self):
        for symbol in self.symbols:
            self.given(symbol)
        while True:
            shape = [self._extent() for _ in range(self.random.choice([0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5]))]
            if self._most(sizes.product(shape)) <= _MOST_ELEMENTS // 4:
                return self.given(*shape)

    def _other(self, shape, dtype):
        """A tensor of this type: one from earlier, a constant or an input."""
        shape = tuple(shape)
        earlier = [x for x in self.values if (x.shape, x.dtype) == (shape, dtype)]
        if earlier and self._chance(0.6):
            return self.random.choice(earlier)
        if all(isinstance(n, int) for n in shape) and self._chance(0.5):
            return self.weights(*shape, dtype=dtype)
        if len(shape) > 1 and self._chance(0.2):
            return self.transpose(self._other(shape[::-1], dtype), range(len(shape))[::-1])
        simple = [n if isinstance(n, int | Symbol) else 1 for n in shape]
        return self.add(ops.Broadcast(shape), self.given(*simple, dtype=dtype))

    def _narrowed(self, shape):
        """A shape that broadcasts to this one."""
        if self._chance(0.4):
            return shape
        return [1 if self._chance(0.5) else n for n in shape[self.random.randint(0, len(shape)) // 2 :]]

    def _axis(self, x):
        return self.random.randrange(x.rank)

    def _axes(self, x):
        return tuple(sorted({self._axis(x) for _ in range(self.random.randint(1, 3))}))

    def _geometry(self, x):
        def each(*choices):
            return tuple(self.random.choice(choices) for _ in x.shape[2:])

        if self._chance(0.35):
            return {"taps": each(self.random.choice([1, 3, 3])), "before": self.random.choice([0, 1, 1])}
        spacing = {"stride": each(1, 1, 2, 3), "dilation": each(1, 1, 1, 2)}
        return {"taps": each(1, 2, 3, 3, 5, 8), "before": each(0, 1, 2, 4), "after": each(0, 1, 3), **spacing}

    def _op_unary(self, x):
        if x.dtype is DType.BOOL:
            return self.apply(Fn.NOT, x)
        smooth = [Fn.TANH, Fn.SIGMOID, Fn.ERF, Fn.SIN] * x.dtype.is_float
        stepped = [Fn.SIGN, *[Fn.FLOOR] * x.dtype.is_float] * (x not in self.rounded)
        return self.apply(self.random.choice([Fn.NEG, Fn.ABS, *smooth, *stepped]), x)

    def _op_binary(self, x):
        functions = [Fn.AND, Fn.XOR] if x.dtype is DType.BOOL else [Fn.ADD, Fn.ADD, Fn.SUB, Fn.MUL]
        pair = [x, self._other(self._narrowed(x.shape), x.dtype)]
        self.random.shuffle(pair)
        return self.apply(self.random.choice([*functions, Fn.MAX, Fn.MIN]), *pair)

    def _op_select(self, x):
        other = self._other(self._narrowed(x.shape), x.dtype)
        if self.rounded.isdisjoint((x, other)) and self._chance(0.5):
            condition = self.apply(self.random.choice([Fn.LESS, Fn.LESS_EQUAL, Fn.EQUAL]), x, other)
        else:
            condition = self._other(self._narrowed(x.shape), DType.BOOL)
        return self.apply(Fn.SELECT, condition, x, other)

    def _op_cast(self, x):
        if x.dtype is not DType.F32:
            return self.cast(x, DType.F32)
        if x in self.rounded:
            return None
        dtype = self.random.choice([DType.F64, DType.F16, DType.I32, DType.I64, DType.I8, DType.BOOL])
        return self.cast(self.cast(x, dtype), DType.F32) if dtype.is_half else self.cast(x, dtype)

    def _op_iota(self, x):
        if x.rank and x.dtype is not DType.BOOL:
            positions = self.apply(Fn.MOD, self.add(ops.Iota(x.shape[-1])), 3)
            return self.apply(Fn.ADD, x, self.cast(positions, x.dtype))

    def _op_reshape(self, x):
        factors = []
        for n in x.shape:
            divisor = self.random.choice([2, 3, 4, 8, 1, *self.symbols])
            even = n % divisor == 0 and n // divisor * divisor == n
            factors += [n // divisor, divisor] if even else [n]
        if self._chance(0.3):
            self.random.shuffle(factors)
        shape = []
        for factor in factors:
            shape.append(factor * shape.pop() if shape and self._chance(0.4) else factor)
        return self.reshape(x, shape)

    def _op_transpose(self, x):
        return self.transpose(x, self.random.sample(range(x.rank), x.rank))

    def _op_slice(self, x):
        parts = []
        for n in x.shape:
            step = self.random.choice([1, 1, 1, 1, 2, 3, -1, -2])
            skipped, dropped = (self.random.choice([0, 0, 0, 1, 2]) for _ in range(2))
            count = sizes.maximum(sizes.ceil_divide(n - skipped - dropped, abs(step)), 0)
            whole = count == 0 or self._chance(0.4)
            parts.append((0, 1, n) if whole else (skipped if step > 0 else n - 1 - skipped, step, count))
        return self.add(ops.Slice(*zip(*parts, strict=True)), x) if parts else None

    def _op_broadcast(self, x):
        shape = [self._extent() if n == 1 else n for n in (1,) * self._chance(0.4) + x.shape]
        return self.add(ops.Broadcast(tuple(shape)), x)

    def _op_pad(self, x):
        before, after = (tuple(self.random.choice([0, 0, 0, 1, 2, 5]) for _ in x.shape) for _ in range(2))
        if sizes.at_most(1, x.count) and self._chance(0.4):
            return self.add(ops.Pad(before, after, self.random.choice(["edge", "reflect", "wrap"])), x)
        filling = self.constant(0, x.dtype) if self._chance(0.5) else self._other((), x.dtype)
        return self.add(ops.Pad(before, after), x, filling)

    def _op_concat(self, x):
        if x.rank:
            axis, pieces = self._axis(x), [x]
            for _ in range(self.random.randint(1, 2)):
                shape = [
                    self._extent() if i == axis and self._chance(0.6) else n for i, n in enumerate(x.shape)
                ]
                pieces.insert(self.random.randint(0, 1), self._other(shape, x.dtype))
            return self.add(ops.Concat(axis), *pieces)

    def _op_gather(self, x):
        if not x.rank or not sizes.at_most(1, x.shape[axis := self._axis(x)]):
            return None
        extent, dtype = x.shape[axis], self.random.choice([DType.I32, DType.I64])
        shape = [self._extent() for _ in range(self.random.randint(0, 2))]
        if all(isinstance(n, int | Symbol) for n in x.shape) and self._chance(0.4):
            if self._chance(0.5):
                return self.add(ops.GatherND(axis), x, self.positions(extent, *x.shape[:axis], *shape, 1))
            shape = [self._extent() if i == axis else n for i, n in enumerate(x.shape)]
            return self.add(ops.GatherElements(axis), x, self.positions(extent, *shape, dtype=dtype))
        if all(isinstance(n, int) for n in (extent, *shape)) and self._chance(0.3):
            return self.add(
                ops.Gather(axis), x, self.constant(self.generator.integers(-extent, extent, shape))
            )
        return self.add(ops.Gather(axis), x, self.positions(extent, *shape, dtype=dtype))

    def _op_reduce(self, x):
        if x.rank:
            axes = self._axes(x)
            filled = all(sizes.at_most(1, x.shape[axis]) for axis in axes)
            functions = [Fn.ADD] * (x.dtype is not DType.BOOL) + [Fn.MAX, Fn.MIN] * filled
            return self.add(ops.Reduce(self.random.choice(functions), axes), x) if functions else None

    def _op_arg_reduce(self, x):
        if x.rank and x not in self.rounded and sizes.at_most(1, x.shape[axis := self._axis(x)]):
            found = self.add(ops.ArgReduce(self.random.choice([Fn.MAX, Fn.MIN]), axis, self._chance(0.5)), x)
            if self._chance(0.4):
                return self.add(ops.GatherElements(axis), self._other(x.shape, x.dtype), found)
            if self._chance(0.4):
                return self.add(ops.Gather(0), self._other((x.shape[axis],), x.dtype), found)
            return self.cast(found, x.dtype)

    def _op_softmax(self, x):
        if x.rank and x.dtype.is_float:
            return self.add(ops.Softmax(self._axis(x), self._chance(0.3)), x)

    def _op_normalize(self, x):
        if x.rank and x.dtype.is_float:
            return self.add(ops.Normalize(self._axes(x), 0.25, self._chance(0.7)), x)

    def _op_scan(self, x):
        if x.rank and x.dtype is not DType.BOOL:
            return self.add(ops.CumSum(self._axis(x)), x)

    def _op_matmul(self, x):
        if x.rank >= 2 and x.dtype is not DType.BOOL:
            batch = self._narrowed(x.shape[:-2]) if self._chance(0.5) else ()
            if self._chance(0.7):
                return self.matmul(x, self._other((*batch, x.shape[-1], self._extent()), x.dtype))
            return self.matmul(self._other((*batch, self._extent(), x.shape[-2]), x.dtype), x)

    def _op_conv(self, x):
        if x.rank >= 3 and isinstance(channels := x.shape[1], int) and x.dtype is not DType.BOOL:
            divisors = [n for n in range(1, channels + 1) if channels % n == 0] or [1]
            groups = self.random.choice([1, 1, divisors[-1], self.random.choice(divisors)])
            each = self._fixed() if groups == 1 else self.random.choice([1, 1, 2, 3, 4, 8])
            return self.conv(x, groups * each, groups=groups, constant=self._chance(0.8), **self._geometry(x))

    def _op_pool(self, x):
        if x.rank >= 3 and x.dtype is not DType.BOOL:
            pooled = self.pool(self.random.choice([Fn.MAX, Fn.ADD]), x, **self._geometry(x))
            return self.apply(Fn.MAX, pooled, -3)  # A window that holds only padding gives -inf.

    def _op_attention(self, x):
        if x.rank < 2 or not x.dtype.is_float:
            return None
        *batch, rows, depth = x.shape
        if self._chance(0.6):
            length, shared = self._extent(), self._narrowed(batch)
            queries, keys = x, self._other((*shared, length, depth), x.dtype)
            values = self._other((*shared, length, self._extent()), x.dtype)
        else:
            queries, keys, values = self._other((*batch, self._extent(), depth), x.dtype), x, x
            length, rows = rows, queries.shape[-2]
        masks = tuple(self.random.choice([None, -np.inf, -30.0]) for _ in range(self.random.randint(0, 2)))
        scores = *batch, rows, length
        extras = [self._other(self._narrowed(scores), x.dtype if m is None else DType.BOOL) for m in masks]
        op = ops.Attention(0.125, masks, -np.inf in masks or self._chance(0.3))
        return self.add(op, queries, keys, values, *extras)

    def _op_lstm(self, x):
        if x.rank == 3 and x.dtype.is_float and isinstance(x.shape[2], int):
            units = self._fixed()
            states = [self._other((x.shape[1], units), x.dtype) for _ in range(2)]
            weights = self.weights(units, 4 * units, dtype=x.dtype, depth=units)
            op = ops.Recurrent(cells.lstm(x.dtype), self._chance(0.5))
            results = self.add_all(op, *states, weights, self.dense(x, 4 * units))
            return self.apply(Fn.SUB, *results) if self._chance(0.3) else self.random.choice(results)


class RandomConvolutions(RandomGraph):
    """Convolutions with enough channels for the specialised schedules, and what networks put around them."""

    def _first(self):
        for symbol in self.symbols:
            self.given(symbol)
        batch = self.random.choice([1, 1, 2, *self.symbols[:1]])
        while True:
            shape = [batch, self._channels(), *(self._extent() for _ in range(1 + self._chance(0.8)))]
            if self._most(sizes.product(shape)) <= _MOST_ELEMENTS:
                return self.given(*shape)

    def _methods(self):
        others = [self._op_binary, self._op_unary, self._op_concat, self._op_pool, self._op_pad]
        return [self._layer] * 7 + others + [self._op_transpose, self._op_slice, self._op_reshape]

    def _channels(self):
        return self.random.choice([3, 8, 16, 16, 19, 24, 32, 32, 48, 67])

    def _layer(self, x):
        if x.rank < 3 or not isinstance(channels := x.shape[1], int) or not 0 < channels < 100:
            return None
        rank, kind = x.rank - 2, self.random.choice(["pointwise", "depthwise", "narrow", "dense", "dense"])
        if kind == "pointwise":
            return self.conv(x, self._channels(), (1,) * rank)
        each = {"depthwise": 1, "narrow": self.random.choice([2, 4, 8, 16]), "dense": channels}[kind]
        groups = channels // each if channels % each == 0 else 1
        common = {"taps": (3,) * rank, "before": 1, "stride": self.random.choice([1, 1, 2])}
        geometry = common if self._chance(0.5) else self._geometry(x)
        outputs = self._channels() if groups == 1 else channels
        return self.conv(x, outputs, groups=groups, constant=self._chance(0.9), **geometry)
