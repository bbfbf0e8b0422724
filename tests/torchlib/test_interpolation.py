"""Interpolation on both sides of the sizes at which PyTorch changes kernels."""

import pytest
import torch
import torch.nn.functional as F

import anabranch as ab


def image(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("leading", [(), (3,), (3, 4)])
def test_nearest_picks_eagers_elements(mode, dtype, leading):
    def zoom(x, factor):
        return F.interpolate(x, scale_factor=factor, mode=mode), F.interpolate(x, [*leading, 82], mode=mode)

    compiled = ab.jit(zoom, backend="torch")
    for width in (2, 4, 56, 57, 120):
        for factor in (0.7, 1.1, 1.2, 2.2):
            x = image(1, 1, *leading, width, dtype=dtype)
            torch.testing.assert_close(compiled(x, factor), zoom(x, factor), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_a_nan_reaches_only_its_neighbours(mode, antialias):
    def zoom(x, size):
        return F.interpolate(x, size, mode=mode, antialias=antialias)

    compiled, x = ab.jit(zoom, backend="torch"), image(1, 2, 20, 30)
    x[0, 0, 7, 11] = torch.nan
    for size in [(9, 13), (20, 70), (100, 41)]:
        torch.testing.assert_close(compiled(x, size), zoom(x, size), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("space, layout", [((3, 70), torch.channels_last), ((3, 3, 4), torch.channels_last_3d)])
def test_nearest_follows_the_layout(space, layout):
    def zoom(x):
        return F.interpolate(x, scale_factor=2.2)

    compiled = ab.jit(zoom, backend="torch")
    for channels in (3, 4):
        for x in (image(2, channels, *space), image(2, channels, *space).to(memory_format=layout)):
            assert torch.equal(compiled(x), zoom(x))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    "mode, space", [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]
)
def test_sampling_at_coordinates_that_are_not_finite(mode, space, padding):
    def sample(x, grid):
        return F.grid_sample(x, grid, mode, padding, align_corners=False)

    x = torch.arange(1.0, 4**space + 1).view(1, 1, *[4] * space)
    points = [[at, *[0.3] * (space - 1)] for at in (torch.nan, torch.inf, -torch.inf, 1e30, -1e30)]
    grid = torch.tensor(points).view(1, *[1] * (space - 1), -1, space)
    torch.testing.assert_close(ab.jit(sample)(x, grid), sample(x, grid), equal_nan=True)
