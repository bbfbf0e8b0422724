"""Kernels that treat an empty operand in a way of their own."""

import pytest
import torch
import torch.nn.functional as F
from support import agree

import anabranch as ab

ones = torch.ones


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda x: F.batch_norm(x, None, None, ones(x.size(1)), training=True), [(3, 2, 2), (3, 0, 2), (0, 2, 2)]),
        (lambda x: F.instance_norm(x, weight=ones(2)), [(3, 2, 2), (0, 2, 2)]),
        (lambda x: F.pad(x, (1, 1), "replicate"), [(2, 3, 3), (0, 3, 3), (2, 0, 3)]),
        (lambda x: F.bilinear(x, x, ones(2, x.size(1), x.size(1))), [(3, 2), (0, 2), (3, 0)]),
        (lambda x: x.index_reduce(1, torch.tensor([2]), x[:, :1], "prod"), [(2, 3), (0, 3), (0, 2)]),
    ],
)
def test_eagers_error_is_raised(function, shapes):
    agree(function, lambda: [(ones(shape),) for shape in shapes], captures=None)


@pytest.mark.parametrize(
    "function, full, empty",
    [
        (lambda x: F.pixel_unshuffle(x, 2), (1, 1, 4, 4), (0, 1, 4, 4)),
        (lambda x: torch.addmv(ones(1), x, ones(x.size(1))), (5, 2), (5, 0)),
    ],
)
def test_a_shape_that_breaks_the_general_rule_is_refused(function, full, empty):
    compiled = ab.jit(function, backend="torch")
    assert torch.equal(compiled(ones(full)), function(ones(full)))
    with pytest.raises(ab.CaptureError, match="empty"):
        compiled(ones(empty))


def after_nothing(x, w):
    return torch.cat([w[:0], x, x], 1)


def collected_after_nothing(x, w):
    parts = [w[:0]]
    for image in x:
        parts.append(image[None] * 2)
    return torch.cat(parts)


@pytest.mark.parametrize("function", [after_nothing, collected_after_nothing])
def test_a_vector_that_cat_ignores_gets_a_gradient_and_rules_out_channels_last(function):
    x, w = ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), ones(3, requires_grad=True)
    found, wanted = ab.jit(function, backend="torch")(x, w), function(x, w)
    torch.testing.assert_close(found, wanted, check_stride=True)
    assert torch.autograd.grad(found.sum(), w)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("join", [torch.hstack, torch.vstack, torch.dstack, torch.column_stack])
def test_stacking_a_list_that_turns_out_empty(join):
    agree(lambda x: join([row for row in x if row[0] > 0]), lambda: [(ones(2, 3),), (-ones(2, 3),)])
