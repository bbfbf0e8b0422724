"""The cost of a warm call under `jit`: beside tiny eager operations, and as a share of a call of MiniLM."""

import statistics
import time
import timeit

import torch
from model_workloads import SentenceEmbedding

import anabranch as ab


def microseconds(function, number):
    for _ in range(4):
        function()
    ab.wait_for_compilation()
    return min(timeit.repeat(function, number=number, repeat=15)) / number * 1e6


def after(first, function):
    samples = []
    for _ in range(300):
        first()
        start = time.perf_counter()
        function()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


class Skippable(SentenceEmbedding):
    """One graph for both calls, so one that skips the model still checks and passes all that the model needs."""

    def forward(self, wanted, *inputs):
        if wanted:
            return super().forward(*inputs)
        return torch.zeros(1, 384)


@torch.no_grad()
def main():
    a, b, c = torch.ones(4), torch.ones(4), torch.ones(4)
    compiled = ab.jit(lambda a, b, c: a * b + c, backend="native")
    ours, one = microseconds(lambda: compiled(a, b, c), 5000), microseconds(lambda: a + b, 5000)
    print(f"three tensors: {ours:.2f} us a call, {one:.2f} us for one eager operation: {ours / one:.1f} operations")

    module = Skippable().eval()
    compiled, example, yes, no = ab.jit(module, backend="native"), module.example(), torch.tensor(1), torch.tensor(0)
    full, empty = (lambda: compiled(yes, *example)), (lambda: compiled(no, *example))
    whole, overhead, evicted = microseconds(full, 20), microseconds(empty, 200), after(full, empty)
    assert compiled.captures == 1
    print(f"MiniLM: {whole:.0f} us a call, and {overhead:.0f} us without the model's work: {overhead / whole:.1%}")
    print(f"the same straight after the model has emptied the caches: {evicted:.0f} us, {evicted / whole:.1%}")
    print(f"the same call without `jit` at that moment: {after(full, lambda: module(no, *example)):.0f} us")


if __name__ == "__main__":
    main()
