"""`torch.distributions` with its validation: eager's draws, values, gradients and errors, and no opaque node."""

import pytest
import torch
from torch import distributions as D

import anabranch as ab
from anabranch.backends.native import twister


@pytest.fixture(autouse=True)
def default_validation(monkeypatch):
    """Loading `torch.compile`, as other tests do, switches it off for the whole process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


def spread(x):
    return torch.diag(x.exp()) + 0.2


FAMILIES = {
    "by rejection": lambda x: [
        D.Gamma(x.exp(), 2.0),
        D.Beta(x.exp(), 2.0),
        D.Poisson(9 * x.exp()),
        D.StudentT(x.exp()),
    ],
    "counts": lambda x: [D.Binomial(40, logits=x), D.Categorical(logits=x), D.Multinomial(5, logits=x)],
    "transformed": lambda x: [D.Cauchy(x, 1.0), D.Gumbel(x, 1.0), D.LogNormal(x, 1.0)],
    "several variables": lambda x: [D.MultivariateNormal(x, spread(x)), D.Dirichlet(x.exp())],
}


def observed(function, *args):
    torch.manual_seed(3)
    return function(*args), torch.rand(2)


@pytest.mark.parametrize("name", FAMILIES)
def test_draws_densities_and_gradients(name):
    def score(x):
        members = FAMILIES[name](x)
        draws = [each.rsample((4,)) if each.has_rsample else each.sample((4,)) for each in members]
        return sum(each.log_prob(draw).sum() + draw.sin().sum() for each, draw in zip(members, draws, strict=True))

    x = torch.tensor([0.3, -0.5, 1.2], requires_grad=True)
    (got, ours), (want, theirs) = observed(ab.jit(score, backend="torch"), x), observed(score, x)
    torch.testing.assert_close((got, ours), (want, theirs), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(torch.autograd.grad(got, x), torch.autograd.grad(want, x), rtol=1e-3, atol=1e-3)
    assert ab.capture(score, x.detach()).opaque_ops == []


def test_the_slopes_of_draws_in_every_region():
    def slopes(a, b):
        draws = D.Gamma(a, 1.0, validate_args=False).rsample(), D.Beta(a, b, validate_args=False).rsample()
        return [torch.autograd.grad(draw.sum(), a)[0] for draw in draws]

    torch.manual_seed(0)
    a, b = (torch.randn(2, 3000, dtype=torch.float64) * 2 + 1).exp()
    got, want = (observed(f, a.requires_grad_(), b) for f in (ab.jit(slopes, backend="torch"), slopes))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-7)


def draws(shape, count, chance):
    singles = shape.clone().cauchy_(1, 2), shape.clone().log_normal_(0, 1), shape.clone().geometric_(0.2)
    gammas = D.Gamma(shape, 1.0, validate_args=False).sample()
    return gammas, torch.poisson(shape), torch.binomial(count, chance), *singles


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_native_code_draws_eagers_numbers(dtype):
    torch.manual_seed(0)
    shape, count = (torch.randn(2, 5000, dtype=dtype) * 2 + 1).exp()
    given = shape, (5 * count).round(), torch.rand(5000, dtype=dtype).round(decimals=2)
    compiled = ab.jit(draws, backend="native")
    torch.testing.assert_close(observed(compiled, *given), observed(draws, *given), rtol=1e-5, atol=1e-6)
    assert all(map(twister.reproduces, ("gamma", "poisson", "binomial")))


def test_draws_without_pytorchs_generator_have_the_right_moments():
    ones = torch.ones(20000)
    program = ab.capture(draws, ones, ones, ones)
    for shape, count, chance in [(0.4, 7, 0.3), (25.0, 200, 0.8)]:
        found = program(*((ones * each).numpy() for each in (shape, count, chance)))
        moments = [(shape, shape), (shape, shape), (count * chance, count * chance * (1 - chance))]
        for sample, (mean, variance) in zip(found, moments, strict=False):
            assert sample.mean() == pytest.approx(mean, rel=0.06) and sample.var() == pytest.approx(variance, rel=0.2)


def test_validation_raises_eagers_error_also_from_a_file(tmp_path):
    def score(x, scale):
        return D.kl_divergence(D.Normal(x, scale), D.Normal(0.0, 1.0)) + D.Exponential(scale).log_prob(x)

    ones = torch.ones(2)
    ab.capture(score, ones, ones).save(tmp_path / "score.abp")
    for given in [(ones, -ones), (-ones, ones), (ones[:1], ones[:1] * 0)]:
        with pytest.raises(ValueError) as want:
            score(*given)
        with pytest.raises(ValueError) as got:
            ab.load(tmp_path / "score.abp", backend="torch")(*given)
        assert str(got.value) == str(want.value)
