"""Files and graphs as they are found, and the errors for those that cannot be used."""

import mmap
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.imported import matches_onnxruntime, ops_of, run_graph
from support.onnx_models import assert_close, floats, make_graph, make_model, node, single_node

from planish import ops
from planish.errors import PlanishError
from planish.frontends import import_model
from planish.frontends.onnx import external_files

WEIGHTS, X = floats(5, 7), floats(2, 5)


def dense():
    return single_node("MatMul", X, WEIGHTS)


def save_external(path, location="weights.bin", offset=3):
    """Write the model alone, and return what its data file should hold."""
    model = dense()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    tensor.external_data.add(key="offset", value=str(offset))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return bytes(offset) + WEIGHTS.tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (pickle.dumps({"weight": [1.0]}, 2), "PyTorch checkpoint"),
        (dense().SerializeToString()[:100], "truncated"),
        (dense().SerializeToString()[:-6], "truncated"),
        (b"GGUF\x03\x00\x00\x00", "GGUF file"),
        (b"\x14\x00\x00\x00ORTM", "ONNX Runtime's own format"),
        (b"\x1f\x8b\x08\x00", "gzip archive"),
        (b'{"error": "not found"}', "is JSON"),
        (b"Dear reader,\n", "not an ONNX model"),
    ],
)
def test_a_near_miss_is_named_for_what_it_is(tmp_path, content, message):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    with pytest.raises(PlanishError, match=message) as caught:
        import_model(path)
    assert str(path) in str(caught.value)


def test_a_zipped_checkpoint_is_recognised(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    with pytest.raises(PlanishError, match="PyTorch checkpoint"):
        import_model(tmp_path / "model.pt")


def test_a_missing_file_a_directory_and_another_object_are_refused(tmp_path):
    onnx.save(dense(), tmp_path / "inside.onnx")
    with pytest.raises(PlanishError, match="does not exist"):
        import_model(str(tmp_path / "absent.onnx"))
    with pytest.raises(PlanishError, match=r"(?s)directory.*inside\.onnx"):
        import_model(tmp_path)
    with pytest.raises(PlanishError, match="type bytes is not a model"):
        import_model(dense().SerializeToString())


def test_weights_may_pass_two_gigabytes_only_as_external_data(tmp_path):
    rows, last = 2**20 + 3, floats(1024)
    table = TensorProto(name="table", data_type=TensorProto.FLOAT, dims=[rows, 1024])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    table.external_data.add(key="offset", value=str(2**32))
    with (tmp_path / "table.bin").open("wb") as stream:  # A sparse file.
        stream.seek(2**32 + (rows - 1) * last.nbytes)
        stream.write(last.tobytes())
    model = make_model([node("Gather", "table at")], {"at": (np.int64,)})
    model.graph.initializer.append(table)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert_close(run_graph(import_model(tmp_path / "model.onnx"), {"at": np.array(-1)})["y"], last)
    with pytest.raises(PlanishError, match="over 2 GB"):
        import_model(tmp_path / "table.bin")


def test_external_data_is_mapped_rather_than_copied(tmp_path):
    (tmp_path / "weights.bin").write_bytes(save_external(tmp_path / "model.onnx"))
    graph = import_model(tmp_path / "model.onnx")
    assert_close(run_graph(graph, {"x": X})["y"], X @ WEIGHTS)
    owner = ops_of(graph, ops.Constant)[0].array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(getattr(owner, "obj", owner), mmap.mmap)


def test_data_files_are_listed_without_being_there(tmp_path):
    save_external(tmp_path / "model.onnx", "data/weights.bin")
    assert external_files(tmp_path / "model.onnx") == ["data/weights.bin"]


def test_a_missing_or_short_data_file_is_named(tmp_path):
    data = save_external(tmp_path / "model.onnx")
    with pytest.raises(PlanishError, match=r"'weights\.bin' is missing"):
        import_model(tmp_path / "model.onnx")
    for short in (data[:-1], b""):
        (tmp_path / "weights.bin").write_bytes(short)
        with pytest.raises(PlanishError, match=r"'weights\.bin' is too short"):
            import_model(tmp_path / "model.onnx")
    with pytest.raises(PlanishError, match="pass the model's path"):
        import_model(onnx.load(tmp_path / "model.onnx", load_external_data=False))


@pytest.mark.parametrize("location", ["../other.bin", "{root}/other.bin", "link.bin"])
def test_external_data_may_not_leave_the_models_folder(tmp_path, location):
    path = tmp_path / "model" / "model.onnx"
    (tmp_path / "other.bin").write_bytes(save_external(path, location.format(root=tmp_path)))
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(PlanishError, match="outside the model's folder"):
        import_model(path)


def test_links_into_a_hub_caches_blobs_are_followed(tmp_path):
    (tmp_path / "blobs" / "22").write_bytes(save_external(tmp_path / "blobs" / "11"))
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/11")
    (snapshot / "weights.bin").symlink_to("../../blobs/22")
    assert_close(run_graph(import_model(snapshot / "model.onnx"), {"x": X})["y"], X @ WEIGHTS)


def test_unsorted_nodes_are_ordered_and_the_model_is_left_alone():
    nodes = [node("Sub", "b a", "y", name="last"), node("Exp", "a", "b"), node("Neg", "x", "a")]
    model = make_model(nodes, {"x": X})
    before = model.SerializeToString()
    graph = import_model(model)
    assert_close(run_graph(graph, {"x": X})["y"], np.exp(-X) + X)
    assert [(n.outputs[0].name, *n.origins) for n in graph.nodes] == [
        ("a", "Neg:a"),
        ("b", "Exp:b"),
        ("y", "last"),
    ]
    assert model.SerializeToString() == before


def test_an_initializer_listed_as_an_input_is_a_constant():
    graph = import_model(
        make_model([node("MatMul", "x w")], {"w": WEIGHTS, "x": X}, constants={"w": WEIGHTS})
    )
    assert [value.name for value in graph.inputs] == ["x"]
    assert graph.constant_inputs == ("w",)


def test_a_declared_output_shape_is_not_trusted():
    model = dense()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [9, 9, 9]))
    assert import_model(model).outputs[0][1].shape == (2, 7)


