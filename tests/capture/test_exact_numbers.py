"""Ints are not rounded where Python does not round them."""

import itertools
import math
import random
import sys

import pytest
from support import agree

import anabranch as ab

INTS = [0, 1, -1, 3, 2**53, 2**53 + 1, -(2**53) - 1, 2**62 + 1, 2**63 - 1, -(2**63) + 1, 10**18 + 7]
FLOATS = [0.0, 0.5, -1 + 2.0**-53, 5e-324, 2.0**53, -(2.0**53), 2.0**63, -(2.0**63), 1e308, math.inf, math.nan]


def relations(a, b):
    return a == b, a != b, a < b, a <= b, a > b, a >= b


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_an_int_is_compared_with_a_float(backend):
    def both(n, x):
        constants = 2**53 + 1, 2**63, 10**400, -(10**400), 2.0**53, 0.5, math.inf
        return relations(n, x), [(relations(n, c), relations(x, c)) for c in constants]

    compiled = ab.jit(both, backend=backend)
    for n, x in itertools.product(INTS, FLOATS):
        assert compiled(n, x) == both(n, x), (n, x)


def test_the_version_of_python_can_be_read():
    agree(lambda: (sys.version_info >= (3, 11), sys.version_info.minor, sys.flags.optimize), lambda: [()])


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_ints_are_divided_exactly(backend):
    divide, draws = ab.jit(lambda a, b: a / b, backend=backend), random.Random(0)
    long = [draws.randrange(-(2**63), 2**63) >> draws.randrange(12) for _ in range(20)]
    for a, b in itertools.product([*INTS, *long], [*INTS[1:], *long]):
        assert repr(divide(a, b)) == repr(a / b), (a, b)
    with pytest.raises(ZeroDivisionError):
        divide(1, 0)
