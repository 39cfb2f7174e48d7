"""Attention and position embeddings."""

from __future__ import annotations

import math

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.frontends.onnx.operators.sources import diagonal_offsets
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Shape, Size
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Attention")
family.expands("RotaryEmbedding")


def _by_head(g: ModelBuilder, node: Call, number: int, attribute: str) -> Value:
    """An input as (batch, head, position, channel)."""
    x = node.input(number, 3 if node.input(0).rank == 3 else 4)
    if x.rank == 4:
        return x
    heads = node.integer(attribute)
    require(heads >= 1, f"{attribute} is {heads}")
    g.assume_equal(x.shape[2] % heads, 0, f"splits {x.shape[2]} channels among {heads} heads")
    return g.transpose(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _is_plain(node: Call) -> bool:
    """Whether the core op covers the node."""
    windowed = any(node.integer(f"{side}_window_size", -1) != -1 for side in ("left", "right"))
    scaled = "scale" in node.attributes or isinstance(node.input(0, least_rank=3).shape[-1], int)
    return scaled and not (windowed or node.number("softcap") or node.wants(3) or node.optional(6))


def _mask(g: ModelBuilder, mask: Value, scores: Shape, dtype: DType) -> Value:
    """A mask with four axes. Keys past its end are masked out."""
    require(1 <= mask.rank <= 4, f"a mask of shape {mask.shape} does not fit scores of shape {scores}")
    mask = g.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
    mask = mask if mask.dtype is DType.BOOL else g.cast(mask, dtype)
    g.assume_at_most(mask.shape[3], scores[3], "needs a mask that is no longer than its keys")
    filling = False if mask.dtype is DType.BOOL else -math.inf
    return g.aligned(g.pad(mask, (0, 0, 0, 0), (0, 0, 0, scores[3] - mask.shape[3]), filling), scores)


@family.converts("Attention")
def _attention(g: ModelBuilder, node: Call) -> list[Value]:
    if not _is_plain(node):
        return node.context.expand(node)
    queries = _by_head(g, node, 0, "q_num_heads")
    keys, values = (_by_head(g, node, number, "kv_num_heads") for number in (1, 2))
    past: Size = 0
    if node.optional(4) is not None or node.optional(5) is not None:
        past = node.input(4, 4).shape[2]
        keys, values = g.concat([node.input(4), keys], 2), g.concat([node.input(5, 4), values], 2)
    present = [keys, values]

    (batch, heads, m, depth), (_, groups, n, _) = queries.shape, keys.shape
    need = f"needs queries {queries.shape}, keys {keys.shape} and values {values.shape} to fit"
    queries = g.widen(queries)
    keys = g.conform(g.cast(keys, queries.dtype), (batch, groups, n, depth), need)
    values = g.conform(g.cast(values, queries.dtype), (batch, groups, n, values.shape[3]), need)
    g.assume_equal(heads // groups * groups if groups != 0 else 0, heads, need)
    masks = [] if node.optional(3) is None else [_mask(g, node.input(3), (batch, heads, m, n), queries.dtype)]
    if node.flag("is_causal"):
        visible = g.apply(Fn.LESS_EQUAL, diagonal_offsets(g, m, n), g.scalar(past))
        masks.append(g.reshape(visible, (1, 1, m, n)))

    def grouped(x: Value) -> Value:
        """Heads that share keys get an axis of their own, along which the keys broadcast."""
        if groups in (1, heads):
            return x
        split = (groups, heads // groups) if x.shape[1] == heads else (x.shape[1], 1)
        return g.reshape(x, (x.shape[0], *split, *x.shape[2:]))

    scale = node.number("scale") if "scale" in node.attributes else max(sizes.evaluate(depth, {}), 1) ** -0.5
    fillings = tuple(-math.inf if mask.dtype is DType.BOOL else None for mask in masks)
    op = ops.Attention(scale, fillings, zero_undefined=node.optional(3) is not None)
    y = g.reshape(
        g.add(op, *map(grouped, (queries, keys, values, *masks))), (batch, heads, m, values.shape[3])
    )
    if node.input(0).rank == 3:
        y = g.reshape(g.transpose(y, (0, 2, 1, 3)), (batch, m, heads * values.shape[3]))
    return [g.cast(y, node.input(0).dtype), *present]
