"""Operators that prepare features for classical models."""

from __future__ import annotations

import itertools

import numpy as np
from onnx import defs

from planish import ops
from planish.frontends.builder import ModelBuilder
from planish.frontends.onnx.call import Call, Family
from planish.ir import size as sizes
from planish.ir.dtype import Array, DType
from planish.ir.expression import Fn
from planish.ir.tensor import Value
from planish.ops.base import require

family = Family("Features")

_MOST_SKIPS = 256
_MOST_FEATURES = 1 << 28


def looked_up(g: ModelBuilder, table: Array, positions: Value) -> Value:
    return g.add(ops.Gather(0), g.constant(table), positions)


def find(g: ModelBuilder, keys: Array, x: Value) -> Value:
    """Each element's place among the sorted keys, by bisection, or their number if it is not one of them."""
    if not keys.size:
        return g.full(x.shape, 0, DType.I64)
    steps = (len(keys) - 1).bit_length()
    table, at = g.constant(np.pad(keys, (0, (1 << steps) - len(keys)), "edge"), x.dtype), g.scalar(0)
    for step in reversed(range(steps)):
        below = g.apply(Fn.LESS, g.add(ops.Gather(0), table, g.apply(Fn.ADD, at, (1 << step) - 1)), x)
        at = g.apply(Fn.SELECT, below, g.apply(Fn.ADD, at, 1 << step), at)
    return g.apply(Fn.SELECT, g.apply(Fn.EQUAL, g.add(ops.Gather(0), table, at), x), at, len(keys))


@family.converts("ai.onnx.ml.Binarizer", schema=defs.get_schema("Binarizer", 1, "ai.onnx.ml"))
def _binarizer(g: ModelBuilder, node: Call) -> Value:
    x = node.input(0)
    above = g.apply(Fn.LESS, node.number("threshold"), x if x.dtype.is_float else g.cast(x, DType.F64))
    return g.cast(above, x.dtype)


@family.converts(
    "ai.onnx.ml.ArrayFeatureExtractor", schema=defs.get_schema("ArrayFeatureExtractor", 1, "ai.onnx.ml")
)
def _extractor(g: ModelBuilder, node: Call) -> Value:
    x, positions = node.input(0, least_rank=1), node.input(1)
    x = g.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return g.add(ops.Gather(x.rank - 1), x, g.reshape(positions, [positions.count]))


def _gram_numbers(g: ModelBuilder, tokens: Value, words: int, grams: Array, gap: int) -> tuple[Value, Array]:
    """Numbers for the n-grams at each start, and for those of the pool. Each token extends a known prefix."""
    starts = sizes.maximum(tokens.shape[1] - (grams.shape[1] - 1) * gap, 0)
    found, known = g.take(tokens, 1, 0, starts), grams[:, 0]
    for place in range(1, grams.shape[1]):
        keys, known = np.unique(known * (words + 1) + grams[:, place], return_inverse=True)
        following = g.take(tokens, 1, sizes.minimum(place * gap, tokens.shape[1]), starts)
        found = find(g, keys, g.apply(Fn.ADD, g.apply(Fn.MUL, found, words + 1), following))
    return found, known


@family.converts("TfIdfVectorizer", note="Integers only.")
def _tf_idf(g: ModelBuilder, node: Call) -> Value:
    source = node.input(0, 1 if node.input(0).rank == 1 else 2)
    require("pool_int64s" in node.attributes and source.dtype.is_integer, "only integers are supported")
    pool, targets = (np.array(node.integers(name), np.int64) for name in ("pool_int64s", "ngram_indexes"))
    bounds, skips = [*node.integers("ngram_counts"), len(pool)], node.integer("max_skip_count")
    require(bounds[0] == 0 and bounds == sorted(bounds), "its ngram_counts do not fit its pool")
    require(0 <= skips <= _MOST_SKIPS, f"its max_skip_count is {skips}")
    require(
        targets.size > 0 and 0 <= targets.min() <= targets.max() < _MOST_FEATURES,
        "its ngram_indexes are out of range",
    )
    (words, pool), width = np.unique(pool, return_inverse=True), int(targets.max()) + 1
    rows = sizes.product(source.shape[:-1])
    tokens = find(g, words, g.reshape(g.cast(source, DType.I64), (rows, source.shape[-1])))
    hits, first = [], 0
    for n, (start, stop) in enumerate(itertools.pairwise(bounds), 1):
        grams = pool[start:stop].reshape(-1, n)
        if grams.size and node.integer("min_gram_length") <= n <= node.integer("max_gram_length"):
            for gap in range(1, skips + 2 if n > 1 else 2):
                found, known = _gram_numbers(g, tokens, len(words), grams, gap)
                columns = np.full(max(len(words), len(grams)) + 1, width)  # A spare column takes the misses.
                columns[known] = targets[first : first + len(grams)]
                hits.append(looked_up(g, columns, found))
        first += len(grams)
    require(first == len(targets), f"it has {len(targets)} ngram_indexes for {first} n-grams")
    y = g.full([rows * (width + 1)], 0, DType.F32)
    if hits:
        at = g.apply(Fn.ADD, g.concat(hits, 1), g.apply(Fn.MUL, g.positions(rows, 0, 2), width + 1))
        y = g.add(ops.Scatter(Fn.ADD), y, g.reshape(at, (at.count, 1)), g.full([at.count], 1, DType.F32))
    y, mode = g.take(g.reshape(y, (rows, width + 1)), 1, 0, width), node.choice("mode", "TF", "IDF", "TFIDF")
    y = g.apply(Fn.MIN, y, 1) if mode == "IDF" else y
    if mode != "TF" and "weights" in node.attributes:
        weights = np.ones(width, np.float32)
        weights[targets] = node.attribute("weights")
        y = g.apply(Fn.MUL, y, g.constant(weights))
    return g.reshape(y, (*source.shape[:-1], width))
