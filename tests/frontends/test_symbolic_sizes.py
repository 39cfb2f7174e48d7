"""One import serves every size that the model allows, and refuses the others."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from support.imported import matches_onnxruntime, ops_of, run_graph, symbol_values
from support.onnx_models import FLOAT, INT32, INT64, assert_close, floats, make_model, node, single_node

from planish import ops
from planish.errors import PlanishError
from planish.frontends import import_model
from planish.ir.size import interval

END = 2**63 - 1


def pair():
    return make_model([node("Concat", "x z", axis=1)], {"x": ("batch", "a"), "z": ("batch", "b")})


def test_nameless_sizes_get_symbols_of_their_own():
    graph = import_model(single_node("Relu", None, shape=(-1, None, 0, "x_0", "past + seq")))
    assert [str(n) for n in graph.inputs[0].shape] == ["x_0_", "x_1", "0", "x_0", "past + seq"]
    assert {(symbol.low, symbol.high) for symbol in graph.symbols} == {(1, None)}


def test_shapes_and_dims_pin_and_bound_every_use_of_a_name():
    graph = import_model(pair(), shapes={"x": (3, 0)}, dims={"b": (0, 9)})
    assert [list(map(interval, x.shape)) for x in graph.inputs] == [[(3, 3), (0, 0)], [(3, 3), (0, 9)]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"seq": 3}}, "(?s)no such symbolic size.*'batch', 'a', 'b'"),
        ({"shapes": {"w": (1, 2)}}, "no such input"),
        ({"shapes": {"x": (1, 2, 3)}}, r"the model takes \(batch, a\)"),
        ({"shapes": {"x": (1, -2)}}, "whole numbers"),
        ({"shapes": {"x": 4}}, "whole numbers"),
        ({"shapes": {"x": (1, 2), "z": (3, 2)}}, "makes 'batch' 3, but the shape of 'x' makes it 1"),
        ({"shapes": {"x": (5, 2)}, "dims": {"batch": (1, 4)}}, r"but dims gives \(1, 4\)"),
        ({"dims": {"a": (4, 2)}}, "low <= high"),
        ({"dims": {"a": 1.5}}, "whole number"),
        ({"dims": ["a"]}, "must be a dict"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(PlanishError, match=message):
        import_model(pair(), **options)


def test_an_input_of_unknown_rank_needs_a_shape():
    model = single_node("Relu", floats(2))
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(PlanishError, match="how many axes input 'x' has"):
        import_model(model)
    assert import_model(model, shapes={"x": (4, 2)}).outputs[0][1].shape == (4, 2)


@pytest.mark.parametrize(
    "rows",
    [
        [node("Slice", "table zero n", "rows")],
        [node("Squeeze", "n", "m"), node("Range", "start m step", "i"), node("Gather", "table i", "rows")],
    ],
)
def test_a_table_of_positions_bounds_the_length(rows):
    nodes = [node("Shape", "x", "n", start=1, end=2), *rows, node("Add", "x rows")]
    constants = {"table": floats(11, 3), "zero": [0], "start": 0, "step": 1}
    model = make_model(nodes, {"x": ("batch", "seq", 3)}, constants=constants)
    graph = matches_onnxruntime(model, {"x": floats(2, 1, 3)}, {"x": floats(1, 11, 3)})
    length = graph.outputs[0][1].shape[1]
    assert (str(length), interval(length)) == ("seq", (1, 11))
    assert [(str(a), a.reason[:5]) for a in graph.assumptions] == [("seq <= 11", "node ")]
    with pytest.raises(PlanishError, match="12"):
        import_model(model, dims={"seq": 12})


def test_sizes_that_must_agree_become_one_symbol():
    nodes = [node("MatMul", "x z", "p"), node("Add", "p w")]
    model = make_model(nodes, {"x": ("m", "k"), "z": ("j", "n"), "w": (None, 4)})
    graph = matches_onnxruntime(model, {"x": floats(2, 3), "z": floats(3, 4), "w": floats(2, 4)})
    assert [str(value.shape) for value in graph.inputs] == ["(m, k)", "(k, 4)", "(m, 4)"]


def test_a_size_that_cannot_match_must_stretch():
    model = single_node("Add", None, floats(7), shape=("n",))
    assert matches_onnxruntime(model, {"x": floats(1)}, dims={"n": (1, 4)}).inputs[0].shape == (1,)


def test_a_relation_between_sizes_is_checked_at_the_call():
    nodes = [node("Concat", "past x", "both", axis=0), node("Mul", "both mask")]
    model = make_model(nodes, {"past": ("p",), "x": ("s",), "mask": ("p + s",)})
    feeds = [{"past": floats(p), "x": floats(2), "mask": floats(p + 2)} for p in (0, 3)]
    graph = matches_onnxruntime(model, *feeds, dims={"p": (0, None)})
    assert symbol_values(graph, feeds[1] | {"mask": floats(4)}) is None


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "allowed"),
    [
        ("Reshape", [[-1, 4]], {}, [2, 4, 6, 8]),
        ("Reshape", [[3, 2]], {}, [3]),
        ("Squeeze", [[2]], {}, [1]),
        ("Conv", [floats(3, 2, 3)], {"dilations": [2]}, [5, 6, 7, 8]),
        ("MaxPool", [], {"kernel_shape": [4], "strides": [3], "ceil_mode": 1}, [2, 3, 4, 5, 6, 7, 8]),
        ("Gather", [-6], {"axis": 2}, [6, 7, 8]),
        ("Gather", [[3, 0, 1]], {"axis": 2}, [4, 5, 6, 7, 8]),
        ("GatherElements", [np.ones((1, 2, 7), np.int64)], {"axis": 1}, [7, 8]),
        ("Pad", [[0, 0, -3, 0, 0, -4]], {}, [7, 8]),
        ("Split", [[2, 3]], {"axis": 2, "outputs": "y z"}, [5]),
        ("Split", [], {"axis": 2, "outputs": "y z w", "opset": 13}, [3, 6]),
        ("MatMul", [floats(4, 3)], {}, [4]),
        ("LayerNormalization", [floats(6)], {}, [6]),
    ],
)
def test_exactly_the_sizes_that_fit_are_accepted(op_type, constants, attributes, allowed):
    model = single_node(op_type, None, *constants, shape=(1, 2, "n"), **attributes)
    graph = matches_onnxruntime(model, *({"x": floats(1, 2, n)} for n in allowed))
    assert [n for n in range(1, 9) if symbol_values(graph, {"x": floats(1, 2, n)}) is not None] == allowed


def test_slices_of_a_symbolic_axis_match_python():
    bounds = [-END, -4, -1, 0, 2, END]
    for start, end, step in itertools.product(bounds, bounds, [-2, -1, 1, 3]):
        graph = import_model(
            single_node("Slice", None, [start], [end], [0], [step], shape=("n",)), dims={"n": (0, None)}
        )
        for x in map(floats, (0, 1, 3, 7)):
            first = (
                max(start, -len(x)) if step < 0 else start
            )  # Unlike Python, ONNX keeps a backward start inside.
            assert_close(run_graph(graph, {"x": x})["y"], x[first:end:step])


def test_shape_arithmetic_leaves_nothing_to_run():
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "batch"),
        node("Unsqueeze", "batch first", "head"),
        node("Slice", "shape second last", "pixels"),
        node("ReduceProd", "pixels", "area"),
        node("Cast", "area", "narrow", to=INT32),
        node("Cast", "narrow", "wide", to=INT64),
        node("Concat", "head wide rest", "target", axis=0),
        node("Reshape", "x target", "flat"),
        node("Concat", "head rest rest", "wanted", axis=0),
        node("Equal", "wanted rest", "kept"),
        node("Where", "kept second wanted", "expanded"),
        node("Expand", "flat expanded"),
    ]
    constants = {"zero": 0, "first": [0], "second": [1], "last": [3], "rest": [-1]}
    model = make_model(nodes, {"x": ("b", "h", "w", 6)}, constants=constants)
    graph = matches_onnxruntime(model, {"x": floats(2, 3, 5, 6)})
    assert [type(n.op) for n in graph.nodes] == [ops.Reshape]
    assert not graph.assumptions


@pytest.mark.parametrize(
    ("op_type", "operand", "rounding"),
    [("Div", 3.0, "Floor"), ("Div", 7.0, "Ceil"), ("Mul", 1.5, "Floor"), ("Mul", 0.25, "Identity")],
)
def test_sizes_survive_exact_float_arithmetic(op_type, operand, rounding):
    nodes = [
        node("Size", "x", "n"),
        node("Cast", "n", "real", to=FLOAT),
        node(op_type, "real k", "scaled"),
        node(rounding, "scaled", "whole"),
        node("Cast", "whole", "count", to=INT64),
        node("ConstantOfShape", "count"),
    ]
    matches_onnxruntime(
        make_model(nodes, {"x": ("n",)}, constants={"k": [operand]}), *({"x": floats(n)} for n in range(1, 9))
    )


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [(name, {}) for name in ("Div", "Mod", "Min", "Max", "Mul", "Equal", "Less", "GreaterOrEqual")]
    + [("Mod", {"fmod": 1})],
)
def test_sizes_used_as_data_keep_the_operators_signs(op_type, attributes):
    nodes = [node("Shape", "x", "n"), node("Sub", "n five", "d"), node(op_type, "d k", **attributes)]
    model = make_model(nodes, {"x": ("n",)}, constants={"five": 5, "k": [3, -2]})
    graph = matches_onnxruntime(model, *({"x": floats(n)} for n in range(1, 10)))
    assert not ops_of(graph, ops.Elementwise)


def test_a_size_cast_to_a_narrow_type_wraps():
    nodes = [
        node("Shape", "x", "n"),
        node("Cast", "n", "byte", to=TensorProto.UINT8),
        node("Cast", "byte", to=INT64),
    ]
    matches_onnxruntime(make_model(nodes, {"x": ("n",)}), {"x": floats(300)})


@pytest.mark.parametrize("bounds", ["two n three", "n two back", "two nine n"])
def test_a_range_may_have_symbolic_bounds(bounds):
    constants = {"two": 2, "three": 3, "nine": 9, "back": -2}
    model = make_model([node("Size", "x", "n"), node("Range", bounds)], {"x": ("n",)}, constants=constants)
    matches_onnxruntime(model, *({"x": floats(n)} for n in (1, 2, 3, 8)))


def test_padding_up_to_a_multiple_makes_a_reshape_fit():
    nodes = [
        node("Shape", "x", "n"),
        node("Mod", "n four", "over"),
        node("Sub", "four over", "short"),
        node("Mod", "short four", "missing"),
        node("Concat", "zero missing", "amounts", axis=0),
        node("Pad", "x amounts", "padded"),
        node("Reshape", "padded target"),
    ]
    model = make_model(nodes, {"x": ("n",)}, constants={"four": [4], "zero": [0], "target": [-1, 4]})
    matches_onnxruntime(model, *({"x": floats(n)} for n in range(1, 10)))
