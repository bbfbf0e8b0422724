"""Values that are a number on some paths and a tensor on others, as in a line search."""

import itertools

import torch
from support import agree


def pick(x, kind):
    return x.sum() if kind == 0 else 2 if kind == 1 else 0.0


def test_arithmetic_keeps_the_kind_of_each_path():
    def run(x, first, second):
        a, b = pick(x, first), pick(-2 * x, second)
        return a + b, a - b, a * b, a < b, a >= 2, 1.5 * a, a / b

    agree(run, lambda: [(torch.tensor([0.5, 2.0]), *kinds) for kinds in itertools.product(range(3), repeat=2)])


def test_extremes_of_a_list():
    def run(x, count):
        items = [pick(x * place, place % 3) for place in range(count)]
        return min(items), max(items)

    agree(run, lambda: [(torch.tensor([sign * 1.5]), count) for sign in (-1, 1) for count in (0, 1, 2, 3, 7)])
