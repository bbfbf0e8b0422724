"""Checks that an innermost loop makes before its first iteration, and the careful loop that runs when they fail."""

import _thread
import itertools
import threading

import pytest
import torch
from native.programs import hot, seeded, versioned_loops  # noqa: F401

import anabranch as ab


def knapsack(weights, values, capacity: int):
    best = torch.zeros(capacity + 1)
    for i in range(len(weights)):
        weight = int(weights[i])
        for room in range(capacity, weight - 1, -1):
            best[room] = torch.maximum(best[room], best[room - weight] + values[i])
    return best


def test_a_weight_from_data_may_be_anything():
    weights, values = torch.tensor([3, 1, 4, 7]), torch.rand(4)
    others = [torch.tensor([2, odd, 1, 5]) for odd in (0, 9, 10, 11, -1, -30)]
    assert versioned_loops(hot(knapsack, *((each, values, 9) for each in (weights, *others))))


@pytest.mark.parametrize(("step", "scale"), [(1, 1), (-1, 1), (2, -1), (-3, 2)])
def test_each_end_of_the_span_wraps_or_fails_as_in_eager(step, scale):
    def function(x, bounds):
        y, first, last, shift = x.clone(), int(bounds[0]), int(bounds[1]), int(bounds[2])
        for i in range(first, last, step):
            if x[i] > -1:
                y[i] += y[scale * i + shift]
        return y

    x, ends = torch.randn(5), (-6, -5, -1, 0, 1, 4, 5, 6)
    calls = [(x, torch.tensor(bounds)) for bounds in itertools.product(ends, ends, (-6, -1, 0, 1, 4))]
    assert versioned_loops(hot(function, *calls))


def test_the_iterations_before_an_error_still_happen():
    def function(x, n: int):
        for i in range(n):
            x[i] = 1.0

    compiled = ab.jit(function, backend="native")
    for _ in range(6):
        x = torch.zeros(4)
        with pytest.raises(IndexError):
            compiled(x, 5)
        assert x.tolist() == [1.0] * 4


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_overflows_in_just_the_iteration_where_it_must(sign):
    def function(start: int, n: int):
        total = 0
        for i in range(n):
            total ^= start + sign * 2 * i
        return total

    program, end = ab.capture(function, 0, 3), 2**63 - 1 if sign > 0 else -(2**63)
    assert program(end - sign * 4, 3) == function(end - sign * 4, 3)
    with pytest.raises(OverflowError):
        program(end - sign * 3, 3)


def test_a_branch_on_the_counter_makes_no_version():
    def function(x, width):
        y, back = x.clone(), int(width)
        for i in range(len(x)):
            if i >= back:
                y[i] += y[i - back]
        return y

    assert not versioned_loops(hot(function, *((torch.randn(6), torch.tensor(n)) for n in (2, 0, -1, 9))))


def test_a_loop_that_pays_for_many_iterations_at_once_can_be_interrupted():
    def function(inner: int, outer: int):
        state = 1
        for _ in range(outer):
            for i in range(inner):
                state = (state * 5 + i % 7) % 1009
        return state

    program = ab.capture(function, 2, 2)
    assert program(300, 3) == function(300, 3)
    for counts in [(2**62, 1), (255, 2**62)]:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, _thread.interrupt_main).start()
            program(*counts)
