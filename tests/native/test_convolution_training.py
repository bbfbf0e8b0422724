"""The gradients of convolutions, pooling and batch norm, and transposed convolutions, on each way to compute them."""

import copy

import pytest
import torch
from torch import nn

import anabranch as ab


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, (3, 2), stride=(2, 1), padding=(2, 0), dilation=(1, 2)),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, 2, 1, groups=8),
        nn.ConvTranspose2d(8, 6, 3, stride=(2, 1), padding=1, output_padding=1, dilation=(1, 2), groups=2),
        nn.Flatten(2),
        nn.ConvTranspose1d(6, 6, 4, 2, groups=6),
        nn.InstanceNorm1d(6, affine=True),
    )


def gradients(run, module, x, order):
    inputs = [x, *module.parameters()]
    found = [run(x)]
    for step in range(order):
        total = sum(each.sin().sum() for each in found)
        found = torch.autograd.grad(total, inputs, create_graph=step + 1 < order, materialize_grads=True)
    return found, list(module.buffers())


@pytest.mark.parametrize(
    ("backend", "dtype", "order"),
    [("native", torch.float32, 1), ("torch", torch.float64, 1), ("torch", torch.float64, 2)],
)
def test_gradients_are_eagers(backend, dtype, order):
    eager = network().to(dtype)
    module = copy.deepcopy(eager)
    compiled, tolerance = ab.jit(module, backend=backend), 2e-3 if dtype is torch.float32 else 1e-7
    for shape in ((2, 3, 17, 12), (3, 3, 9, 21)):
        x = torch.randn(shape, dtype=dtype, requires_grad=True)
        got, want = gradients(compiled, module, x, order), gradients(eager, eager, x, order)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def test_the_decompositions_mean_the_same(monkeypatch):
    from anabranch.backends import torch as executor
    from anabranch.ir.rewrite import expand_composites
    from anabranch.passes import strip_marks

    real = executor.compile_module
    monkeypatch.setattr(executor, "compile_module", lambda m, **k: real(strip_marks(expand_composites(m)), **k))
    test_gradients_are_eagers("torch", torch.float64, 1)


def test_volumes():
    torch.manual_seed(0)
    eager = nn.Sequential(
        nn.Conv3d(2, 4, (3, 2, 3), stride=(2, 1, 2), padding=(2, 0, 1), dilation=(2, 1, 1), groups=2),
        nn.ConvTranspose3d(4, 6, 3, stride=(2, 1, 2), padding=1, output_padding=(1, 0, 0), dilation=(1, 2, 1)),
    )
    compiled = ab.jit(eager, backend="native")
    for shape in ((2, 2, 7, 5, 6), (1, 2, 4, 6, 9)):
        x = torch.randn(shape, requires_grad=True)
        got, want = gradients(compiled, eager, x, 1), gradients(eager, eager, x, 1)
        torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool3d(2),
        nn.MaxPool3d((3, 2, 3), (2, 1, 2), (1, 0, 1), (1, 2, 1), ceil_mode=True),
        nn.AvgPool3d((2, 3, 2), (2, 1, 2), (1, 1, 0), count_include_pad=False),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_pooled_volume_sends_its_gradient_where_eager_does_among_ties_and_nans(pool, dtype):
    torch.manual_seed(0)
    compiled = ab.jit(pool, backend="native")
    for shape in ((2, 4, 6, 7, 9), (3, 4, 5, 4, 20)):
        x = torch.randint(3, shape).to(dtype).masked_fill(torch.rand(shape) < 0.05, torch.nan)
        x[0, 0] = -torch.inf
        x.requires_grad_()
        got, want = compiled(x), pool(x)
        g = torch.rand_like(want)
        found = [(y, torch.autograd.grad(y, x, g)) for y in (got, want)]
        torch.testing.assert_close(*found, equal_nan=True)


def test_a_tap_that_is_not_finite_reaches_only_its_own_voxels_of_a_transpose():
    def spread(x, weight):
        return nn.functional.conv_transpose3d(x, weight, stride=(2, 1, 2), padding=1)

    torch.manual_seed(0)
    x, weight = torch.rand(2, 3, 4, 5, 6) + 1, torch.rand(3, 9, 3, 3, 3)
    weight[0, 0, 0, 0, 0] = weight[-1, -1, 1, 2, 1] = torch.inf
    torch.testing.assert_close(ab.jit(spread, backend="native")(x, weight), spread(x.double(), weight.double()).float())


def convolve(x, weight):
    return nn.functional.conv2d(x, weight, padding=1)


@pytest.mark.parametrize(("side", "channels"), [(4, 1024), (10, 1024), (16, 256)])
def test_deep_convolutions_round_as_little_as_eagers(side, channels):
    torch.manual_seed(0)
    x, weight = torch.randn(4, channels, side, side).relu(), torch.randn(32, channels, 3, 3)
    exact = convolve(x.double(), weight.double())
    assert (ab.jit(convolve, backend="native")(x, weight) - exact).std() < 2.4e-7 * exact.std()


