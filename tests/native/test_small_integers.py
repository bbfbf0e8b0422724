"""uint8, int8 and int16 on vectors, whose lanes are wider than they are."""

import pytest
import torch

import anabranch as ab

SMALL = [torch.uint8, torch.int8, torch.int16]


def operands(dtype):
    torch.manual_seed(0)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, (2, 37, 203)).to(dtype)


def arithmetic(x, y):
    odd = y | 1
    wrapped = (x + y) >> 1, (x * y).float(), (x - y).long(), -x < y, (~x).double(), x.abs() // 4, (x << 3) % 16
    return (
        *wrapped,
        x // odd,
        x % odd,
        x << (y & 15),
        torch.where(x > y, x, y * 3),
        x.clamp(3, 100),
        x.bool() & y.bool(),
    )


def conversions(x, y):
    small = x.float().abs() / 2 + 0.5
    casts = [
        z.to(x.dtype) for z in (small, small.double(), x.long() * 999, x.int() * 77, x > y, small.half().clamp(0, 99))
    ]
    return *(z + 100 for z in casts), *((x + y).to(dtype) for dtype in (*SMALL, torch.bfloat16))


def movement(x, y):
    places = (y[0].long() % 203).clone()
    folds = x.amax(1), x.amin(0), x.argmax(1), x.sum(1), x.sum(0, dtype=x.dtype), (x | 1).prod(1, dtype=x.dtype) > 5
    return *folds, x.t() + 1, x[:, ::3] * 2, x[:, places] + y, x.cumsum(0, dtype=x.dtype), x.flip(1) ^ y[:1]


@pytest.mark.parametrize("dtype", SMALL, ids=str)
def test_results_are_eagers(dtype):
    def everything(x, y):
        return arithmetic(x, y), conversions(x, y), movement(x, y)

    x, y = operands(dtype)
    torch.testing.assert_close(ab.jit(everything, backend="native")(x, y), everything(x, y), rtol=0, atol=0)
