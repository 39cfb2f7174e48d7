"""Attention and position embeddings. Tensors with heads are (batch, head, position, channel)."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from onnx import defs

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.control import choose
from planish.frontends.onnx.call import Call, Family
from planish.ir import size as sizes
from planish.ir.dtype import DType
from planish.ir.expression import Fn
from planish.ir.size import Size
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Attention and other transformer layers")
family.expands("GroupedMatMul", note="One product for each token and selection.")
family.expands("RotaryEmbedding", "LinearAttention", "CausalConvWithState")

_FEW = 8  # Queries. With more, repeating the masks for each head costs more than it saves.


def split_heads(g: ModelBuilder, x: Value, heads: Size) -> Value:
    """From (batch, position, heads * channels)."""
    g.assume_at_most(1, heads, "needs a head")
    g.assume_equal(x.shape[2] % heads, 0, f"splits {x.shape[2]} channels among {heads} heads")
    return g.transpose(g.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(g: ModelBuilder, x: Value) -> Value:
    batch, heads, length, depth = x.shape
    return g.reshape(g.transpose(x, (0, 2, 1, 3)), (batch, length, heads * depth))


def visible_keys(g: ModelBuilder, m: Size, n: Size, offset: Value, left: int, right: int) -> Value:
    """Whether key `j` is within reach of position `i + offset`. A reach of -1, on one side, has no limit."""
    ahead = g.apply(Fn.SUB, g.apply(Fn.SUB, g.positions(n, 3, 4), g.positions(m, 2, 4)), offset)
    tests = [g.apply(Fn.LESS_EQUAL, -left, ahead)] if left >= 0 else []
    tests += [g.apply(Fn.LESS_EQUAL, ahead, right)] if right >= 0 else []
    return functools.reduce(functools.partial(g.apply, Fn.AND), tests)


def _capped(
    g: ModelBuilder, operands: Sequence[Value], scale: float, cap: float, *, zero_undefined: bool
) -> Value:
    """The core op has no cap, so these scores are written out."""
    queries, keys, values, *masks = operands
    scores = g.matmul(queries, g.transpose(keys, (*range(keys.rank - 2), keys.rank - 1, keys.rank - 2)))
    scores = g.apply(Fn.MUL, g.apply(Fn.TANH, g.apply(Fn.MUL, scores, scale / cap)), cap)
    for mask in masks:
        hides = mask.dtype is DType.BOOL
        scores = g.apply(Fn.SELECT, mask, scores, -math.inf) if hides else g.apply(Fn.ADD, scores, mask)
    weights = g.add(ops.Softmax(scores.rank - 1), scores)
    if zero_undefined:
        weights = g.apply(Fn.SELECT, g.apply(Fn.EQUAL, weights, weights), weights, 0)
    return g.matmul(weights, values)


def _grouped(g: ModelBuilder, x: Value, heads: Size, groups: Size) -> Value:
    """Heads that share keys get an axis of their own, along which the keys broadcast."""
    if groups == heads:
        return x
    split = (groups, heads // groups) if x.shape[1] == heads else (x.shape[1], 1)
    return g.reshape(x, (x.shape[0], *split, *x.shape[2:]))


def _as_queries(g: ModelBuilder, x: Value, sharing: Size, m: Size) -> Value:
    """Heads that share keys become further queries, which fills vectors and reads the keys once."""
    if x.shape[2:4] == (1, 1):
        return x
    x = g.broadcast(x, (*x.shape[:2], sharing, m, x.shape[4]))
    return g.reshape(x, (*x.shape[:2], 1, sharing * m, x.shape[4]))


def attend(
    g: ModelBuilder,
    queries: Value,
    keys: Value,
    values: Value,
    masks: Sequence[Value],
    scale: float | None,
    *,
    cap: float = 0,
    zero_undefined: bool = False,
) -> Value:
    """A boolean mask keeps keys and any other is added. Without a scale, it is `1 / sqrt(channels)`."""
    (batch, heads, m, depth), (_, groups, n, _) = queries.shape, keys.shape
    need = f"needs queries {queries.shape}, keys {keys.shape} and values {values.shape} to fit"
    queries = g.widen(queries)
    keys = g.conform(g.cast(keys, queries.dtype), (batch, groups, n, depth), need)
    values = g.conform(g.cast(values, queries.dtype), (batch, groups, n, values.shape[3]), need)
    g.assume_equal(heads // groups * groups if groups != 0 else 0, heads, need)
    if scale is None and isinstance(depth, int):
        scale = max(depth, 1) ** -0.5
    elif scale is None:
        queries, scale = g.apply(Fn.DIV, queries, g.apply(Fn.SQRT, g.scalar(depth, queries.dtype))), 1

    def fitted(mask: Value) -> Value:
        mask = g.aligned(mask, (batch, heads, m, n))
        return g.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)

    operands, factor = [queries, keys, values, *map(fitted, masks)], scale

    def arranged(*, few: bool) -> Value:
        given = [_grouped(g, x, heads, groups) for x in operands]
        if few:
            given = [
                x if at in (1, 2) else _as_queries(g, x, heads // groups, m) for at, x in enumerate(given)
            ]
        if cap:
            y = _capped(g, given, factor, cap, zero_undefined=zero_undefined)
        else:
            fillings = tuple(-math.inf if mask.dtype is DType.BOOL else None for mask in masks)
            y = g.add(ops.Attention(factor, fillings, zero_undefined), *given)
        return g.reshape(y, (batch, heads, m, values.shape[3]))

    if groups == heads or sizes.at_most(_FEW + 1, m) or sizes.at_most(m, _FEW):
        return arranged(few=groups != heads and sizes.at_most(m, _FEW))
    drafts = []
    for few in (True, False):
        with g.nested() as draft:
            draft.outputs.append(arranged(few=few))
        drafts.append(draft)
    return choose(g, g.apply(Fn.LESS_EQUAL, g.scalar(m), _FEW), *drafts)[0]


def _by_head(g: ModelBuilder, node: Call, number: int, attribute: str) -> Value:
    x = node.input(number, 3 if node.input(0).rank == 3 else 4)
    return x if x.rank == 4 else split_heads(g, x, node.integer(attribute))


def _mask(g: ModelBuilder, mask: Value, n: Size, dtype: DType) -> Value:
    """Keys past the mask's end are masked out."""
    require(1 <= mask.rank <= 4, f"its mask has {mask.rank} axes")
    mask = g.reshape(mask, (1,) * (4 - mask.rank) + mask.shape)
    mask = mask if mask.dtype is DType.BOOL else g.cast(mask, dtype)
    g.assume_at_most(mask.shape[3], n, "needs a mask that is no longer than its keys")
    filling = False if mask.dtype is DType.BOOL else -math.inf
    return g.pad(mask, (0, 0, 0, 0), (0, 0, 0, n - mask.shape[3]), filling)


