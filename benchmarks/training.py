"""Whole training steps and whole fits, compiled and in eager PyTorch, in one process."""

from __future__ import annotations

import argparse
import time

import torch
import torch.nn.functional as F
from torch import nn

import anabranch as ab


def adam_step():
    """A three-layer, 64-wide MLP on a batch of 32, with clipping."""
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(model.parameters(), 1e-4)

    def step(x, labels):
        optimiser.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        return loss

    return step, (torch.randn(32, 64), torch.randint(10, (32,)))


def fit_with_early_stop():
    """Logistic regression on 100 rows of 8 features. It stops after 200 steps of Adam, or once the loss is small."""

    def fit(x, y):
        weight, bias = torch.zeros(x.shape[1], requires_grad=True), torch.zeros((), requires_grad=True)
        optimiser = torch.optim.Adam([weight, bias], 0.01)
        for _ in range(200):
            optimiser.zero_grad()
            loss = F.binary_cross_entropy_with_logits(x @ weight + bias, y)
            if loss < 0.05:
                break
            loss.backward()
            optimiser.step()
        return weight.detach(), bias.detach(), loss.item()

    x = torch.randn(100, 8)
    return fit, (x, (x.sum(1) > 0).float())


def update_in_place():
    """A moving average of 300 tensors with 16 elements each."""
    averages, weights = ([torch.randn(16) for _ in range(300)] for _ in range(2))

    def update():
        for average, weight in zip(averages, weights, strict=True):
            average.lerp_(weight, 0.01)
        return averages[0]

    return update, ()


WORKLOADS = {workload.__name__: workload for workload in (adam_step, fit_with_early_stop, update_in_place)}


def seconds(function, args, clock, duration=0.1):
    calls, start = 0, clock()
    while (elapsed := clock() - start) < duration:
        function(*args)
        calls += 1
    return elapsed / calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--process-time", action="store_true", help="for a busy machine, with one thread")
    options = parser.parse_args()
    clock = time.process_time if options.process_time else time.perf_counter
    print(f"{'workload':22}{'eager, µs':>12}{'compiled, µs':>14}{'ratio':>8}{'first calls, s':>16}")
    for name in options.names or WORKLOADS:
        torch.manual_seed(0)
        eager, args = WORKLOADS[name]()
        torch.manual_seed(0)
        compiled, start = ab.jit(WORKLOADS[name]()[0], backend=options.backend), time.perf_counter()
        for _ in range(4):
            torch.testing.assert_close(compiled(*args), eager(*args), rtol=1e-3, atol=1e-4)
        ab.wait_for_compilation()
        ab.wait_for_compilation()
        first = time.perf_counter() - start
        rounds = [(seconds(eager, args, clock), seconds(compiled, args, clock)) for _ in range(5)]
        theirs, ours = map(min, zip(*rounds, strict=True))
        print(f"{name:22}{theirs * 1e6:12.0f}{ours * 1e6:14.0f}{theirs / ours:7.1f}×{first:16.1f}", flush=True)


if __name__ == "__main__":
    main()
