"""Hooks that a call registers and removes itself."""

import pytest
import torch
from torch import nn

import anabranch as ab


def double(module, args, output):
    return output * 2


def collects_features(model, x):
    seen = {}
    handles = [
        layer.register_forward_hook(lambda module, args, output, name=name: seen.update({name: output}))
        for name, layer in model.named_children()
    ]
    try:
        model(x)
    finally:
        for handle in handles:
            handle.remove()
    return seen, model(x * 2)


def ablates_each_unit(model, x):
    scores = []
    for unit in range(len(x)):

        def silence(module, args, output, unit=unit):
            return output.index_fill(1, torch.tensor([unit]), 0)

        with model[1].register_forward_hook(silence):
            scores.append(model(x).sum())
    return torch.stack(scores), model(x)


def hooks_on_one_path(model, x):
    handle = model[2].register_forward_pre_hook(lambda module, args: args[0] * 3) if len(x) > 2 else None
    y = model(x)
    if handle is not None:
        handle.remove()
    return y, model(x)


def hooks_every_module(model, x):
    with nn.modules.module.register_module_forward_hook(double):
        y = model(x)
    return y, model(x)


def leaves_a_hook(model, x):
    model[1].register_forward_hook(double)
    return model(x)


def leaves_a_hook_on_one_path(model, x):
    handle = model[1].register_forward_hook(double)
    if x.sum() > 100:
        handle.remove()


def calls_python_meanwhile(model, x):
    with model[1].register_forward_hook(double):
        run_as_python(model, x)


def piles_up_hooks(model, x):
    for _ in range(len(x)):
        handle = model[1].register_forward_hook(double)
    handle.remove()


run_as_python = ab.eager(lambda model, x: print(model(x)))


@pytest.fixture
def model():
    made = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    made[1].register_forward_hook(lambda module, args, output: output + 1)
    return made


@pytest.mark.parametrize("program", [collects_features, ablates_each_unit, hooks_on_one_path, hooks_every_module])
def test_a_hook_acts_until_it_is_removed(program, model):
    compiled = ab.jit(program, backend="torch")
    for count in (2, 4, 3):
        x = torch.randn(count, 3)
        torch.testing.assert_close(compiled(model, x), program(model, x))
    assert compiled.captures == 1


@pytest.mark.parametrize("program", [leaves_a_hook, leaves_a_hook_on_one_path, calls_python_meanwhile, piles_up_hooks])
def test_a_hook_that_python_would_see_is_refused(program, model):
    x = torch.randn(2, 3)
    before = model(x)
    with pytest.raises(ab.CaptureError, match=r"(?s)(still in place|keeps growing).*test_hooks.py"):
        ab.jit(program, backend="torch")(model, x)
    assert torch.equal(model(x), before)


def test_a_hook_that_goes_before_the_others_is_refused(model):
    def program(x):
        with model[0].register_forward_hook(double), model[0].register_forward_hook(double, prepend=True):
            return model(x)

    with pytest.raises(ab.CaptureError, match="before others"):
        ab.jit(program, backend="torch")(torch.ones(1, 3))
