"""Random ONNX graphs, built a node at a time while ONNX Runtime works out what each node gives.

A graph is followed through `RUNS` runs, each with its own data and its own values of the symbols. An extent
is an integer if it is the same in every run, and otherwise the tuple of its values.
"""

import functools
import os
import random
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as refusals

RUNS = 3
OPSETS = range(7, onnx.defs.onnx_opset_version() + 1)
_MOST_ELEMENTS = 40_000
_LARGEST = 2000  # Larger numbers would hide errors in the small ones beside them.
_ERRORS = {"float16": 8e-3, "float32": 1e-4, "float64": 1e-6}  # Float64 is held to float32 attributes.
_EXACT = {
    *("Abs", "Cast", "CastLike", "Ceil", "Clip", "Compress", "Concat", "DepthToSpace", "Dropout", "Expand"),
    *("Flatten", "Floor", "Gather", "GatherElements", "GatherND", "Identity", "If", "Max", "MaxPool", "Min"),
    *("Neg", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Round", "Sign", "Slice", "SpaceToDepth"),
    *("Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze", "Where", "ConstantOfShape"),
}


class Unfit(Exception):
    """The step does not apply to this tensor at this opset."""


def require(condition):
    if not condition:
        raise Unfit


def in_run(extents, run):
    return [n[run] if isinstance(n, tuple) else n for n in extents]


def extent_of(values):
    return int(values[0]) if len(set(values)) == 1 else tuple(map(int, values))


def least(extent):
    return min(extent) if isinstance(extent, tuple) else extent


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: list  # One for each run.
    error: float = 0  # The share of `scale` by which correct engines may differ.
    scale: float = 1  # The largest number that went into it.

    def __post_init__(self):
        self.dtype, self.rank = self.arrays[0].dtype, self.arrays[0].ndim
        require(all(array.ndim == self.rank for array in self.arrays))
        self.shape = [extent_of(sizes) for sizes in zip(*(x.shape for x in self.arrays), strict=True)]
        self.is_float, self.is_bool = self.dtype.kind == "f", self.dtype.kind == "b"

    def declared(self, shape=None):
        return helper.make_tensor_value_info(self.name, code_of(self.dtype), shape)


def _model(graph, opset):
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def _session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@functools.cache
def _nearest_known(opset):
    """ONNX Runtime may lag the standard, whose later opsets only add types to the operators used here."""
    x, y = (helper.make_tensor_value_info(name, 1, []) for name in "xy")
    try:
        _session(_model(helper.make_graph([helper.make_node("Identity", "x", "y")], "g", [x], [y]), opset))
    except (refusals.Fail, refusals.NotImplemented, refusals.InvalidGraph):
        return _nearest_known(opset - 1)
    return opset


def _evaluate(node, operands, opset):
    """The node's results in each run. The standard's own evaluator serves for types that have no kernel."""
    inputs = [x.declared([n if isinstance(n, int) else None for n in x.shape]) for x in operands]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = _model(helper.make_graph([node], "g", inputs, outputs), _nearest_known(opset))
    try:
        try:
            engine = _session(model)
        except refusals.NotImplemented:
            require(opset >= 13 and not node.attribute)
            engine = ReferenceEvaluator(model)
        with np.errstate(all="ignore"):
            return [engine.run(None, {x.name: x.arrays[run] for x in operands}) for run in range(RUNS)]
    except Exception as error:
        raise Unfit from error


class Draft:
    """One graph. All its names start with its seed, so that several can share a model."""

    def __init__(self, seed, opset):
        self.random, self.generator = random.Random(seed), np.random.default_rng(seed)
        self.prefix, self.opset = f"g{seed}_", opset
        self.tensors, self.nodes, self.inputs, self.constants, self.outputs = {}, [], [], [], []
        self.values = []  # What later steps may read again.
        self.count = 0

    def name(self):
        self.count += 1
        return f"{self.prefix}{self.count}"

    def tensor(self, arrays, name=None, **accuracy):
        require(all(np.size(array) <= _MOST_ELEMENTS for array in arrays))
        tensor = Tensor(name or self.name(), [np.asarray(array) for array in arrays], **accuracy)
        self.tensors[tensor.name] = tensor
        return tensor

    def data(self, shape, dtype, scale=1.0):
        require(np.prod(shape) <= _MOST_ELEMENTS)
        kind = np.dtype(dtype).kind
        if kind == "f":
            return np.asarray(self.generator.standard_normal(shape) * scale).astype(dtype)
        return np.asarray(self.generator.integers(-9 * (kind == "i"), 2 if kind == "b" else 10, shape), dtype)

    def given(self, arrays):
        self.inputs.append(self.tensor(arrays))
        return self.inputs[-1]

    def constant(self, array, dtype=None):
        self.constants.append(self.tensor([np.asarray(array, dtype)] * RUNS))
        return self.constants[-1]

    def fresh(self, shape, dtype, scale=1.0, constant=0.5, make=None):
        """An input or, with the chance `constant`, an initializer. `make` takes a shape and a run."""
        make = make or (lambda shape, run: self.data(shape, dtype, scale))
        require(all(np.prod(in_run(shape, run)) <= _MOST_ELEMENTS for run in range(RUNS)))
        if all(isinstance(n, int) for n in shape) and self.random.random() < constant:
            return self.constant(make(shape, 0), dtype)
        return self.given([np.asarray(make(in_run(shape, run), run), dtype) for run in range(RUNS)])

    def op(self, kind, *inputs, results=None, **named):
        """Add a node. A named argument becomes an attribute or an input, whichever this opset has."""
        require(onnx.defs.has(kind, self.opset))
        schema, inputs, attributes = onnx.defs.get_schema(kind, self.opset), list(inputs), {}
        require(not schema.deprecated)
        ports = [port.name for port in schema.inputs]
        for name, value in named.items():
            if value is None:
                continue
            if name in schema.attributes:
                require(not isinstance(value, Tensor) and not (isinstance(value, list) and not value))
                attributes[name] = value.item() if isinstance(value, np.generic) else value
            else:
                require(name in ports)
                inputs += [None] * (ports.index(name) + 1 - len(inputs))
                inputs[ports.index(name)] = value if isinstance(value, Tensor) else self.constant(value)
        names = [self.name() for _ in range(results or 1)]
        node = helper.make_node(kind, [x.name if x else "" for x in inputs], names, **attributes)
        read = [self.tensors[name] for name in dict.fromkeys(_free_names([node]))]
        runs = _evaluate(node, read, self.opset)
        made = [
            self._result(kind, name, arrays, read)
            for name, arrays in zip(names, zip(*runs, strict=True), strict=True)
        ]
        self.nodes.append(node)
        return made if results else made[0]

    def _result(self, kind, name, arrays, read):
        result = self.tensor(arrays, name)
        largest = np.max([np.abs(array.astype(float)).max(initial=1) for array in arrays])
        require(largest <= _LARGEST or result.dtype.kind == "u")
        if result.is_float:
            error = max((x.error for x in read), default=0)
            rounds = kind not in _EXACT or error > 0
            result.error = max(error, _ERRORS[result.dtype.name] * rounds)
            result.scale = max([largest, *(x.scale for x in read)])
        return result

    @contextmanager
    def body(self):
        """Collects the nodes of a subgraph, which may read whatever came before it."""
        outer, self.nodes, self.values = (self.nodes, self.values), [], list(self.values)
        try:
            yield self.nodes
        finally:
            self.nodes, self.values = outer

    def attempt(self, step, *arguments):
        """The step's result, or None and no trace of it."""
        lists = self.nodes, self.inputs, self.constants, self.values
        lengths = list(map(len, lists))
        try:
            return step(*arguments)
        except Unfit:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return None

    def symbol(self, extent):
        return self.prefix + "x".join(map(str, extent)) if isinstance(extent, tuple) else extent


def _free_names(nodes, bound=()):
    bound = {"", *bound}
    for node in nodes:
        yield from (name for name in node.input if name not in bound)
        for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            yield from _free_names(graph.node, [*bound, *(value.name for value in graph.input)])
        bound.update(node.output)


def model_of(drafts):
    graph = helper.make_graph(
        [node for draft in drafts for node in draft.nodes],
        "random",
        [x.declared([draft.symbol(n) for n in x.shape]) for draft in drafts for x in draft.inputs],
        [y.declared([None] * y.rank) for draft in drafts for y in draft.outputs],
        [numpy_helper.from_array(x.arrays[0], x.name) for draft in drafts for x in draft.constants],
    )
    return _model(graph, drafts[0].opset)


def dims_of(drafts):
    """The symbols that are sometimes zero, which a user has to declare."""
    extents = ((draft, n) for draft in drafts for x in draft.inputs for n in x.shape)
    return {draft.symbol(n): (0, None) for draft, n in extents if isinstance(n, tuple) and 0 in n}


def feeds_of(drafts, run):
    return {x.name: x.arrays[run] for draft in drafts for x in draft.inputs}


def difference(tensor, run, got):
    want = tensor.arrays[run]
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{tensor.name}, run {run}: got {got.dtype} {got.shape}, wanted {want.dtype} {want.shape}"
    wrong = ~np.isclose(got, want, 0, tensor.error * tensor.scale) if tensor.error else got != want
    if not wrong.any():
        return None
    at = tuple(map(int, np.argwhere(wrong)[0]))
    place = f"{tensor.name}, run {run}: {wrong.sum()} of {want.shape} wrong, the first at {at}"
    return f"{place}: got {got[at]}, wanted {want[at]}"


def second_opinion(draft, tensor, run, got):
    """Whose side the standard's evaluator takes. It has faults too, so the specification decides."""
    try:
        (third,) = ReferenceEvaluator(model_of([draft])).run([tensor.name], feeds_of([draft], run))
    except Exception as error:
        return f"onnx.reference raises {type(error).__name__}"
    if not difference(tensor, run, np.asarray(third)):
        return "onnx.reference agrees with ONNX Runtime"
    ours = Tensor(tensor.name, [got] * RUNS, tensor.error, tensor.scale)
    return f"onnx.reference agrees with {'neither' if difference(ours, run, np.asarray(third)) else 'us'}"


def faults_of(drafts, module):
    """Where one compiled module disagrees with the drafts, over all the runs."""
    faults, outputs = {}, [(draft, y) for draft in drafts for y in draft.outputs]
    for run in range(RUNS):
        results = module.run(feeds_of(drafts, run))
        for draft, y in outputs:
            if y.name not in faults and (fault := difference(y, run, results[y.name])):
                faults[y.name] = f"{fault} ({second_opinion(draft, y, run, results[y.name])})"
    return list(faults.values())
