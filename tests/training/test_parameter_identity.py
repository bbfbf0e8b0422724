"""A parameter stays the object that it is: as a key, with its attributes, and with its class."""

import pytest
import torch
from torch import nn

import anabranch as ab


def tagged():
    model = nn.Linear(2, 2)
    nn.init.ones_(model.weight)
    nn.init.ones_(model.bias)
    model.weight.rate = 0.5
    return model


def test_after_its_data_is_set():
    def make():
        model, counts = tagged(), {}
        masks, decayed = {model.weight: torch.eye(2)}, {model.bias}

        def f():
            for p in model.parameters():
                p.data = p.data * 2
                counts[id(p)] = counts.get(id(p), 0) + 1
                if p in masks:
                    p.data.mul_(masks[p])
            facts = [(getattr(p, "rate", 1), p in decayed, isinstance(p, nn.Parameter)) for p in model.parameters()]
            return facts, list(counts.values()), model.weight.tolist()

        return f

    compiled, eager = ab.jit(make(), backend="torch"), make()
    assert [compiled() for _ in range(3)] == [eager() for _ in range(3)]


def test_in_a_list_argument():
    def f(tensors):
        return [(getattr(x, "rate", 1), isinstance(x, nn.Parameter)) for x in tensors]

    compiled = ab.jit(f, backend="torch")
    for tensors in ([torch.ones(2, 2)] * 2, [tagged().weight, torch.ones(2, 2)]):
        assert compiled(tensors) == f(tensors)


@pytest.mark.parametrize(
    "ask", [lambda x: hasattr(x, "rate"), lambda x: isinstance(x, nn.Parameter), lambda x: type(x)]
)
def test_picked_at_run_time(ask):
    model = tagged()
    with pytest.raises(ab.CaptureError, match="known only at run time"):
        ab.jit(lambda x: ask(model.weight if x.sum() > 0 else x), backend="torch")(torch.ones(2, 2))


@pytest.mark.parametrize("move", [lambda m, x: m.to(x.device), lambda m, x: m.to(x), lambda m, x: m.cpu().float()])
def test_a_module_is_moved_to_where_it_is(move):
    model, x = tagged(), torch.ones(2)
    ab.jit(lambda x: move(model, x)(x).sum().backward(), backend="torch")(x)
    assert model.weight.grad.tolist() == [[1, 1], [1, 1]]


def test_a_step_adds_nothing_to_the_defaults():
    model = tagged()
    optimiser = torch.optim.Adafactor(model.parameters())
    before = dict(optimiser.defaults)
    model(torch.ones(2)).sum().backward()
    ab.jit(lambda: optimiser.step(), backend="torch")()
    assert optimiser.defaults == before


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize(("fails_at", "flags"), [(0, (True, False)), (1, (False, False)), (2, (True, True))])
def test_a_failure_leaves_the_flags_as_they_were_then(backend, fails_at, flags):
    model, x = tagged(), torch.ones(2)

    def f(x, at):
        assert at != 0
        model.requires_grad_(False)
        assert at != 1
        model.requires_grad_(True)
        x.requires_grad_()
        assert at != 2
        return model(x)

    with pytest.raises(AssertionError):
        ab.jit(f, backend=backend)(x, fails_at)
    assert (model.weight.requires_grad, x.requires_grad) == flags


def test_a_picked_parameter_is_not_kept_as_a_plain_attribute():
    module = torch.nn.Linear(2, 2)

    def f(x):
        h = module.bias
        for row in x:
            h = h * row
        module.last = h

    compiled = ab.jit(f, backend="torch")
    compiled(torch.full((2, 2), 2.0))
    torch.testing.assert_close(module.last, module.bias * 4)
    with pytest.raises(ab.CaptureError, match="is a `Parameter`"):
        compiled(torch.ones(0, 2))


@pytest.mark.parametrize(("limit", "flag"), [(0, False), (1, True)])
def test_a_program_that_fails_leaves_an_argument_as_it_was_then(limit, flag, tmp_path):
    def f(x, limit):
        assert limit > 0
        x.requires_grad_()
        assert limit > 1
        return torch.autograd.grad(x.square().sum(), x)[0]

    ab.capture(f, torch.ones(2), 2).save(tmp_path / "f.abp")
    x = torch.ones(2)
    with pytest.raises(AssertionError):
        ab.load(tmp_path / "f.abp", backend="torch")(x, limit)
    assert x.requires_grad is flag
