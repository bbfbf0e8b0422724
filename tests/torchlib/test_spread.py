"""Variances, normalisation and norms on constant, huge and tiny values."""

import pytest
import torch
import torch.nn.functional as F

import anabranch as ab

BACKENDS = pytest.mark.parametrize("backend", ["torch", "native"])


def constant_rows(dtype):
    levels = torch.rand(40, 4, 1, dtype=dtype, generator=torch.Generator().manual_seed(0))
    return (levels * torch.logspace(0, 9, 40, dtype=dtype).view(40, 1, 1)).repeat(1, 1, 11)


@BACKENDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_constant_rows_have_no_spread(backend, dtype):
    x = constant_rows(dtype)
    deviation, (variance, mean) = ab.jit(lambda x: (x.std(2), torch.var_mean(x, 2)), backend=backend)(x)
    assert not deviation.any() and not variance.any() and torch.equal(mean, x[..., 0])


@BACKENDS
def test_normalised_constant_rows_are_zero(backend):
    layers = ab.jit(lambda x: (F.layer_norm(x, [x.size(2)]), F.group_norm(x, 4), F.instance_norm(x)), backend=backend)
    assert not any(y.any() for y in layers(constant_rows(torch.float32)))


def test_layer_norm_of_empty_rows():
    assert ab.jit(lambda x: F.layer_norm(x, [x.size(1)]), backend="native")(torch.ones(3, 0)).shape == (3, 0)


@BACKENDS
def test_huge_and_tiny_values(backend):
    def spreads(x):
        return x.std(), x.std(1), x.var(0), x[:, :1].norm(dim=1), F.cosine_similarity(x, x.flip(0))

    compiled = ab.jit(spreads, backend=backend)
    for size in (1e20, 1e-24):
        x = torch.tensor([[1.0, -2.0, 0.5], [3.0, 1.0, -1.0]]) * size
        torch.testing.assert_close(compiled(x), spreads(x), rtol=1e-5, atol=1e-38)
