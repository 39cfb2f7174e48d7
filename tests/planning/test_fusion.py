"""What shares a kernel, and what does not."""

import pytest
from support.kernel_cases import biased, relu
from support.sketches import N, Sketch

from planish import ops
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.pipeline import Compilation, Options
from planish.targets import target

TARGET = target("x86-64-v3")


def compiled(g, *outputs, machine=TARGET, **options):
    return Compilation(g.finish({f"y{n}": y for n, y in enumerate(outputs)}), Options(machine, **options))


def named(g, name, function, *arguments):
    g.origins = (name,)
    return g.apply(function, *arguments)


def chain(g, x, length):
    for number in range(length):
        x = named(g, f"step {number}", (Fn.SIN, Fn.TANH)[number % 2], x)
    return x


def maps_and_views(g):
    x = g.transpose(g.apply(Fn.EXP, g.given(N, 6)), (1, 0))
    return g.apply(Fn.ADD, g.reshape(x, (2, 3, N)), g.given(3, 1))


def product_with_bias_activation_and_residual(g):
    x = g.given(N, 24)
    return g.apply(Fn.ADD, g.apply(Fn.GELU, g.apply(Fn.ADD, g.dense(x, 24), g.weights(24))), x)


def product_split_into_heads(g):
    return g.transpose(g.reshape(g.dense(g.given(N, 16), 24), (N, 3, 8)), (1, 0, 2))


def padded_convolution(g):
    return relu(g, biased(g, g.conv(g.given(1, 3, 9, 9), 8, (5, 5), before=2)))


def norm_of_a_sum_with_scale(g):
    total = g.apply(Fn.ADD, g.given(N, 24), g.given(N, 24))
    return g.apply(Fn.MUL, g.add(ops.Normalize((1,), 1e-5), total), g.weights(24))


def widened_embedding(g):
    rows = g.add(ops.Gather(0), g.weights(9, 8, dtype=DType.F16), g.positions(9, N))
    return g.apply(Fn.ADD, g.cast(rows, DType.F32), g.given(N, 8))


def many_diamonds(g):
    """Written out as a tree, this would have a billion leaves."""
    x = g.given(N)
    for _ in range(30):
        x = g.apply(Fn.ADD, g.apply(Fn.TANH, x), x)
    return x


@pytest.mark.parametrize(
    "build",
    [
        maps_and_views,
        product_with_bias_activation_and_residual,
        product_split_into_heads,
        padded_convolution,
        norm_of_a_sum_with_scale,
        widened_embedding,
        many_diamonds,
    ],
)
def test_these_become_one_kernel(build):
    g = Sketch()
    forms = compiled(g, build(g))
    assert len(forms.fusion.kernels) == 1
    assert sum(len(text) for name, text in forms.program.sources if name.endswith(".c")) < 500_000


def test_a_costly_map_is_not_repeated_for_each_reader():
    g = Sketch()
    shared = named(g, "shared", Fn.EXP, g.given(N, 5))
    g.origins = ()
    forms = compiled(g, g.add(ops.Reduce(Fn.ADD, (0,)), shared), g.add(ops.Reduce(Fn.MAX, (1,)), shared))
    assert sum("shared" in kernel.origins for kernel in forms.fusion.kernels) == 1
    assert "computed again" in forms.fusion.declined[shared]


def test_a_costly_map_is_not_repeated_for_each_element_that_it_is_broadcast_to():
    g = Sketch()
    small = g.apply(Fn.EXP, g.given(7))
    forms = compiled(g, g.apply(Fn.MUL, g.given(100, 7), small))
    assert len(forms.fusion.kernels) == 2
    assert "broadcast" in forms.fusion.declined[small]


def test_a_view_is_never_stored_however_many_read_it():
    g = Sketch()
    view = g.transpose(g.given(N, 5), (1, 0))
    assert len(compiled(g, g.add(ops.CumSum(0), view), g.add(ops.Softmax(1), view)).fusion.kernels) == 2


def test_producers_store_straight_into_a_concat():
    g = Sketch()
    pieces = relu(g, g.dense(g.given(5, 7), 9)), g.add(ops.Softmax(1), g.given(5, 3))
    plan = compiled(g, g.add(ops.Concat(1), *pieces)).plan
    assert (len(plan.dispatches), plan.arena_bytes) == (2, 0)


def test_every_tensor_between_kernels_has_a_reason():
    g = Sketch()
    x = g.dense(g.given(N, 8), 8)
    normal = g.add(ops.Normalize((1,), 1e-5), x)
    joined = g.add(ops.Concat(1), g.apply(Fn.ADD, g.dense(normal, 8), x), normal)
    fusion = compiled(g, g.add(ops.Softmax(0), joined)).fusion
    assert all(fusion.declined[tensor] for kernel in fusion.kernels for tensor in kernel.stage.writes)


@pytest.mark.parametrize("most", [1, 2, 5])
def test_max_fused_ops_bounds_each_kernel(most):
    g = Sketch()
    x = g.given(5, 7)
    g.origins = ("product",)
    kernels = compiled(g, chain(g, g.dense(x, 3), 9), max_fused_ops=most).program.interface.kernels
    assert max(len(kernel.origins) for kernel in kernels) == most
    assert [name for kernel in kernels for name in kernel.origins] == [
        "product",
        *(f"step {number}" for number in range(9)),
    ]


@pytest.mark.parametrize("rows", [5, N])
def test_fusion_keeps_within_the_targets_buffers(rows):
    g = Sketch()
    total = g.dense(g.given(rows, 7), 3)
    for _ in range(20):
        total = g.apply(Fn.ADD, total, g.given(rows, 3))
    plan = compiled(g, total, machine=target("generic", max_buffers=6)).plan
    assert max(len(step.bindings) + bool(step.scalars) for step in plan.dispatches) == 6


def test_a_long_chain_is_cut_before_it_exhausts_the_stack():
    g = Sketch()
    assert 1 < len(compiled(g, chain(g, g.given(N), 1500)).program.interface.kernels) < 50


def test_a_long_list_of_sizes_does_not_exhaust_the_stack():
    g = Sketch()
    g.given(N)
    listed = g.add(ops.Sizes(tuple(N + number for number in range(400)), (400,)))
    assert len(compiled(g, listed).program.interface.kernels) == 1


def test_equal_layers_share_their_code():
    def functions(layers):
        g = Sketch()
        x = g.given(N, 16)
        for _ in range(layers):
            x = g.add(ops.Normalize((1,), 1e-5), relu(g, g.apply(Fn.ADD, g.dense(x, 16), g.weights(16))))
        return len(compiled(g, x).plan.functions)

    assert functions(12) == functions(3)


def test_compiling_twice_writes_the_same_code():
    first, second = (compiled(g, padded_convolution(g), widened_embedding(g)) for g in (Sketch(), Sketch()))
    assert first.program.sources == second.program.sources
