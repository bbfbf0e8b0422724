"""`Variable`, tensors that become others in place, TorchScript, exported and lazy modules, and a nested `jit`."""

import copy
import warnings

import pytest
import torch
from support import agree, needs_torchscript
from torch import nn
from torch.autograd import Variable

import anabranch as ab

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|volatile|LeafSpec)")


def variables(x):
    y = Variable(x, requires_grad=True)
    Variable(x).mul_(2)
    return y * 1, isinstance(x, Variable), Variable(x) is x, Variable(x, volatile=True).volatile, Variable()


def resized(x):
    y, grown, shrunk = x.new().resize_as_(x).fill_(2), x * 1, torch.cat([x, x])
    names = [grown]
    grown.resize_(2, len(x))[1] = 5
    return y, names, shrunk.resize_(1, 2), x.data.new().resize_(len(x), 3).zero_()


def squeezed(x):
    y = x * 2
    kept, view = {"y": (y,)}, y[:]
    y.unsqueeze_(0).t_()
    y.add_(1)
    x.data.unsqueeze_(0)
    return kept["y"][0], view, x, y is kept["y"][0]


def squeezed_in_a_loop(x):
    while x.abs().sum() > 1:
        y = x / 2
        y.unsqueeze_(0)
        x = y[0]
    return x


def argument_gets_another_shape(x):
    x.unsqueeze_(0)
    return x * 2


def data_is_swapped(x):
    old = x.data
    x.data = old + 1
    x.mul_(2)
    return old * 1, x * 1


def data_is_set_on_one_path(x):
    y = x * 1
    if x.sum() > 0:
        y.data = y.data.clamp(-1, 1)
    return y


def set_and_detached(x):
    y = x.new().set_(x * 3)
    return y.detach_() + 1


@pytest.mark.parametrize(
    "function",
    [variables, resized, squeezed, squeezed_in_a_loop, argument_gets_another_shape, data_is_swapped]
    + [data_is_set_on_one_path, set_and_detached],
)
def test_habit(function):
    agree(function)


def stale_operand(x):
    y = x * 1
    return y + y.unsqueeze_(1)


def one_of_two(x):
    a, b = x * 1, x * 2
    (a if x.sum() > 0 else b).unsqueeze_(0)
    return a


@pytest.mark.parametrize("function", [stale_operand, one_of_two])
def test_another_name_is_refused(function):
    with pytest.raises(ab.CaptureError, match="another name"):
        ab.jit(function, backend="torch")(torch.ones(2))


class Shrinking(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data * 0.5
        return super().forward(x).square()


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_data_of_a_parameter_is_replaced_and_keeps_its_gradient(backend):
    theirs = Shrinking(3, 2)
    ours = copy.deepcopy(theirs)
    compiled, before = ab.jit(ours, backend=backend), ours.state_dict()["weight"]
    for _ in range(3):
        seen = []
        for model, run in (theirs, theirs), (ours, compiled):
            x = torch.ones(1, 3, requires_grad=True)
            (y := run(x)).sum().backward()
            seen.append([y, x.grad, model.weight, model.weight.grad])
        torch.testing.assert_close(*seen)
    torch.testing.assert_close(before, ours.weight * 8)
    assert compiled.captures == 1


def helper(x: torch.Tensor, scale: float, sizes: list[int]):
    sizes.append(1)
    return (x * scale if torch.jit.is_scripting() else x), scale


@needs_torchscript
def test_scripted_function():
    scripted = torch.jit.script(helper)

    def function(x):
        sizes = [2]
        return scripted(x, 2, sizes), sizes

    agree(function)


def numbers_of_torchscript(k: int, counts: torch.Tensor):
    return round(k / 2), k**2, max(k, 0.5), min(k, 2), counts * 2**k


@needs_torchscript
def test_scripted_numbers_have_torchscripts_types():
    scripted = torch.jit.script(numbers_of_torchscript)
    compiled = ab.jit(lambda k, counts: scripted(k, counts), backend="torch")
    for k in (3, 1):
        assert repr(compiled(k, torch.arange(3))) == repr(scripted(k, torch.arange(3)))


def branching(x):
    return x + 1 if x.sum() > 0 else x


@needs_torchscript
def test_traced_function_keeps_the_path_that_was_traced():
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(branching, torch.ones(2))
    agree(lambda x: traced(x) * 2)


@needs_torchscript
def test_scripted_module_gets_its_gradients():
    inner = torch.jit.script(nn.Linear(2, 2))
    compiled = ab.jit(lambda x: inner(x).sum(), backend="torch")
    for _ in range(3):
        compiled(torch.ones(2)).backward()
    assert inner.bias.grad.tolist() == [3, 3] and compiled.captures == 1


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(3, 3), nn.LayerNorm(3)

    def forward(self, x, *, scale):
        return {"y": self.norm(self.layer(x).relu()).view(x.size(0), -1).softmax(-1)[:, 1:].sum(1) * scale}


def test_exported_module():
    scale, shapes = torch.ones(1), {"x": {0: torch.export.Dim("rows")}, "scale": None}
    module = torch.export.export(Small(), (torch.randn(4, 2, 3),), {"scale": scale}, dynamic_shapes=shapes).module()
    agree(
        lambda x: module(x, scale=scale), lambda: [(torch.randn(rows, n, 3),) for rows, n in ((4, 2), (7, 2), (4, 5))]
    )


def test_lazy_module_makes_its_parameters_in_the_first_call():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()).eval()
    with pytest.raises(ab.CaptureError, match="call the model once"):
        ab.capture(model, torch.ones(2, 3))
    compiled = ab.jit(model, backend="torch")
    for rows in (2, 3, 4):
        torch.testing.assert_close(compiled(torch.ones(rows, 3)), model(torch.ones(rows, 3)))
    assert compiled.captures == 1


def test_hook_that_is_always_called():
    layer = nn.Linear(3, 1)
    layer.register_forward_hook(lambda module, args, result: print(result is None), always_call=True)
    agree(lambda x: layer(x))


def test_jit_inside_captured_code():
    def outer(x):
        @ab.jit(backend="torch")
        def double(y):
            return y * 2

        return double(x) + ab.jit(branching, backend="torch")(x)

    agree(outer)


def test_only_jit_is_offered_a_fallback():
    with pytest.raises(ab.CaptureError) as caught:
        ab.capture(lambda x: open(__file__), torch.ones(1))
    assert "ab.eager" in str(caught.value) and "fallback" not in str(caught.value)
