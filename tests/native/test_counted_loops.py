"""Checks that a counter rules out, neighbours that pass in a variable, and blocks that are known to have one owner."""

import math

import pytest
import torch
from native.programs import calls_of, hot, seeded, statements  # noqa: F401

import anabranch as ab
from anabranch.backends.native import loops
from anabranch.backends.native.loops import routines


def warping(a, b):
    table = torch.full((a.shape[0] + 1, b.shape[0] + 1), math.inf)
    table[0, 0] = 0.0
    for i in range(1, a.shape[0] + 1):
        for j in range(1, b.shape[0] + 1):
            best = torch.minimum(torch.minimum(table[i - 1, j], table[i, j - 1]), table[i - 1, j - 1])
            table[i, j] = (a[i - 1] - b[j - 1]).abs() + best
    return table


def test_a_table_is_filled_without_checks_or_copies():
    a, b = torch.randn(7), torch.randn(9)
    spoilt = b.index_fill(0, torch.tensor(4), math.nan)
    code = hot(warping, (a, b), (a, spoilt), (b, a), (a[:1], b[:1]), (a[:0], b), (a, b[:0]))
    assert not statements(code, loops.Check) and not calls_of(code, routines.WRITABLE)


@pytest.mark.parametrize(("first", "more", "step", "shift"), [
    (0, 0, 1, 0), (0, 1, 1, 0), (0, 0, 1, 1), (0, -1, 1, 1), (0, 0, 1, -1), (-7, 0, 1, 0), (-6, 0, 2, 0),
    (0, 1, 2, 0), (0, 1, 4, 0), (6, 0, 1, 0), (5, 0, 1, -11), (5, 0, 1, -12),
])  # fmt: skip
def test_an_index_at_either_end_is_still_wrapped_or_refused(first, more, step, shift):
    def counted(x):
        y = x.clone()
        for i in range(first, x.shape[0] + more, step):
            y[i] = y[i + shift] + x[x.shape[0] - 1 - i if first >= 0 else 0]
        return y

    def tested(x):
        y, i = x.clone(), first
        while i < x.shape[0] + more and y[0] < 99:
            y[i] = y[i - step] + x[i + shift]
            i += step
        return y

    for function in (counted, tested):
        hot(function, (torch.randn(6),), (torch.randn(5),), (torch.randn(1),))


def test_a_limit_that_only_later_iterations_obey_proves_nothing():
    def function(x, n: int):
        total, i = x[0], n
        while True:
            total = total + x[i]
            i += 1
            if not i < 4:
                break
        return total

    hot(function, *((torch.randn(4), n) for n in (0, 3, 4, -4, -5)))


def test_a_counter_near_the_largest_int_still_overflows():
    def function(x):
        for i in range(x.shape[0]):
            x = x + (i + (2**63 - 3)) % 5
        return x

    program = ab.capture(function, torch.zeros(3))
    for _ in range(6):
        assert program(torch.zeros(3)).equal(function(torch.zeros(3)))
    for _ in range(6):
        with pytest.raises(OverflowError):
            program(torch.zeros(4))


def test_only_the_last_write_of_an_iteration_is_passed_on():
    def function(x, y):
        x, y, z = x.clone(), y.clone(), x.clone()
        for i in range(1, x.shape[0]):
            x[i] = x[i - 1] * 0.5 + y[i - 1]
            x[i % 3] = x[i] + 1
            y[i] = y[i - 1] + 1
            if x[i] > 0:
                y[i] = -y[i]
            z[i] += z[i - 1]
        for i in range(1, x.shape[0]):
            x[i], y[i] = y[i - 1] + 1, x[i - 1] * 2
            x, y = y, x
        return x, y, z

    hot(function, (torch.randn(12), torch.randn(12)), (torch.randn(3), torch.randn(3)))


def test_a_table_that_something_else_holds_is_copied_before_a_write():
    def function(x):
        table, kept, first = x * 2, [], x * 3
        other = first
        for i in range(1, x.shape[0]):
            table[i] = table[i - 1] + 1
            if i % 2:
                kept.append(table.clone())
            other = other.clone()
            other[i] = other[i - 1] + first[i - 1]
        return torch.stack(kept), table, first, other

    hot(function, (torch.randn(7),), (torch.randn(2),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_neighbour_is_compared_last_with_the_same_result(dtype):
    def alignment(scores):
        table = torch.zeros(scores.shape[0] + 1, scores.shape[1] + 1, dtype=scores.dtype)
        for i in range(scores.shape[0]):
            for j in range(scores.shape[1]):
                gap = torch.maximum(table[i + 1, j], table[i, j + 1]) - 0.3
                table[i + 1, j + 1] = torch.stack([gap, table[i, j] + scores[i, j], scores[0, 0]]).max()
        return table

    scores = torch.randn(6, 7, dtype=dtype)
    odd = [
        scores.index_put((torch.tensor(2), torch.tensor(3)), scores.new_tensor(x)) for x in (math.nan, math.inf, -1e38)
    ]
    odd.append(scores.index_fill(1, torch.tensor(0), math.nan))
    hot(alignment, *((x,) for x in (scores, *odd)))
    assert ab.capture(alignment, scores)(scores).equal(alignment(scores))


def test_a_sliding_window_passes_its_newest_element():
    def function(window, n: int):
        for _ in range(n):
            window = torch.cat([window[1:], (window[-1] * 0.5 + window[0])[None]])
        return window

    hot(function, (torch.randn(4), 9), (torch.randn(4), 0), (torch.randn(1), 3))
