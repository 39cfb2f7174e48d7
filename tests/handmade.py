"""Programs written by hand, so that the runtime is tested apart from the compiler."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import planish
from planish.ir.dtype import DType
from planish.ir.program import Interface, KernelInfo, Program, Weights
from planish.ir.size import Symbol, round_up
from planish.ir.tensor import Assumption, Value
from planish.module import Module
from planish.runtime.image import build_image

HEADER = (Path(planish.__file__).parent / "ir/planish_context.h").read_text()
TABLE = np.random.default_rng(0).standard_normal((4, 50)).astype(np.float32).T  # A strided view.


def program(body, inputs, outputs, *, helpers="", weights=None, **fields):
    text = f"""#include <string.h>
#include <time.h>
#include "planish_context.h"
{helpers}
__attribute__((visibility("default"))) int32_t planish_entry(planish_context *c) {{
    {body}
    return PLANISH_OK;
}}
"""
    symbols = tuple(dict.fromkeys(s for value in inputs for s in value.shape if isinstance(s, Symbol)))
    defaults = {"symbols": symbols, "assumptions": (), "arena_bytes": 0, "scratch_bytes": 0, "kernels": ()}
    interface = Interface(inputs=tuple(inputs), outputs=tuple(outputs), **defaults | fields)
    return Program(interface, (("planish_context.h", HEADER), ("model.c", text)), weights or Weights(0, ()))


def module(program, threads=2, target="cpu"):
    return Module(build_image(program, planish.target(target)), threads)


def copy(dtype=DType.F32, shape=(2, 3), names=("x", "y")):
    """y = x"""
    body = f"memcpy(c->outputs[0], c->inputs[0], {int(np.prod(shape)) * dtype.bytes});"
    return program(body, [Value(names[0], dtype, shape)], [Value(names[1], dtype, shape)])


def reverse_and_subtract(low=1, high=None):
    """reversed = a[::-1]; difference = a - b"""
    n = Symbol("n", low, high)
    body = """const float *a = c->inputs[0], *b = c->inputs[1];
    float *reversed = c->outputs[0], *difference = c->outputs[1];
    int64_t n = c->sizes[0];
    for (int64_t i = 0; i < n; i++) reversed[i] = a[n - 1 - i], difference[i] = a[i] - b[i];"""
    inputs, outputs = ([Value(x, DType.F32, (n,)) for x in xs] for xs in ("ab", ("reversed", "difference")))
    return program(body, inputs, outputs, arena_bytes=round_up(4 * n, 64), scratch_bytes=128)


def lookup():
    """rows = 2 * TABLE[ids], in parallel and by way of the workspace."""
    batch, seq = Symbol("batch", 1, None), Symbol("seq", 1, None)
    helpers = """static void gather(void *closure, int64_t task, int32_t worker) {
        planish_context *c = closure;
        const float *row = (const float *)c->weights + 16 + 4 * ((const int64_t *)c->inputs[0])[task];
        memcpy((float *)c->workspace + 4 * task, row, 16);
    }
    static void twice(void *closure, int64_t task, int32_t worker) {
        planish_context *c = closure;
        for (int i = 0; i < 4; i++)
            ((float *)c->outputs[0])[4 * task + i] = 2 * ((float *)c->workspace)[4 * task + i];
    }"""
    body = """const int64_t *ids = c->inputs[0], count = c->sizes[0] * c->sizes[1];
    if (((uintptr_t)c->weights | (uintptr_t)c->workspace) % 64) return PLANISH_BAD_CONTEXT;
    if (c->workspace_bytes < 16 * count) return PLANISH_SMALL_WORKSPACE;
    for (int64_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= 50) {
            c->error = (planish_error){PLANISH_BAD_INDEX, 0, ids[i], 50};
            return PLANISH_BAD_INDEX;
        }
    c->parallel_for(c->pool, gather, c, count, c->workers);
    c->parallel_for(c->pool, twice, c, count, c->workers);"""
    return program(
        body,
        [Value("ids", DType.I64, (batch, seq))],
        [Value("rows", DType.F32, (batch, seq, 4))],
        helpers=helpers,
        weights=Weights(64 + TABLE.nbytes, ((64, TABLE),)),
        assumptions=(Assumption(seq, 512, False, "node 'positions' adds a table of 512 positions"),),
        arena_bytes=round_up(16 * batch * seq, 64),
        kernels=(KernelInfo("gather_0", 3, ("embed",)), KernelInfo("map_1", 2, ("double", "[bold]\x1b[2J"))),
        index_limits=(("ids", 50),),
        constant_inputs=("table",),
    )


def ids(batch, seq, seed=0):
    return np.random.default_rng(seed).integers(0, 50, (batch, seq))


def python(code, *arguments, **environment):
    """What a new interpreter prints; it can import this module."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **environment}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
