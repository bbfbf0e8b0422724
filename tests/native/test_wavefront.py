"""Loops whose iterations run side by side: all at once, or one antidiagonal of a table at a time."""

import math

import pytest
import torch
from native.programs import hot, seeded, statements, versioned_loops  # noqa: F401

import anabranch as ab
from anabranch.backends.native.loops import While

ROWS, COLUMNS = 33, 37


def loops(generated):
    """1 for a table that is filled by antidiagonals or by rows, and 2 for one that is filled cell by cell."""
    return len(statements(generated, While)) - len(versioned_loops(generated))


def words():
    return torch.randint(4, (ROWS,)), torch.randint(4, (COLUMNS,))


def edit_distance(a, b):
    table = torch.zeros(len(a) + 1, len(b) + 1, dtype=torch.long)
    table[0] = torch.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        table[i, 0] = i
        for j in range(1, len(b) + 1):
            change = table[i - 1][j - 1] + (0 if a[i - 1] == b[j - 1] else 1)
            table[i][j] = min(table[i - 1][j] + 1, table[i][j - 1] + 1, change)
    return table


def common_from_the_end(a, b):
    table = torch.zeros(len(b) + 1, len(a) + 1, dtype=torch.int32)
    for i in range(len(a) - 1, -1, -1):
        for j in reversed(range(len(b))):
            if a[i] == b[j]:
                table[j, i] = table[j + 1, i + 1] + 1
            else:
                table[j, i] = torch.max(table[j + 1, i], table[j, i + 1])
    return table


def with_gaps(a, b):
    best, gap = torch.zeros(len(a) + 1, len(b) + 1), torch.full((len(a) + 1, len(b) + 1), -math.inf)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            gap[i, j] = torch.maximum(gap[i, j - 1] - 0.3, best[i, j - 1] - 1.1)
            match = best[i - 1, j - 1] + (2.0 if a[i - 1] == b[j - 1] else -0.7)
            best[i, j] = torch.stack([gap[i, j], match, best[i - 1, j] - 1.1]).max().clamp(min=0)
    return best, gap


@pytest.mark.parametrize("function", [edit_distance, common_from_the_end, with_gaps])
def test_a_table_is_filled_by_antidiagonals_with_the_very_same_elements(function):
    a, b = words()
    assert loops(hot(function, (a, b), (a[:3], b))) == 1
    program = ab.capture(function, a, b)
    torch.testing.assert_close([program(a, b) for _ in range(5)][-1], function(a, b), rtol=0, atol=0)


def test_the_way_back_reads_such_a_table():
    def function(a, b):
        table, i, j, path = edit_distance(a, b), len(a), len(b), [0]
        while i > 0 and j > 0:
            i, j = (i - 1, j) if table[i - 1, j] < table[i, j - 1] else (i, j - 1)
            table[i, j] += 100
            path.append(i - j)
        return torch.tensor(path), table

    assert loops(hot(function, words())) == 2


@pytest.mark.parametrize(("width", "distance", "least"), [
    (3, lambda x, y: (x - y).abs().sum(), lambda *three: torch.stack(three).min()),
    (13, lambda x, y: (x - y).norm() / x.norm(), min),
    (5, lambda x, y: (x @ y).relu(), lambda *three: -torch.logsumexp(-torch.stack(three), 0)),
])  # fmt: skip
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_warping_passes_nan_and_infinity_on_as_eager_does(width, distance, least, dtype):
    def warping(a, b):
        table = torch.full((len(a) + 1, len(b) + 1), math.inf, dtype=dtype)
        table[0, 0] = 0
        for i in range(len(a)):
            for j in range(len(b)):
                table[i + 1, j + 1] = distance(a[i], b[j]) + least(table[i, j], table[i, j + 1], table[i + 1, j])
        return table

    a, b = torch.randn(ROWS, width, dtype=dtype), torch.randn(COLUMNS, width, dtype=dtype)
    spoilt = [(a, b.index_fill(0, torch.tensor(20), x)) for x in (math.nan, math.inf)]
    assert loops(hot(warping, (a, b), *spoilt)) == 1


@pytest.mark.parametrize(("down", "across", "count"), [
    (0, 0, 1), (-2, 1, 1), (0, 1, 1), (1, 0, 1), (2, -1, 1), (0, -2, 1), (-1, 1, 2), (1, -1, 2), (-1, 2, 2), (1, -2, 2),
])  # fmt: skip
def test_a_neighbour_is_read_before_or_after_its_turn_as_written(down, across, count):
    def function(x):
        table = x.clone()
        for i in range(2, x.shape[0] - 2):
            for j in range(2, x.shape[1] - 2):
                if x[i, j] > -1:
                    table[i, j] = 0.5 * table[i, j - 1] - 0.25 * table[i + down, j + across] + table[i, 0]
        return table

    assert loops(hot(function, (torch.randn(ROWS + 4, COLUMNS + 4),))) == count


