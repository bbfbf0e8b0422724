import ctypes
import random

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from runtime import c_kernels
from runtime.c_kernels import ELEMENTS, arguments, function, words


def geometry(rng):
    kernel, stride, dilation = (rng.choices(options, k=2) for options in ([1, 1, 2, 3, 7], [1, 1, 2, 3], [1, 1, 2]))
    size = [gap * (taps - 1) + rng.choice([1, 2, 7, 14, 40]) for taps, gap in zip(kernel, dilation, strict=True)]
    return size, kernel, stride, dilation


def test_convolution_on_any_number_of_threads(threads):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(150):
        size, kernel, stride, dilation = geometry(rng)
        groups, inputs, outputs = rng.choice([1, 1, 3]), rng.choice([1, 3, 8, 40]), rng.choice([1, 5, 13, 50])
        x, weight = (
            torch.randn(rng.choice([1, 2]), groups * inputs, *size),
            torch.randn(groups * outputs, inputs, *kernel),
        )
        settings = (stride, rng.choices([0, 1, 3], k=2), dilation, groups)
        expected, epilogue = F.conv2d(x, weight, None, *settings), ()
        if rng.random() < 0.5:
            epilogue = torch.rand(len(weight), 1, 1), torch.randn(len(weight), 1, 1), torch.randn(expected.shape), 1
            expected = (expected * epilogue[0] + epilogue[1] + epilogue[2]).relu()
        found = []
        for count in (1, 3):
            threads(count)
            call, y = c_kernels.prepare_conv(x, weight, *settings, *epilogue)
            assert call() == 0
            found.append(y)
        torch.testing.assert_close(found[0], expected, rtol=1e-5, atol=4e-7 * (weight[0].numel() + 20))
        assert torch.equal(*found)


@pytest.mark.parametrize("method", ["indirect", "depthwise", "winograd", "scatter"])
def test_convolution_and_its_transposes_along_the_channels(method, threads):
    rng = random.Random(0)
    torch.manual_seed(0)
    for trial in range(80):
        size, kernel, stride, dilation = geometry(rng)
        groups, inputs, outputs = rng.choice([1, 1, 3]), rng.choice([1, 2, 3, 8, 40]), rng.choice([1, 2, 5, 33, 70])
        batch, settings = rng.choice([0, 1, 2, 5]), (stride, rng.choices([0, 1, 3], k=2), dilation)
        if trial < 2:  # Several slabs, bands, shares and passes.
            batch, size, kernel, inputs, settings = 5, [45, 38], [3, 3], 75, ([1 + trial] * 2, [1, 1], [1, 1])
        if trial in (2, 3):  # Few channels, in runs that chunks cut.
            size, kernel, inputs, outputs, settings = [2, 3000], [2, 41], 4, 4, ([1, trial - 1], [1, 5], [1, 1])
        if method == "depthwise":
            groups, inputs, outputs = inputs + 1, 1, 1
        if method == "winograd":
            size = [rng.choice([3, 8, 13, 20]), rng.choice([4, 15, 18, 131])] if trial else size
            groups, kernel, settings = 1, [3, 3 - (trial == 5)], ([1, 1], settings[1], [1, 1])
        x = torch.randn(batch, groups * inputs, *size, requires_grad=True)
        weight = torch.randn(groups * outputs, inputs, *kernel, requires_grad=True)
        y = F.conv2d(x, weight, None, *settings, groups)
        g = torch.randn_like(y)
        epilogue = torch.rand(len(weight), 1, 1), torch.randn(len(weight), 1, 1), g, 1
        dx, dw = torch.autograd.grad(y, (x, weight), g)
        for name, operands, expected, *rest in (
            ("conv", (x, weight), (y * epilogue[0] + epilogue[1] + g).relu(), *epilogue),
            ("conv_transpose", (g, weight), dx),
            ("conv_weight_gradient", (x, g), dw),
        )[{"winograd": slice(1, 3), "scatter": slice(1, 2)}.get(method, slice(3))]:
            found = []
            for count in (1, 3):
                threads(count)
                found += [
                    c_kernels.convolve(f"{method}_{name}", x, weight, settings, groups, *operands, expected, *rest)
                ]
            scale = expected.abs().max().item() if expected.numel() else 0
            torch.testing.assert_close(found[0], expected, rtol=0, atol=1e-5 * (scale + 1))
            assert torch.equal(*found)


