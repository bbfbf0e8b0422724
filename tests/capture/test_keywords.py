"""Keyword arguments that only some paths pass."""

import functools

import pytest
import torch
from support import agree
from torch import nn


def named(x, scale=2.0, shift=1.0):
    return (x * scale).tanh() + shift


def passes_on(*args, **kwargs):
    print(list(kwargs), kwargs.pop("shift", None), "scale" in kwargs)
    return named(*args, **kwargs)


class Layer(nn.Module):
    def forward(self, x, **kwargs):
        return passes_on(x, **kwargs)


hooked = Layer()
hooked.register_forward_pre_hook(lambda module, args, kwargs: print(list(kwargs)), with_kwargs=True)
CALLEES = {
    "named": named,
    "passed on": passes_on,
    "module": Layer(),
    "module with a hook": hooked,
    "partial": functools.partial(named, scale=5.0),
    "class": lambda x, **kwargs: list(dict(**kwargs).items()),
    "required": lambda x, scale, shift: x * scale,
    "unexpected": lambda x, shift: x + shift,
    "twice by position": lambda x, **kwargs: named(x, 4.0, **kwargs),
    "twice by name": lambda x, **kwargs: named(x, **kwargs, scale=4.0),
    "operator": lambda x, shift, **kwargs: torch.add(x, x, **{"alpha": v for v in kwargs.values()}),
}


def calling(callee):
    def function(x):
        inputs = {}
        if x.sum() > 0:
            inputs["scale"] = 3.0
        inputs["shift"] = 0.5
        return callee(x, **inputs)

    return function


@pytest.mark.parametrize("name", CALLEES)
def test_a_keyword_on_one_path(name):
    agree(calling(CALLEES[name]))


def test_the_callee_is_in_the_graph_once():
    graph = agree(calling(Layer()))._dispatcher.newest.executable.source
    assert sum("tanh" in (node.op.name, *node.attrs.values()) for node in graph.walk()) == 1


def test_two_dicts_with_conditions_of_their_own():
    def function(x):
        first, second = {}, {}
        if x.sum() > 0:
            first["scale"] = 3.0
        if len(x) > 2:
            second["shift"] = x
        return passes_on(x, **first, **second)

    agree(function)


def test_a_loop_over_a_dict_that_may_be_empty():
    def function(x):
        issues = {}
        if x.sum() < 0:
            issues["sum"] = "is negative"
        if len(issues) > 0:
            for name, issue in issues.items():
                print(name, issue)
        return x

    agree(function)
