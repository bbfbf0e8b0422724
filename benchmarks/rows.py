"""Per-row control flow against computing every side for every row: `python benchmarks/rows.py`.

All figures are ratios from one run. Each contender's result is checked first.
"""

import argparse
import time

import numpy as np
import torch
from torch import nn

import anabranch as ab


def best_times(contenders, seconds):
    """The least time of each, from rounds that take turns so that a slow spell hits them all."""
    want = np.asarray(next(iter(contenders.values()))())
    for name, run in contenders.items():
        np.testing.assert_allclose(np.asarray(run()), want, rtol=2e-3, atol=2e-3, err_msg=name)
        for _ in range(4):
            run()
    ab.wait_for_compilation()
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(5):
        for name, run in contenders.items():
            end = time.perf_counter() + seconds / 5
            while (start := time.perf_counter()) < end:
                run()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


def report(title, contenders, seconds):
    times = best_times(contenders, seconds)
    first = next(iter(times.values()))
    print(title)
    for name, taken in times.items():
        print(f"  {name:<28}{taken * 1e3:9.3f} ms {first / taken:7.2f}x")


def rare_side(rows, width):
    expensive = nn.Sequential(nn.Linear(width, 8 * width), nn.GELU(), nn.Linear(8 * width, width))
    x, mask = torch.randn(rows, width), torch.randperm(rows) < rows // 20

    def routed(mask, x):
        return ab.cond_rows(mask, expensive, torch.relu, x)

    compiled = ab.jit(routed)
    return {
        "torch.where": lambda: torch.where(mask[:, None], expensive(x), torch.relu(x)),
        "cond_rows, eager": lambda: routed(mask, x),
        "cond_rows, compiled": lambda: compiled(mask, x),
    }


def iterate(x, steps, weight):
    for _ in range(steps):
        x = torch.tanh(x @ weight)
    return x


def recurrence(rows, width):
    return torch.randn(rows, width), torch.randn(width, width) / width**0.5


def skewed_counts(rows, width):
    import jax

    def iterate_in_jax(x, steps, weight):
        step = lambda state: (state[0] + 1, jax.numpy.tanh(state[1] @ weight))  # noqa: E731
        return jax.lax.while_loop(lambda state: state[0] < steps, step, (0, x))[1]

    (x, weight), steps = recurrence(rows, width), torch.where(torch.randperm(rows) < rows // 20, 40, 2)
    ours, theirs = ab.batch(iterate, (0, 0, None)), jax.jit(jax.vmap(iterate_in_jax, (0, 0, None)))
    arrays = [jax.numpy.asarray(tensor.numpy()) for tensor in (x, steps, weight)]
    return {"jax.vmap": lambda: theirs(*arrays).block_until_ready(), "batch": lambda: ours(x, steps, weight)}


def equal_counts(rows, width):
    (x, weight), steps = recurrence(rows, width), torch.full((rows,), 20)
    ours, by_hand = ab.batch(iterate, (0, 0, None)), ab.jit(iterate)
    return {
        "by hand, compiled": lambda: by_hand(x, 20, weight),
        "by hand, eager": lambda: iterate(x, 20, weight),
        "batch": lambda: ours(x, steps, weight),
    }


CASES = {
    "rare": ("5% of the rows take an expensive side", rare_side),
    "skewed": ("5% of the rows take 40 steps, the rest 2", skewed_counts),
    "equal": ("every row takes 20 steps", equal_counts),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contender")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        for title, make in map(CASES.get, options.cases):
            report(title, make(options.rows, options.width), options.seconds)


if __name__ == "__main__":
    main()
