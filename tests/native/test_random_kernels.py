"""Random graphs of views, arithmetic, gathers, reductions and updates, which fuse in ways that nobody planned.

For a longer run: `ANABRANCH_TEST_GRAPHS=300 pytest tests/native/test_random_kernels.py`.
"""

import os
import random

import pytest
import torch
from native.graphs import agree

from anabranch.ir import CertainFailure, DType, ops, structure


def grow(draw, pool):
    """One more tensor, from recent ones mostly. Elements stay small whole numbers, so every order of sums is exact."""
    x = draw.choice(pool[-draw.choice([2, 4, 50]) :])
    if not x.rank:
        return draw.choice(pool) + x
    axis = draw.randrange(x.rank)
    size, others = x.size(axis), [y for y in pool if y.type.shape == x.type.shape[x.rank - y.rank :]]
    y, order = draw.choice(others), tuple(draw.sample(range(x.rank), x.rank))
    half = (draw.choice([0, size % 2]), size // 2, draw.choice([1, 2]))
    front = ops.permute(x, dims=(axis, *(other for other in range(x.rank) if other != axis)))
    places = lambda: (ops.iota(size + 2, device="cpu") * 3 + 1) % size - draw.choice([0, size])
    kept = lambda fn: ops.unsqueeze(ops.reduce(x, fn=fn, axes=(axis,)), axis=axis)
    indexing = {"wrap": True, "error": "IndexError"}

    def masked():
        found = ops.nonzero(x < y)
        at = [ops.select(found, column, axis=1) for column in range(x.rank)]
        new = abs(ops.index(x + y, *at, **indexing)) - ops.index(x, *at, **indexing)
        return ops.index_put(x, new, *at, combine=draw.choice(["set", "add"]), **indexing)

    choices = [
        masked,
        lambda: x + y,
        lambda: ops.apply("where", x < y, x, y - 1),
        lambda: ops.minimum(abs(x * y), ops.like(x, 9)),
        lambda: ops.floor(ops.exp(-abs(x)) * 3),
        lambda: x - kept("max"),
        lambda: ops.maximum(x, kept("sum") % 7),
        lambda: ops.reduce(x, fn=draw.choice(["sum", "min"]), axes=tuple(sorted(order[: axis + 1]))) % 11,
        lambda: ops.cast(ops.arg_reduce(x, fn="max", axis=axis)[1], dtype=x.dtype),
        lambda: ops.permute(x, dims=order),
        lambda: ops.flip(x, axes=(axis,)),
        lambda: ops.select(x, draw.choice([0, -1]), axis=axis),
        lambda: ops.slice_(x, *half, axes=(axis,)),
        lambda: ops.reshape(x, *x.shape[:axis], ops.product(x.shape[axis:])),
        lambda: ops.unsqueeze(x, axis=axis) + ops.unsqueeze(x, axis=axis + 1) if x.rank < 3 else -x,
        lambda: ops.concat(x, x + y, axis=axis) if x.rank < 3 else x * 2,
        lambda: ops.index(front, places(), **indexing),
        lambda: ops.index_put(front, ops.select(front, 0, axis=0), places(), combine="add", **indexing),
        lambda: ops.update(x, ops.slice_(x + y, 0, half[1], 1, axes=(axis,)), *half, axes=(axis,), combine="set"),
        lambda: ops.update(x, kept("min"), *half, axes=(axis,), combine="add"),
        lambda: ops.cast(ops.cast(x, dtype=draw.choice([DType.int64, DType.int32, DType.bool])), dtype=x.dtype),
        lambda: ops.matmul(x, ops.permute(x, dims=(1, 0))) % 5 if x.rank == 2 else x,
        lambda: structure.count_up(size % 3, [x], lambda i, z: [ops.flip(z, axes=(axis,)) + y])[0],
        lambda: structure.branch(size % 2 > 0, lambda: [x + 1], lambda: [x])[0],
    ]
    try:
        return draw.choice(choices)()
    except CertainFailure:
        return x


def random_program(seed, steps=30):
    """The body of a graph, and the inputs of four calls."""

    def body(*inputs):
        draw, pool = random.Random(seed), list(inputs)
        for _ in range(steps):
            pool.append(grow(draw, pool))
        return [pool[-1], *draw.sample(pool, 8)]

    draw, dtype = random.Random(seed), torch.float64 if seed % 3 == 2 else torch.float32
    torch.manual_seed(seed)
    size = lambda: draw.choice([1, 2, 3, 4, 5, 7, 16, 17, 33])
    return body, [[torch.randint(-5, 6, [size() for _ in range(rank)]).to(dtype) for rank in (3, 2)] for _ in range(4)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ANABRANCH_TEST_GRAPHS", 3))))
def test_random_graph(seed):
    body, calls = random_program(seed)
    agree(body, *calls)
