"""Small ONNX models for tests, and what ONNX Runtime makes of them.

model = make_model([node("Add", "x b", "y")], {"x": ("batch", 3)}, constants={"b": floats(3)})
"""

import os
import zlib

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def floats(*shape, seed=0, dtype=np.float32):
    """Normally distributed values, which differ from one shape or seed to another."""
    generator = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def integers(low, high, *shape, seed=0, dtype=np.int64):
    """Values in `range(low, high)`."""
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def _names(names):
    return ["" if name == "_" else name for name in names.split()] if isinstance(names, str) else list(names)


def node(op_type, inputs, outputs="y", **attributes):
    """Names are lists, or one string with spaces between them in which `_` is a name left out."""
    return helper.make_node(op_type, _names(inputs), _names(outputs), **attributes)


def _declared(name, example):
    if isinstance(example, np.ndarray | np.generic):
        dtype, shape = example.dtype, example.shape
    elif example and isinstance(example[0], type):
        dtype, *shape = example
    else:
        dtype, shape = np.float32, example
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_graph(nodes, inputs=None, outputs="y", constants=None):
    """Each input is an array, a float32 tensor's shape, or a NumPy type followed by a shape.

    A constant is an array, or Python numbers that become int64 or float32.
    """
    tensors = []
    for name, given in (constants or {}).items():
        array = np.asarray(given)
        narrowed = array.dtype == np.float64 and not isinstance(given, np.ndarray | np.generic)
        tensors.append(numpy_helper.from_array(array.astype(np.float32) if narrowed else array, name))
    declared = [_declared(name, example) for name, example in (inputs or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in _names(outputs)]
    return helper.make_graph(nodes, "test", declared, results, tensors)


def make_model(nodes, inputs=None, outputs="y", constants=None, *, opset=18, functions=()):
    opsets = [helper.make_opsetid("", opset)]
    opsets += [helper.make_opsetid(domain, 1) for domain in {function.domain for function in functions}]
    graph = make_graph(nodes, inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def single_node(op_type, x, *constants, shape=None, outputs="y", opset=18, **attributes):
    """A model of one node, whose first input is `x`; its others are constants, or None to leave one out."""
    named = {f"c{number}": given for number, given in enumerate(constants) if given is not None}
    inputs = ["x", *("" if given is None else f"c{number}" for number, given in enumerate(constants))]
    nodes = [node(op_type, inputs, outputs, **attributes)]
    return make_model(nodes, {"x": x if shape is None else shape}, outputs, named, opset=opset)


def onnxruntime_outputs(model, feeds):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in model.graph.output]
    return dict(
        zip(names, session.run(names, {name: np.asarray(x) for name, x in feeds.items()}), strict=True)
    )


def assert_close(got, want, tolerance=1e-5):
    """Types, shapes and integers are equal; floats within `tolerance * (1 + abs(want))`, or both NaN."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    else:
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), tolerance, tolerance)


FLOAT, DOUBLE, INT32, INT64 = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64