def test_convolution_and_its_transposes_in_three_dimensions(threads):
    rng = random.Random(0)
    torch.manual_seed(0)
    for trial in range(60):
        kernel, stride, dilation = (rng.choices(options, k=3) for options in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2]))
        size = [gap * (taps - 1) + rng.choice([1, 2, 4, 11]) for taps, gap in zip(kernel, dilation, strict=True)]
        settings = stride, rng.choices([0, 1, 2] if trial % 2 else [0], k=3), dilation
        groups, inputs, outputs = rng.choice([1, 1, 3]), rng.choice([1, 3, 9]), rng.choice([1, 2, 8, 19])
        x = torch.randn(rng.choice([0, 1, 3]), groups * inputs, *size, requires_grad=True)
        weight = torch.randn(groups * outputs, inputs, *kernel, requires_grad=True)
        y = F.conv3d(x, weight, None, *settings, groups)
        g, epilogue = (
            torch.randn_like(y),
            (torch.rand(len(weight), 1, 1, 1), torch.randn(len(weight), 1, 1, 1), None, 1),
        )
        dx, dw = torch.autograd.grad(y, (x, weight), g)
        for name, operands, expected, *rest in (
            ("conv", (x, weight), (y * epilogue[0] + epilogue[1]).relu(), *epilogue),
            ("conv_transpose", (g, weight), dx),
            ("conv_weight_gradient", (x, g), dw),
        ):
            found = []
            for count in (1, 3):
                threads(count)
                found += [
                    c_kernels.convolve(f"indirect_{name}", x, weight, settings, groups, *operands, expected, *rest)
                ]
            torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-4)
            assert torch.equal(*found)


