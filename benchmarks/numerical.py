"""Times numerical programs under `ab.jit` beside eager: a sampler, phase recovery, and large factorisations.

The two take turns in one process. Both start each call from the same seed, and must give the same result.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions

import anabranch as ab

WARM_UP, TIMED = 6, 9


def metropolis(data: Tensor, steps: int) -> Tensor:
    """Samples the mean and the log of the deviation of some data, with the distributions' default validation."""

    def log_posterior(point: Tensor) -> Tensor:
        prior = distributions.Normal(0.0, 10.0).log_prob(point).sum()
        return prior + distributions.Normal(point[0], point[1].exp()).log_prob(data).sum()

    point = torch.zeros(2)
    height, chain = log_posterior(point), []
    for _ in range(steps):
        proposal = distributions.Normal(point, 0.2).sample()
        proposed = log_posterior(proposal)
        if distributions.Uniform(0.0, 1.0).sample().log() < proposed - height:
            point, height = proposal, proposed
        chain.append(point)
    return torch.stack(chain)


def griffin_lim(magnitudes: Tensor, window: Tensor, sound: Tensor, rounds: int) -> Tensor:
    """Finds a sound with this spectrogram, from a first guess."""
    for _ in range(rounds):
        phases = torch.stft(sound, 400, 100, window=window, return_complex=True).angle()
        sound = torch.istft(torch.polar(magnitudes, phases), 400, 100, window=window, length=len(sound))
    return sound


def one_second_of_sound() -> tuple[Any, ...]:
    window, sound = torch.hann_window(400), torch.randn(16000) / 10
    magnitudes = torch.stft(sound, 400, 100, window=window, return_complex=True).abs()
    return magnitudes, window, sound + torch.randn(16000) / 20, 32


def solve(a: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.solve(a, b)


def svd(a: Tensor) -> Any:
    return torch.linalg.svd(a)


# Each function, with what makes its arguments.
WORKLOADS: dict[Callable[..., Any], Callable[[], tuple[Any, ...]]] = {
    metropolis: lambda: (torch.randn(50) * 2 + 1, 500),
    griffin_lim: one_second_of_sound,
    solve: lambda: (torch.randn(1000, 1000) + 50 * torch.eye(1000), torch.randn(1000)),
    svd: lambda: (torch.randn(1000, 1000),),
}


def measure(function: Callable[..., Any], arguments: tuple[Any, ...], clock: Callable[[], float]) -> list[float]:
    """The median seconds of a warm call, in eager and compiled."""
    subjects = function, ab.jit(function)
    times: list[list[float]] = [[], []]
    for call in range(WARM_UP + TIMED):
        results = []
        for subject, spent in zip(subjects, times, strict=True):
            torch.manual_seed(call)
            start = clock()
            results.append(subject(*arguments))
            spent.append(clock() - start)
        torch.testing.assert_close(results[1], results[0], rtol=5e-3, atol=5e-3)
        ab.wait_for_compilation()
    return [statistics.median(spent[WARM_UP:]) for spent in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to run; all by default")
    parser.add_argument("--cpu-time", action="store_true", help="count the time of all threads, not the wall clock's")
    options = parser.parse_args()
    print(f"{'warm ms':16}{'eager':>10}{'jit':>10}{'lead':>8}")
    for function, example in WORKLOADS.items():
        if function.__name__ in (options.names or [function.__name__]):
            torch.manual_seed(0)
            eager, ours = measure(function, example(), time.process_time if options.cpu_time else time.perf_counter)
            print(f"{function.__name__:16}{eager * 1e3:10.2f}{ours * 1e3:10.2f}{eager / ours:8.2f}", flush=True)


if __name__ == "__main__":
    main()