@pytest.mark.parametrize("oddity", ["infinity", "nan", "mask", "flat", "sparse"])
def test_winograds_algorithm_keeps_what_is_exact_in_eager(oddity):
    torch.manual_seed(0)
    x, weight, g = torch.randn(2, 16, 16, 16), torch.randn(16, 16, 3, 3), torch.randn(2, 16, 16, 16)
    if oddity == "flat":
        x[:, :, 3:12, 2:13] = x[:, :, :1, :1]
    elif oddity == "sparse":
        x *= torch.rand(x.shape) < 0.05
        g *= torch.rand(g.shape) < 0.05
    elif oddity == "mask":
        weight[:, :, 2], x[:, :, -1] = 0, 1e30
    else:
        x[0, 3, 6, 7] = g[1, 2, 9, 4] = float(oddity)
    found = []
    for run in (ab.jit(convolve, backend="native"), convolve):
        y = run(x.requires_grad_(), weight.requires_grad_())
        ties = y[..., 4:11, 3:12] == y[..., 4:5, 3:4]
        dx, dw = torch.autograd.grad(y, (x, weight), g)
        found.append((y[:, :, :-1], dx, dw[:, :, :1], dw == 0, ties))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("oddity", ["exponentials", "narrow blur", "soft mask", "few zeros", "no data", "one peak"])
def test_winograds_algorithm_keeps_the_digits_of_small_results_beside_large_ones(oddity):
    torch.manual_seed(0)
    x, weight, g = torch.rand(2, 17, 16, 15), torch.rand(19, 17, 3, 3), torch.rand(2, 19, 16, 15)
    if oddity == "exponentials":
        x, weight, g = ((6 * torch.randn_like(t)).exp() for t in (x, weight, g))
    elif oddity == "narrow blur":
        x *= torch.rand(16, 15) < 0.01
        weight *= (torch.tensor([[2.0, 1, 2], [1, 0, 1], [2, 1, 2]]) / -0.08).exp()
    elif oddity == "soft mask":
        weight[:, :, 2], x[:, :, 8], g[:, :, 5] = 1e-13, 1e9, 1e9
    elif oddity == "few zeros":
        weight[0, 0, :, 1:], x[0, 0, 7, 7], g[0, 0, 7, 7] = 0, 1e7, 1e7
    elif oddity == "no data":
        x[:, :, 9:], g[:, :, 9:] = 1e5, 0
    else:
        weight[18, 16, 1, 0], x[1, 16, 15, 14], g[1, 18, 0, 0] = 1e-9, 1e7, 1e7
    found = []
    for run in (ab.jit(convolve, backend="native"), convolve):
        y = run(x.requires_grad_(), weight.requires_grad_())
        found.append((y, *torch.autograd.grad(y, (x, weight), g)))
    torch.testing.assert_close(*found, rtol=3e-4, atol=0)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_like_patches_tie_wherever_they_lie_also_in_a_training_step(kind):
    def step(x):
        y = layer(x)
        return y.flatten(2).argmax(2), torch.autograd.grad(y.square().sum(), (x, layer.weight))

    torch.manual_seed(0)
    layer, x = kind(16, 16, 3, padding=1), torch.zeros(1, 16, 16, 16)
    x[0, :, 4, 4] = x[0, :, 9, 11] = torch.randn(16)
    torch.testing.assert_close(ab.jit(step, backend="native")(x.requires_grad_()), step(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tap", [torch.inf, torch.nan])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("groups", [1, 2, 16])
def test_a_tap_that_is_not_finite_reaches_only_its_own_pixels_of_a_transpose(tap, stride, groups):
    def spread(x, weight):
        return nn.functional.conv_transpose2d(x, weight, stride=stride, padding=1, groups=groups)

    torch.manual_seed(0)
    x, weight = torch.rand(2, 16, 14, 15) + 1, torch.rand(16, 16 // groups, 3, 3)
    weight[0, 0, 0, 0] = weight[-1, -1, 2, 1] = tap
    wanted = spread(x.double(), weight.double()).float()
    torch.testing.assert_close(ab.jit(spread, backend="native")(x, weight), wanted, equal_nan=True)


@pytest.mark.parametrize(
    "shape, kernel, padding",
    [((1, 1, 2, 4, 4), (1, 1, 3, 3, 3), 0), ((1, 1, 0, 4), (1, 1, 3, 3), 2), ((1, 1, 4), (0, 1, 3), 0)],
)
def test_what_eager_rejects_is_not_convolved(shape, kernel, padding):
    def convolve(x, weight):
        return getattr(nn.functional, f"conv{x.dim() - 2}d")(x, weight, padding=padding)

    for run in (convolve, ab.jit(convolve, backend="native")):
        with pytest.raises(RuntimeError):
            run(torch.ones(shape), torch.ones(kernel))
