"""Autograd lets a program write no leaf that requires grad, and freeze nothing but a leaf."""

import pytest
import torch
from scripts import agree


def written(x):
    leaf = x.detach().clone().requires_grad_()
    leaf += 1
    return leaf


def written_in_part(x):
    leaf = x.detach().clone().requires_grad_()
    leaf[1:] *= 2
    return leaf


def written_unless_it_has_a_history(x):
    y = (x * 2).requires_grad_()
    y += 1
    return y * x


def written_without_gradients(x):
    leaf = x.detach().clone().requires_grad_()
    with torch.no_grad():
        leaf += 1
    leaf.data.mul_(2)
    leaf.detach().sub_(3)
    return leaf * x


def written_while_frozen(x):
    leaf = x.detach().clone().requires_grad_()
    leaf.requires_grad_(False)
    leaf += 1
    return leaf * x


def written_and_caught(x):
    leaf = x.detach().clone().requires_grad_()
    try:
        leaf += 1
    except RuntimeError:
        x = x * 3
    return leaf * x


def frozen(x):
    y = x * 2
    y.requires_grad = False
    return y + x


def frozen_view(x):
    with torch.no_grad():
        y = x * 2
    return y[1:].requires_grad_(False) + x[1:]


def frozen_under_another_name(x):
    leaf = torch.zeros_like(x, requires_grad=True).contiguous()
    return leaf.requires_grad_(False) + x


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        written,
        written_in_part,
        written_unless_it_has_a_history,
        written_without_gradients,
        written_while_frozen,
        written_and_caught,
        frozen,
        frozen_view,
        frozen_under_another_name,
    ],
)
def test_the_result_or_the_error_is_eagers(function, requires_grad):
    def script(jit):
        try:
            return jit(function)(torch.arange(3.0).requires_grad_(requires_grad))
        except RuntimeError as error:
            assert type(error) is RuntimeError and "leaf" in str(error)
            return "rejected"

    agree(script)
