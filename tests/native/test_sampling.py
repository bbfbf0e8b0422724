"""Bilinear `grid_sample`, whose kernel takes one of several paths by the channels, the points and the image's size."""

import math

import pytest
import torch
import torch.nn.functional as F

import anabranch as ab


def sample(x, grid, padding="zeros", corners=False):
    return F.grid_sample(x, grid, padding_mode=padding, align_corners=corners)


def with_gradients(function, x, grid, *options):
    x, grid = x.clone().requires_grad_(), grid.clone().requires_grad_()
    y = function(x, grid, *options)
    return y, torch.autograd.grad(y, (x, grid), torch.arange(y.numel()).view(y.shape).cos().to(y))


def assert_as_eager(compiled, *arguments):
    got, want = with_gradients(compiled, *arguments), with_gradients(sample, *arguments)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("first_channels", [3, 40])
def test_any_sizes_on_the_code_for_the_first(first_channels, backend):
    torch.manual_seed(0)
    compiled = ab.jit(sample, backend=backend)
    images = [(1, first_channels, 9, 7), (3, 1, 5, 6), (2, 19, 1, 4), (2, 8, 4, 1), (1, 37, 30, 30), (0, 3, 2, 2)]
    for shape in images:
        for points in (33, 29), (1, 3):
            assert_as_eager(compiled, torch.randn(shape), torch.randn(shape[0], *points, 2))


@pytest.mark.parametrize("padding, corners", [("zeros", True), ("border", False), ("reflection", True)])
def test_paddings_and_images_with_channels_last(padding, corners):
    torch.manual_seed(0)
    x = torch.randn(2, 6, 5, 16).permute(0, 3, 1, 2)
    assert_as_eager(ab.jit(sample, backend="native"), x, torch.randn(2, 7, 5, 2), padding, corners)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("channels", [1, 9])
def test_coordinates_and_pixels_that_are_not_finite(channels, backend):
    places = torch.tensor([math.nan, math.inf, -math.inf, 1e30, 5, -1.2, 1.1, 0.1, -0.3])
    grid, x = torch.cartesian_prod(places, places).view(1, 9, 9, 2), torch.ones(1, channels, 4, 4).cumsum(3)
    compiled = ab.jit(sample, backend=backend)
    assert_as_eager(compiled, x, grid)
    x[..., 0, 0] = x[..., 3, 2] = math.inf  # Near points outside the image, which must not read them.
    torch.testing.assert_close(compiled(x, grid), sample(x, grid), equal_nan=True)


def test_second_derivatives():
    torch.manual_seed(0)
    x, grid = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 2, 3, 3), (1, 2, 2, 2)])
    assert torch.autograd.gradgradcheck(ab.jit(sample, backend="torch"), (x, grid))
