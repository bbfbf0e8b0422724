"""The histories of results that share memory with arguments or with each other."""

import gc
import weakref

import pytest
import torch
from autodiff.test_tape import jit, leaf, same
from torch.autograd import grad

import anabranch as ab


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def hook(x):
    seen = []
    x.register_hook(seen.append)
    x.sum().backward()
    return seen


def retain(x):
    x.retain_grad()
    x.sum().backward()
    return x.grad


@pytest.mark.parametrize("use", [hook, retain, torch.relu_])
@pytest.mark.parametrize("f", [lambda x, w: ((h := x * w), h[-1]), lambda x, w: (x.copy_(w * 3), x[0])])
def test_a_returned_view_is_ready_for_its_first_use(f, use):
    def script(jit):
        _, view = jit(f)(torch.ones(2, 3), ones(3))
        return use(view)

    same(script)


@pytest.mark.parametrize("is_leaf", [False, True])
def test_an_argument_whose_windows_overlap(is_leaf):
    def script(jit):
        x = torch.ones(5).unfold(0, 3, 1).requires_grad_() if is_leaf else ones(5)
        y = jit(lambda windows: windows.contiguous())(x if is_leaf else x.unfold(0, 3, 1))
        return grad((y * torch.arange(9.0).view(3, 3)).sum(), x)

    same(script)


def test_a_result_whose_windows_overlap_shares_a_later_write():
    def script(jit):
        windows, head = jit(lambda x: ((h := x * 1).unfold(0, 3, 1), h[:2]))(x := ones(5))
        head.mul_(2)
        return grad(windows.sum(), x)

    same(script)


def test_a_row_of_an_expanded_argument():
    def script(jit):
        row, _ = jit(lambda x: (x[0], x * 2))(x := ones(1, 2).expand(3, 2))
        return grad(row.sum(), x)

    same(script)


def nested_views(x):
    outer = (x * 2)[1:]
    return outer, outer[0], outer[0].sin()


@pytest.mark.parametrize(
    ("f", "gaps"),
    [(lambda x: (x.zero_(), x.sum()), False), (nested_views, False), (lambda x: (x.relu_(), x * 2), True)],
)
def test_nothing_outlives_the_results(f, gaps):
    x = ones(3, 4) * 1
    held = [weakref.ref(x), *map(weakref.ref, jit(f)(x[:, ::2] if gaps else x))]
    del x
    gc.collect()
    assert not any(each() is not None for each in held)


def test_a_second_derivative_past_an_overwritten_argument_leaves_that_as_it_is():
    def script(jit):
        x, w = (start := leaf()) * 1, leaf()
        y = jit(lambda x, w: (x.fill_(2) * w).sin())(x, w)
        first = grad(y.sum(), [start, w], create_graph=True)
        return first, grad(first[1].sum(), w), x

    same(script)


def written_row(x, w):
    x += w
    return (row := x[1]), row * w


@pytest.mark.parametrize(
    ("f", "make"),
    [
        (written_row, lambda: torch.ones(2, 4)[:, ::2]),
        (lambda x, w: (x.relu_(), x * w), lambda: (ones(2, 2) * 1).T),
        (lambda x, w: (x.copy_(w), x * w), lambda: torch.ones(3, 2)[1:]),
        (lambda x, w: ((z := torch.view_as_complex(x * w)), z.abs()), lambda: torch.ones(2, 2)),
    ],
)
def test_a_gradient_that_would_pass_a_view_by_is_refused(f, make):
    same(lambda jit: grad(jit(f)(make(), w := leaf())[1].sum(), w))
    view, y = jit(f)(make(), leaf())
    view.retain_grad()
    with pytest.raises(ab.Error, match="cannot be observed"):
        y.sum().backward()


def test_views_of_a_tensor_that_is_no_result_show_their_gradients_and_share_a_later_write():
    def script(jit):
        first, both, loss = jit(lambda x: ((head := (y := x * 2)[:1]), y[:], (head * 3 + y[1:]).sum()))(x := leaf())
        before = grad(loss + first.sum(), first, retain_graph=True)
        first.mul_(5)
        return before, both, grad(both.square().sum() + loss, x)

    same(script)


