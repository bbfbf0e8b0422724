"""How long any call after the first waits, over many calls of changing sizes; and changing sizes against fixed ones."""

import argparse
import os
import statistics
import tempfile
import time

import everyday_workloads
import torch
from everyday import call

import anabranch as ab


def seconds(run, module, arguments) -> float:
    start = time.perf_counter()
    call(run, module, arguments)
    return time.perf_counter() - start


def report(name: str, calls: int, most_seconds: float) -> None:
    kind = getattr(everyday_workloads, name)
    module = kind().train(getattr(kind, "trains", False))
    torch.set_grad_enabled(module.training)
    changing, fixed, times = ab.jit(module), ab.jit(module), []
    seconds(changing, module, module.example())
    while len(times) < calls and sum(times) < most_seconds:
        times.append(seconds(changing, module, module.example()))
    median, arguments = statistics.median(times), module.example()
    for _ in range(4):
        seconds(fixed, module, arguments)
    ab.wait_for_compilation()
    pairs = [(seconds(changing, module, arguments), seconds(fixed, module, arguments)) for _ in range(15)]
    ratio = statistics.median(a / b for a, b in pairs)
    print(
        f"{name:20} {len(times):6} {median * 1e3:10.2f} {(max(times) - median) * 1e3:18.1f} {ratio:17.2f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [name for name, kind in vars(everyday_workloads).items() if hasattr(kind, "example")]
    parser.add_argument("names", nargs="*", default=names, help="workloads of everyday_workloads.py; all by default")
    parser.add_argument("--calls", type=int, default=4000)
    parser.add_argument("--seconds", type=float, default=8, help="after which a workload's calls end early")
    options = parser.parse_args()
    print(f"{'':20} {'calls':>6} {'median ms':>10} {'slowest, ms over':>18} {'changing / fixed':>17}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANABRANCH_CACHE"] = cache
        for name in options.names:
            report(name, options.calls, options.seconds)


if __name__ == "__main__":
    main()
