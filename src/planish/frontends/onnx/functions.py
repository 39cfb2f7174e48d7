"""The function bodies by which the standard defines some of its operators."""

from __future__ import annotations

from typing import Any

from onnx import FunctionProto, NodeProto, TypeProto, helper

from planish.errors import PlanishError
from planish.frontends.onnx.call import Call
from planish.frontends.onnx.tensors import TYPE_CODES
from planish.ir.tensor import Value


def standard_body(node: Call) -> FunctionProto:
    schema: Any = node.schema  # The onnx package's stubs lack these members.
    if schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
        types = [_type(value).SerializeToString() for value in node.arguments]
        body = schema.get_context_dependent_function_with_opset_version(
            version, _proto(node).SerializeToString(), types
        )
    elif schema.has_function:
        body = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, node.opset))
    else:
        body = b""
    if not body:
        raise PlanishError(f"opset {node.opset} does not define it for these inputs and attributes")
    function = FunctionProto()
    function.ParseFromString(body)
    return function


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [extent if isinstance(extent, int) else str(extent) for extent in value.shape]
    return helper.make_tensor_type_proto(TYPE_CODES[value.dtype], shape)


def _proto(node: Call) -> NodeProto:
    inputs = ["" if value is None else f"input{number}" for number, value in enumerate(node.arguments)]
    proto = helper.make_node(node.schema.name, inputs, node.results)
    for name, attribute in node.attributes.items():
        proto.attribute.append(attribute)
        proto.attribute[-1].name = name
    return proto
