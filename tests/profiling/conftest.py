import pytest
from support.onnx_models import floats, make_model, node

import planish


@pytest.fixture(scope="package")
def hostile_names():
    return "</script><b>", "*/", '"><img src=x onerror="document.title=1">', "$style &amp; \\"


@pytest.fixture(scope="package")
def hostile_profile(hostile_names):
    """Three kernels, whose nodes and tensors have names that mean something in HTML or C."""
    first, second, third, fourth = hostile_names
    nodes = [
        node("MatMul", [third, "w"], [first], name=first),
        node("ReduceMax", [first, "axes"], [second], name=second),
    ]
    nodes += [node("MatMul", [second, "v"], "h", name=third), node("Relu", "h", name=fourth)]
    module = planish.compile(
        make_model(
            nodes, {third: (256, 128)}, constants={"w": floats(128, 128), "v": floats(1, 8), "axes": [1]}
        ),
        threads=2,
    )
    return module.profile({third: floats(256, 128)}, runs=2)
