"""A branch on a size, one side of which cannot be captured, keeps that size to a range and not to one value."""

import pytest
import torch

import anabranch as ab


def marked(x):
    y = x + 1
    y.note = "no graph can set this"
    return y


def longer(x, n):
    return marked(x) if len(x) + 2 > 10 else x * n


def shorter(x, n):
    return x * n if not len(x) < 3 else marked(x)


def at_both_ends(x, n):
    if len(x) == 1 or len(x) // 2 > 4:
        return marked(x)
    return x * n


def by_number(x, n):
    if n >= 0 and n != 20:
        return x * n
    return marked(x)


def odd(x, n):
    return marked(x) if len(x) % 2 else x * n


def by_two_inputs(x, n):
    return marked(x) if len(x) > n else x * n


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize(
    "function, good, bad, captures",
    [
        (longer, [5, 0, 8, 1], [9, 100], 1),
        (shorter, [5, 3, 1000], [2, 0], 1),
        (at_both_ends, [5, 2, 9], [1, 10], 1),
        (at_both_ends, [5, 0, 9], [1], 2),
        (by_number, [5, 0, 19, 21, 50], [20], 2),
        (odd, [4, 2, 4, 6], [3], 3),
        (by_two_inputs, [5, 6], [], 2),
    ],
)
def test_sizes_within_the_range_share_a_capture(function, good, bad, captures, backend):
    compiled = ab.jit(function, backend=backend)
    for n in good:
        assert compiled(torch.ones(n), n).equal(function(torch.ones(n), n))
    assert compiled.captures == captures
    for n in bad:
        with pytest.raises(ab.CaptureError, match="attribute `note`"):
            compiled(torch.ones(n), n)


def test_another_rank_or_a_negative_number_is_not_in_the_range():
    compiled = ab.jit(by_number)
    assert compiled(torch.ones(2), 3).tolist() == [3, 3]
    with pytest.raises(ab.CaptureError, match="attribute `note`"):
        compiled(torch.ones(2), -1)
    compiled = ab.jit(longer)
    assert compiled(torch.ones(2), 3).tolist() == [3, 3]
    with pytest.raises(TypeError):
        compiled(torch.ones(()), 3)


def test_python_takes_over_outside_the_range():
    compiled = ab.jit(longer, fallback=True)
    assert compiled(torch.ones(3), 2).tolist() == [2] * 3
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert compiled(torch.ones(9), 2).note


def test_a_program_keeps_to_the_size_of_its_example():
    program = ab.capture(longer, torch.ones(3), 2)
    assert program(torch.ones(3), 4).tolist() == [4] * 3
    with pytest.raises(ab.InputError):
        program(torch.ones(9), 2)
