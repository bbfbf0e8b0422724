"""Ways of writing that were met in libraries, each without its library."""

import inspect
import typing

import numpy as np
import pytest
import torch
from support import agree

import anabranch as ab


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_a_list_of_unlike_dtypes_is_joined(join):
    def function(x):
        return join([v[None].long() if v > 0 else v[None] if v < -2 else v[None] < -1 for v in x if v != 0.25], dim=0)

    agree(function)


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_a_list_of_unlike_ranks_is_joined(join):
    def function(x):
        return join([v.view(1, 1) if v > 0 else v[None] if v < -3 else torch.tensor([]) for v in x])

    agree(function)


def test_legacy_constructors_take_a_list_of_run_time_length():
    agree(lambda x: (torch.Tensor(list(range(int(x.abs().sum())))), torch.LongTensor([int(v) for v in x])))


class Message(typing.TypedDict):
    value: torch.Tensor


def test_a_typed_dict_is_a_dict():
    agree(lambda x: Message(value=x + 1))


def test_strides_of_a_contiguous_tensor():
    def function(x):
        x = torch.cat([x] * 12).requires_grad_()
        views = [x.as_strided((2, 3), (1, 2)), x.as_strided((3, 2, 2), (4, 0, 1)), torch.as_strided(x[3::2], (), ())]
        gradient = torch.autograd.grad(sum(view.square().sum() for view in views), x)
        y = x.detach().clone()
        y.as_strided((2,), (3,)).zero_()
        square = y.view(2, -1)
        return views, gradient, y, [z.is_contiguous() for z in (y, y[::2], square.T, square[:1], square[:, :1])]

    agree(function)


def test_as_strided_shows_no_memory_outside_its_tensor():
    with pytest.raises(ab.CaptureError, match="reaches beyond"):
        ab.jit(lambda x: x[:2].as_strided((3,), (1,)), backend="torch")(torch.ones(4))


def test_a_resize_that_changes_nothing_is_followed():
    def function(x, y):
        scratch = torch.zeros_like(x)
        while scratch.sum() < 9:
            scratch.resize_as_(y).add_(y)
        return scratch

    compiled = agree(function, lambda: [(torch.ones(n), torch.ones(n)) for n in (2, 3)])
    with pytest.raises(ab.CaptureError, match="another shape"):
        compiled(torch.ones(3), torch.ones(2))


def test_sizes_are_pinned_for_what_a_loop_makes_of_them():
    def function(x):
        windows = [tuple([slice(i, i + 2) for _ in range(x.dim())]) for i in range(0, len(x) - 1, 2)]
        rank = sum(1 for _ in windows)
        return [x[window] for window in windows], x.sum().view([1] * rank)

    agree(function, lambda: [(torch.randn(n, n),) for n in (4, 6, 4)], captures=2)


def test_shapes_as_tensors():
    def function(x):
        shape = torch.cat([torch.tensor([1]), torch._shape_as_tensor(x)])
        return torch._reshape_from_tensor(x, shape)

    agree(function)


class Scale:
    def __call__(self, x):
        return x * 2


class Shift:
    def __call__(self, x, amount=1):
        return x + amount


def test_the_signature_of_one_of_several_objects_pins_nothing():
    def function(x):
        steps = [Scale(), Shift()] if len(x) > 2 else [Scale(), Scale()]
        return [len(inspect.signature(step.__call__).parameters) * step(x) for step in steps]

    agree(function)


def test_a_tuple_that_grew_in_a_loop_is_returned():
    def function(x):
        scores = ()
        while x.abs().max() > 1:
            x = x / 2
            scores += (x,)
        return {"scores": scores, "rows": x.unbind()}

    agree(function)


def test_a_view_that_only_numpy_can_make_is_returned_as_a_copy_or_not_at_all():
    x = np.arange(3.0)
    assert ab.jit(lambda a: a[::-1].copy(), backend="torch")(x).tolist() == [2, 1, 0]
    with pytest.raises(ab.CaptureError, match="return a copy"):
        ab.jit(lambda a: a[::-1], backend="torch")(x)


class Adapter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = self.step = self.halve

    def halve(self, x):
        return x / 2

    def negate(self, x):
        return -x


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_bound_method_is_swapped_and_kept(backend):
    def function(model, x):
        y = model.step(x)
        model.step = model.negate
        if x.sum() > 0:
            y, model.step = model.step(y), model.plain
        return y, model.halve

    ours, theirs, compiled = Adapter(), Adapter(), ab.jit(function, backend=backend)
    for x in torch.tensor([1.0, -2, 3, 4, -1, -5]):
        y, method = compiled(ours, x)
        assert y == function(theirs, x)[0] and method == ours.halve
        assert ours.step == getattr(ours, theirs.step.__name__)
