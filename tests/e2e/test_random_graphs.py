"""Compiled random graphs agree with their NumPy meaning.

For a longer run, give a range of seeds; PLANISH_FUZZ_SANITIZE=1 also builds with the sanitizers:

    PLANISH_FUZZ_SEEDS=1000:3000 pytest tests/e2e/test_random_graphs.py
"""

import dataclasses
import os

import pytest
from support.native import SANITIZERS, Binary, Platform, with_sixteen_lanes
from support.random_graphs import RandomConvolutions, RandomGraph

from planish.ir.graph import format_graph
from planish.ops import evaluate_graph
from planish.pipeline import Options, compile_graph
from planish.targets import target

SEEDS = range(*map(int, os.environ.get("PLANISH_FUZZ_SEEDS", "0:30").split(":")))
FLAGS = ("-O0", "-Wno-psabi", *(SANITIZERS if os.environ.get("PLANISH_FUZZ_SANITIZE") else ()))


def random_options(pick):
    host = target("cpu")
    tiny_caches = dataclasses.replace(host, l1_bytes=1024, l2_bytes=4096)
    four_lanes = dataclasses.replace(host, lanes=4, registers=32)
    machine = pick.choice([host, host, tiny_caches, four_lanes, with_sixteen_lanes(), target("generic")])
    return Options(machine, max_fused_ops=pick.choice([None, None, None, None, 1, 3]))


def check(sketch, folder):
    graph, options = sketch.graph(), random_options(sketch.random)
    print(options, format_graph(graph), sep="\n")
    examples = [sketch.feeds(**symbols) for symbols in sketch.symbol_values()]
    binary = Binary(compile_graph(graph, options), Platform(options.target, flags=FLAGS), folder)
    sketch.check(binary, [(feeds, evaluate_graph(graph, feeds)) for feeds in examples])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_computes_what_it_means(seed, tmp_path):
    check(RandomGraph(seed, steps=3 + seed % 8), tmp_path)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_convolutions_compute_what_they_mean(seed, tmp_path):
    check(RandomConvolutions(seed, steps=2 + seed % 3), tmp_path)
