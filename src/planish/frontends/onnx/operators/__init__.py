"""Converters from ONNX operators to core ops, one module for each family."""

from planish.frontends.onnx.operators import (
    activations,
    attention,
    control,
    indexing,
    linear,
    maths,
    movement,
    normalization,
    recurrent,
    reductions,
    resize,
    shapes,
    sources,
    transposed,
    windows,
)

OLDEST_OPSET = 7

FAMILIES = (
    maths.family,
    activations.family,
    linear.family,
    windows.family,
    transposed.family,
    normalization.family,
    reductions.family,
    sources.family,
    shapes.family,
    movement.family,
    indexing.family,
    resize.family,
    recurrent.family,
    attention.family,
    control.family,
)

OPERATORS = {name: operator for family in FAMILIES for name, operator in family.operators.items()}
