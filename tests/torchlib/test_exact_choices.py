"""Where PyTorch leaves an order or a last bit open, but programs make indices of it, results are eager's."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import anabranch as ab

pytestmark = pytest.mark.parametrize("backend", ["torch", "native"])


def tied(length, values, seed):
    x = torch.randint(values, (3, length), generator=torch.Generator().manual_seed(seed)).float()
    return torch.where(x == 1, torch.nan, x)


def organ_pipe(length):
    """It takes a median of three past its limit of depth."""
    return torch.cat([torch.arange(length // 2), torch.arange(length // 2).flip(0)]).float()[None]


def test_sorts_break_ties_as_eager_does(backend):
    def f(x):
        return x.argsort(), x.sort(descending=True)[1], x.t().argsort(dim=0), x.argsort(stable=True)

    compiled = ab.jit(f, backend=backend)
    for seed, (length, values) in enumerate(itertools.product([1, 16, 17, 48, 49, 300, 5000], [2, 20, 100_000])):
        torch.testing.assert_close(compiled(x := tied(length, values, seed)), f(x))
    torch.testing.assert_close(compiled(x := organ_pipe(4000)), f(x))


def test_long_vectors_of_integers_are_sorted_as_eager_does(backend):
    compiled = ab.jit(lambda x: x.argsort(), backend=backend)
    for length, dtype in itertools.product((2**15 - 1, 2**15), (torch.int64, torch.bool)):
        torch.testing.assert_close(compiled(x := (torch.arange(length) % 7).to(dtype)), x.argsort())


def test_topk_breaks_ties_as_eager_does(backend):
    def f(x, k):
        return x.topk(k)[1], x.topk(k, largest=False)[1], x.topk(k, sorted=False)[1]

    compiled = ab.jit(f, backend=backend)
    for seed, (length, values) in enumerate(itertools.product([3, 8, 64, 200, 4000], [2, 20, 100_000])):
        for k in {0, 1, 2, 3, min(48, length), min(50, length), length // 2, length}:
            torch.testing.assert_close(compiled(x := tied(length, values, seed), k), f(x, k))
    torch.testing.assert_close(compiled(x := organ_pipe(4000), 2000), f(x, 2000))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_linspace_has_eagers_bits(backend, dtype):
    def f(n):
        return torch.linspace(0, 999, n, dtype=dtype), torch.linspace(-0.3, n / 7, 64, dtype=dtype)

    compiled = ab.jit(f, backend=backend)
    for n in range(150):
        torch.testing.assert_close(compiled(n), f(n), rtol=0, atol=0)


def test_arange_with_a_fraction_has_eagers_bits(backend):
    def f(n):
        return torch.arange(0, 1, 1 / n), torch.arange(-0.3, n / 7, 0.1)

    compiled = ab.jit(f, backend=backend)
    for n in range(1, 150):
        torch.testing.assert_close(compiled(n), f(n), rtol=0, atol=1e-16)  # Eager's zero may have a residue.


def test_an_affine_grid_picks_eagers_pixels(backend):
    def f(x):
        grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, 1, x.shape[3] // 2], align_corners=False)
        return F.grid_sample(x, grid, mode="nearest", align_corners=False)

    compiled = ab.jit(f, backend=backend)
    for width in range(2, 60):
        torch.testing.assert_close(compiled(x := torch.arange(float(width)).view(1, 1, 1, -1)), f(x))
