"""The cost of a warm call under `jit`: beside tiny eager operations, and as a share of a call of MiniLM."""

import timeit

import torch
from model_workloads import SentenceEmbedding

import anabranch as ab


def microseconds(function, number):
    function()
    return min(timeit.repeat(function, number=number, repeat=15)) / number * 1e6


@torch.no_grad()
def main():
    a, b, c = torch.ones(4), torch.ones(4), torch.ones(4)
    compiled = ab.jit(lambda a, b, c: a * b + c, backend="native")
    ours, one = microseconds(lambda: compiled(a, b, c), 5000), microseconds(lambda: a + b, 5000)
    print(f"three tensors: {ours:.2f} us a call, {one:.2f} us for one eager operation: {ours / one:.1f} operations")

    module = SentenceEmbedding().eval()
    compiled, example = ab.jit(module, backend="native"), module.example()
    whole = microseconds(lambda: compiled(*example), 10)
    guards = microseconds(lambda: compiled._dispatcher.newest.enter(example, {}), 10)
    print(f"MiniLM: {whole:.0f} us a call, of which guards {guards:.0f} us: {guards / whole:.1%}")


if __name__ == "__main__":
    main()