def column(points):
    x = points[:, 0]
    return x.square().sum(), x, points[:, 1].exp()


def row_of_a_result(points):
    doubled = points * 2
    return (row := doubled[0]).square().sum(), row, doubled


def written_argument(points):
    return points.mul_(2).square().sum(), points, points.exp()


@pytest.mark.parametrize("f", [column, row_of_a_result, written_argument])
def test_a_rebuilt_alias_is_not_taken_for_unused(f):
    def script(jit):
        points = torch.ones(2, 2, requires_grad=True)
        loss, alias, _ = jit(f)(points * 1)
        return grad(loss, alias, allow_unused=True, retain_graph=True), grad(loss, points)

    same(script)


def test_a_view_is_not_taken_for_unused_by_a_view_or_by_the_source_of_a_further_result():
    def f(x):
        head = x[:1]
        y = head.exp()
        return head, y[None], y, y.sin()

    def script(jit):
        head, *others = jit(f)(leaf())
        return [grad(y.sum(), head, allow_unused=True, retain_graph=True) for y in others]

    same(script)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("write", [lambda y, w: y.copy_(w), lambda y, w: y.zero_(), lambda y, w: y[None][0].fill_(2)])
def test_what_a_write_replaces_gets_zeros_for_its_gradient(write, backend):
    def script(jit):
        x, w = leaf(), leaf()
        jit(lambda x, w: (write(x * 2, w) + w).sum())(x, w).backward()
        return x.grad, w.grad

    same(script, backend)


def test_the_gradient_of_a_view_beside_a_written_one_is_refused_only_when_observed():
    def f(a, b):
        return (a.mul_(2) * b).sum()

    def script(jit):
        whole = (x := leaf()) * 1
        return grad(jit(f)(whole[:1], whole[1:]), x)

    same(script)
    whole = leaf() * 1
    loss = jit(f)(whole[:1], b := whole[1:])
    with pytest.raises(ab.Error, match="cannot be observed"):
        grad(loss, b, allow_unused=True)
    b.register_hook(print)
    before = whole.detach().clone()
    with pytest.raises(ab.Error, match="cannot be observed"):
        jit(f)(whole[:1], b)
    assert torch.equal(whole, before)


def test_an_argument_with_gaps_gets_its_gradient():
    def script(jit):
        column = (torch.ones(3, 2, 2, requires_grad=True) * 2)[:, :, 0]
        flat, loss = jit(lambda x: (x.reshape(-1), x.square().sum()))(column)
        return grad(loss + flat.sum(), column)

    same(script)


@pytest.mark.parametrize("shape", [(1, 2, 2), (3, 1, 2), (3, 2, 1)])
def test_each_repeat_of_an_expanded_leaf_has_a_gradient_of_its_own(shape):
    def f(x):
        return x.flatten(1) * torch.arange(12.0).view(3, 4), x.flatten(1)

    def script(jit):
        y, _ = jit(f)(x := torch.ones(shape).expand(3, 2, 2).requires_grad_())
        return grad(y.sum(), x), y.stride()

    same(script)
    y, _ = jit(f)(x := torch.ones(shape, requires_grad=True).expand(3, 2, 2))
    with pytest.raises(ab.Error, match="cannot be observed"):
        grad(y.sum(), x)


def test_two_nested_views_from_a_heap_are_refused_under_autograd():
    def f(x):
        picked = (x * 2 if x.sum() > 0 else x).add_(1)
        return (outer := picked[:]), outer[:1]

    torch.testing.assert_close(jit(f)(torch.ones(2)), f(torch.ones(2)))
    with pytest.raises(ab.CaptureError, match="a view and a view of that"):
        jit(f)(leaf() * 1)


def test_complex_views_that_nothing_was_computed_from_show_their_gradients():
    def script(jit):
        real, imaginary, size = jit(lambda x: ((z := torch.complex(x, x)).real, z.imag, z.abs()))(leaf())
        real.retain_grad()
        (real * imaginary + size).sum().backward()
        return real.grad

    same(script)
