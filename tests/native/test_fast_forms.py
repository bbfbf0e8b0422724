"""Programs that native code runs in another form than they are written in: that it does, and that nothing shows it."""

import itertools
import math

import pytest
import torch
from native.programs import calls_of, hot, seeded, statements  # noqa: F401
from torch import nn

import anabranch as ab
from anabranch.backends.native import loops
from anabranch.backends.native.loops import routines


def test_masked_updates_need_no_list_of_places():
    def step(x, y, n, mask):
        x, n, old = x.clone(), n.clone(), x[mask]
        x[mask] = old.sqrt() * y[mask].sin() + 1
        x[~mask] -= 2 * y[~mask] ** 2
        n[mask] //= 4
        n[n % 2 == 1] = 3 * n[n % 2 == 1] % 7
        return x, n, torch.index_put(y, (mask,), old.exp(), accumulate=True)

    x, y, n = torch.randn(5, 21), torch.randn(5, 21), torch.randint(-99, 99, (5, 21))
    masks = [x > 0, x > 99, x < 99, (x > 0)[:4]]
    assert not calls_of(hot(step, *((x, y, n, mask) for mask in masks)), routines.NONZERO)


def test_a_masked_update_that_is_not_elementwise_keeps_its_meaning():
    def step(x, n, mask, other):
        a, b, c, d = x.clone(), x.clone(), n.clone(), x.clone()
        a[mask] = x[mask] - x[mask].mean()
        b[mask] = x[other]
        c[n != 0] = 12 // n[n != 0]
        d[mask] = x[mask].flip(0) + x[mask].cumsum(0)
        return a, b, c, d

    x, n, mask = torch.randn(6), torch.tensor([0, 1, -5, 0, 7, 3]), torch.tensor([1, 0, 1, 1, 0, 0]).bool()
    hot(step, (x, n, mask, ~mask), (x, n, mask, x > 99), (x, n, mask, torch.arange(6) == 2))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8, torch.uint8])