def test_a_sparse_initializer_is_made_dense():
    model = make_model([node("Add", "x s")], {"x": X})
    values = onnx.numpy_helper.from_array(floats(3), "s")
    indices = onnx.numpy_helper.from_array(np.array([1, 4, 8]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 5]))
    matches_onnxruntime(model, {"x": X})


def test_unsupported_operators_are_listed_all_at_once():
    nodes = [
        node("StringSplit", "x", "a"),
        node("Magic", "a", "b", domain="acme"),
        node("StringSplit", "b", "c"),
        node("Gelu", "c"),
    ]
    listed = r"Gelu at opset 18 \(1 node\), StringSplit \(2 nodes\), acme\.Magic"
    with pytest.raises(PlanishError, match=listed):
        import_model(make_model(nodes, {"x": X}))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", "x")], "'Add:y'.*has 1 inputs"),
        ([node("Add", "_ x")], "input 'A' is missing"),
        ([node("Add", "x ghost")], "gives the tensor 'ghost'"),
        ([node("Relu", "x", "z")], "gives the tensor 'y'"),
        ([node("Concat", "x x")], "'axis' is missing"),
        ([node("Softmax", "x", axis=2)], "axis 2 is outside"),
        ([node("Softmax", "x", axis=1.5)], "'axis' must be int"),
        ([node("Relu", "x", slope=2)], "no attribute 'slope'"),
        ([node("Transpose", "x", perm=[0, 0])], "not an order"),
        ([node("MatMul", "x x", name="head")], r"'head' \(MatMul\).*\(2, 5\) and \(2, 5\)"),
        ([node("Conv", "x x")], "at least 3 axes"),
        ([node("Add", "x n")], "one type"),
        ([node("Unsqueeze", "x n")], "'axes' must be known when compiling"),
        ([node("Cast", "x", to=TensorProto.STRING)], "string, which is not supported"),
        ([node("Relu", "y", "a"), node("Relu", "a", "y")], "cycle"),
        ([node("Relu", "x"), node("Exp", "x")], "computed twice"),
    ],
)
def test_a_malformed_graph_gets_a_clear_error(nodes, message):
    with pytest.raises(PlanishError, match=message):
        import_model(make_model(nodes, {"x": X, "n": np.array([5])}))


def function(name, nodes, **options):
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, ["a"], ["b"], nodes, opsets, **options)


def test_local_functions_expand_with_their_callers_attributes():
    leaky = node("LeakyRelu", "a", "b")
    leaky.attribute.append(
        onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    )
    inner = function("Leak", [leaky], attribute_protos=[helper.make_attribute("slope", 0.25)])
    outer = function(
        "Twice", [node("Leak", "a", "t", domain="local", slope=0.5), node("Leak", "t", "b", domain="local")]
    )
    graph = import_model(
        make_model([node("Twice", "x", domain="local", name="call")], {"x": X}, functions=[inner, outer])
    )
    assert_close(run_graph(graph, {"x": X})["y"], np.where(X < 0, X / 8, X))
    assert {n.origins for n in graph.nodes} == {("call",)}


def test_a_function_that_calls_itself_is_refused():
    endless = function("Loopy", [node("Loopy", "a", "b", domain="local")])
    with pytest.raises(PlanishError, match="call themselves"):
        import_model(make_model([node("Loopy", "x", domain="local")], {"x": X}, functions=[endless]))


def test_a_branch_decided_by_a_size_is_inlined():
    single = make_graph([node("Neg", "e", "t")], outputs="t")
    several = make_graph([node("Mul", "e k", "u")], outputs="u", constants={"k": 3.0})
    nodes = [
        node("If", "alone", then_branch=single, else_branch=several),
        node("Shape", "x", "n", end=1),
        node("Equal", "n one", "alone"),
        node("Exp", "x", "e"),
    ]
    model = make_model(nodes, {"x": ("batch", 5)}, constants={"one": [1]})
    assert_close(run_graph(import_model(model, dims={"batch": 1}), {"x": X[:1]})["y"], -np.exp(X[:1]))
    assert_close(run_graph(import_model(model, dims={"batch": (2, 9)}), {"x": X})["y"], 3 * np.exp(X))
    assert ops_of(import_model(model), ops.If)


def test_a_long_chain_of_constants_can_decide_a_shape():
    chain = [node("Neg", f"s{i}", f"s{i + 1}") for i in range(3000)]
    model = make_model([*chain, node("Reshape", "x s3000")], {"x": X}, constants={"s0": [5, 2]})
    assert import_model(model).outputs[0][1].shape == (5, 2)
