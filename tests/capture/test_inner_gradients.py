"""`torch.autograd.grad` inside captured code."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anabranch as ab


class Adapts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x, steps):
        weights = [self.layer.weight, self.layer.bias]
        for _ in range(steps):
            slopes = torch.autograd.grad(F.linear(x, *weights).tanh().sum(), weights, create_graph=True)
            weights = [weight - 0.1 * slope for weight, slope in zip(weights, slopes)]
        return F.linear(x, *weights).square().sum()


def test_training_through_an_inner_optimiser():
    torch.manual_seed(0)
    module = Adapts()
    compiled = ab.jit(module, backend="torch")
    for steps in (2, 0, 3):
        x = torch.randn(4, 3)
        got, want = (torch.autograd.grad(f(x, steps), list(module.parameters())) for f in (compiled, module))
        torch.testing.assert_close(got, want)
    assert compiled.captures == 1


def test_a_path_that_runs_outside_the_graph_is_refused():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ab.CaptureError, match="`y` was computed outside"):
        ab.jit(lambda x, y: torch.autograd.grad((x * y).sum(), x), backend="torch")(x, x * 2)


class Charged(nn.Linear):
    charge = None

    def forward(self, x):
        charge = super().forward(x) + (0 if self.charge is None else len(self.charge) - 1)
        self.charge = charge if x.sum() > 0 else None
        return torch.autograd.grad(charge.square().sum(), self.weight)


def test_state_with_a_history_that_the_gradient_does_not_meet():
    module = Charged(2, 1)
    compiled = ab.jit(module, backend="torch")
    for sign in (1, 1, -1, -1, 1, 1):
        x = sign * torch.rand(2)
        torch.testing.assert_close(compiled(x)[0], 2 * F.linear(x, module.weight, module.bias).detach() * x[None])
