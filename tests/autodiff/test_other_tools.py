"""Warm calls under the tools of PyTorch that must see each operation."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import anabranch as ab

X = torch.arange(4.0).view(2, 2)


def square(x):
    return (x @ x).sigmoid()


class Swap(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return (torch.tanh if function is torch.Tensor.sigmoid else function)(*arguments, **keywords or {})


def tangent(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(X, X))).tangent


def swapped(f):
    with Swap():
        return f(X)


def counted(f):
    with FlopCounterMode(display=False) as counter:
        f(X)
    return counter.get_total_flops()


def mapped(f):
    return torch.vmap(f)(X.repeat(3, 1, 1))


def traced(f):
    return torch.jit.trace(lambda x: f(x), X + 1, check_trace=False)(X)


def warm(f):
    for _ in range(8):
        f(X)
    return f


TOOLS = pytest.mark.parametrize("tool", [tangent, swapped, counted, mapped, *[traced] * hasattr(torch.jit, "trace")])
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@TOOLS
def test_a_compiled_function_gives_eagers_answer(tool):
    compiled = warm(ab.jit(square))
    torch.testing.assert_close(tool(compiled), tool(square))
    assert compiled.captures == 1


@TOOLS
def test_a_program_refuses(tool):
    with pytest.raises(ab.Error, match="cannot run under"):
        tool(warm(ab.capture(square, X)))


def test_a_default_device_is_no_tool():
    program = warm(ab.capture(square, X))
    with torch.device("cpu"):
        torch.testing.assert_close(program(X), square(X))


def test_a_backward_pass_refuses_a_tool_that_came_later():
    y = ab.jit(square, backend="torch")(x := X.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(ab.Error, match="forward-mode"):
        torch.autograd.grad(y, x, forward_ad.make_dual(X, X))


def test_torch_compile_calls_them_as_they_are():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for inner in (ab.jit(square), ab.capture(square, X)):
        outer = torch.compile(lambda x: inner(x + 1) * 2, backend=backend)
        for _ in range(6):
            torch.testing.assert_close(outer(X), square(X + 1) * 2)
    assert graphs and not any("sigmoid" in graph.code for graph in graphs)
