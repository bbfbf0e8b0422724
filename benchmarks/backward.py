"""How the time and memory of training through a loop grow with its trip count. Linear growth is a constant per step.

Memory is the growth of the process's peak resident size, so each program runs in a process of its own.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils.checkpoint import checkpoint

import anabranch as ab

STEPS = (100, 1_000, 10_000)
BATCH, WIDTH = 8, 64


def carried(x, weight):
    h = x[0]
    for _ in range(len(x)):
        h = torch.tanh(h @ weight) + 0.1 * h
    return h.sum()


def read_and_written(x, weight):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = torch.tanh(x[t] + out[t - 1].clone() @ weight)
    return out.sum()


def appended(x, weight):
    states = [x[0]]
    for t in range(len(x)):
        states.append(torch.tanh(x[t] + states[-1] @ weight))
    return torch.stack(states).sum()


def _deep(h, weight):
    for _ in range(4):
        h = torch.tanh(h @ weight)
    return h


def deep(x, weight):
    h = x[0]
    for t in range(len(x)):
        h = _deep(h + x[t], weight)
    return h.sum()


def deep_checkpointed(x, weight):
    h = x[0]
    for t in range(len(x)):
        h = checkpoint(_deep, h + x[t], weight, use_reentrant=False)
    return h.sum()


PROGRAMS = {f.__name__: f for f in (carried, read_and_written, appended, deep, deep_checkpointed)}


def arguments(steps: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    weight = torch.nn.init.orthogonal_(torch.empty(WIDTH, WIDTH))
    return [torch.randn(steps, BATCH, WIDTH, requires_grad=True), weight.requires_grad_()]


def peak_kilobytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)


def measure(name: str, backend: str) -> list[tuple[float, float, float]]:
    """For each trip count: microseconds forward, microseconds backward and kilobytes, all for one step."""
    eager, small = PROGRAMS[name], arguments(5)
    compiled = ab.jit(eager, backend=backend)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*small), small) for f in (compiled, eager)), rtol=1e-3, atol=1e-3
    )
    for _ in range(8):  # Native code is compiled again for the first sizes that recur, which takes memory too.
        torch.autograd.grad(compiled(*small), small)
    ab.wait_for_compilation()
    inputs = [arguments(steps) for steps in STEPS]
    start, rows = peak_kilobytes(), []
    for steps, each in zip(STEPS, inputs, strict=True):
        samples = []
        for _ in range(max(3, 1000 // steps)):
            before = time.perf_counter()
            loss = compiled(*each)
            middle = time.perf_counter()
            torch.autograd.grad(loss, each)
            samples.append((middle - before, time.perf_counter() - middle))
        forward, backward = (1e6 * min(column) / steps for column in zip(*samples, strict=True))
        rows.append((forward, backward, (peak_kilobytes() - start) / steps))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--backend", choices=["native", "torch"], default="native")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.programs) - PROGRAMS.keys():
        parser.error(f"no program {', '.join(sorted(unknown))}")
    if options.child:
        print(json.dumps(measure(options.programs[0], options.backend)))
        return
    print(
        "| Program | Steps | Forward, µs a step | Backward, µs a step | Peak memory, kB a step |\n|---|--:|--:|--:|--:|"
    )
    for name in options.programs:
        command = [sys.executable, str(Path(__file__)), name, "--backend", options.backend, "--child"]
        rows = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        for steps, (forward, backward, memory) in zip(STEPS, rows, strict=True):
            print(f"| {name} | {steps:,} | {forward:.1f} | {backward:.1f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
