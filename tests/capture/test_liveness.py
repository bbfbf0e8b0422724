"""A variable that is read only after a loop keeps its value, whichever way the loop is left."""

import pytest
from support import agree


def kept_from_an_earlier_iteration(x):
    best = x
    while True:
        x = x / 2
        if x.abs().sum() < 1:
            break
        best = x
    return best


def set_by_a_branch_before_the_loop(x):
    scale = 1
    if x.sum() > 0:
        scale = 2
    while True:
        x = x / 2
        if x.abs().sum() < 1:
            break
    return x * scale


def overwritten_only_by_the_else_clause(x):
    last = x.new_zeros(())
    for value in x:
        if value < 0:
            break
        last = value
    else:
        last = x.new_ones(())
    return last


def kept_through_two_endless_loops(x):
    count, seen = 0, -1
    while True:
        while True:
            count += 1
            if count % 3 == 0:
                break
        if count > 4 * len(x):
            break
        seen = count
    return seen


@pytest.mark.parametrize(
    "program",
    [
        kept_from_an_earlier_iteration,
        set_by_a_branch_before_the_loop,
        overwritten_only_by_the_else_clause,
        kept_through_two_endless_loops,
    ],
)
def test_matches_eager(program):
    agree(program)
