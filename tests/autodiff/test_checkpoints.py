"""`torch.utils.checkpoint` inside a call. In eager, the backward pass runs the function's effects again."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import anabranch as ab


class Net(nn.Module):
    def __init__(self, *layers, **options):
        super().__init__()
        self.block, self.head = nn.Sequential(nn.Linear(2, 2), *layers), nn.Linear(2, 1)
        self.options = {"use_reentrant": False} | options

    def forward(self, x):
        return self.head(checkpoint(self.block, x, **self.options)).square().sum()


class Keeping(nn.Module):
    def forward(self, x):
        self.last = x.detach()
        return x.sin()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x.sin()


class Segments(Net):
    def forward(self, x):
        return checkpoint_sequential(self.block, 2, x, use_reentrant=False).sum()


def trained(make, wrap):
    torch.manual_seed(0)
    model = make()
    wrap(model)(torch.randn(3, 2)).backward()
    return [p.grad for p in model.parameters()], model.state_dict()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(nn.BatchNorm1d(2).eval()),
        lambda: Net(nn.BatchNorm1d(2, track_running_stats=False), nn.ReLU(inplace=True)),
        lambda: Net(Keeping()),
        lambda: Net(nn.BatchNorm1d(2), use_reentrant=True),  # No argument requires grad, so it runs once.
        lambda: Segments(nn.Tanh(), nn.Linear(2, 2), nn.BatchNorm1d(2)),
    ],
)
def test_what_a_second_run_would_not_change(make):
    torch.testing.assert_close(trained(make, lambda f: ab.jit(f, backend="torch")), trained(make, lambda f: f))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Net(nn.BatchNorm1d(2)), "updates `self.block.1"),
        (lambda: Net(Counting()), "updates `calls`"),
        (lambda: Net(nn.Dropout(), preserve_rng_state=False), "other random numbers"),
    ],
)
def test_what_a_second_run_would_change_is_refused(make, cause):
    with pytest.raises(ab.CaptureError, match=cause):
        trained(make, lambda f: ab.jit(f, backend="torch"))
