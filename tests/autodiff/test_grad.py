"""`ab.grad` and `ab.value_and_grad`, against `torch.func`."""

import collections

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import anabranch as ab

Pair = collections.namedtuple("Pair", "scale shift")


def halve(x):
    while x.abs() > 1:
        x = x.sin() + x / 2 - 1
    return x**3


def test_they_nest_through_a_loop():
    ours, theirs = ab.grad(ab.grad(halve)), torch.func.grad(torch.func.grad(halve))
    for x in (0.5, 7.0, 30.0):
        assert_close(ours(tensor(x)), theirs(tensor(x)))


def test_structures_argnums_and_aux():
    def loss(weights, x, pair, power=2):
        for layer in weights["layers"]:
            x = (x @ layer).tanh()
        return ((x * pair.scale + pair.shift) ** power).sum(), {"hidden": x}

    torch.manual_seed(0)
    weights = {"layers": [torch.randn(2, 2), torch.randn(2, 2)], "unused": torch.ones(3)}
    arguments = weights, torch.randn(3, 2), Pair(tensor(2.0), torch.randn(2))
    value, gradients = ab.value_and_grad(loss, (0, -1), has_aux=True)(*arguments, power=3)
    assert_close((gradients, value), torch.func.grad_and_value(loss, (0, -1), has_aux=True)(*arguments, power=3))
    assert type(gradients[1]) is Pair and type(gradients[0]["layers"]) is list and not value[0].requires_grad


def test_inside_a_compiled_loop_and_under_autograd():
    def descend(grad):
        def run(x, target):
            step = grad(lambda x, same: ((x - target).cosh() * same.cos()).sum())
            while (x - target).abs().max() > 0.3:
                x = x - 0.4 * step(x, x * 0.1)
            with torch.no_grad():
                return x, step(x, x)

        return run

    def observe(run):
        x, target = tensor([1.0, -1.0], requires_grad=True), tensor([0.2, 0.1], requires_grad=True)
        y, last = run(x, target)
        return y, last, last.requires_grad, torch.autograd.grad(y.sum(), [x, target])

    assert_close(observe(ab.jit(descend(ab.grad), backend="torch")), observe(descend(torch.func.grad)))


def test_an_inner_gradient_is_not_confused_with_an_outer_one():
    def outer(x):
        return x * ab.grad(lambda y: x + y)(x) + ab.grad(lambda y: tensor(1.0))(x)

    assert ab.grad(outer)(tensor(3.0)) == 1


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda: ab.grad(3), TypeError, "not of int"),
        (lambda: ab.grad(halve, [0]), TypeError, "argnums"),
        (lambda: ab.grad(halve, 1)(tensor(1.0)), RuntimeError, "1 positional"),
        (lambda: ab.grad(halve, (0, -1))(tensor(1.0)), RuntimeError, "twice"),
        (lambda: ab.grad(halve)(tensor(1)), TypeError, "torch.int64"),
        (lambda: ab.grad(halve)(1.0), TypeError, "not float"),
        (lambda: ab.grad(lambda x: x)(torch.ones(2)), RuntimeError, "no dimensions"),
        (lambda: ab.grad(halve, has_aux=True)(tensor(1.0)), RuntimeError, "pair"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()
