"""Powers, remainders, logarithms and lgamma on vectors."""

import pytest
import torch

import anabranch as ab

EDGES = [0.0, 0.3, 0.5, 1.0, 2.0, 2.5, 3.0, 7.0, 1e-45, 1e-30, 2.0**23 + 1, 2.0**24, 1e30, 3e38, torch.inf, torch.nan]


def operands():
    """Every pair of edges, and pairs of all sizes."""
    torch.manual_seed(0)
    edges = torch.tensor([sign * edge for edge in EDGES for sign in (1, -1)])
    spread = [torch.randn(20_000, 2) * scale for scale in (1, 30)] + [(torch.randn(20_000, 2) * 8).exp()]
    near_one = torch.stack([1 + torch.randn(20_000) / 10, torch.randn(20_000) * 500], 1)
    return torch.cat([torch.cartesian_prod(edges, edges), *spread, near_one]).T.contiguous()


def test_a_power_is_rounded_once():
    x, y = operands()
    found, exact = ab.jit(lambda x, y: x**y, backend="native")(x, y), (x.double() ** y.double()).float()
    torch.testing.assert_close(found, exact, rtol=2**-23, atol=2e-45, equal_nan=True)
    assert ((found != exact) & ~exact.isnan()).sum() < 100
    assert (found.signbit() == exact.signbit())[~exact.isnan()].all()


@pytest.mark.parametrize("exponent", [1.5, -1.5, 2.5, -3.5])
def test_a_constant_power_by_way_of_a_root_is_rounded_once(exponent):
    x = operands()[0]
    found, exact = ab.jit(lambda x: x**exponent, backend="native")(x), (x.double() ** exponent).float()
    torch.testing.assert_close(found, exact, rtol=2**-23, atol=2e-45, equal_nan=True)
    assert (found.signbit() == exact.signbit())[~exact.isnan()].all()


def test_whole_powers_and_their_logarithms_are_exact():
    bases, exponents = torch.arange(-12.0, 13)[:, None].expand(-1, 7), torch.arange(7.0).expand(25, -1)
    found = ab.jit(lambda x, y: x**y, backend="native")(bases.flatten(), exponents.flatten())
    assert found.equal((bases.long() ** exponents.long()).flatten().float())
    for dtype in (torch.float32, torch.float64):
        exponents = torch.arange(-140, 128, dtype=dtype)
        assert ab.jit(lambda y: (2**y).log2(), backend="native")(exponents).equal(exponents)


@pytest.mark.parametrize("function", [torch.fmod, torch.remainder, torch.floor_divide])
def test_remainders_are_those_of_single_elements(function):
    """Eager's own vectors give NaN where the quotient overflows, so it gets operands with gaps."""
    x, y = operands()
    found, wanted = ab.jit(lambda x, y: function(x, y), backend="native")(x, y), function(*torch.stack([x, y], 1).T)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert (found.signbit() == wanted.signbit())[~wanted.isnan()].all()


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_erfinv_keeps_its_digits_up_to_the_ends(backend):
    near = torch.cat([torch.linspace(0, 1, 9999), 1 - torch.arange(999) * 2.0**-24, torch.logspace(-35, 0, 999)])
    y = torch.cat([near, -near, torch.tensor([1.5, torch.nan])])
    found = ab.jit(lambda y: y.erfinv(), backend=backend)(y)
    torch.testing.assert_close(found, y.double().erfinv().float(), rtol=5e-7, atol=0, equal_nan=True)


def test_lgamma_is_within_two_units_in_the_last_place():
    x = torch.cat([operands().flatten(), *(root + torch.arange(-500, 500) * 2.0**-23 for root in (1, 2))])
    found, exact = ab.jit(lambda x: x.lgamma(), backend="native")(x), x.double().lgamma().float()
    torch.testing.assert_close(found[x > 0], exact[x > 0], rtol=2**-22, atol=0)
    torch.testing.assert_close(found, x.lgamma(), equal_nan=True)