def test_the_gradient_of_max_pooling_goes_where_pytorch_sends_it():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(100):
        size, kernel, stride, dilation = geometry(rng)
        settings = kernel, stride, [rng.randint(0, taps // 2) for taps in kernel], dilation
        values = torch.tensor([0, 1, 2, torch.nan, *[-torch.inf] * rng.choice([1, 30])])
        x = values[torch.randint(len(values), (2, 3, *size))].requires_grad_()
        y = F.max_pool2d(x, *settings)
        g = torch.randn_like(y)
        torch.testing.assert_close(c_kernels.max_pool_gradient(g, x, *settings), torch.autograd.grad(y, x, g)[0])


def test_max_pool_passes_nan_on():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(100):
        size, kernel, stride, dilation = geometry(rng)
        x = torch.randn(2, 2, *size) - 5
        x[torch.rand(x.shape) < 0.01] = torch.nan
        settings = (kernel, stride, [rng.randint(0, taps // 2) for taps in kernel], dilation)
        expected = F.max_pool2d(x, *settings)
        torch.testing.assert_close(c_kernels.max_pool(x, *settings), expected, rtol=0, atol=0, equal_nan=True)


def test_attention_with_masks_and_blind_rows(threads):
    rng = random.Random(0)
    torch.manual_seed(0)
    threads(2)
    for _ in range(100):
        queries, keys = rng.choices([0, 1, 1, 5, 16, 37, 110], k=2)
        depth, values = rng.choices([1, 8, 32, 70], k=2)
        q, k = torch.randn(2, queries, 3, depth).transpose(1, 2), torch.randn(2, 1, keys, depth).expand(-1, 3, -1, -1)
        v, kind, causal = torch.randn(2, 3, keys, values), rng.choice([None, bool, float]), rng.random() < 0.4
        kept = torch.rand(rng.choice([(2, 1, queries, keys), (keys,), (queries, 1)])) < 0.6
        mask = {None: None, bool: kept, float: torch.where(kept, torch.randn(kept.shape), -torch.inf)}[kind]
        added = torch.zeros(2, 3, queries, keys) + {None: 0, bool: kept.float().log(), float: mask}[kind]
        if causal:
            added = added + torch.ones(queries, keys).tril().log()
        call, y = c_kernels.prepare_attention(q, k, v, mask, causal, 0.3)
        assert call() == 0
        torch.testing.assert_close(y, (q @ k.mT * 0.3 + added).softmax(-1).nan_to_num() @ v, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ELEMENTS)
def test_sorting_is_stable_and_nan_is_largest(dtype):
    torch.manual_seed(0)
    for shape in [(1, 1, 1), (3, 9, 2), (2, 48, 1), (70, 49, 2), (1, 40_000, 1), (0, 4, 1), (2, 0, 2)]:
        x = (torch.randn(shape) * 40).round().long().to(dtype)
        if dtype.is_floating_point:
            for special in (torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, 0.0):
                x[torch.rand(shape) < 0.05] = special
        for descending in (False, True):
            expected = x.argsort(dim=1, descending=descending, stable=True)
            for count in {0, min(5, shape[1]), shape[1] // 2, shape[1]}:
                assert torch.equal(c_kernels.argsort(x, count, descending), expected[:, :count])


def draw(generator, kind, a, b, count=20_001, dtype=torch.float32):
    y = torch.empty(count, dtype=dtype)
    real = function("ab_random_real", "kernels.h")
    invalid = real(generator, kind, ctypes.c_double(a), ctypes.c_double(b), *arguments(ELEMENTS.index(dtype), y, count))
    return None if invalid else y


def test_philox_gives_its_published_words():
    published = [0xE169C58D_6627E8D5, 0x9B00DBD8_BC57AC4C]
    assert draw(words(0, 0), 0, 0, 1, 2, torch.float64).tolist() == [(word >> 11) / 2**53 for word in published]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_follow_their_distributions_on_any_number_of_threads(dtype, threads):
    laws = [scipy.stats.uniform(2, 3), scipy.stats.norm(2, 5), scipy.stats.expon(scale=0.5)]
    for kind, law in enumerate(laws):
        threads(1)
        generator = words(7, 0)
        first, second = draw(generator, kind, 2, 5, dtype=dtype), draw(generator, kind, 2, 5, dtype=dtype)
        assert scipy.stats.kstest(first.numpy(), law.cdf).pvalue > 0.001
        assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 0.03
        threads(3)
        assert torch.equal(draw(words(7, 0), kind, 2, 5, dtype=dtype), first)
    assert abs(draw(words(7, 0), 3, 0.2, 0, dtype=dtype).mean() - 0.2) < 0.01


def test_integers_permutations_and_chances():
    generator, y = words(1, 0), torch.empty(7000, dtype=torch.int64)
    assert function("ab_random_integer", "kernels.h")(generator, *arguments(-3, 4, 4, y, len(y))) == 0
    assert scipy.stats.chisquare((y + 3).bincount()).pvalue > 0.001 and y.max() == 3
    orders = torch.empty(1200, 3, dtype=torch.int64)
    for order in orders:
        function("ab_random_permutation", "kernels.h")(generator, *arguments(4, order, 3))
    assert (orders.sort().values == torch.arange(3)).all()
    counts = orders.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6 and scipy.stats.chisquare(counts).pvalue > 0.001
    chances, coins = torch.tensor([0.0, 0.3, 1.0]).repeat(4000, 1), torch.empty(4000, 3)
    assert function("ab_random_bernoulli", "kernels.h")(generator, *arguments(5, chances, coins, 12000)) == 0
    assert coins[:, 0].max() == 0 and abs(coins[:, 1].mean() - 0.3) < 0.03 and coins[:, 2].min() == 1


def test_parameters_outside_a_distribution_are_reported():
    for kind, a, b in [(0, 1, 0), (0, 0, torch.inf), (1, 0, -1), (2, 0, 0), (3, 1.5, 0), (3, torch.nan, 0)]:
        assert draw(words(0, 0), kind, a, b) is None
    for low, high in [(3, 3), (0, 257), (-1, 5)]:
        assert function("ab_random_integer", "kernels.h")(words(0, 0), *arguments(low, high, 0, None, 0)) == 1
