"""Times single operators under `ab.jit` beside eager, alone and with their gradient, to find those that lag.

The two take turns in one process, on operands of a few hundred thousand elements. A call with gradients costs `jit`
about 0.2 ms whatever it computes, which a whole model pays once.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anabranch as ab

MATRIX, IMAGES = (512, 512), (8, 32, 40, 40)
PLACES = torch.randint(512, (512,), generator=torch.Generator().manual_seed(0))
ROUNDS, SECONDS = 3, 0.03


def causal_attention(x: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*x.unbind(0), is_causal=True)


CASES: dict[str, tuple[Callable[[Tensor], Tensor], tuple[int, ...]]] = {
    "elu": (lambda x: F.elu(x - 0.5), MATRIX),
    "softplus": (lambda x: F.softplus(x - 0.5), MATRIX),
    "binary cross entropy": (lambda x: F.binary_cross_entropy(x, x.detach()), MATRIX),
    "pow": (lambda x: x**1.7, MATRIX),
    "exp2": (lambda x: x.exp2(), MATRIX),
    "acos": (lambda x: x.acos(), MATRIX),
    "erfc": (lambda x: x.erfc(), MATRIX),
    "erfinv": (lambda x: x.erfinv(), MATRIX),
    "lgamma": (lambda x: x.lgamma(), MATRIX),
    "float64 sin": (lambda x: x.double().sin(), MATRIX),
    "uint8 arithmetic": (lambda x: ((x * 100).byte() + 7) >> 1, (2000, 2000)),
    "cumsum down": (lambda x: x.cumsum(0), MATRIX),
    "cumsum along": (lambda x: x.cumsum(1), MATRIX),
    "sort": (lambda x: x.sort(dim=1, stable=True)[0], MATRIX),
    "topk": (lambda x: x.topk(100, 0)[0], MATRIX),
    "median": (lambda x: x.median(1)[0], MATRIX),
    "columns by index": (lambda x: x[:, PLACES], MATRIX),
    "index_add": (lambda x: x.index_add(1, PLACES, x), MATRIX),
    "Tensor.unfold": (lambda x: x.unfold(1, 8, 2).sum(-1), MATRIX),
    "dropout": (lambda x: F.dropout(x), MATRIX),
    "gumbel_softmax": (lambda x: F.gumbel_softmax(x), MATRIX),
    "rfft2 and back": (lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2), (4, 256, 256)),
    "one long rfft": (lambda x: torch.fft.rfft(x).abs(), (1 << 18,)),
    "causal attention, 150": (causal_attention, (3, 4, 4, 150, 48)),
    "causal attention, 1,024": (causal_attention, (3, 1, 4, 1024, 64)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    "moving average": (lambda x: F.avg_pool1d(x.flatten(2), 25, 1, 12), IMAGES),
    "nearest upsampling": (lambda x: F.interpolate(x, scale_factor=2), IMAGES),
    "bilinear upsampling": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGES),
    "grid_sample": (lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False), IMAGES),
    "reflection padding": (lambda x: F.pad(x, (2, 2, 2, 2), mode="reflect"), IMAGES),
    "F.unfold": (lambda x: F.unfold(x, 3, padding=1), IMAGES),
    "conv, 64 to 64": (nn.Conv2d(64, 64, 3, padding=1), (8, 64, 28, 28)),
    "conv, 1 to 1": (nn.Conv2d(1, 1, 3, padding=1), (4, 1, 256, 256)),
    "conv, 64 to 3": (nn.Conv2d(64, 3, 9, padding=4), (2, 64, 48, 48)),
    "conv, stride 4": (nn.Conv2d(4, 32, 8, 4), (32, 4, 84, 84)),
    "conv over whole rows": (nn.Conv2d(1, 64, (3, 100)), (32, 1, 50, 100)),
    "conv in float64": (nn.Conv1d(1, 1, 31).double(), (4, 1, 20_000)),
    "transposed conv to 3": (nn.ConvTranspose2d(64, 3, 4, 2, 1), (16, 64, 32, 32)),
    "transposed conv of a pixel": (nn.ConvTranspose2d(100, 256, 4), (32, 100, 1, 1)),
}


def quickest(call: Callable[[], Any]) -> float:
    best, end = math.inf, time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        call()
        best = min(best, time.perf_counter() - start)
    return best


def lead(use: Callable[[Any], Tensor], function: Any, compiled: Any) -> float:
    """Eager's time over ours. A wrong result is an error."""
    calls, results = [functools.partial(use, each) for each in (function, compiled)], []
    for call in calls * 3:
        torch.manual_seed(0)
        results.append(call())
    torch.testing.assert_close(results[-1], results[0], rtol=2e-3, atol=2e-3)
    ab.wait_for_compilation()
    return statistics.median(quickest(calls[0]) / quickest(calls[1]) for _ in range(ROUNDS))


def measure(function: Any, shape: tuple[int, ...]) -> list[float]:
    """The lead without gradients, and with them if there are any."""
    torch.manual_seed(0)
    weights = list(function.parameters()) if isinstance(function, nn.Module) else []
    x = (torch.rand(shape, dtype=weights[0].dtype if weights else None) * 0.98 + 0.01).requires_grad_()
    compiled, result = ab.jit(function), function(x)
    with torch.no_grad():
        leads = [lead(lambda run: run(x), function, compiled)]
    if result.requires_grad:
        seed = torch.randn_like(result)
        leads.append(lead(lambda run: torch.autograd.grad(run(x), [x, *weights], seed)[0], function, compiled))
    return leads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="cases to run; all by default")
    print(f"{'lead over eager':28}  alone  with gradient")
    table = []
    for name in parser.parse_args().names or CASES:
        table.append(measure(*CASES[name]))
        print(f"{name:28}", *(f"{each:6.2f}" for each in table[-1]), flush=True)
    columns = ([row[at] for row in table if len(row) > at] for at in range(2))
    print(f"{'geometric mean':28}", *(f"{statistics.geometric_mean(each):6.2f}" for each in columns if each))


if __name__ == "__main__":
    main()
