"""What can be read off an ONNX graph before any node is converted: its inputs, and an order for its nodes."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto

from planish.errors import PlanishError
from planish.frontends.dimensions import DeclaredInput, axis_name
from planish.frontends.onnx.loading import subgraphs
from planish.frontends.onnx.tensors import element_type

_NAMELESS = ("", "?", "-1", "None")  # What exporters write for a size that has no name.


def initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    return {x.name: x for x in graph.initializer} | {x.values.name: x for x in graph.sparse_initializer}


def origin(node: NodeProto) -> str:
    """How errors and profiles name a node."""
    return str(node.name) or f"{node.op_type}:{next(filter(None, node.output), '')}"


def declared_inputs(graph: GraphProto) -> list[DeclaredInput]:
    """The inputs that have no initializer. A size without a name gets one from its input and its axis."""
    constants = initializers(graph)
    taken = {dim.dim_param for info in graph.input for dim in info.type.tensor_type.shape.dim}
    found: dict[str, DeclaredInput] = {}
    for info in graph.input:
        if info.name in constants:
            continue
        if info.name in found:
            raise PlanishError(f"two inputs are named {info.name!r}")
        if not info.type.HasField("tensor_type"):
            kind = (info.type.WhichOneof("value") or "unknown").removesuffix("_type")
            hint = "planish.onnx_backend takes these" if kind in ("sequence", "optional") else None
            raise PlanishError(f"input {info.name!r} is of {kind} type, but only tensors are supported", hint)
        tensor = info.type.tensor_type
        shape: list[int | str] = []
        for axis, dim in enumerate(tensor.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            elif dim.dim_param not in _NAMELESS:
                shape.append(str(dim.dim_param))
            else:
                shape.append(axis_name(info.name, axis, taken))
        dtype = element_type(tensor.elem_type, f"input {info.name!r}")
        found[info.name] = DeclaredInput(info.name, dtype, tuple(shape) if tensor.HasField("shape") else None)
    return list(found.values())


def _reads(node: NodeProto) -> set[str]:
    """The node's inputs, and what its subgraphs take from around them."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {
            *initializers(graph),
            *(x.name for x in graph.input),
            *(x for n in graph.node for x in n.output),
        }
        names |= {x.name for x in graph.output}.union(*map(_reads, graph.node)) - own
    return names


def sorted_nodes(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Each node after those whose results it reads, and otherwise in the order given."""
    writers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in writers:
                raise PlanishError(f"tensor {name!r} is computed twice, the second time by {origin(node)!r}")
            writers[name] = number
    waiting = [{writers[name] for name in _reads(node) if name in writers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for number, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(number)
    ready = [number for number, sources in enumerate(waiting) if not sources]
    order = []
    while ready:
        number = heapq.heappop(ready)
        order.append(nodes[number])
        for reader in readers[number]:
            waiting[reader].remove(number)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        stuck = next(node for node, sources in zip(nodes, waiting, strict=True) if sources)
        raise PlanishError(f"the graph has a cycle, which node {origin(stuck)!r} is in or depends on")
    return order