@family.converts("Attention")
def _attention(g: ModelBuilder, node: Call) -> list[Value]:
    if node.wants(3):
        return node.context.expand(node)
    queries = g.widen(_by_head(g, node, 0, "q_num_heads"))
    keys, values = (_by_head(g, node, number, "kv_num_heads") for number in (1, 2))
    offset, lengths = g.scalar(0), node.optional(6)
    if node.optional(4) is not None or node.optional(5) is not None:
        require(lengths is None, "it takes a past or nonpad_kv_seqlen, but not both")
        offset = g.scalar(node.input(4, 4).shape[2])
        keys, values = g.concat([node.input(4), keys], 2), g.concat([node.input(5, 4), values], 2)
    m, n = queries.shape[2], keys.shape[2]
    masks = [] if node.optional(3) is None else [_mask(g, node.input(3), n, queries.dtype)]
    if lengths is not None:
        lengths = g.along(g.conform(lengths, queries.shape[:1], "needs one length for each sequence"), 0, 4)
        offset = g.apply(Fn.SUB, lengths, g.scalar(m))
        masks.append(g.apply(Fn.LESS, g.positions(n), lengths))
    left, right = (node.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    require(min(left, right) >= -1, f"its window sizes are {left} and {right}")
    may_hide_all = bool(masks) or left >= 0
    if node.flag("is_causal") or max(left, right) >= 0:
        masks.append(visible_keys(g, m, n, offset, left, 0 if node.flag("is_causal") else right))
    scale = node.number("scale") if "scale" in node.attributes else None
    y = attend(
        g, queries, keys, values, masks, scale, cap=node.number("softcap"), zero_undefined=may_hide_all
    )
    return [g.cast(join_heads(g, y) if node.input(0).rank == 3 else y, node.input(0).dtype), keys, values]


@family.converts(
    "ai.onnx.preview.FlexAttention", schema=defs.get_schema("FlexAttention", 1, "ai.onnx.preview")
)
def _flex_attention(g: ModelBuilder, node: Call) -> list[Value]:
    return node.context.expand(node)
