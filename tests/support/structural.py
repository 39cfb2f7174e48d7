"""Which of a model's inputs may be read when compiling. Written from the operators' specifications."""

from onnx import defs

_AXES = [
    f"Reduce{name}"
    for name in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
] + [
    "Squeeze",
    "Unsqueeze",
]

# The operands that decide a rank, an axis or a geometry. One that decides only a size is not here.
STRUCTURAL = {
    **{name: {"axes"} for name in _AXES},
    "AffineGrid": {"size"},
    "CenterCropPad": {"shape"},
    "Col2Im": {"image_shape", "block_shape"},
    "CumProd": {"axis"},
    "CumSum": {"axis"},
    "DFT": {"axis", "dft_length"},
    "MaxUnpool": {"output_shape"},
    "Pad": {"pads", "axes"},
    "Resize": {"roi", "scales", "sizes"},
    "STFT": {"frame_step", "frame_length"},
    "Slice": {"axes", "steps"},
    "SplitToSequence": {"split"},
    "Upsample": {"scales"},
    # A sequence's length, and the places in it, are known when compiling.
    "SequenceAt": {"position"},
    "SequenceErase": {"position"},
    "SequenceInsert": {"position"},
}
_SHAPE_ONLY = ("Shape", "Size")


def structural_inputs(model):
    """The inputs whose values reach such an operand."""
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    return _reaching(model.graph, opsets, set()) & {info.name for info in model.graph.input}


def _reaching(graph, opsets, found):
    for node in reversed(graph.node):
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for body in bodies:
            _reaching(body, opsets, found)
        if node.op_type == "Loop" and any(_is_container(info) for info in bodies[0].input):
            found.update(node.input[:2])  # They decide how long a sequence becomes.
        if node.op_type == "If" and any(_is_container(info) for info in bodies[0].output):
            found.add(node.input[0])
        if node.op_type in STRUCTURAL:
            operands = defs.get_schema(node.op_type, opsets[node.domain], node.domain).inputs
            pairs = zip(operands, node.input, strict=False)
            found.update(name for operand, name in pairs if operand.name in STRUCTURAL[node.op_type])
        if node.op_type not in _SHAPE_ONLY and not found.isdisjoint(filter(None, node.output)):
            found.update(node.input)
    return found


def _is_container(info):
    return info.type.WhichOneof("value") in ("sequence_type", "optional_type")
