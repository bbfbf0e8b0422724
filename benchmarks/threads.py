"""How native programs use threads and memory, and the large kernels beside eager. Every figure is from this run.

python benchmarks/threads.py [threads] [overlap] [iterations] [flat] [kernels] [peak]
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from compare import load_workloads, torch_call

import anabranch as ab

Call = Callable[[], Any]


def medians(calls: Sequence[Call], before: Sequence[Call] = (), seconds: float = 0.06, rounds: int = 7) -> list[float]:
    """Median seconds of each call. They take turns, so that a slow spell of the machine falls on all of them."""
    samples: list[list[float]] = [[] for _ in calls]
    for call in [*calls] * 4:
        call()
    ab.wait_for_compilation()
    for _ in range(rounds):
        for place, call in enumerate(calls):
            if before:
                before[place]()
            call()
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                call()
                samples[place].append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def threads() -> None:
    """Each workload on one thread and on two."""
    print(f"{'':20} {'1 thread ms':>12} {'2 threads ms':>12} {'speed-up':>9}")
    for name, kind in load_workloads(Path(__file__).with_name("workloads.py")).items():
        torch.manual_seed(0)
        module = kind().train(getattr(kind, "trains", False))
        arguments = module.example()
        with torch.set_grad_enabled(module.training):
            compiled = ab.jit(module, backend="native") if module.training else ab.capture(module, *arguments)
            call = torch_call(compiled, module, arguments)
            one, two = medians([call, call], [lambda: ab.set_num_threads(1), lambda: ab.set_num_threads(2)])
        print(f"{name:20} {one * 1e3:12.3f} {two * 1e3:12.3f} {one / two:9.2f}", flush=True)


def two_loops(a: torch.Tensor, b: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    for _ in range(5000):
        x = torch.sin(a @ x)
    for _ in range(5000):
        y = torch.sin(b @ y)
    return x + y


def overlap() -> None:
    """Two independent loops of small steps, on one thread and on two."""
    print(f"{'':20} {'1 thread ms':>12} {'2 threads ms':>12} {'speed-up':>9}")
    for width in (64, 256):
        arguments = *torch.randn(2, width, width), *torch.randn(2, width)
        call = functools.partial(ab.jit(two_loops), *arguments)
        one, two = medians([call, call], [lambda: ab.set_num_threads(1), lambda: ab.set_num_threads(2)])
        print(f"{f'width {width}':20} {one * 1e3:12.3f} {two * 1e3:12.3f} {one / two:9.2f}", flush=True)


def recurrence(x: torch.Tensor, steps: int) -> torch.Tensor:
    for _ in range(steps):
        x = torch.tanh(x * 0.9 + 0.1)
    return x


def appends(x: torch.Tensor, steps: int) -> torch.Tensor:
    rows = []
    for step in range(steps):
        rows.append(x + step)
    return torch.stack(rows)


def row_writes(x: torch.Tensor, steps: int) -> torch.Tensor:
    table = torch.zeros(steps, x.shape[0])
    for step in range(1, steps):
        table[step] = table[step - 1] * 0.5 + x
    return table


def concatenations(x: torch.Tensor, steps: int) -> torch.Tensor:
    table = x[None]
    for _ in range(steps):
        table = torch.cat([table, table[-1:] * 0.5 + x])
    return table


def iterations() -> None:
    """Ten times the steps should take about ten times as long."""
    print(f"{'':20} {'1,000 ms':>12} {'10,000 ms':>12} {'ratio':>9}")
    x = torch.rand(32)
    for function in (recurrence, appends, row_writes, concatenations):
        compiled = ab.jit(function, backend="native")
        few, many = medians([lambda c=compiled, steps=steps: c(x, steps) for steps in (1_000, 10_000)])
        print(f"{function.__name__:20} {few * 1e3:12.3f} {many * 1e3:12.3f} {many / few:9.2f}", flush=True)


def kilobytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def peak_growth(call: Call) -> float:
    """Megabytes by which the process's peak during a call exceeds its size before. Linux with glibc only."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that was freed earlier would hide the growth.
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    call()
    return (kilobytes("VmHWM") - before) / 1024


def changing_sizes(x: torch.Tensor, steps: int) -> torch.Tensor:
    total = x.sum()
    for step in range(steps):
        part = x[: 1 + step * 7919 % x.shape[0]]
        total = total * 0.5 + torch.cat([part, part[part > 0.5]]).cumsum(0)[-1]
    return total


def flat() -> None:
    """The memory of a loop whose sizes change at every step."""
    compiled, x = ab.jit(changing_sizes, backend="native"), torch.rand(5000)
    compiled(x, 1)
    for steps in (1_000, 100_000):
        print(f"{steps:7} steps: the peak grows by {peak_growth(lambda n=steps: compiled(x, n)):.2f} MB")


def resnet() -> Callable[[torch.Tensor], torch.Tensor]:
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(0)
    model = ResNetModel(ResNetConfig()).eval()  # ResNet-50; the time does not depend on the weights.
    return lambda pixels: model(pixel_values=pixels).pooler_output


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def kernels() -> None:
    """Programs that are nothing but large kernels."""
    ab.set_num_threads(torch.get_num_threads())
    print(f"{'':20} {'eager ms':>12} {'ours ms':>12} {'speed-up':>9}")
    cases = {
        "1024² product": (product, torch.randn(1024, 1024), torch.randn(1024, 1024)),
        "ResNet-50, batch 1": (resnet(), torch.randn(1, 3, 224, 224)),
    }
    for name, (function, *arguments) in cases.items():
        calls = [lambda f=f, a=arguments: f(*a) for f in (function, ab.jit(function, backend="native"))]
        want, got = (call() for call in calls)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4 * want.abs().max().item())
        eager, ours = medians(calls, seconds=0.25)
        print(f"{name:20} {eager * 1e3:12.2f} {ours * 1e3:12.2f} {eager / ours:9.2f}", flush=True)


def peak_of(subject: str, batch: int) -> float:
    """Growth over two calls, after a call on a tiny image has loaded all code."""
    function = resnet() if subject == "eager" else ab.jit(resnet(), backend="native")
    function(torch.randn(1, 3, 32, 32))
    pixels = torch.randn(batch, 3, 224, 224)
    return peak_growth(lambda: [function(pixels) for _ in range(2)])


def peak() -> None:
    """The memory of ResNet-50 beyond its weights, each subject in a process of its own."""
    for batch in (1, 8):
        command = [sys.executable, __file__, "--peak-of"]
        eager, ours = (float(subprocess.check_output([*command, who, str(batch)])) for who in ("eager", "ours"))
        print(f"ResNet-50, batch {batch}: the peak grows by {eager:.1f} MB in eager and by {ours:.1f} MB compiled")


def main() -> None:
    parts = {part.__name__: part for part in (threads, overlap, iterations, flat, kernels, peak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; all by default")
    parser.add_argument("--peak-of", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {min(unknown)}")
    torch.set_grad_enabled(False)
    if options.peak_of:
        print(peak_of(options.peak_of[0], int(options.peak_of[1])))
        return
    for name in options.parts or parts:
        print(f"\n{parts[name].__doc__}")
        parts[name]()


if __name__ == "__main__":
    main()
