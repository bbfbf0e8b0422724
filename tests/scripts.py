"""Plays a script with and without `ab.jit`, and compares what it saw."""

import torch
from observe import require_same, snapshot

import anabranch as ab


def agree(script, backend="torch", captures=None, tolerance=1e-3):
    made = []

    def jit(target):
        made.append(ab.jit(target, backend=backend))
        return made[-1]

    torch.manual_seed(0)
    want = snapshot(script(lambda target: target))
    torch.manual_seed(0)
    require_same(snapshot(script(jit)), want, tolerance, "seen")
    assert captures is None or all(each.captures <= captures for each in made), [each.recaptures for each in made]


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


def standing(module):
    return [
        (p.detach().clone(), p.requires_grad, None if p.grad is None else p.grad.clone()) for p in module.parameters()
    ]
