"""Whole random ONNX graphs: the tensor steps, the layers of networks, and control flow around both."""

import numpy as np
from onnx import helper
from support.random_models import code_of, least, require
from support.random_steps import DTYPES, TensorSteps

_CHANNELS = (3, 8, 16, 16, 19, 24, 32, 32, 48)


class RandomModel(TensorSteps):
    def __init__(self, seed, opset):
        super().__init__(seed, opset)
        self.depth = 0
        self.steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        self.steps += [self.step_binary, self.step_unary, self.step_reshape, self.step_transpose] * 2
        if self.chance(0.6):  # A few kinds of step, repeated, meet each other far more often.
            self.steps = self.random.sample(self.steps, self.pick(3, 4, 6, 9))
        if self.chance(0.25):  # Chains of views give the hardest indices to whatever reads or stores them.
            views = self.step_expand, self.step_reshape, self.step_transpose, self.step_slice, self.step_pad
            anchors = (
                self.step_reduce,
                self.step_softmax,
                self.step_matmul,
                self.step_cumulate,
                self.step_rank,
            )
            self.steps = [
                *views,
                *views[:3],
                *self.random.sample(anchors, 2),
                *self.random.sample(self.steps, 2),
            ]
        is_image = self.chance(0.2)
        if is_image:
            layers = self.step_pool, self.step_norm, self.step_resize, self.step_affine, self.step_concat
            self.steps += [*layers, *[self.step_conv] * 4] * (1 + len(self.steps) // 12)
        while not (first := self.attempt(self._first, is_image)):
            pass
        self.values.append(first)
        for _ in range(self.random.randint(2, 8)):
            self.values.append(self.advance(self.values[-1] if self.chance(0.8) else self.pick(*self.values)))
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [x for x in dict.fromkeys(self.values) if x.name not in read or self.chance(0.1)]

    def _first(self, is_image):
        if is_image:
            shape = [
                self.pick(1, 1, 2, *self.symbols[:1]),
                self.pick(*_CHANNELS),
                self.extent(),
                self.extent(),
            ]
            return self.fresh(shape, "float32", constant=0)
        shape = [self.extent() for _ in range(self.pick(0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5))]
        return self.fresh(shape, "float32" if self.chance(0.5) else self.pick(*DTYPES), constant=0.03)

    def advance(self, x, keep=lambda y: True):
        """The result of some step that fits, and of which `keep` approves."""

        def step():
            y = self.pick(*self.steps)(x)
            require(y.rank <= 5 and keep(y) and (all(a.size for a in y.arrays) or self.chance(0.3)))
            return y

        for _ in range(30):
            if y := self.attempt(step):
                return y
        return self.op("Identity", x)

    def weights(self, x, shape, depth=1):
        require(least(depth))
        return self.fresh(shape, x.dtype, scale=float(np.max(depth)) ** -0.5, constant=0.85)

    def step_matmul(self, x):
        require(x.rank and x.dtype.itemsize > 1)
        batch = self.narrowed(x.shape[:-2]) if self.chance(0.4) else []
        if self.chance(0.15):
            return self.op("MatMul", x, self.weights(x, x.shape[-1:], x.shape[-1]))
        if x.rank > 1 and self.chance(0.25):
            return self.op("MatMul", self.weights(x, [*batch, self.extent(), x.shape[-2]], x.shape[-2]), x)
        shape = [*batch, x.shape[-1], self.pick(self.extent(), self.extent(), 67)]
        if self.chance(0.2):  # Projections of one input are merged.
            self.values.append(self.op("MatMul", x, self.weights(x, shape, x.shape[-1])))
        return self.op("MatMul", x, self.weights(x, shape, x.shape[-1]))

    def step_gemm(self, x):
        require(x.rank == 2 and x.is_float)
        flip_a, flip_b, columns = self.pick(0, 0, 1), self.pick(0, 1), self.extent()
        rows, depth = x.shape[:: 1 - 2 * flip_a]
        b = self.weights(x, [depth, columns][:: 1 - 2 * flip_b], depth)
        c = [self.other(self.narrowed([rows, columns]), x.dtype)] * (self.opset < 11 or self.chance(0.7))
        factors = {"alpha": self.pick(None, 0.5), "beta": self.pick(None, -2.0, 0.0)}
        return self.op("Gemm", x, b, *c, transA=flip_a, transB=flip_b, **factors)

    def step_projections(self, x):
        """Products of one tensor, which the passes merge, each with its own bias or activation."""
        require(x.rank >= 2 and x.is_float)
        for _ in range(self.pick(2, 3)):
            y = self.op("MatMul", x, self.weights(x, [x.shape[-1], self.fixed()], x.shape[-1]))
            self.values += [y] * self.chance(0.1)
            self.values.append(
                self.pick(self.step_affine, self.step_affine, self.step_unary, self.step_reshape)(y)
            )
        return self.values.pop()

    def step_affine(self, x):
        """Scales and shifts by constants along one axis, which fold into a neighbour's weights."""
        axis = self.pick(1 % max(x.rank, 1), -1, self.axis(x)) % x.rank
        for _ in range(self.pick(1, 2, 3)):
            factor = self.fresh([x.shape[axis], *[1] * (x.rank - 1 - axis)], x.dtype, constant=1)
            x = self.op(self.pick("Add", "Sub", "Mul"), *self.random.sample([x, factor], 2))
        return x

    def step_einsum(self, x):
        require(0 < x.rank < 5 and x.dtype in (np.float32, np.float64) and all(map(least, x.shape)))
        extents = dict(zip("abcd", x.shape, strict=False))
        left, extents["z"] = "".join(extents), self.extent()
        require(least(extents["z"]))  # ONNX Runtime crashes on an empty operand.
        right = "".join(self.random.sample(list(extents), self.random.randint(1, len(extents))))
        letters = sorted({*left, *right})
        kept = "".join(self.random.sample(letters, self.random.randint(1, len(letters))))
        other = self.weights(x, [extents[letter] for letter in right], 4)
        return self.op("Einsum", x, other, equation=f"{left},{right}->{kept}")

    def step_recurrent(self, x):
        require(x.rank == 3 and x.dtype == np.float32 and all(map(least, x.shape)))
        kind, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        direction, ways = self.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
        units = self.fixed()
        matrices = [self.weights(x, [ways, gates * units, n], 2 * np.max(n)) for n in (x.shape[2], units)]
        options = {
            "B": self.pick(None, self.weights(x, [ways, 2 * gates * units])),
            "initial_h": self.pick(None, self.other([ways, x.shape[1], units], x.dtype)),
            "linear_before_reset": self.pick(0, 1) if kind == "GRU" else None,
        }
        results = self.op(kind, x, *matrices, hidden_size=units, direction=direction, **options, results=2)
        return self.pick(*results)

    def window(self, x, dilated=True):
        """Attributes of a window that fits the padded input in every run, and always sees some of it."""
        require(x.rank >= 3 and x.is_float and all(map(least, x.shape)))
        rank = x.rank - 2
        if self.chance(0.4):
            taps, stride = self.pick(1, 3, 3, 3, 5), self.pick(1, 1, 1, 2)
            return {"kernel_shape": [taps] * rank, "pads": [taps // 2] * 2 * rank, "strides": [stride] * rank}
        taps, strides = ([self.pick(*ns) for _ in range(rank)] for ns in ((1, 2, 3, 3, 4, 7), (1, 1, 2, 3)))
        if self.chance(0.25) and all(t >= s for t, s in zip(taps, strides, strict=True)):
            return {
                "kernel_shape": taps,
                "strides": strides,
                "auto_pad": self.pick("SAME_UPPER", "SAME_LOWER"),
            }
        dilations = [self.pick(1, 1, 1, 2) if dilated and least(n) > 1 else 1 for n in x.shape[2:]]
        pads = [self.random.randrange(t) for t in taps * 2]
        for i, n in enumerate(x.shape[2:]):
            require(least(n) + pads[i] + pads[i + rank] > (taps[i] - 1) * dilations[i])
        dilations = dilations if max(dilations) > 1 else None
        return {"kernel_shape": taps, "pads": pads, "strides": strides, "dilations": dilations}

    def groups(self, x):
        require(isinstance(channels := x.shape[1], int) and channels)
        return self.pick(
            1, 1, 1, channels, self.pick(*(n for n in range(1, channels + 1) if not channels % n))
        )

    def step_conv(self, x):
        window, groups = self.window(x), self.groups(x)
        count = self.pick(self.fixed(), *_CHANNELS[:7]) if groups == 1 else groups * self.pick(1, 1, 2, 4)
        shape = [count, x.shape[1] // groups, *window["kernel_shape"]]
        bias = [self.weights(x, [count])] * self.chance(0.6)
        return self.op("Conv", x, self.weights(x, shape, np.prod(shape[1:])), *bias, group=groups, **window)

    def step_transposed_conv(self, x):
        window, groups = self.window(x), self.groups(x)
        shape = [x.shape[1], self.pick(1, 2, 3, 8), *window["kernel_shape"]]
        extra = None if "auto_pad" in window else [self.random.randrange(s) for s in window["strides"]]
        operands = (
            x,
            self.weights(x, shape, shape[0]),
            *[self.weights(x, [shape[1] * groups])] * self.pick(0, 1),
        )
        return self.op("ConvTranspose", *operands, group=groups, output_padding=extra, **window)

    def step_pool(self, x):
        kind = self.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
        window = self.window(x)
        if self.chance(0.2):
            return self.op(self.pick("GlobalAveragePool", "GlobalMaxPool"), x)
        counted = self.pick(0, 1) if kind == "AveragePool" else None
        ceil = self.pick(None, None, 1) if "pads" in window else None
        return self.op(kind, x, count_include_pad=counted, ceil_mode=ceil, **window)

    def step_resize(self, x):
        require(x.rank == 4 and x.is_float and all(map(least, x.shape)))
        mode, scales = (
            self.pick("nearest", "linear"),
            [1, 1, *(self.pick(1, 2, 2, 3, 1.5, 0.5) for _ in "hw")],
        )
        if self.opset < 11:
            scales = [float(max(int(scale), 1)) for scale in scales]
            scales = scales if self.opset < 9 else np.float32(scales)
            return self.op("Upsample" if self.opset < 10 else "Resize", x, scales=scales, mode=mode)
        # Elsewhere, nearest neighbours tie within rounding.
        smooth = ("half_pixel", "align_corners", "pytorch_half_pixel") * (mode == "linear")
        options = {"coordinate_transformation_mode": self.pick("asymmetric", *smooth), "mode": mode}
        options["roi"] = np.float32([]) if self.opset < 13 else None
        if mode == "linear" and self.chance(0.4):
            sizes = self.sizes(self.size(x, 0), self.size(x, 1), self.fixed(), self.size(x, self.pick(2, 3)))
            return self.op("Resize", x, scales=options["roi"], sizes=sizes, **options)
        require(
            all(least(n) * scale >= 2 for n, scale in zip(x.shape[2:], scales[2:], strict=True))
            or min(scales) == 1
        )
        return self.op("Resize", x, scales=np.float32(scales), nearest_mode="floor", **options)

    def step_blocks(self, x):
        require(x.rank == 4)
        if self.chance(0.5):
            return self.op("SpaceToDepth", x, blocksize=2)
        return self.op("DepthToSpace", x, blocksize=2, mode=self.pick(None, "CRD"))

    def step_softmax(self, x):
        return self.op(self.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=self.axis(x))

    def step_norm(self, x):
        require(x.rank >= 2 and x.is_float and all(map(least, x.shape)))
        kind = self.pick("Batch", "Instance", "Layer", "RMS", "Group")
        if kind in ("Layer", "RMS"):
            axis = self.pick(-1, self.axis(x))
            affine = [
                self.weights(x, x.shape[axis:]) for _ in range(1 + (kind == "Layer" and self.chance(0.7)))
            ]
            return self.op(kind + "Normalization", x, *affine, axis=axis, epsilon=0.125)
        affine = [self.weights(x, x.shape[1:2]) for _ in range(2)]
        if kind == "Batch":
            affine += [self.weights(x, x.shape[1:2]), self.positive(self.weights(x, x.shape[1:2]))]
        if kind != "Group":
            return self.op(kind + "Normalization", x, *affine, epsilon=0.125)
        groups = self.groups(x)
        if self.opset >= 21 and self.chance(0.5):
            return self.op("GroupNormalization", x, *affine, num_groups=groups, epsilon=0.125)
        affine = [self.constant(np.full(groups, n), x.dtype) for n in (1, 0)]
        y = self.op("Reshape", x, self.constant([0, groups, -1]))
        return self.op(
            "Reshape", self.op("InstanceNormalization", y, *affine, epsilon=0.125), self.op("Shape", x)
        )

    def step_spelled_out(self, x):
        """What the passes look for, and near misses: a norm, a softmax or a GELU in small operators."""
        require(x.is_float and all(map(least, x.shape)))
        axes = self.pick([x.rank - 1], self.axes(x.rank))
        again = axes if self.chance(0.8) else self.axes(x.rank)
        kind = self.pick("norm", "norm", "softmax", "gelu")
        if kind == "gelu":
            inner = self.op("Erf", self.op("Div", x, self.number(x, 2**0.5, 2**0.5, 1.5)))
            y = self.op("Mul", x, self.op("Add", inner, self.number(x, 1, 1, 2)))
            return self.op("Mul", y, self.number(x, 0.5))
        if kind == "softmax":
            inner = self.op("Exp", self.op("Sub", x, self.op("ReduceMax", x, axes=axes)))
            y = self.op("Div", inner, self.op("ReduceSum", inner, axes=again))
        else:
            inner = self.op("Sub", x, self.op("ReduceMean", x, axes=axes)) if self.chance(0.7) else x
            square = (
                self.op("Pow", inner, self.number(x, 2)) if self.chance(0.5) else self.op("Mul", inner, inner)
            )
            spread = self.op("Add", self.op("ReduceMean", square, axes=again), self.number(x, 0.125))
            y = self.op("Div", inner, self.op("Sqrt", spread))
        self.values += [inner] * self.chance(0.2)
        return y

    def step_attention(self, x):
        require(x.rank >= 2 and x.is_float and all(map(least, x.shape)))
        *batch, rows, depth = x.shape
        length, shared = self.pick(rows, self.extent()), self.pick(batch, [self.pick(1, n) for n in batch])
        keys = self.other([*shared, length, depth], x.dtype)
        values = self.other([*shared, length, self.pick(depth, self.fixed())], x.dtype)
        shape = self.narrowed([*batch, rows, length])
        if self.opset >= 23 and x.rank == 4 and shared[0] == batch[0] and self.chance(0.7):
            mask = self.pick(None, self.fresh([rows, length], x.dtype))
            return self.op("Attention", x, keys, values, attn_mask=mask, is_causal=self.pick(0, 1))
        flipped = self.op("Transpose", keys, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        scores = self.op("Mul", self.op("MatMul", x, flipped), self.number(x, 0.125, 0.25))
        if self.chance(0.4):
            scores = self.op("Add", scores, self.other(shape, x.dtype))
        if self.chance(0.6):
            mask = self.mask(scores, -2, -1) if self.chance(0.4) else self.fresh(shape, "bool")
            scale, pair = scores.scale, self.random.sample([scores, self.number(x, -1000, -30)], 2)
            scores = self.op("Where", mask, *pair)
            scores.scale = scale
        weights = self.op("Softmax", scores, axis=x.rank - 1)
        self.values += [weights] * self.chance(0.1)
        return self.op("MatMul", weights, values)

    def inner_steps(self, x, keep):
        self.depth += 1
        try:
            for _ in range(self.pick(1, 1, 2)):
                x = self.advance(x, keep)
            return self.op("Identity", x)
        finally:
            self.depth -= 1

    def inherit(self, results, *sources):
        for y in (y for y in results if y.is_float):
            y.error, y.scale = (max(getattr(x, key) for x in (y, *sources)) for key in ("error", "scale"))
        self.values += results[1:]
        return results[0]

    def step_if(self, x):
        require(self.depth < 2)
        if x.rank and self.chance(0.4):
            test = self.op(
                "Greater", self.op("Cast", self.size(x, self.axis(x)), to=1), self.constant(4, "f")
            )
        else:
            test = self.fresh([], "bool", constant=0.1)
        branches, ends, same = {}, [], self.opset < 11 or self.chance(0.5)
        for name in ("then_branch", "else_branch"):
            with self.body() as nodes:
                y = self.inner_steps(
                    x, lambda y: (y.dtype, y.rank) == (x.dtype, x.rank) and (y.shape == x.shape or not same)
                )
            branches[name] = helper.make_graph(nodes, name, [], [y.declared()])
            ends.append(y)
        return self.inherit(self.op("If", test, **branches, results=1), *ends)

    def state(self, x):
        """What a body sees of a carried value, which is rounded from the second trip on."""
        return self.tensor(x.arrays, error=max(x.error, 1e-9 * x.is_float), scale=x.scale)

    def carried(self, x, state):
        """Steps that keep the type. An integer stays small, so that no later trip casts it out of range."""
        selects = self.step_select, self.step_computed_slice
        steps, self.steps = self.steps, [step for step in self.steps if step not in selects]
        try:
            return self.inner_steps(state, lambda y: (y.dtype, y.shape) == (x.dtype, x.shape))
        finally:
            self.steps = steps

    def step_loop(self, x):
        require(self.depth < 2)
        trips = self.fresh([], "int64", make=lambda shape, run: self.random.randint(1, 3))
        trip, going, state = self.tensor([np.int64(0)] * 3), self.tensor([np.True_] * 3), self.state(x)
        with self.body() as nodes:
            y = state if x.is_bool else self.op("Add", state, self.op("Cast", trip, to=code_of(x.dtype)))
            ends = [self.carried(x, y)]
            on = self.op("Less", trip, self.constant(1)) if self.chance(0.3) else self.op("Identity", going)
            if self.chance(0.5):
                ends.append(self.op("Identity", self.pick(state, y, ends[0])))
            if self.opset >= 11 and x.rank and self.chance(0.2):  # A state that grows.
                ends = [self.op("Concat", state, x, axis=self.axis(x))]
                del nodes[:-1]
                on = self.op("Identity", going)
        ports = [trip.declared([]), going.declared([]), state.declared([None] * x.rank)]
        body = helper.make_graph(nodes, "body", ports, [on.declared([]), *(y.declared() for y in ends)])
        results = self.op("Loop", trips, self.constant(True), x, body=body, results=len(ends))
        return self.inherit(results, *ends)

    def step_scan(self, x):
        require(self.depth < 2 and self.opset >= 9 and not x.is_bool and all(map(least, x.shape)))
        axis = self.axis(x)
        require(np.max(x.shape[axis]) < 12)
        item = self.tensor([array.take(0, axis) for array in x.arrays], error=x.error, scale=x.scale)
        first = self.other(item.shape, x.dtype)
        state = self.state(first)
        with self.body() as nodes:
            y = self.op(self.pick("Add", "Sub", "Max"), state, self.carried(item, item))
            ends = [y, self.op(self.pick("Identity", "Abs"), self.pick(y, state))]
        ports = [state.declared([None] * item.rank), item.declared([None] * item.rank)]
        body = helper.make_graph(nodes, "body", ports, [y.declared() for y in ends])
        layout = {f"scan_{side}_directions": [self.pick(0, 0, 1)] for side in ("input", "output")}
        layout |= {"scan_input_axes": [axis], "scan_output_axes": [self.axis(x)]}
        results = self.op("Scan", first, x, body=body, num_scan_inputs=1, **layout, results=2)
        return self.inherit(results[::-1], *ends)
