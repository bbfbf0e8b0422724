"""A call stores to the elements that eager stores to, and to no others."""

import mmap
from ctypes import CDLL, c_size_t, c_void_p

import numpy as np
import pytest
import torch
from torch import nn

import anabranch as ab

BACKENDS = ["torch", "native"]
WIDTH = mmap.PAGESIZE // 4


def guarded_table():
    """Eight rows of a page each. A store to any but the rows 2 and 3 is a segmentation fault."""
    table = torch.frombuffer(mmap.mmap(-1, 8 * mmap.PAGESIZE), dtype=torch.float32).view(8, WIDTH)
    table.copy_(torch.arange(8.0)[:, None])
    for rows in (table[:2], table[4:]):
        assert CDLL(None).mprotect(c_void_p(rows.data_ptr()), c_size_t(rows.nbytes), mmap.PROT_READ) == 0
    return table


def windows(table, rows, n: int):
    before = table[n].clone()
    table[n] = table[n + 2] * 2
    for i in range(n, n + 2):
        if table[i, 0] > 5:
            table[i, ::2] += before[::2]
        table[i, i] = table[i - 1].sum()
    table.view(-1)[2 * WIDTH + 5] = -1
    table.t()[7, 2:4].mul_(3)
    return before, table[1:5].sum(1)


def scatters(table, rows, n: int):
    table[rows] = table[rows + 2] + 1
    table[rows - 8, rows] += 2
    table[:, 3:9].index_add_(0, rows[[0, 0, 1]], torch.ones(3, 6))
    table.scatter_(0, rows[:, None], 7.0)
    table.scatter_reduce_(0, rows[None], torch.full((1, 2), 9.0), "amax")
    table.t()[n, rows] = torch.tensor([-3.0, -4.0])
    table.put_(rows * WIDTH + 20, table[0, :2].clone())
    table[1:].index_copy_(0, rows[:1] - 1, table[3:4] * 2)
    return table[rows].sum()


def masks(table, rows, n: int):
    table[table[:, 0] == n] = 11
    table.masked_fill_(table == 3, 12)
    table[:, :4].index_fill_(0, rows, 13)
    table[:, 1][table[:, 1] > 12] = table[5, :2]
    table[2:, 8:10].fill_diagonal_(14)
    return table.sum()


@torch.library.custom_op("test_writes::raise_row", mutates_args=["table"])
def raise_row(table: torch.Tensor, row: int) -> None:
    table[row] += 1


raise_row.register_fake(lambda table, row: None)


@ab.eager
def negate_row(table, row):
    table[row].neg_()


def reductions_and_calls(table, rows, n: int):
    table.scatter_reduce_(0, rows[None], torch.full((1, 2), 9.0), "mean")
    table.scatter_reduce_(0, rows[:, None], torch.ones(2, 1), "amax", include_self=False)
    table.t()[4:6].index_reduce_(1, rows[[0, 0, 1]], torch.arange(6.0).view(2, 3), "mean", include_self=False)
    table[2:, :2].tril_()
    raise_row(table, n)
    negate_row(table, n + 1)
    return table.sum()


def picked(table, rows, n: int):
    parts = [table[i] for i in range(n, n + 2)]
    for part in parts:
        part += 1
    (table if n > 1 else table.clone())[rows] = parts[0][:1] * 2
    return parts[1].sum()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [windows, scatters, masks, picked, reductions_and_calls])
def test_other_elements_are_not_stored_to(function, backend):
    negate_row(torch.ones(1), 0)
    rows, compiled = torch.tensor([2, 3]), ab.jit(function, backend=backend)
    for _ in range(2):
        table = guarded_table()
        expected = table.clone()
        torch.testing.assert_close((compiled(table, rows, 2), table), (function(expected, rows, 2), expected))


@pytest.mark.parametrize("function", [windows, scatters, masks, picked])
def test_nor_are_they_under_autograd(function):
    def scaled(table, weight):
        return function(table, torch.tensor([2, 3]), 2), (table[1:4] * weight).sum()

    found = []
    for run, table in ((ab.jit(scaled, backend="torch"), guarded_table()), (scaled, guarded_table().clone())):
        weight = torch.ones((), requires_grad=True)
        found.append((table, torch.autograd.grad(run(table, weight)[1], weight)))
    torch.testing.assert_close(*found)


def set_row(table, i: int, value):
    table[i] = value
    return table[i - 1] + table[i]


