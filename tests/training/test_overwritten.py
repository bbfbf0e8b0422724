"""Changes between a forward pass and its backward pass, which eager's would see and a graph's would not."""

import pytest
import torch
import torch.nn.functional as F
from scripts import agree
from torch.utils.checkpoint import checkpoint

import anabranch as ab


def operand(p):
    loss = (p * p).sum()
    p.data.mul_(3)
    loss.backward()


def result(p):
    h = p.sigmoid()
    h.data.round_()
    return torch.autograd.grad(h.sum(), p)


def under_a_transform(p):
    def rounded(w):
        h = w.sigmoid()
        h.data.round_()
        return h.sum()

    return torch.func.grad(rounded)(p.detach())


def picked_by_a_branch(p):
    first, second = p * 2, p * 3
    loss = (first * first).sum()
    (first if p.sum() > 0 else second).data.mul_(2)
    loss.backward()


def in_a_list(p):
    items = [p * i for i in range(len(p))]
    loss = sum((h * h).sum() for h in items)
    for h in items:
        h.data.mul_(2)
    loss.backward()


def in_the_next_iteration(p):
    h = p * 1
    for _ in range(len(p)):
        h.data.clamp_(max=0.5)
        h = (h * p).tanh()
    h.sum().backward()


def between_backward_passes(p):
    loss = (p * p).sum()
    for _ in range(len(p)):
        loss.backward(retain_graph=True)
        p.data.mul_(2)


@pytest.mark.parametrize(
    "function",
    [operand, result, under_a_transform, picked_by_a_branch, in_a_list, in_the_next_iteration, between_backward_passes],
)
def test_a_write_to_a_saved_tensor_is_refused(function):
    with pytest.raises(ab.CaptureError, match=r"needs a tensor that is changed in place at .*test_overwritten.py:\d+"):
        ab.jit(function, backend="torch")(torch.tensor([1.0, 2.0, 3.0], requires_grad=True))


def before_each_use(p):
    h = p * 1
    for _ in range(len(p)):
        h.data.clamp_(max=5)
        h = h * p
        h.data.round_()
    h.sum().backward()


def after_each_backward_pass(p):
    for _ in range(len(p)):
        p.grad = None
        (p * p).sum().backward()
        p.data.sub_(0.1 * p.grad)


def behind_the_variable(p):
    w, scale = p * 1, torch.ones(3)
    for _ in range(len(p)):
        w = w - 0.1 * torch.func.grad(lambda v: (v * v * scale).sum())(w)
        scale.data.mul_(2)
    return w.detach()


def counts_its_calls(p):
    count, mask = torch.ones((), dtype=torch.int64), torch.ones(3, dtype=torch.bool)
    for _ in range(len(p)):
        loss = (p * mask + count).square().sum()
        count.data.add_(1)
        loss.backward()
        mask.data[0] = False


@pytest.mark.parametrize("function", [counts_its_calls, before_each_use, after_each_backward_pass, behind_the_variable])
def test_other_writes_do_no_harm(function):
    def script(jit):
        p = torch.tensor([1.5, 2.25, 3.0], requires_grad=True)
        return jit(function)(p), p.detach(), p.grad

    agree(script)


def replaces_a_saved_tensor(p):
    x = p.detach() * 2
    loss = (p * x).sum()
    x.data = x.data * 2
    return loss


class KeepsItsResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.y = x.exp()
        return ctx.y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.y


def changes_a_kept_result(p):
    return KeepsItsResult.apply(p).mul_(2).sum()


def rebinds_what_a_checkpoint_reads(p):
    for k in (2.0, 3.0):
        p = checkpoint(lambda a: (a * k).sin(), p, use_reentrant=False)
    return p.sum()


def writes_what_a_checkpoint_reads(p):
    scale = torch.ones(3)
    y = checkpoint(lambda a: (a * scale).sin(), p, use_reentrant=False)
    scale.data.mul_(2)
    return y.sum()


def writes_a_mask(p):
    mask = p > 1
    loss = (p * mask).sum()
    mask.data[-1] = False
    return loss


def writes_indices(p):
    places = torch.tensor([0, 0, 1])
    loss = p[places].sum()
    places.data.add_(1)
    return loss


def trains_after_evaluating(p):
    mean, variance, x = torch.zeros(3), torch.ones(3), torch.arange(6.0).view(2, 3)
    loss = F.batch_norm(x, mean, variance, p).sum()
    F.batch_norm(x, mean, variance, p, training=True)
    return loss


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    "function",
    [replaces_a_saved_tensor, changes_a_kept_result, rebinds_what_a_checkpoint_reads, writes_what_a_checkpoint_reads]
    + [writes_a_mask, writes_indices, trains_after_evaluating],
)
def test_only_the_backward_pass_is_refused(function, is_inside):
    p = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    loss = ab.jit(function, backend="torch")(p)
    torch.testing.assert_close(loss, function(p))
    with pytest.raises(ab.CaptureError, match="change|modified"):
        ab.jit(lambda p: function(p).backward(), backend="torch")(p) if is_inside else loss.backward()


def test_a_reentrant_checkpoint_cannot_ask_for_the_grad_mode():
    def function(p):
        return checkpoint(lambda a: a * 2 if torch.is_grad_enabled() else a * 3, p, use_reentrant=True)

    with pytest.raises(ab.CaptureError, match="use_reentrant=False"):
        ab.jit(function, backend="torch")(torch.ones(2, requires_grad=True))


def test_a_backward_function_cannot_write_to_what_it_would_read_again():
    class Doubling(KeepsItsResult):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.y.mul_(2)

    with pytest.raises(ab.CaptureError, match="writes to a tensor that outlives it"):
        ab.jit(lambda p: Doubling.apply(p), backend="torch")(torch.ones(2, requires_grad=True))
