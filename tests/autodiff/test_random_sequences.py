"""Random modules that keep state, under random sequences of calls, hooks and backward passes, against eager.

`python tests/autodiff/test_random_sequences.py 200 torch` runs more.
"""

import importlib.util
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import anabranch as ab

HEADER = """
import torch
from torch.utils.checkpoint import checkpoint

class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.3, 0.3)

def recurse(u, v, depth: int):
    return recurse(v.sin(), u, depth - 1) if depth > 0 else u

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.u, self.v = (torch.nn.Parameter(torch.randn(2, dtype=torch.float64)) for _ in range(2))
        self.kept = torch.ones(2, dtype=torch.float64)

    def forward(self, a, b, n: int):
        c = torch.ones(2, dtype=torch.float64)
        items = [a.cos()]
"""
EXPRESSIONS = [
    "({x} * {y}).sin()",
    "({x} * self.u).tanh()",
    "({x} * self.v).sin()",
    "({x} + self.kept).sin()",
    "({x} + self.kept.detach()).sin()",
    "{x}",
    "{x}.clone().sin()",
    "{x}.detach().cos()",
    "{x}.detach().cos().requires_grad_()",
    "Clipped.apply({x}).sin()",
    "items[-1]",
    "torch.stack(items).sum(0).sin()",
    "checkpoint(lambda t: t.sin().sin(), {x}, use_reentrant=False)",
    "recurse({x}, {y}, n)",
]
STATEMENTS = [*["{target} = {value}"] * 4, "self.kept = {value}", "items.append({value})"]
HOOKS = [lambda g: None, lambda g: g * 3, lambda g: g.clamp(-0.2, 0.2)]


def statements(rng, depth):
    lines = []
    for _ in range(rng.randint(1, 2) + 2 * (depth == 0)):
        kind, x, y = rng.random() if depth < 2 else 1, rng.choice("abc"), rng.choice("abc")
        if kind < 0.2:
            lines += [f"if {x}.sum() > 0.321:", *statements(rng, depth + 1)]
        elif kind < 0.35:
            lines += ["for _ in range(n):", *statements(rng, depth + 1)]
        else:
            value = rng.choice(EXPRESSIONS).format(x=x, y=y)
            lines.append(rng.choice(STATEMENTS).format(target=rng.choice("abc"), value=value))
    return ["    " + line for line in lines]


def model_class(seed, folder):
    rng, path = random.Random(seed), folder / f"model{seed}.py"
    results = rng.sample(["a", "b", "c", "(a * c).sum()", "(b * self.u).sum()", "items"], rng.randint(1, 3))
    body = [*statements(rng, 0), f"    return ({', '.join(results)},)"]
    path.write_text(HEADER + "".join(f"    {line}\n" for line in body))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model


def play(model, call, seed):
    """Yields what each step shows. It ends where a backward pass meets a graph that an earlier one has freed."""
    rng, heard = random.Random(seed), defaultdict(list)
    leaves = [model.u, model.v, *(torch.randn(2, dtype=torch.float64, requires_grad=True) for _ in range(2))]
    pool = [*leaves, torch.randn(2, dtype=torch.float64)]
    retained = []
    for step in range(16):
        tracked, kind = [x for x in pool if x.requires_grad], rng.random() if step else 0
        if kind < 0.3:
            results = call(*rng.sample([x for x in pool[2:] if x.dim()], 2), rng.randint(0, 3))
            results = [y for each in (*results, model.kept) for y in (each if type(each) is list else [each])]
            pool += [y for y in {id(y): y for y in results}.values() if not any(y is x for x in pool)]
            yield "call", [(y.detach(), y.requires_grad, y.is_leaf) for y in results], len(pool)
        elif kind < 0.45:
            change = rng.choice(HOOKS)
            rng.choice(tracked).register_hook(lambda g, step=step, change=change: heard[step].append(g) or change(g))
        elif kind < 0.55:
            retained.append(rng.choice(tracked))
            retained[-1].retain_grad()
        elif kind < 0.6:
            model.kept = model.kept.detach()
        else:
            loss = sum(y.sin().sum() for y in rng.sample(tracked[-6:], rng.randint(1, 2)))
            keeps = rng.random() < 0.8
            if kind < 0.8:
                loss.backward(retain_graph=keeps)
                found = [x.grad for x in tracked if x.is_leaf or any(x is y for y in retained)]
            else:
                found = torch.autograd.grad(loss, rng.sample(tracked, 3), retain_graph=keeps, allow_unused=True)
            yield "backward", [g if g is None else g.clone() for g in found], dict(heard)
            heard.clear()


def check(seed, backend, folder):
    make = model_class(seed, folder)
    torch.manual_seed(seed)
    reference, model = make(), make()
    compiled = ab.jit(model, backend=backend)
    for script in range(6):
        wanted = []
        for each in (reference, model):
            torch.manual_seed(script)
            fresh = make()
            each.u, each.v, each.kept = fresh.u, fresh.v, fresh.kept
            if each is reference:
                try:
                    wanted.extend(play(reference, reference, seed * 6 + script))
                except RuntimeError as error:
                    assert "second time" in str(error)
                continue
            for step, (want, got) in enumerate(zip(wanted, play(model, compiled, seed * 6 + script), strict=False)):
                where = f"{folder}/model{seed}.py, script {script}, {want[0]} {step}"
                torch.testing.assert_close(got[1:], want[1:], msg=lambda text: f"{where}: {text}")


@pytest.mark.parametrize("seed", range(8))
def test_random_sequence(seed, tmp_path):
    check(seed, "torch", tmp_path)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        check(seed, sys.argv[2], Path(tempfile.mkdtemp()))
