"""The vectors of generated kernels, at every width and for every number of lanes in use."""

import functools
import itertools
import shutil

import pytest
import torch
from runtime.c_kernels import arguments
from runtime.test_vector import TARGETS

from anabranch.backends.native.build import link

NUMBERS = {"f32": torch.float32, "f64": torch.float64, "i32": torch.int32, "i64": torch.int64}
DTYPES = {**NUMBERS, "b8": torch.bool}
TEMPLATE = """
void {name}({to} *y, const {source} *x, const i64 *at, i64 size) {{
    for (i64 i = 0; i < size; i += V_LANES) {{
        int n = v_count(size - i);
        v_store_{to}(y + i, {result}, n);
    }}
}}
"""
# Each function's source and result types, its C, and the same in PyTorch.
CASES = {
    **{f"copy_{t}": (t, t, f"v_load_{t}(x + i, n)", lambda x, at: x) for t in DTYPES},
    **{f"gather_{t}": (t, t, f"v_gather_{t}(x, v_load_i64(at + i, n), n)", lambda x, at: x[at]) for t in DTYPES},
    **{
        f"{b}_from_{a}": (a, b, f"v_{b}_{a}(v_load_{a}(x + i, n))", lambda x, at, b=b: x.to(DTYPES[b]))
        for a, b in itertools.permutations(NUMBERS, 2)
    },
    "less": ("i64", "b8", "v_lt_i64(v_load_i64(x + i, n), v_load_i64(at + i, n))", torch.lt),
}


@functools.cache
def library(target):
    functions = [TEMPLATE.format(name=name, source=a, to=b, result=c) for name, (a, b, c, _) in CASES.items()]
    return link.load([link.Unit("".join(['#include "wide.h"', *functions]), ("-O2", *target))])


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_lanes_keep_their_order_and_nothing_past_them_is_written(name, target):
    source, to, _, eager = CASES[name]
    generator = torch.Generator().manual_seed(0)
    for size in range(1, 34):
        x = torch.randn(size + 1, generator=generator, dtype=torch.float64) * 99
        x = (x > 0 if source == "b8" else x.to(DTYPES[source]))[1:]
        at, y = torch.randperm(size, generator=generator), torch.ones(size + 2, dtype=DTYPES[to])
        library(target)[name](*arguments(y[1:], x, at, size))
        assert torch.equal(y[1:-1], eager(x, at))
        assert y[0] == y[-1] == 1


CROWDED = """
#include "search.h"
void search(f32 *bests, i32 *places, const f32 *x, i64 steps) {
    v_f32 best[14];
    v_i32 place[14];
    AB_UNROLL for (int j = 0; j < 14; j++) best[j] = v_splat_f32(-99), place[j] = v_splat_i32(0);
    for (i32 at = 0; at < steps; at++, x += 28)
        AB_UNROLL for (int j = 0; j < 14; j++) v_improve_half_max(best + j, place + j, v_load_f32(x + 2 * j, 2), at);
    AB_UNROLL for (int j = 0; j < 14; j++)
        v_store_f32(bests + 2 * j, best[j], 2), v_store_i32(places + 2 * j, place[j], 2);
}
"""


@pytest.mark.parametrize("other", [None, "clang"])
def test_searches_on_half_vectors_in_all_registers(other, monkeypatch):
    if other:
        monkeypatch.setenv("CC", shutil.which(other) or pytest.skip(f"{other} is not installed"))
    x = torch.randn(9, 28, generator=torch.Generator().manual_seed(0))
    bests, places = torch.empty(28), torch.empty(28, dtype=torch.int32)
    link.load([link.Unit(CROWDED)]).search(*arguments(bests, places, x, len(x)))
    assert torch.equal(bests, x.amax(0))
    assert places.tolist() == x.argmax(0).tolist()
