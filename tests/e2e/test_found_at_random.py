"""The smallest models that show each kind of fault that the random models have found."""

import numpy as np
from support.onnx_models import assert_close, floats, make_model, node, onnxruntime_outputs

import planish


def check(model, *feeds, **options):
    with planish.compile(model, **options) as module:
        for feed in feeds:
            got = module.run(feed)
            for name, want in onnxruntime_outputs(model, feed).items():
                assert_close(got[name], want, 1e-5)


def test_a_mean_over_an_upsampled_image_reads_each_pixel_equally_often():
    nodes = [node("Resize", "x _ scales", "large"), node("GlobalAveragePool", "large")]
    x = floats(1, 3, 2, 4)
    check(make_model(nodes, {"x": x}, constants={"scales": [1.0, 1.0, 3.0, 2.0]}), {"x": x})


def test_a_running_sum_that_reads_a_scalar_may_be_reshaped():
    nodes = [
        node("Expand", "x shape", "wide"),
        node("CumSum", "wide axis", "sums"),
        node("Reshape", "sums other", "turned"),
        node("Neg", "turned"),
    ]
    model = make_model(nodes, {"x": ()}, constants={"shape": [4, 2], "axis": 0, "other": [2, 4]})
    check(model, {"x": floats()})


def test_a_slice_of_at_most_one_row_stretches_to_a_symbolic_size():
    nodes = [node("Slice", "x start end", "last"), node("Sub", "last x")]
    model = make_model(nodes, {"x": ("n", 3)}, constants={"start": [-1], "end": [np.iinfo(np.int64).max]})
    check(model, *({"x": floats(n, 3)} for n in (0, 1, 5)), dims={"n": (0, None)})