@pytest.mark.parametrize(("row", "column", "count"), [(0, 0, 1), (1, 0, 1), (-1, 0, 2), (0, 5, 2)])
def test_an_edge_is_written_first_only_if_no_earlier_row_can_tell(row, column, count):
    def function(x):
        table = x.clone()
        for i in range(1, x.shape[0] - 1):
            table[i + row, column] = i
            for j in range(1, x.shape[1]):
                table[i, j] = 0.5 * table[i, j - 1] + 0.25 * table[i - 1, j]
        return table

    assert loops(hot(function, (torch.randn(ROWS + 2, COLUMNS),))) == count


def test_a_copy_of_a_row_and_a_write_after_it_keep_their_places():
    def copied(x):
        table = x.clone()
        for i in range(x.shape[0]):
            before = table[i].clone()
            for j in range(1, x.shape[1]):
                table[i, j] = before[j - 1] + 0.5 * table[i, j - 1]
        return table

    def afterwards(x):
        table = x.clone()
        for i in range(x.shape[0]):
            for j in range(1, x.shape[1]):
                table[i, j] = 0.5 * table[i, j - 1]
            table[i, 0] = 7
        return table

    for function in (copied, afterwards):
        hot(function, (torch.randn(ROWS, COLUMNS),))


def test_a_large_matrix_of_costs_is_stored_by_antidiagonals_too():
    def function(costs):
        table = torch.zeros(costs.shape[1] + 1, costs.shape[0] + 1)
        for i in range(costs.shape[1]):
            for j in range(costs.shape[0]):
                table[i + 1, j + 1] = costs[j, i] + torch.minimum(table[i, j + 1], table[i + 1, j])
        return table

    costs = torch.rand(200, 170)
    program = ab.capture(function, costs[:2, :3])
    assert [program(costs) for _ in range(5)][-1].equal(function(costs))


def test_iterations_that_need_nothing_from_each_other_are_one_kernel():
    def seams(energy):
        table = energy.clone()
        for i in range(1, energy.shape[0]):
            for j in range(1, energy.shape[1] - 1):
                table[i, j] += min(table[i - 1, j - 1], table[i - 1, j], table[i - 1, j + 1])
        return table

    def numbers(x, first):
        y = first.clone()
        for i in range(len(x)):
            y[-1 - i] += max(float(x[i]) * 0.5, -0.2) + i if i < 9 or not x[i] > 0 else float(first[i])
        return y, first

    x = torch.randn(20)
    assert loops(hot(seams, (torch.randn(5, 20),))) == 1
    assert loops(hot(numbers, (x, torch.randn(20)), (x.index_fill(0, torch.tensor(3), math.nan), x * 2))) == 0


@pytest.mark.parametrize("shift", [-21, -1, 1, 2])
def test_a_read_of_another_iteration_or_past_an_end_keeps_the_loop(shift):
    def function(x):
        y = x.clone()
        for i in range(len(x) - 1):
            y[i] = y[i + shift] + 1
        return y

    assert loops(hot(function, (torch.randn(20),))) == 1


def test_a_new_tensor_is_complete_before_a_loop_overwrites_it():
    def function(x):
        y = x * 2
        for i in range(len(x)):
            y[-1 - i] = x[i] + 1
        return y

    assert loops(hot(function, (torch.randn(40),))) == 0


def test_two_tensors_swap_their_elements():
    def function(x, y):
        x, y = x.clone(), y.clone()
        for i in range(len(x)):
            x[i], y[i] = y[i] * 2, x[i] * 3
        return x, y

    hot(function, (torch.randn(20), torch.randn(20)))


def test_a_branch_that_is_not_taken_neither_fails_nor_reads():
    def function(x, n, wanted):
        y, z = x.clone(), n.clone()
        if wanted:
            extra = x * 2
        for i in range(len(x)):
            y[i] = extra[i] if wanted else -x[i]
        for i in range(len(x)):
            if n[i] != 0:
                z[i] = 12 // n[i]
        return y, z

    x, n = torch.randn(20), torch.randint(3, (20,))
    hot(function, (x, n, torch.tensor(False)), (x, n, torch.tensor(True)))


def test_an_int_from_a_tensor_still_overflows():
    def function(x):
        y = x.clone()
        for i in range(len(x)):
            y[i] = (int(x[i]) + 2**62) // 2
        return y

    program = ab.capture(function, torch.arange(20))
    for _ in range(5):
        assert program(torch.arange(20)).equal(function(torch.arange(20)))
    with pytest.raises(OverflowError):
        program(torch.full((20,), 2**62))
