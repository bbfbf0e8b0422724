"""The gradient of attention, which native code takes block by block."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import anabranch as ab
from anabranch import settings

# The leading sizes of the queries and of the keys, then the numbers of queries and keys, and their depth.
SHAPES = [
    ((2, 3), (2, 3), 7, 7, 8),
    ((1, 1), (1, 1), 401, 401, 20),
    ((1, 3), (1, 3), 100, 250, 16),
    ((2, 5), (2, 1), 210, 33, 5),
    ((2, 2), (2, 2), 0, 4, 8),
]


def attend(q, k, v, mask, causal):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)


def masks(kind, queries, keys):
    kept = torch.rand(queries, keys) < 0.7
    kept[1:2] = False
    return {"bool": kept, "float": torch.randn(queries, keys).masked_fill(~kept, -torch.inf)}.get(kind)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "float"])
def test_the_gradients_are_eagers(backend, kind):
    torch.manual_seed(0)
    compiled = ab.jit(attend, backend=backend)
    for own, other, queries, keys, depth in SHAPES:
        q = torch.randn(*own, depth, queries).mT.requires_grad_()
        k, v = (torch.randn(*other, keys, depth, requires_grad=True) for _ in range(2))
        given = q, k, v, masks(kind, queries, keys), kind == "causal"
        seed = torch.randn(q.shape)
        got, want = (torch.autograd.grad(run(*given), given[:3], seed) for run in (compiled, attend))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def self_attention(x, causal):
    return attend(x, x.sin(), x * 2, None, causal)


@pytest.mark.parametrize("shape", [(130, 8), (3, 130, 8), (1, 2, 130, 8)])
def test_first_and_second_derivatives_on_any_number_of_threads(shape, monkeypatch):
    def derivatives(run):
        (slope,) = torch.autograd.grad(run(x, True).square().sum(), x, create_graph=True)
        return torch.autograd.grad(run(x, True).square().sum(), x)[0], torch.autograd.grad(slope.sum(), x)[0]

    torch.manual_seed(0)
    x, compiled = torch.randn(shape, requires_grad=True), ab.jit(self_attention)
    with sdpa_kernel(SDPBackend.MATH):
        want = derivatives(self_attention)
    torch.testing.assert_close(got := derivatives(compiled), want, rtol=1e-3, atol=1e-3)
    for count in (1, 3):
        monkeypatch.setattr(settings, "chosen_threads", count)
        torch.testing.assert_close(derivatives(compiled), got)
