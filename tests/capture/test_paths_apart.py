"""Dicts and variables that exist in another form, or not at all, on some paths."""

import collections

import pytest
import torch
from support import agree

import anabranch as ab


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


def test_a_conjunction_tells_later_branches_about_its_parts():
    def attend(x):
        mask = None if x.sum() > 0 else x > 0
        is_causal = len(x) > 1 and mask is None
        return (x.exp() if mask is None else x.sin()) if is_causal else x

    agree(attend)
    assert "= sin(" not in str(ab.capture(attend, torch.ones(2)))


def test_what_no_grad_computed_may_get_a_history_later():
    def revive(x, w):
        with torch.no_grad():
            y = x * 2
        total = x.sum()
        for _ in range(len(x)):
            with torch.no_grad():
                y = y + 0
                frozen = y * 3
            y.add_(w)
            with torch.no_grad():
                late = y * 5
            total = total + (frozen + late + y).sum()
        return total

    x, w = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    got, want = (torch.autograd.grad(run(x, w), (x, w)) for run in (ab.jit(revive, backend="torch"), revive))
    torch.testing.assert_close(got, want)
