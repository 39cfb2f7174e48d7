"""The steps of a random ONNX graph that work on tensors of any shape: arithmetic, views and selections."""

import numpy as np
from onnx import numpy_helper
from support.random_models import Draft, code_of, least, require

EXTENTS = (1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 31, 33)
DTYPES = (
    *("float32", "float32", "float32", "float64", "float16", "int64", "int64", "int32", "int32"),
    *("int16", "int8", "uint8", "uint16", "uint32", "uint64", "bool"),
)
_SMOOTH = (
    *("Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Atan", "Asinh", "Softplus", "Softsign", "Elu", "Selu", "Celu"),
    *("LeakyRelu", "HardSigmoid", "HardSwish", "Mish", "Gelu", "Relu", "Relu"),
)
_END = 2**63 - 1


class TensorSteps(Draft):
    """Each `step_` method applies something to a tensor, or raises `Unfit`."""

    def __init__(self, seed, opset):
        super().__init__(seed, opset)
        self.symbols = [(1, 6, 19), (5, 1, 11), (8, 3, 4), (2, 37, 16), (12, 4, 24), (3, 0, 9)]
        self.symbols = self.random.sample(self.symbols, self.pick(0, 0, 1, 1, 2))
        self.favourite = self.pick(*EXTENTS)  # Axes of equal length are the easiest to confuse.

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def fixed(self):
        if self.chance(0.04):
            return self.pick(64, 67, 96, 130, 257, 1031)
        return self.favourite if self.chance(0.25) else self.pick(*EXTENTS)

    def extent(self):
        return self.pick(*self.symbols) if self.symbols and self.chance(0.35) else self.fixed()

    def axis(self, x):
        require(x.rank)
        return self.random.randrange(x.rank) - x.rank * (self.opset >= 11 and self.chance(0.4))

    def axes(self, rank):
        require(rank)
        chosen = self.random.sample(range(rank), self.random.randint(1, min(rank, 3)))
        return [axis - rank * (self.opset >= 11 and self.chance(0.3)) for axis in chosen]

    def other(self, shape, dtype, **options):
        earlier = [x for x in self.values if (x.shape, x.dtype) == (list(shape), dtype)]
        return self.pick(*earlier) if earlier and self.chance(0.6) else self.fresh(shape, dtype, **options)

    def narrowed(self, shape):
        if self.chance(0.4):
            return shape
        return [1 if self.chance(0.5) else n for n in shape[self.random.randint(0, len(shape)) // 2 :]]

    def partner(self, x, dtype=None):
        """A tensor that broadcasts with this one, and may stretch it."""
        shape = [self.extent() if n == 1 and self.chance(0.2) else n for n in x.shape]
        return self.other(self.narrowed(shape), dtype or x.dtype)

    def number(self, x, *choices):
        return self.constant(np.array(self.pick(*choices)).astype(x.dtype))

    def positive(self, x):
        return self.op("Add", self.op("Abs", x), self.number(x, 1))

    def positions(self, extent, shape, dtype="int64"):
        require(least(extent) > 0)
        signed = self.opset >= 11 and self.chance(0.5)

        def make(shape, run):
            n = extent[run] if isinstance(extent, tuple) else extent
            return self.generator.integers(-n * signed, n, shape)

        return self.fresh(shape, dtype, constant=0.5 * isinstance(extent, int), make=make)

    def size(self, x, axis):
        """An extent as a tensor of one element, in one of the ways that exporters write it."""
        axis %= x.rank
        if self.opset >= 15 and self.chance(0.3):
            return self.op("Shape", x, start=axis, end=axis + 1)
        if self.chance(0.3):
            return self.op("Slice", self.op("Shape", x), starts=[axis], ends=[axis + 1])
        return self.op("Unsqueeze", self.op("Gather", self.op("Shape", x), self.constant(axis)), axes=[0])

    def sizes(self, *parts):
        parts = [self.constant([n]) if isinstance(n, int) else n for n in parts]
        return self.op("Concat", *parts, axis=0)

    def step_unary(self, x):
        if x.is_bool:
            return self.op("Not", x)
        if x.is_float and self.chance(0.2):
            return self.op(self.pick("Sqrt", "Log", "Reciprocal"), self.positive(x))
        if x.is_float and self.chance(0.1):
            return self.op(self.pick("Exp", "Sinh", "Cosh"), self.op("Tanh", x))
        stepped = ("Sign", "Floor", "Ceil", "Round", "BitwiseNot", "ThresholdedRelu") * (not x.error)
        return self.op(self.pick("Neg", "Abs", "Identity", "Dropout", *stepped, *_SMOOTH * x.is_float), x)

    def step_binary(self, x):
        pair = self.random.sample([x, self.partner(x)], 2)
        if x.is_bool:
            return self.op(self.pick("And", "Or", "Xor"), *pair)
        bitwise = ("BitwiseAnd", "BitwiseOr", "BitwiseXor") * (not x.is_float)
        return self.op(self.pick("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", *bitwise), *pair)

    def step_scalar(self, x):
        pair = [x, self.number(x, 0, 1, 1, 2, 3, -1, *(0.5, -0.25) * x.is_float)]
        return self.op(self.pick("Add", "Sub", "Mul", "Max", "Min"), *self.random.sample(pair, 2))

    def step_divide(self, x):
        divisor = self.positive(self.partner(x)) if self.chance(0.5) else self.number(x, 1, 2, 3, 4, -2, -3)
        require(all(array.all() for array in divisor.arrays))
        if x.error or divisor.error or self.chance(0.5):
            return self.op("Div", x, divisor)
        return self.op("Mod", x, divisor, fmod=int(x.is_float or self.chance(0.5)))

    def step_power(self, x):
        if x.is_float and self.chance(0.5):
            return self.op("Pow", self.positive(x), self.number(x, 0.5, -0.5, -1, 1.5, -2))
        return self.op("Pow", x, self.number(x, 0, 1, 2, 2, 3))

    def step_variadic(self, x):
        others = [self.partner(x) for _ in range(self.pick(0, 1, 2))]
        return self.op(self.pick("Sum", "Mean", "Max", "Min"), x, *others)

    def step_clip(self, x):
        low, high = (self.pick(None, x.dtype.type(self.pick(*ns))) for ns in ((0, 0, 1), (1, 2, 6)))
        return self.op("Clip", x, min=low, max=high)

    def step_prelu(self, x):
        require(x.is_float)
        return self.op("PRelu", x, self.other(self.narrowed(x.shape), x.dtype))

    def condition(self, x):
        other = self.partner(x)
        if x.error or other.error or self.chance(0.3):
            return self.partner(x, "bool")
        return self.op(self.pick("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"), x, other)

    def step_where(self, x):
        return self.op("Where", self.condition(x), *self.random.sample([x, self.partner(x)], 2))

    def step_cast(self, x):
        to = np.dtype(self.pick(*DTYPES))
        if x.is_float and to.kind != "f":  # Out of range, the result is undefined.
            require(not x.error and x.scale < 127)
            x = self.op("Abs", x) if to.kind == "u" else x
        return self.op("Cast", x, to=code_of(to))

    def step_transpose(self, x):
        order = self.random.sample(range(x.rank), x.rank)
        return self.op("Transpose", x, perm=order if self.chance(0.9) else None)

    def step_reshape(self, x):
        require(all(map(least, x.shape)))
        parts, axis = [], 0
        while axis < x.rank:
            n, divisor = x.shape[axis], self.pick(2, 3, 4)
            if axis + 1 < x.rank and self.chance(0.3):
                parts.append(self.op("Mul", self.size(x, axis), self.size(x, axis := axis + 1)))
            elif isinstance(n, int):
                parts += [n // divisor, divisor] if n % divisor == 0 else [n]
            else:
                parts.append(0 if len(parts) == axis and self.chance(0.5) else self.size(x, axis))
            axis += 1
        if 0 not in parts and self.chance(0.3):
            self.random.shuffle(parts)
        if parts and self.chance(0.5):
            parts[self.random.randrange(len(parts))] = -1
        return self.op("Reshape", x, self.sizes(*parts or [1]))

    def step_ranks(self, x):
        units = [axis for axis, n in enumerate(x.shape) if n == 1]
        if units and self.chance(0.6):
            return self.op("Squeeze", x, axes=[self.pick(*units)])
        if self.chance(0.4):
            return self.op("Flatten", x, axis=self.axis(x))
        return self.op("Unsqueeze", x, axes=[self.random.randint(0, x.rank)])

    def step_expand(self, x):
        if self.chance(0.4):
            return self.op("Tile", x, self.constant([self.pick(1, 1, 2, 3) for _ in x.shape], "int64"))
        shape = [self.extent() if n == 1 else self.pick(1, n) for n in [1] * self.chance(0.4) + x.shape]
        return self.op("Expand", x, self.op("Shape", self.other(shape, x.dtype)))

    def step_slice(self, x):
        axes = self.axes(x.rank)
        steps = [self.pick(1, 1, 1, 2, 3, -1, -2) if self.opset >= 10 else 1 for _ in axes]
        starts = [self.pick(0, 0, 1, 2, -3, -50) if step > 0 else self.pick(-1, -2, 4, 50) for step in steps]
        ends = [self.pick(_END, _END, -1, 3, 8) if step > 0 else self.pick(-_END, -_END, 0) for step in steps]
        steps = None if set(steps) == {1} else steps
        return self.op("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)

    def step_computed_slice(self, x):
        axis = self.axis(x)
        if self.chance(0.4):
            bound = self.fresh([1], "int64", constant=0)
        else:
            kind = self.pick("Div", "Sub", "Mod", "Min")
            bound = self.op(kind, self.size(x, axis), self.constant([self.pick(1, 2, 3)]))
        starts, ends = self.pick((bound, [_END]), ([0], bound), (self.op("Neg", bound), [_END]))
        return self.op("Slice", x, starts=starts, ends=ends, axes=[axis])

    def step_pad(self, x):
        require(x.rank and all(map(least, x.shape)))
        mode = self.pick("constant", "constant", "edge", "reflect", *["wrap"] * (self.opset >= 19))
        pads = [self.pick(0, 0, 0, 1, 2, 5, -(mode == "constant" and least(n) > 2)) for n in x.shape * 2]
        if mode in ("reflect", "wrap"):
            pads = [min(pad, least(n) - 1) for pad, n in zip(pads, x.shape * 2, strict=True)]
        filled = mode == "constant" and self.chance(0.5)
        value = {"value": 1.5} if self.opset < 11 else {"constant_value": self.other([], x.dtype)}
        return self.op("Pad", x, pads=pads, mode=mode, **value if filled else {})

    def step_concat(self, x):
        axis, pieces = self.axis(x), [x]
        for _ in range(self.pick(1, 1, 2)):
            shape = list(x.shape)
            shape[axis] = self.pick(shape[axis], shape[axis], self.extent(), self.extent(), 0)
            pieces.insert(self.pick(0, 1), self.other(shape, x.dtype))
        return self.op("Concat", *pieces, axis=axis)

    def step_split(self, x):
        axis, count = self.axis(x), self.pick(2, 2, 3)
        if isinstance(n := x.shape[axis], int) and self.chance(0.5):
            first = self.random.randint(0, n)
            parts = self.op("Split", x, axis=axis, split=[first, n - first], results=2)
        else:
            parts = self.op(
                "Split", x, axis=axis, num_outputs=count if self.opset >= 18 else None, results=count
            )
        self.values += parts[1:]
        return parts[0]

    def step_gather(self, x):
        axis, dtype = self.axis(x), self.pick("int32", "int64")
        shape = [self.extent() for _ in range(self.pick(0, 1, 1, 2))]
        if self.chance(0.25):
            shape = list(x.shape)
            shape[axis] = self.extent()
            return self.op("GatherElements", x, self.positions(x.shape[axis], shape, dtype), axis=axis)
        if self.chance(0.25):
            axis %= x.rank
            indices = self.positions(x.shape[axis], [*x.shape[:axis], *shape, 1])
            return self.op("GatherND", x, indices, batch_dims=axis or None)
        return self.op("Gather", x, self.positions(x.shape[axis], shape, dtype), axis=axis)

    def step_scatter(self, x):
        reduction = self.pick(None, *["add"] * (self.opset >= 16), *["max", "min"] * (self.opset >= 18))
        count = self.extent() if reduction else 1  # Without a reduction, a position may not repeat.
        axis, shape = self.axis(x), list(x.shape)
        if self.chance(0.5):
            indices, updates = self.positions(shape[0], [count, 1]), self.other([count, *shape[1:]], x.dtype)
            return self.op("ScatterND", x, indices, updates, reduction=reduction)
        shape[axis] = count
        operands = x, self.positions(x.shape[axis], shape), self.other(shape, x.dtype)
        kind = "ScatterElements" if self.opset >= 11 else "Scatter"
        return self.op(kind, *operands, axis=axis, reduction=reduction)

    def step_reduce(self, x):
        require(all(map(least, x.shape)))
        kinds = ["Sum", "Sum", "Max", "Min", "L1", "SumSquare", *["Mean", "L2", "LogSumExp"] * x.is_float]
        axes = self.axes(x.rank) if self.chance(0.9) else None
        return self.op("Reduce" + self.pick(*kinds), x, axes=axes, keepdims=self.pick(0, 1))

    def step_cumulate(self, x):
        flags = {"exclusive": self.pick(0, 1), "reverse": self.pick(0, 1)}
        return self.op("CumSum", x, self.constant(self.axis(x)), **flags)

    def step_rank(self, x):
        axis = self.axis(x)
        require(not x.error and all(map(least, x.shape)))
        if self.chance(0.5):
            last = self.pick(None, 1)
            kind = self.pick("ArgMax", "ArgMin")
            return self.op(kind, x, axis=axis, keepdims=self.pick(0, 1), select_last_index=last)
        k = self.random.randint(1, least(x.shape[axis]))
        count = {"k": k} if self.opset < 10 else {"K": self.pick([k], [k], self.size(x, axis))}
        values, indices = self.op("TopK", x, axis=axis, largest=self.pick(None, 0), **count, results=2)
        self.values.append(indices)
        return values

    def step_select(self, x):
        require(x.rank and not x.error)
        if self.chance(0.4):
            axis = self.axis(x)
            return self.op("Compress", x, self.fresh([x.shape[axis]], "bool"), axis=axis)
        found = self.op("NonZero", x if x.is_bool else self.op("Greater", x, self.number(x, 0)))
        return self.op("GatherND", x, self.op("Transpose", found)) if self.chance(0.6) else found

    def step_triangle(self, x):
        require(x.rank >= 2)
        return self.op("Trilu", x, k=self.pick(None, 1, -1, 2), upper=self.pick(0, 1))

    def step_from_shape(self, x):
        require(x.rank and not x.is_bool)
        if self.chance(0.3):
            value = numpy_helper.from_array(np.array([self.pick(0, 1, 2)], x.dtype))
            made = self.op("ConstantOfShape", self.op("Shape", x), value=value)
        elif self.chance(0.4):
            made = self.op("Cast", self.size(x, self.axis(x)), to=code_of(x.dtype))
        else:
            count = self.op("Squeeze", self.size(x, -1), axes=[0])
            ends = self.pick((self.constant(0), count, 1), (count, self.constant(0), -1))
            made = self.op("Cast", self.op("Range", *ends[:2], self.constant(ends[2])), to=code_of(x.dtype))
        return self.op(self.pick("Add", "Sub", "Mul"), x, made)

    def numbered(self, x, axis):
        """The positions along an axis, after some arithmetic, shaped to broadcast with `x`."""
        count = self.op("Squeeze", self.size(x, axis), axes=[0])
        y = self.op("Range", self.constant(0), count, self.constant(1))
        for _ in range(self.pick(0, 0, 1, 2)):
            kind = self.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
            y = self.op(
                kind, y, self.pick(self.number(y, 1, 2, 3, -1, -2), self.op("Add", count, self.constant(1)))
            )
        later = list(range(1, x.rank - axis % x.rank))
        return self.op("Unsqueeze", y, axes=later) if later else y

    def mask(self, x, *axes):
        kind = self.pick("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")
        return self.op(kind, *(self.numbered(x, axis) for axis in axes))

    def step_positions(self, x):
        if self.chance(0.5):
            return self.op("Where", self.mask(x, self.axis(x), self.axis(x)), x, self.partner(x))
        axis = self.axis(x)
        require(least(x.shape[axis]))
        indices = self.op("Reshape", self.numbered(x, axis), self.constant([-1]))
        if self.chance(0.5):
            indices = self.op("Mod", indices, self.size(x, axis))
        return self.op("Gather", x, indices, axis=axis)

    def step_shape_arithmetic(self, x):
        y = self.op("Shape", x) if self.chance(0.8) else self.op("Size", x)
        for _ in range(self.pick(0, 1, 2, 3)):
            kind = self.pick("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min")
            y = self.op(kind, y, self.number(y, 2, 3, 7, -2, -5))
        return y