@pytest.mark.parametrize("backend", BACKENDS)
def test_strided_arguments(backend):
    compiled = ab.jit(set_row, backend=backend)
    for view, i in ((lambda x: x[:, 4:40:3], 3), (lambda x: x[::3], 1), (lambda x: x[2:4].t(), 5)):
        table = guarded_table()
        expected = table.clone()
        got, want = compiled(view(table), i, torch.tensor(9.0)), set_row(view(expected), i, torch.tensor(9.0))
        torch.testing.assert_close((got, table), (want, expected))


def test_a_write_to_an_expanded_argument_reaches_every_row():
    base = torch.zeros(3)
    assert ab.jit(set_row, backend="torch")(base.expand(2, 3), 1, torch.tensor(2.0)).tolist() == [4, 4, 4]
    with pytest.raises(RuntimeError, match="more than one element"):
        ab.jit(lambda x: x.add_(1), backend="torch")(base.expand(2, 3))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.detach])
def test_programs(backend, convert, tmp_path):
    ab.capture(set_row, torch.zeros(8, WIDTH), 3, torch.tensor(1.0)).save(tmp_path / "row.abp")
    program, table = ab.load(tmp_path / "row.abp", backend=backend), guarded_table()
    assert program(convert(table), 3, convert(torch.tensor(9.0)))[0] == 11
    assert table[:, 0].tolist() == [0, 1, 2, 9, 4, 5, 6, 7]


def test_an_array_that_runs_backwards():
    array = np.zeros((3, 2), np.float32)
    program = ab.capture(set_row, torch.zeros(3, 2), 1, torch.tensor(1.0))
    program(array[::-1], 2, np.array(5, np.float32))
    assert array[:, 0].tolist() == [5, 0, 0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failure_leaves_the_writes_before_it(backend):
    def fill(out, total, order: list[int]):
        for i in order:
            total += 1
            total *= 2
            out[i] = total
        out[0] = -1

    compiled, out, total = ab.jit(fill, backend=backend), torch.zeros(3), torch.zeros(())
    with pytest.raises(IndexError):
        compiled(out, total, [2, 1, 7, 0])
    assert out.tolist() == [0, 6, 2] and total == 14 and out._version and total._version


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("grad", [False, True])
def test_versions_move_when_eagers_do(backend, grad):
    def touch(items, i: int, weight):
        if i >= 0:
            items[i].mul_(1)
        return weight * 2

    compiled, weight = ab.jit(touch, backend=backend), torch.ones(2, requires_grad=grad)
    for i, moved in ((-1, [0, 0, 0]), (1, [0, 1, 0]), (2, [0, 0, 1]), (0, [1, 0, 0])):
        items = [torch.ones(2) for _ in range(3)]
        compiled(items, i, weight)
        assert [min(x._version, 1) for x in items] == moved


@pytest.mark.parametrize("backend", BACKENDS)
def test_what_was_read_before_a_write_stays(backend):
    def swap(a, b):
        old, doubled, first = a.clone(), b * 2, a[0].item()
        a.copy_(b)
        b.copy_(old)
        a[1:] = a[:-1].clone()
        return old, doubled, first

    compiled = ab.jit(swap, backend=backend)
    for size in (1, 3, 3, 3, 3, 3, 2000):
        ours, theirs = ([torch.arange(float(size)), -torch.arange(size) - 1.0] for _ in range(2))
        torch.testing.assert_close((compiled(*ours), ours), (swap(*theirs), theirs))


@pytest.mark.parametrize("backend", BACKENDS)
def test_parameters_are_updated_in_place(backend):
    def step(parameters, gradients):
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients):
                parameter.sub_(gradient, alpha=0.5)

    compiled, parameters = ab.jit(step, backend=backend), [nn.Parameter(torch.ones(n)) for n in (1, 2, 3)]
    for _ in range(3):
        compiled(parameters, [torch.ones(n) for n in (1, 2, 3)])
    compiled(parameters, parameters)
    compiled([torch.ones(2, dtype=torch.float64)], [torch.ones(2, dtype=torch.float64)])
    assert compiled.captures == 2
    assert all(x.is_leaf and (x == -0.25).all() for x in parameters)


@pytest.mark.parametrize("backend", BACKENDS)
def test_inference_tensors(backend):
    compiled = ab.jit(set_row, backend=backend)
    with torch.inference_mode():
        table = torch.zeros(2, 2)
        assert compiled(table, 1, torch.tensor(1.0)).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="inference tensor"):
        compiled(table, 1, torch.tensor(1.0))


