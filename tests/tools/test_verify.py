"""`verify`."""

import pytest
import torch
from torch import nn

import anabranch as ab
from anabranch.ir.printer import source_line


def piecewise(x):
    if x.sum() > 100:
        if x.max() > 1000:
            return None
        return x * 0
    while x.sum() < -100:
        x = x / 2
    for _ in range(3):
        if x.sum() < 1: x = x + 1  # fmt: skip  # noqa: E701
    return x if x[0] > -50 else -x


def gaps(report):
    return [(source_line(place).split(":")[0], gap) for place, gap in report.untaken]


def test_names_the_branches_that_no_call_took():
    report = ab.verify(piecewise, [(torch.ones(2),)], backend="torch")
    assert report and gaps(report) == [
        ("if x.sum() > 100", "never true"),
        ("if x.max() > 1000", "never reached"),
        ("while x.sum() < -100", "the body never ran"),
        ("if x.sum() < 1", "never true"),
        ("return x if x[0] > -50 else -x", "never false"),
    ]
    calls = [(torch.tensor([value]),) for value in (0.0, 200.0, 2000.0, -150.0)]
    assert gaps(ab.verify(piecewise, calls, backend="torch")) == []


@torch.library.custom_op("verify_test::clip", mutates_args=())
def clip(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(max=4)


ab.register_op(clip)(lambda x: x.clone())  # Wrong, but only above 4.


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_points_at_the_first_line_that_differs(backend):
    def grow(x):
        total = torch.zeros_like(x)
        while total.sum() < 20:
            x = x.float() * 2
            total.add_(x[:].sin() ** 2)
            y = clip(x) + 1
            total = total + y
        return total

    report = ab.verify(grow, [(torch.full((8,), 1.0),), (torch.ones(1),)], backend=backend)
    (found,) = report.differences
    assert not report and found.call == 1 and source_line(found.location) == "y = clip(x) + 1"
    assert "y = clip(x) + 1" in str(report) and "the result differs" in str(report)


def test_finds_a_difference_in_state():
    class Keeper(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(1))

        def forward(self, x):
            self.last.copy_(clip(x))
            return x

    assert "self.last differs" in str(ab.verify(Keeper(), [(torch.full((1,), 9.0),)], backend="torch"))


CALLS = 0


def test_leaves_everything_as_it_was(capsys):
    history = []

    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.count = nn.BatchNorm1d(2), 0

        def forward(self, x):
            global CALLS
            CALLS += 1
            self.count += 1
            history.append(x.sum())
            print(self.count)
            return nn.functional.dropout(self.norm(x.mul_(2)))

    model, x = Noisy(), torch.ones(4, 2).cumsum(0)
    state = torch.get_rng_state()
    report = ab.verify(model, [(x,), (x,)])
    assert report, report
    assert (CALLS, model.count, history, model.norm.num_batches_tracked, x[0, 0]) == (0, 0, [], 0, 1)
    assert torch.equal(state, torch.get_rng_state()) and capsys.readouterr().out == ""


def test_the_same_error_agrees():
    assert ab.verify(ab.jit(lambda x: x[5], backend="torch"), [(torch.ones(9),), (torch.ones(2),)])


def test_needs_tuples():
    with pytest.raises(TypeError, match="argument tuples"):
        ab.verify(piecewise, [torch.ones(2)])
