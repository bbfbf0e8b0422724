"""What becomes of an exception inside an operator's definition."""

import dataclasses

import pytest
import torch

import anabranch as ab
from anabranch.torchlib.registry import DEFINITIONS


@pytest.mark.parametrize("kind", [TypeError, KeyError, AssertionError, ZeroDivisionError])
def test_a_broken_definition_is_reported_and_pytorch_answers(kind, monkeypatch, reported_faults):
    def broken(x):
        raise kind("planted")

    monkeypatch.setitem(DEFINITIONS, torch.tanh, dataclasses.replace(DEFINITIONS[torch.tanh], emit=broken))
    x = torch.tensor([0.5, -2.0])
    with pytest.warns(ab.InternalWarning, match="definition of torch.tanh failed.*planted"):
        assert torch.equal(ab.jit(lambda x: torch.tanh(x), backend="torch")(x), x.tanh())
    reported_faults.clear()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: torch.softmax(None, 0),
        lambda x: torch.matmul(x, "x"),
        lambda x: x.sum(colour=1),
        lambda x: torch.cumsum(x),
        lambda x: torch.lt(2, x),
        lambda x: torch.atan2(x, x.size(0)),
        lambda x: torch.cat([x, None]),
    ],
)
def test_a_wrong_call_raises_eagers_error_and_is_no_fault(wrong):
    for function in (wrong, ab.jit(wrong, backend="torch")):
        with pytest.raises(TypeError):
            function(torch.ones(3))


def test_an_overload_without_a_definition_is_no_fault():
    x = torch.zeros(3, dtype=torch.int8)
    assert ab.jit(lambda x: x.random_(), backend="torch")(x).min() >= 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.einsum(x, [0], []),
        lambda x: (x > 0).scatter_reduce(0, torch.tensor([1, 1]), x < 0, "amax", include_self=False),
        lambda x: (x > 0).scatter_reduce(0, torch.tensor([1, 1]), x != 0, "amin", include_self=False),
    ],
)
def test_rare_forms_are_no_fault(function):
    x = torch.tensor([1.0, -2.0])
    assert torch.equal(ab.jit(function, backend="torch")(x), function(x))
