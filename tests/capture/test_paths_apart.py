"""Dicts and variables that exist in another form, or not at all, on some paths."""

import collections

import pytest
from support import agree


def sums_a_dict_of_either_order(x):
    ordered = collections.OrderedDict(one=1, two=len(x))
    ordered.move_to_end("one" if len(x) % 2 else "two")
    table = dict(ordered)
    table.pop("two", 0)
    return sum(table.values())


def reads_an_unbound_variable_in_a_comprehension(x):
    if x.sum() > 0:
        late = 1
    return [late for _ in x]


def reads_an_unbound_variable_in_a_generator(x):
    if x.sum() > 0:
        late = 1
    return sum(late for _ in x)


@pytest.mark.parametrize(
    "program",
    [
        sums_a_dict_of_either_order,
        reads_an_unbound_variable_in_a_comprehension,
        reads_an_unbound_variable_in_a_generator,
    ],
)
def test_matches_eager(program):
    agree(program)
