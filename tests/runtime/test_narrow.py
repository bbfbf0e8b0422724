"""Conversions of float16 and bfloat16, and products with a narrow matrix, called directly."""

import ctypes
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from runtime.c_kernels import ELEMENTS, arguments, words
from runtime.test_vector import TARGETS

from anabranch.backends.native.build import link

HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
CONVERSIONS = """
void widen_T(f32 *one, f32 *many, const T *x, i64 size) {
    for (i64 i = 0; i < size; i++) one[i] = s_f32_T(x[i]);
    for (i64 i = 0; i < size; i += V_LANES)
        v_store_f32(many + i, v_f32_T(v_load_T(x + i, v_count(size - i))), v_count(size - i));
}
void round_T(T *one, T *many, const f32 *x, i64 size) {
    for (i64 i = 0; i < size; i++) one[i] = s_T_f32(x[i]);
    for (i64 i = 0; i < size; i += V_LANES)
        v_store_T(many + i, v_T_f32(v_load_f32(x + i, v_count(size - i))), v_count(size - i));
}
"""


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.signbit() | found.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_every_number_and_every_tie_converts_as_in_pytorch(target):
    source = "".join(['#include "wide.h"', *(CONVERSIONS.replace("T", name) for name in HALVES)])
    library = link.load([link.Unit(source, ("-O2", *target))])
    for name, dtype in HALVES.items():
        narrow = torch.arange(-(2**15), 2**15 + 3).short().view(dtype)
        bits = narrow.float().view(torch.int32)
        ties = ((narrow.double() + narrow.double().roll(1)) / 2).float().view(torch.int32)
        edges = torch.tensor([65519.9, 65520, 7e4, 3.4e38, 1e-45]).view(torch.int32)
        wide = torch.cat([bits, bits - 1, ties - 1, ties, ties + 1, edges]).view(torch.float32)
        for verb, x, expected in (("widen", narrow, narrow.float()), ("round", wide, wide.to(dtype))):
            one, many = torch.ones(2, len(x) + 1, dtype=expected.dtype)
            getattr(library, f"{verb}_{name}")(*arguments(one, many, x, len(x)))
            assert_identical(one[:-1], expected)
            assert_identical(many[:-1], expected)
            assert many[-1] == 1


@functools.cache
def kernel():
    source = '#include "matmul.h"\nvoid *used = (void *)ab_narrow_matmul;'
    return link.load([link.Unit(source, calls=("matmul_narrow.c",))]).ab_narrow_matmul


def prepare(a, b, scale=None, rounding=torch.float32):
    (*batch, m, k), n = a.shape, b.shape[-1]
    c, element = torch.full((*batch, m, n), 77.0), [*ELEMENTS, *HALVES.values()].index
    axes = words(*(word for axis, size in enumerate(batch) for word in (size, a.stride(axis), b.stride(axis))))
    operands = (a, *a.stride()[-2:], b, *b.stride()[-2:], c, n)
    product = words(m, n, k, *operands, 0, 0, 0, 0, len(batch), ctypes.addressof(axes))
    wide = None if scale is None else scale.float()
    blocks = (0,) * 4 if scale is None else (*wide.shape, *wide.stride())
    types = (0 if scale is None else element(scale.dtype)) | element(rounding) << 32
    product.keep = axes, a, b, wide
    return functools.partial(kernel(), product, words(element(b.dtype), wide, *blocks, types)), c


def multiply(*operands):
    call, c = prepare(*operands)
    assert call() == 0
    return c


def decoded(b, scale, rounding):
    if scale is None or not b.numel():
        return b.to(rounding).double()
    for axis in (0, 1):
        scale = scale.repeat_interleave(b.shape[axis] // scale.shape[axis], axis)
    return (b.float() * scale.float()).to(rounding).double()


def laid_out(rng, x):
    return rng.choice([x, x, x.mT.contiguous().mT, x.mT.contiguous().mT, torch.stack([x, x], -1)[..., 0]])


def test_products_of_every_form_and_layout_on_any_number_of_threads(threads):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(700):
        m, n = rng.choice([0, 1, 1, 1, 2, 3, 5, 8, 13, 20, 50]), rng.choice([0, 1, 3, 16, 48, 70, 130, 300])
        k = rng.choice([0, 5, 16, 24, 37, 64, 96, 200, 1056])
        dtype = rng.choice([torch.int8] * 4 + [torch.uint8, *HALVES.values()])
        batch, scale, rounding = rng.choice([(), (), (), (2, 3)]), None, torch.float32
        a = laid_out(rng, torch.randn(*batch, m, k))
        b = laid_out(rng, torch.randint(-128, 128, (*batch, k, n)).to(dtype))
        if not batch and n and k and rng.random() < 0.8:
            parts = [size // rng.choice([g for g in (1, 8, 16, 32, size, size) if size % g == 0]) for size in (k, n)]
            scale = laid_out(rng, torch.randn(parts).to(rng.choice([torch.float32, torch.bfloat16])))
            rounding = rng.choice([torch.float32, torch.bfloat16] * 2 + [torch.float16])
        threads(1)
        alone, weight = multiply(a, b, scale, rounding), decoded(b, scale, rounding)
        assert ((alone - a.double() @ weight).abs() <= 2e-6 * (a.double().abs() @ weight.abs())).all()
        threads(3)
        assert torch.equal(multiply(a, b, scale, rounding), alone)


def test_products_of_two_bfloat16_operands(threads):
    """Some processors multiply these in pairs, so odd sizes, odd addresses and NaN beside a row all matter."""
    rng = random.Random(0)
    torch.manual_seed(0)

    def operand(batch, rows, columns):
        batch = [rng.choice([1, size]) for size in batch]
        turned, (left, right) = rng.random() < 0.5, rng.choice([(0, 0), (0, 0), (2, 2), (1, 2), (1, 1)])
        rows, columns = (columns, rows) if turned else (rows, columns)
        x = F.pad(torch.randn(*batch, rows, columns).bfloat16(), (left, right), value=torch.nan)
        return lambda dtype: (lambda y: y.mT if turned else y)(x.to(dtype)[..., left : left + columns])

    for _ in range(400):
        m, n, k = rng.choice([4, 7, 24, 33, 100]), rng.choice([1, 3, 16, 70, 300]), rng.choice([32, 37, 64, 201, 1600])
        batch = rng.choice([(), (), (2, 3)])
        a = operand(batch, m, k)(torch.float32).expand(*batch, m, k)
        b = operand(batch, k, n)(torch.bfloat16).expand(*batch, k, n)
        if rng.random() < 0.2:
            a = a * 1
            a[..., -1, -1] += 2**-10  # No longer bfloat16.
        threads(1)
        alone = multiply(a, b)
        assert ((alone - a.double() @ b.double()).abs() <= 2e-6 * (a.double().abs() @ b.double().abs())).all()
        threads(3)
        assert torch.equal(multiply(a, b), alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rounding", [torch.float32, torch.bfloat16])
def test_each_scaled_weight_is_exactly_eagers(dtype, rounding):
    """One row of the identity picks out a row of weights, so no sum hides a wrong last bit."""
    mantissas = torch.arange(256, 512) / 256 if dtype is torch.float32 else torch.arange(128, 256) / 128
    b = torch.arange(-128, 128).char().expand(len(mantissas), -1).contiguous().T
    for factor in (1, -(2.0**-110), 2.0**115, torch.inf):
        scale = (mantissas * factor).to(dtype)[None]
        for rows in torch.eye(256).split(8):
            assert_identical(multiply(rows, b, scale, rounding), (rows.double() @ decoded(b, scale, rounding)).float())
