"""Indices that are arithmetic on `arange` become strides, with the same values, errors and sharing as a gather."""

import pytest
import torch
import torch.nn.functional as F

import anabranch as ab
from anabranch.backends import native
from anabranch.backends.native import loops
from anabranch.passes import for_backend


def windows(x, start, step, count):
    return x[start + step * torch.arange(count)[:, None] + torch.arange(3)]


def diagonal(x, start, step, count):
    places = torch.arange(count)
    return x[places * step + start, places]


def adds_to_windows(x, start, step, count):
    places = start + step * torch.arange(count)[:, None] + torch.arange(3)
    return x.index_put((places,), torch.ones(()), accumulate=True)


def outcome(function, *args):
    try:
        return function(*args).tolist()
    except IndexError:
        return IndexError


@pytest.mark.parametrize("program", [windows, diagonal, adds_to_windows])
def test_every_start_and_step_agrees(program):
    compiled, x = ab.jit(program, backend="native"), torch.arange(45.0).view(9, 5)
    for start in (-10, -9, -4, 0, 2, 6, 8, 9):
        for step in (-3, -1, 0, 1, 2, 2**62):
            for count in (0, 1, 3, 5):
                assert outcome(compiled, x, start, step, count) == outcome(program, x, start, step, count)


@pytest.mark.parametrize("size", [4, 300_000])
def test_all_places_in_order_still_make_a_copy(size):
    def program(x):
        doubled, places = x * 2, torch.arange(len(x))
        return x[places], doubled, doubled[places]

    compiled, x = ab.jit(program, backend="native"), torch.randn(size)
    for _ in range(3):
        results = compiled(x)
        torch.testing.assert_close(results, program(x))
        assert len({each.data_ptr() for each in (x, *results)}) == 4


def test_windows_are_read_before_their_source_changes():
    def program(x):
        y = x + 1
        seen = y[torch.arange(len(y) - 1)[:, None] + torch.arange(2)], x[torch.arange(2) + 1]
        y[1] = x[1] = -1
        return *seen, y

    x = torch.randn(6)
    torch.testing.assert_close(ab.jit(program, backend="native")(x.clone()), program(x.clone()))


def test_unfold_makes_no_table_of_places():
    program = ab.capture(lambda x: x.unfold(1, 8, 2).sum(-1), torch.randn(6, 40))
    body = native.generate(for_backend(program.module)).program.functions[loops.MAIN]
    assert [str(buffer.dtype) for each in loops.walk(body) for buffer in each.allocates] == ["float32"]


@pytest.mark.parametrize("width", [3, 8, 37])
def test_flips_and_small_pools_are_strided_reads(width):
    def program(x):
        pools = [(2, 2, 1), (3, 2, 1), ((1, 3), (1, 3), 1), (2, (1, 4), (2, 1))]
        pooled = [F.max_pool2d(x.relu(), kernel, stride, dilation=gap) for kernel, stride, gap in pools]
        return x.flip(3), x + x.flip(2, 3), F.max_pool1d(x[0], 3, 2, 1), *pooled

    x = torch.randn(2, 3, 5, width)
    x[1, 1, 1, 1] = torch.nan
    compiled = ab.jit(program, backend="native")
    torch.testing.assert_close(compiled(x), program(x), equal_nan=True)
    torch.testing.assert_close(compiled(x[..., :3]), program(x[..., :3]), equal_nan=True)
