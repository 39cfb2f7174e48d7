"""When an engine's outputs count as right."""

import math

from benchmarks.suite import Tensors
from planish.racing import relative_error

TOLERANCE = 1e-4


def output_error(actual: Tensors, expected: Tensors) -> float:
    """The worst difference in an expected output, as a fraction of that output's largest value."""
    if not expected.keys() <= actual.keys():
        return math.inf
    return relative_error({name: actual[name] for name in expected}, expected)