@pytest.mark.parametrize("backend", BACKENDS)
def test_lazy_signs_and_zeros(backend):
    negative, layer = torch._neg_view(torch.tensor([1.0, 2.0])), nn.Linear(2, 1, bias=False)
    raised = ab.jit(lambda x: x + 3, backend=backend)
    for _ in range(6):
        assert raised(negative).tolist() == [2, 1] and raised(torch._efficientzerotensor(2)).tolist() == [3, 3]
    layer.weight.data = negative[None]
    assert ab.jit(layer, backend=backend)(torch.ones(2)) == -3 == ab.capture(layer, torch.ones(2))(torch.ones(2))
    zeros = torch._efficientzerotensor(2)
    assert ab.capture(lambda x: x + zeros, negative)(negative).tolist() == [-1, -2]
    z = torch.tensor([1 + 2j, 3 + 4j])
    for x in (negative, z.conj().imag):
        ab.jit(set_row, backend=backend)(x, 1, torch.tensor(7.0))
    assert negative.tolist() == [-1, 7] and z.tolist() == [1 + 2j, 3 - 7j]


def test_nor_are_other_elements_of_a_bool_tensor():
    def mark(flags, rows):
        flags.scatter_add_(0, rows[None], torch.ones(1, 2, dtype=torch.bool))
        flags[:, 4:6].index_add_(0, rows, torch.ones(2, 2, dtype=torch.bool))
        flags.index_put_((rows, rows + 9), torch.tensor(True), accumulate=True)

    flags, rows = guarded_table().view(torch.bool), torch.tensor([2, 3])
    flags[2:4] = False
    expected = flags[:4].clone()
    ab.jit(mark, backend="torch")(flags[:4].view(4, -1), rows), mark(expected, rows)
    assert torch.equal(flags[2:4], expected[2:4]) and expected[2:4].sum() == 8


def test_gradients_pass_a_masked_write():
    def average(x, y):
        return x.scatter_reduce_(0, torch.tensor([0, 0, 2]), y, "mean").square().sum()

    found = []
    for run in (average, ab.jit(average, backend="torch")):
        x, y = torch.arange(4.0).requires_grad_(), torch.ones(3, requires_grad=True)
        written = x * 1
        found.append((written, *torch.autograd.grad(run(written, y) + written.sum(), (x, y))))
    torch.testing.assert_close(*found)


def test_a_stepped_part_of_one_element_is_updated():
    def lower(table):
        table[::2, 1] -= 2

    table = torch.ones(2, 3)
    ab.jit(lower, backend="torch")(table)
    assert table.tolist() == [[1, -1, 1], [1, 1, 1]]


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("is_argument", [False, True])
def test_a_write_to_one_of_several_overlapping_windows(backend, is_argument):
    def f(x):
        x = x if is_argument else x * 1
        x.unfold(0, 3, 1)[1].add_(10)
        x.as_strided((3, 2), (1, 1))[:, 0].mul_(2)
        x.expand(3, 5)[1, 1:].sub_(1)
        return x * 1

    assert ab.jit(f, backend=backend)(torch.arange(5.0)).equal(f(torch.arange(5.0)))


WINDOW_WRITES = [
    lambda w: w.index_put_((torch.tensor([0]), torch.tensor([1])), torch.tensor(9.0)),
    lambda w: w.masked_fill_(w.sum(1, keepdim=True) > 3, 0),
    lambda w: w.add_(1),
    lambda w: w.clamp_(max=2),
]


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("write", WINDOW_WRITES)
def test_a_write_to_windows_is_refused_if_they_overlap(backend, write):
    def f(x, step: int):
        y = x.clone()
        write(y.unfold(0, 2, step))
        return y

    compiled, x = ab.jit(f, backend=backend), torch.arange(6.0)
    assert compiled(x, 2).equal(f(x, 2))
    with pytest.raises(ab.CaptureError, match="whose elements overlap"):
        compiled(x, 1)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_views_that_repeat_places_can_be_filled(backend):
    def f(x):
        y, z = x.clone(), x.clone()
        y[1:].unfold(0, 2, 1).fill_(7)
        z[:2].expand(3, 2).zero_()
        x[3:].expand(2, 2).fill_(1)
        return x, y, z

    torch.testing.assert_close(ab.jit(f, backend=backend)(torch.arange(5.0)), f(torch.arange(5.0)))
