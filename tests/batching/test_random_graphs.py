"""Random nests of branches and loops: the batched graph against the per-example graph, run on each row."""

import random

import pytest
import torch

from anabranch import batching, passes
from anabranch.backends.torch import compile_module
from anabranch.ir import Builder, DType, Module, TensorType, ops, sizes, structure
from anabranch.ir.verify import verify

VECTOR = TensorType(DType.float64, (None,))


def example_function(seed, x, w):
    """The state is two vectors, an int, and a result that is undefined until `done`, as after an early return."""

    def condition(rng, a, b, k):
        return rng.choice(
            [
                lambda: ops.item(ops.select(a, 0, axis=0) > 0),
                lambda: ops.item(ops.reduce(b, fn="sum", axes=(0,)) < 0.5),
                lambda: ops.apply("eq", k % 2, 0),
                lambda: ops.item(ops.select(ops.select(w, 0, axis=0), 1, axis=0) > 0),
            ]
        )()

    def block(seed, depth, state):
        rng = random.Random(seed)
        for _ in range(rng.randint(0 if depth else 3, 3)):
            state = statement(rng.random(), depth, *state)
        return state

    def statement(seed, depth, a, b, k, done, result):
        rng, state = random.Random(seed), [a, b, k, done, result]
        kind = rng.choice(["cheap", "dear", "count", "return", *["if", "if", "while", "for"] * (depth < 3)])
        first, second = rng.random(), rng.random()
        if kind == "cheap":
            return [b, a * 0.5 - b, k, done, result]
        if kind == "dear":
            return [ops.tanh(ops.linear(a, w)) + ops.select(x if first < 0.5 else a, k % 3, axis=0), b, k, done, result]
        if kind == "count":
            return [a, b, k + (1 if first < 0.5 else ops.apply("int", condition(rng, a, b, k))), done, result]
        if kind == "return":
            return [a, b, k, True, structure.branch(done, lambda: [result], lambda: [a + 1])[0]]
        if kind == "if":
            sides = (lambda s=s: block(s, depth + 1, state) for s in (first, second))
            return structure.branch(condition(rng, a, b, k), *sides)
        if kind == "for":
            return structure.count_up(k % 3, state, lambda i, *s: block(first, depth + 1, s))

        def step(i, *state):
            state = block(first, depth + 1, state)
            return [ops.apply("and", i < 3, condition(random.Random(second), *state[:3])), i + 1, *state]

        return structure.repeat(condition(rng, a, b, k), [0, *state], step)[1:]

    a, b, k, done, result = block(
        seed, 0, [x, ops.select(w, 0, axis=0), ops.const(value=1), False, ops.undefined(type=x.type)]
    )
    return [structure.branch(done, lambda: [result], lambda: [a])[0], b, k]


def runner(module):
    verify(module)
    return compile_module(passes.strip_marks(module))


@pytest.mark.parametrize("seed", range(40))
def test_batch_equals_each_row(seed):
    width = sizes.symbol(3) if seed % 2 else 3
    vector, matrix = VECTOR.with_shape([width]), VECTOR.with_shape([width, width])
    rows = (
        TensorType(DType.float64, (None, None)),
        TensorType(DType.float64, (None, None)),
        TensorType(DType.int64, (None,)),
    )
    with Builder() as builder:
        one = structure.function("one", [vector, matrix], lambda x, w: example_function(seed, x, w))
        call = lambda xs, w: ops.batch_call(xs, w, callee="one", batched=(True, False), results=rows)
        structure.function("main", [VECTOR.with_shape([None, width]), matrix], call)
    batched, single = runner(batching.expand_batches(builder.module)), runner(Module({"main": one}))
    generator = torch.Generator().manual_seed(seed)
    for count in 1, 2, 9, 9:
        xs, w = (torch.randn(n, 3, generator=generator, dtype=torch.float64) for n in (count, 3))
        want = [torch.stack([torch.as_tensor(x) for x in column]) for column in zip(*(single([x, w]) for x in xs))]
        torch.testing.assert_close(list(batched([xs, w])), want)
    torch.testing.assert_close(list(batched([xs[:0], w])), [x[:0] for x in want])
