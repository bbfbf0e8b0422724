"""Random functions whose results are views of each other and of their arguments, against eager.

After the call come hooks, writes and backward passes.
`python tests/autodiff/test_random_aliases.py 500 torch` runs more.
"""

import importlib.util
import inspect
import random
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

import anabranch as ab

# Nothing here saves a tensor for the backward pass, so any of them may be written.
STATEMENTS = [
    *["{z} = {x} * 2 + {y} * 0.5"] * 3,
    "{z} = {x} + w",
    "{z} = {x}[:]",
    "{z} = {x}.view(1, 2)[0]",
    "{z} = {x}",
    "{z} = {x}.detach()",
    "wide = torch.cat([{x}, {y} * 3]); {z} = wide[1:3]",
    "{z} = wide[:2]",
    "{z} = wide[::2]",
    "{z} = wide[1:][1:]",
    "{z} = wide.unfold(0, 2, 1)[1]",
]
WRITES = ["{x}.add_({y} * 0.25)", "{x}.mul_(1.5)", "{x}.copy_(w * 2)", "wide[1:].sub_(1)"]
BRANCHES = ["if n: {z} = {x}", "if n: {z} = {x}[:]", "for _ in range(n): {z} = {x} * 0.5 + {y}"]


def function(seed, folder):
    rng, path = random.Random(seed), folder / f"aliases{seed}.py"
    choices = STATEMENTS + WRITES * (seed % 2) + BRANCHES * (seed % 4 > 1)
    lines = ["c, d, wide = a * 2, b + w, torch.cat([a, b])"]
    for _ in range(rng.randint(2, 6)):
        lines.append(rng.choice(choices).format(**{name: rng.choice("abcd") for name in "xyz"}))
    results = rng.sample(
        ["a", "b", "c", "d", "wide", "(a + c).sum()", "(b - d).sum()", "c[0]", "wide.unfold(0, 2, 1)"],
        rng.randint(2, 5),
    )
    lines.append(f"return {', '.join(results)}")
    path.write_text("import torch\ndef f(a, b, w, n: int):\n" + "".join(f"    {line}\n" for line in lines))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.f


def renew(tensors):
    """PyTorch crashes if it has to make the node of a view anew while it adds a hook."""
    return [x.grad_fn for x in tensors]


def play(f, seed):
    """Yields what each step shows."""
    rng, heard, hooked, retained = random.Random(seed), defaultdict(list), [], []
    torch.manual_seed(seed)
    w, start = torch.randn(2, requires_grad=True), torch.randn(5, requires_grad=True)
    whole = start * 1
    a = rng.choice([start[:2] * 1, whole[:2], whole[:3:2]])
    b = rng.choice([start[2:4] * 1, start[1:3] * 2, whole[3:], whole[1:3], torch.ones(2)])
    if rng.random() < 0.2:
        hooked.append(a)
        a.register_hook(lambda g: heard["a"].append(g) or g * 3)
    results = f(a, b, w, rng.randint(0, 2))
    pool = [*results, a, b, whole]
    renew(pool if inspect.isfunction(f) else [a, b])
    yield [(y.detach().clone(), y.requires_grad) for y in pool]
    for step in range(6):
        tracked, kind = [x for x in pool if x.requires_grad], rng.random()
        if kind < 0.2:
            hooked.append(rng.choice(tracked))
            hooked[-1].register_hook(lambda g, step=step: heard[step].append(g) or g * 3)
        elif kind < 0.3:
            retained.append(rng.choice(tracked))
            retained[-1].retain_grad()
        elif kind < 0.4 and not hooked:  # A write makes PyTorch forget the hooks of views.
            rng.choice([x for x in tracked if x.dim() < 2]).mul_(2).add_(w[0])
            renew(pool)
            yield [y.detach().clone() for y in pool]
        else:
            ends = [y for y in results if y.requires_grad] or [whole]
            loss = sum(y.sin().sum() for y in rng.sample(ends, min(len(ends), rng.randint(1, 2))))
            if kind < 0.6:
                loss.backward(retain_graph=True)
                found = [x.grad for x in (w, start, *retained)]
            else:
                inputs = rng.sample([*tracked, w, start], rng.randint(1, 2))
                found = torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)
            yield [g if g is None else g.clone() for g in found], dict(heard)
            heard.clear()


def check(seed, backend, folder):
    f, outcomes = function(seed, folder), Counter()
    compiled = ab.jit(f, backend=backend)
    for script in range(seed * 12, seed * 12 + 12):
        wanted = []
        try:
            wanted.extend(play(f, script))
        except RuntimeError:
            outcomes["eager fails"] += 1
        try:
            for step, (want, got) in enumerate(zip(wanted, play(compiled, script), strict=False)):
                where = f"{folder}/aliases{seed}.py, script {script}, step {step}"
                torch.testing.assert_close(got, want, msg=lambda text: f"{where}: {text}")
            outcomes["same"] += 1
        except ab.Error:
            outcomes["refused"] += 1
    return outcomes


@pytest.mark.parametrize("seed", range(40))
def test_random_aliases(seed, tmp_path):
    outcomes = check(seed, "torch", tmp_path)
    assert seed % 4 or not outcomes["refused"]


if __name__ == "__main__":
    print(sum((check(seed, sys.argv[2], Path(tempfile.mkdtemp())) for seed in range(int(sys.argv[1]))), Counter()))
