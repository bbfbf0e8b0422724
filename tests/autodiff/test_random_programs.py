"""Gradients of random programs against eager's.

`python tests/autodiff/test_random_programs.py 500 native` runs more.
"""

import importlib.util
import random
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import anabranch as ab

HEADER = """
import torch
from torch.utils.checkpoint import checkpoint

def block(u, v, w):
    return (u @ w).sin() * v if u.sum() > 0 else u.cos()

def recurse(u, v, depth: int):
    if depth <= 0:
        return v
    return recurse(v.sin(), u, depth - 1) * recurse(u, v * 0.5, depth - 2).cos()

def program(a, b, rows, w, n: int):
    c, i = torch.ones(3, dtype=torch.float64), 0
    items, out = [b * 2], rows * 0.5
"""
EXPRESSIONS = [
    "({x} * {y}).sin()",
    "({x} + {y}).tanh()",
    "({x} @ w).sin()",
    "(w.T @ {x}).cos()",
    "{x}",
    "{x}.detach() * 0.5",
    "({x} * 0).sqrt().sin()",  # Its gradient is NaN, so it shows any contribution that should not be there.
    "rows[i % 4] * {x}.cos()",
    "out[(i + 1) % 4].clone()",
    "rows.view(3, 4)[:, i % 4] + {x}",
    "items[-1]",
    "items[i % len(items)] * 0.7",
    "torch.stack(items).mean(0)",
    "torch.cat(items)[-3:].sin()",
    "torch.where({x} > 0.123, {y}, {x}.sum().sin())",
    "checkpoint(block, {x}, {y}, w, use_reentrant=False)",
    "recurse({x}, {y}, n)",
]
STATEMENTS = [
    *["{target} = {value}"] * 5,
    "{target}, {other} = {other}, {target}",
    "items.append({value})",
    "items[0] = {value}",
    "out[i % 4] = {value}",
    "out[i % 4, 1:] += ({value})[:2]",
]


def statements(rng, depth, in_loop):
    lines = []
    for _ in range(rng.randint(1, 3) + 2 * (depth == 0)):
        (target, other), x, y = rng.sample("abc", 2), rng.choice("abc"), rng.choice("abc")
        kind, condition = rng.random() if depth < 3 else 1, rng.choice([f"{x}.sum() > 0.321", "(i + n) % 2"])
        if kind < 0.2:
            lines += [f"if {condition}:", *statements(rng, depth + 1, in_loop)]
            lines += ["else:", *statements(rng, depth + 1, in_loop)] * (rng.random() < 0.5)
        elif kind < 0.4:
            lines += ["for i in range(n):", *statements(rng, depth + 1, True)]
        elif kind < 0.48 and in_loop:
            lines += [f"if {condition}: " + rng.choice(["break", "continue", f"return {x}, {y} * 2, out"])]
        else:
            value = rng.choice(EXPRESSIONS).format(x=x, y=y)
            lines.append(rng.choice(STATEMENTS).format(target=target, other=other, value=value))
    return ["    " + line for line in lines]


def gradients(run, seed, n):
    torch.manual_seed(seed + n)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [3, 3, (4, 3), (3, 3)]]
    results = run(*inputs, n)
    used = [y for y in results[: 1 + (seed + n) % 3] if y.requires_grad]
    found = torch.autograd.grad(sum(y.sin().sum() for y in used), inputs, allow_unused=True) if used else [None] * 4
    return results, found


def check(seed, backend, folder):
    path = folder / f"program{seed}.py"
    body = statements(random.Random(seed), 0, False)
    path.write_text(HEADER + "\n".join([*body, "    return a * c, items[-1] + b, out\n"]))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    compiled = ab.jit(module.program, backend=backend)
    for n in (3, 0, 1, 2):
        wanted = gradients(module.program, seed, n)
        torch.testing.assert_close(gradients(compiled, seed, n), wanted, equal_nan=True, msg=lambda m: f"{path}: {m}")


@pytest.mark.parametrize("seed", range(16))
def test_random_program(seed, tmp_path):
    check(seed, "torch", tmp_path)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        check(seed, sys.argv[2], Path(tempfile.mkdtemp()))
