import random

import pytest
import torch
from runtime import c_kernels
from runtime.c_kernels import ACTIVATIONS, matmul

from anabranch.backends.native.build import link

SIZES = [0, 1, 1, 1, 2, 3, 5, 6, 7, 8, 13, 16, 17, 31, 32, 33, 48, 64, 65, 100, 130]
# One or more for each path and each of its splits.
LARGE = [(1, 700, 300), (5, 4200, 70), (25, 384, 400), (1, 1, 5000), (300, 1, 900), (70, 130, 1700), (1600, 20, 9)]
LARGE += [(330, 140, 750)]


def strided(rng, dtype, *shape):
    """Dense by rows or by columns, with gaps, or broadcast; at any alignment; and with NaN all around it."""
    *batch, rows, columns = shape
    layout = rng.choice(["rows", "rows", "columns", "columns", "gaps", "broadcast"])
    if layout == "columns":
        rows, columns = columns, rows
    step, margin = 2 if layout == "gaps" else 1, rng.choice([0, 0, 3])
    batch = [rng.choice([size, size, 1]) for size in batch]
    whole = torch.full((*batch, rows, columns * step + margin), torch.nan, dtype=dtype)
    x = whole[..., margin::step]
    x.copy_(torch.randn(x.shape))
    x = x.mT if layout == "columns" else x[..., :1, :] if layout == "broadcast" else x
    return x.expand(shape)


def cases(dtype, count):
    rng = random.Random(0)
    torch.manual_seed(0)
    for m, n, k in LARGE * 6 + [rng.choices(SIZES, k=3) for _ in range(count)]:
        batch = rng.choice([(), (), (), (3,), (2, 1, 2), (0,)]) if m * n * k < 100_000 else ()
        bias = torch.randn(n).to(dtype) if rng.random() < 0.5 else None
        addend = torch.randn(*batch, m, n).to(dtype) if rng.random() < 0.3 else None
        yield strided(rng, dtype, *batch, m, k), strided(rng, dtype, *batch, k, n), bias, addend, rng


def assert_product(found, a, b, bias, addend, activation):
    expected = ACTIVATIONS[activation](a.double() @ b.double() + sum(x for x in (bias, addend) if x is not None))
    unit = 2e-7 if a.dtype == torch.float32 else 1e-15
    torch.testing.assert_close(found.double(), expected, rtol=20 * unit, atol=unit * (8 + a.shape[-1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_floats_at_every_shape_and_stride_on_any_number_of_threads(dtype, threads):
    for a, b, bias, addend, rng in cases(dtype, 300):
        activation = rng.choice([0] * 6 + list(range(len(ACTIVATIONS))))
        packed = c_kernels.pack(b) if b.dim() == 2 and rng.random() < 0.25 else 0
        threads(1)
        alone = matmul(a, b, bias, addend, activation, packed)
        assert_product(alone, a, b, bias, addend, activation)
        threads(3)
        assert torch.equal(matmul(a, b, bias, addend, activation, packed), alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 263, 129), (1, 1001, 79), (2, 523, 288), (3, 131, 1051), (6, 4201, 21)])
def test_few_rows_times_a_large_weight(dtype, m, n, k, threads):
    torch.manual_seed(0)
    by_columns = torch.full((2, n, k + 3), torch.nan, dtype=dtype)[..., 3:].normal_().mT
    by_rows = torch.full((k, n + 3), torch.nan, dtype=dtype)[..., 3:].normal_()
    for b in (by_columns, by_rows):
        a, bias = torch.randn(*b.shape[:-2], m, k, dtype=dtype), torch.randn(n, dtype=dtype)
        threads(1)
        alone = matmul(a, b, bias, None, 1)
        assert_product(alone, a, b, bias, None, 1)
        threads(3)
        assert torch.equal(matmul(a, b, bias, None, 1), alone)


@pytest.mark.parametrize("m", [1, 4, 40])
@pytest.mark.parametrize("transposed", [False, True])
def test_nan_and_infinity_reach_only_their_own_results(m, transposed):
    a, b = torch.rand(m, 301) + 1, torch.rand(333, 301).T if transposed else torch.rand(301, 333)
    b[300, 332], b[0, 5], b[7, 70] = torch.inf, torch.nan, -torch.inf
    torch.testing.assert_close(matmul(a, b, activation=1), (a @ b).relu(), equal_nan=True, rtol=1e-5, atol=0)


def test_inline_products_of_constant_sizes():
    shapes = [(4, 64, 8), (1, 19, 96), (5, 70, 3), (2, 1, 33)]
    calls = {
        (
            m,
            n,
            k,
            transposed,
        ): f"ab_small_matmul_f32({m}, {n}, {k}, a, {k}, 1, b, {f'1, {k}' if transposed else f'{n}, 1'}"
        for m, n, k in shapes
        for transposed in (False, True)
    }
    functions = [
        f"void f{index}(float *a, float *b, float *c, float *bias) {{ {call}, c, {key[1]}, bias); }}"
        for index, (key, call) in enumerate(calls.items())
    ]
    library = link.load([link.Unit("\n".join(['#include "matmul.h"', *functions]))])
    for index, (m, n, k, transposed) in enumerate(calls):
        a, b, bias = torch.randn(m, k), torch.randn(n, k).T if transposed else torch.randn(k, n), torch.randn(n)
        c = torch.zeros(m + 1, n)
        library[f"f{index}"](*c_kernels.arguments(a, b, c, bias))
        assert_product(c[:m], a, b, bias, None, 0)
        assert not c[m].any()
