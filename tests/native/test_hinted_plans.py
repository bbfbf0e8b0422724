"""Plans that follow the sizes of the first call are right for all other sizes."""

import pytest
import torch

import anabranch as ab
from anabranch.backends import native
from anabranch.ir import sizes
from anabranch.passes import for_backend


def agree(function, *calls):
    """Gives the loop IR for the first call."""
    program = ab.capture(function, *calls[0])
    compiled = ab.jit(function, backend="native")
    for arguments in calls:
        torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=1e-4, atol=1e-3)
    return native.generate(for_backend(program.module)).loop_ir


def test_a_loop_reads_short_rows_by_columns():
    def nearest(points, centres):
        least = torch.full((points.shape[0],), 1e9)
        for i in range(len(centres)):
            least = torch.minimum(least, ((points - centres[i, 0]) ** 2).sum(1))
        return least

    sizes = (500, 3), (1, 3), (0, 3), (33, 1), (16, 5), (17, 40), (1025, 2)
    assert "filled" in agree(nearest, *((torch.randn(n, d), torch.randn(4, d)) for n, d in sizes))


def test_long_loops_of_light_steps_overlap():
    def towers(w, x, y, steps: int):
        for _ in range(steps):
            x = torch.sin(w @ x)
        for _ in range(5000):
            y = torch.sin(w @ y)
        return x + y

    for steps, overlaps in ((5000, True), (3, False)):
        program = ab.capture(towers, torch.randn(16, 16), torch.randn(16), torch.randn(16), steps)
        assert ("stage" in native.generate(for_backend(program.module)).schedule) is overlaps


def test_columns_are_reduced_in_blocks_and_rows_side_by_side():
    def statistics(x):
        centred = x - x.sum((0, 1)) / 1000
        return (centred * centred).sum(1), centred.sum(2), (centred > 0).any(1), centred.abs()

    sizes = (4, 300, 256), (1, 5, 3), (2, 16, 17), (3, 47, 1), (2, 0, 4), (0, 20, 2), (2, 1100, 5)
    assert "shift" in agree(statistics, *((torch.randn(shape),) for shape in sizes))


def test_a_carried_size_keeps_its_hint_unless_it_grows():
    def move(x, v, steps: int):
        path = x[:2]
        for _ in range(steps):
            x = x + v
            path = torch.cat([path, path[-1:]])
        return x, path

    (loop,) = (
        n for n in for_backend(ab.capture(move, torch.ones(9, 3), torch.ones(9, 3), 2).module).walk() if n.regions
    )
    hints = sorted([sizes.hint(size) or 0 for size in x.type.shape] for x in loop.regions[0].params if x.is_tensor)
    assert hints == [[0, 3], [9, 3]]


def test_a_gathered_tensor_is_stored_as_its_operands_lie():
    def resample(x):
        return torch.nn.functional.interpolate(x.tanh(), (7, 19), mode="bilinear"), x.exp()[:, :, [0, 0], :][
            ..., [0, -1]
        ]

    agree(resample, *((torch.randn(shape),) for shape in ((2, 3, 40, 50), (1, 1, 1, 1), (3, 2, 5, 9))))


def test_a_window_changes_in_place_only_if_each_element_reads_no_other():
    def own(x):
        y = x.exp()
        total = y.sum()
        y[1:] -= x[:-1] * total
        return y

    def mixed(x):
        y = x.exp()
        before = y[:, 1:] * 2
        y[:, 1:] = before + y[:, 1:]
        y[1:] = y[1:] * 3 - y[:-1]
        y[:, ::2] /= y[:, :1] + 9
        y[:, 1:] *= y[:, 1:].sum(1, keepdim=True).tanh()
        y[1:] += x[1:]
        return y, before, y[1:] + x[1:]

    calls = [(torch.rand(shape),) for shape in ((40, 37), (1, 1), (2, 3), (0, 4), (300, 200))]
    assert agree(own, *calls).count("new m") == 1
    agree(mixed, *calls)


@pytest.mark.parametrize("first", [(1, 40, 30, 50), (1, 1, 300, 320), (3, 2, 5, 4096)])
def test_threads_share_the_inner_loops_of_a_small_batch(first):
    def scaled(x):
        y = torch.tanh(x * x[:, :, :1, :1] + x[:1, :, :, :1])
        return y, (x + x[:, :1]).softmax(-1), (y.sin() * x[:, :1, :1]).sum(), (y * x[:1]).amax(2)

    sizes = first, (1, 1, 1, 1), (2, 3, 111, 257), (37, 2, 9, 100), (0, 4, 4, 4), (1, 7, 2, 9001)
    assert "maximum(low" in agree(scaled, *((torch.randn(shape),) for shape in sizes))
