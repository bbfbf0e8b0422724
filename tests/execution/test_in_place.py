"""The torch executor updates in place only what nothing else refers to, whatever the interpreter counts."""

import sys

import pytest
import torch
from support import agree

import anabranch as ab

kept = []


@ab.eager
def keep(x):
    kept.append(x)


def replaced(x, at, value):
    """Unlike `x[at] = value`, this leaves `x` as it is."""
    return x.index_put((torch.tensor([at]),), torch.ones(1) * value)


def earlier_value(x):
    y = x + 1
    return replaced(y, 0, 9), y


def carried_view(x):
    y, first, total = x + 1, x[0], x[0]
    for i in range(x.size(0)):
        y = replaced(y, 0, i)
        total, first = total + first, y[0]
    return total


def either_tensor(x):
    a, b = x + 1, x + 2
    chosen = a if x[0] > 0 else b
    return replaced(chosen, 0, 9), a, replaced(b, 0, 7)


def twice_carried(x):
    a = b = x + 1
    for i in range(x.size(0)):
        a = replaced(a, i, b.sum())
    return a, b


def history(x):
    y, seen = x + 1, []
    for i in range(x.size(0)):
        y = replaced(y, i, i)
        seen.append(y)
    return seen


def picked_by_a_tensor(x):
    table = torch.stack([x, x])
    return replaced(table[(x[0] > 0).long()], 0, 9), table


def descend(y, at):
    if at >= y.size(0):
        return y
    return descend(replaced(y, at, 9), at + 1) + y


def recursion(x):
    return descend(x, int(x.abs().sum() * 0))


@pytest.fixture(params=[False, True], ids=["plain", "traced"])
def tracer(request):
    """A debugger reads the locals of each frame, which changes their reference counts."""

    def trace(frame, event, argument):
        return trace if frame.f_code.co_filename == "<anabranch graph>" and frame.f_locals else None

    before = sys.gettrace()
    sys.settrace(trace if request.param else before)
    yield
    sys.settrace(before)


@pytest.mark.parametrize(
    "function", [earlier_value, carried_view, either_tensor, twice_carried, history, picked_by_a_tensor, recursion]
)
def test_shared_memory_is_left_alone(function, tracer):
    agree(function)


def test_what_python_was_given_is_left_alone():
    def lend(x):
        y = x + 1
        keep(y)
        return replaced(y, 0, 9)

    assert ab.jit(lend, backend="torch")(torch.zeros(2)).tolist() == [9, 1] and kept.pop().tolist() == [1, 1]


def fill_sometimes(x):
    y, seen = x.clone(), []
    for i in range(x.size(0)):
        for _ in range(i % 3):
            if x[i] > 0:
                y[i] = y[i - 1]
        seen.append(y.sum())
        y.view(-1, 2)[0] += seen[-1] * 0
    return y, seen


def test_loops_with_branches_copy_no_more_for_more_trips(monkeypatch, tracer):
    compiled, sizes, clone = ab.jit(fill_sometimes, backend="torch"), [], torch.Tensor.clone
    compiled(torch.ones(4))
    monkeypatch.setattr(torch.Tensor, "clone", lambda x: sizes.append(x.numel()) or clone(x))
    got = compiled(torch.arange(40.0))
    assert sizes.count(40) <= 2
    torch.testing.assert_close(got, fill_sometimes(torch.arange(40.0)))