def test_division_and_shifts_by_constants(dtype):
    def by_constants(x):
        return [y for c in (1, 2, 3, 64) for y in (x // c, x % c, x.fmod(c))] + [x >> 1, x << 2, x >> 7, x << 7]

    limits = torch.iinfo(dtype)
    hot(by_constants, (torch.cat([torch.arange(-70, 70), torch.tensor([limits.min, limits.max])]).to(dtype),))


@pytest.mark.parametrize("shape", [(24, 24), (37, 3), (131, 10), (64, 64), (8, 70), (700, 19)], ids=str)
def test_reductions_side_by_side_and_rows_in_lanes(shape):
    def reduce(x, v):
        y = x + v
        searches = [*y.max(0), *y.min(1), *(x * 2).max(1), (x - v).argmin(0)]
        return *searches, y.softmax(1), y.log_softmax(0), y.logsumexp(1), x.sum(1).abs().max(), x.amin(0).sum()

    plain, v = torch.randint(-4, 4, shape).float(), torch.randint(-4, 4, shape[1:]).float()
    odd = [plain.masked_fill(torch.rand(shape) < 0.15, value) for value in (math.nan, math.inf, -math.inf)]
    code = hot(reduce, *((x, v) for x in [plain, *odd, torch.full(shape, -math.inf)]))
    assert any(each.accumulators[1:] for each in statements(code, loops.Reduce)) or statements(code, loops.CopyRow)


@pytest.mark.parametrize("shape", [(40, 37), (300, 300), (2, 30, 18), (1, 90)], ids=str)
def test_a_stencil_keeps_its_border(shape):
    def smooth(x):
        for _ in range(3):
            x, y = x.clone(), x.clone()
            x[..., 1:-2] = x[..., :-3] - x[..., 3:]
            y[..., 1:, 1:] = y[..., :-1, 1:] + y[..., 1:, :-1]
            x = x + y
        return x

    hot(smooth, (torch.randn(shape),))


def test_a_table_of_lists_is_changed_in_place():
    def table(x, n: int):
        rows = [[0] * n for _ in range(n)]
        for i in range(1, n):
            before = list(rows[i])
            for j in range(1, n):
                rows[i][j] = rows[i - 1][j] + rows[i][j - 1] + before[j - 1] + int(x[j % 3])
            rows[i].append(i)
        return torch.tensor([rows[-1][-2], rows[1][-1], len(rows[0]), rows[1][2]])

    assert calls_of(hot(table, (torch.tensor([1, 2, 3]), 4), (torch.tensor([5, 0, 1]), 6)), routines.LIST_VACATE)


def test_versions_for_other_sizes_share_one_copy_of_a_weight():
    layer = nn.Linear(400, 400)
    program = ab.capture(layer, torch.ones(1, 400))
    runner = program._executable.runner("torch")
    for x in (torch.randn(rows, 400) for rows in (2, 12, 40)):
        runner.specialise([x])
        torch.testing.assert_close(program(x), layer(x))
    general, two, twelve, forty = (version.copies() for version in runner._versions)
    assert not general and not two and len(twelve) == 1 and forty == twelve


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(200, 200) for _ in range(3))

    def forward(self, x, choice, places):
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows = (choice == number).nonzero()[:, 0]
            if len(rows) == 0:
                continue
            out[rows] += expert(x[places[rows]]).relu() * len(rows)
        return out


def test_branches_overlap_although_they_update_one_tensor():
    x, places = torch.randn(9, 200), torch.arange(9)
    choices = [places % 3, places % 2 * 2, places * 0 + 1, places + 3]
    calls = [(x, choice, places) for choice in choices]
    assert "stage 0" in hot(Experts(), *calls, (x, choices[0], places + 1), (x[:5], choices[0], places)).schedule


@pytest.mark.parametrize("size", [96, 101, 150])
def test_a_matrix_read_back_and_forth_gives_the_same_product(size):
    def power(matrix, x, n: int):
        products = []
        for i in range(n):
            products.append(matrix @ (x + i // 9))
        return torch.stack(products)

    matrix, x = torch.randn(size, size), torch.randn(size)
    assert any(
        loops.RunState("turn") in each.arguments for each in statements(hot(power, (matrix, x, 3)), loops.Launch)
    )
    program = ab.capture(power, matrix, x, 2)
    assert all(torch.equal(*program(matrix, x, 2)) for _ in range(6))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_comparisons_of_wide_types(dtype):
    def compare(a, b):
        return a == b, a != b, a < b, a <= b, (a > b).float()

    a, b = torch.randint(-2, 3, (2, 37)).to(dtype) * 2**40
    a[3] = math.nan if dtype.is_floating_point else -(2**63)
    hot(compare, (a, b), (b, a))


@pytest.mark.parametrize(("rows", "columns"), [(5, 8), (7, 16), (6, 24), (9, 43), (24, 70)])
def test_a_speculative_search_is_made_again_for_a_nan_in_any_place(rows, columns):
    def function(x, y):
        return (x + y[:, None]).max(0), (x * y[:, None]).argmin(0)

    x, y = torch.randint(-2, 3, (rows, columns)).float(), torch.ones(rows)
    calls = [(x, y), (x - math.inf, y), (x + math.inf, y * 0), (x + math.inf, y - math.inf)]
    for row, column in itertools.product(range(rows), (0, columns // 2, columns - 1)):
        once = x.index_put((torch.tensor(row), torch.tensor(column)), torch.tensor(math.nan))
        calls += [(once, y), (once.index_fill(0, torch.tensor(rows // 2), math.nan), y)]
    assert any(each.is_speculative for each in statements(hot(function, *calls), loops.Reduce))


@pytest.mark.parametrize("columns", [17, 24, 25, 40, 56, 72])
def test_short_reductions_side_by_side_reach_every_column_at_any_width(columns):
    def function(x, y):
        return (x * y[:, None]).sum(0), (x - y[:, None]).min(0)

    hot(function, (torch.randn(7, columns), torch.randn(7)))


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 64), (130, 70), (100, 96), (12, 20)])
def test_a_vector_is_read_four_elements_at_a_time_only_where_they_are_neighbours(inputs, outputs):
    weight = torch.randn(inputs, outputs) / inputs
    hot(lambda x: (x[0] @ weight, x.T[:, 1][:inputs] @ weight, x.flatten()[::2] @ weight), (torch.randn(2, inputs),))


def test_a_step_that_reads_the_counter_does_not_part_two_kernels():
    def function(scores, moves):
        score, history = scores[0], []
        for t in range(1, len(scores)):
            best, origin = (score[:, None] + moves).max(0)
            score = best + scores[t]
            history.append(origin)
        return score, torch.stack(history)

    assert len(hot(function, (torch.randn(9, 24), torch.randn(24, 24))).program.procedures) == 1
