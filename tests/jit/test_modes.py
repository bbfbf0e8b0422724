"""PyTorch's modes, and the flags of tensors that go with them."""

import itertools
import types

import pytest
import torch
from torch import nn

import anabranch as ab


def jit(function):
    return ab.jit(function, backend="torch")


MODES = [torch.inference_mode, lambda: torch.inference_mode(False), torch.no_grad, torch.enable_grad]


@pytest.mark.parametrize("outer", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(MODES, 2)))
def test_modes_inside_each_other(outer, first, second):
    def function(x):
        with first():
            a = x + 1
            with second():
                b = x * 2
                flags = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), b.is_inference(), a.is_inference()
                view = x[:1]
        return (*flags, torch.is_inference_mode_enabled(), torch.is_grad_enabled()), (a, b, b[0], view, x - 1, x)

    x = torch.ones(2)
    with outer():
        (flags, tensors), (wanted_flags, wanted) = jit(function)(x), function(x)
    assert flags == wanted_flags and [y.is_inference() for y in tensors] == [y.is_inference() for y in wanted]
    torch.testing.assert_close(tensors, wanted)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_state_made_under_inference_mode_is_written_by_the_next_call(backend):
    layer, holder = nn.Linear(2, 2), types.SimpleNamespace(total=None)

    @torch.inference_mode()
    def function(x):
        if holder.total is None:
            holder.total = torch.zeros(2)
        holder.total += x
        with torch.enable_grad():
            return layer(x)

    compiled = ab.jit(function, backend=backend)
    for _ in range(3):
        y = compiled(torch.ones(2))
        assert y.is_inference() and not y.requires_grad and holder.total.is_inference()
    assert holder.total.tolist() == [3, 3]


def test_a_first_call_under_inference_mode_leaves_nothing_behind():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    compiled = jit(lambda x: (layer(x) * torch.tensor([1.0, 2.0]), torch.tensor([3.0])))
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            results = compiled(x)
        assert all(y.is_inference() == (mode is torch.inference_mode) for y in results)
    results[0].sum().backward()
    assert layer.bias.grad.tolist() == [1, 2]


def test_the_current_and_the_default_device_are_guarded(monkeypatch):
    current = [0]
    monkeypatch.setattr(torch, "meta", types.SimpleNamespace(current_device=lambda: current[0]), raising=False)
    compiled = jit(lambda: torch.ones(2, device="meta"))
    for current[0] in (0, 1, 0):
        assert compiled().is_meta
    assert compiled.recaptures == ["`the current meta device` changed"]
    compiled = jit(lambda: torch.ones(2))
    assert compiled().is_cpu
    with torch.device("meta"):
        assert compiled().is_meta
    assert compiled().is_cpu


@pytest.mark.parametrize("portable", [False, True])
def test_requires_grad_of_an_argument_outlives_the_call(portable):
    def function(x):
        before = x * 3
        x.requires_grad_()
        return (before + x * x).sum()

    compiled = ab.capture(function, torch.ones(2)) if portable else jit(function)
    for _ in range(3):
        x = torch.ones(2)
        compiled(x).backward()
        assert x.requires_grad and x.grad.tolist() == [2, 2]


def test_requires_grad_is_cleared():
    x = torch.ones(2, requires_grad=True)
    assert not jit(lambda x: x.requires_grad_(False) * 2)(x).requires_grad and not x.requires_grad


@pytest.mark.parametrize("portable", [False, True])
def test_requires_grad_is_set_on_some_paths(portable):
    def function(x):
        return x.requires_grad_() * 2 if x.sum() > 0 else x * 3

    compiled = ab.capture(function, torch.ones(2)) if portable else jit(function)
    for sign in (-1.0, 1.0, -1.0):
        x = torch.full((2,), sign)
        assert compiled(x).requires_grad == x.requires_grad == (sign > 0)


def test_requires_grad_is_set_on_the_tensors_of_a_list():
    xs = [torch.ones(2), torch.ones(3)]
    results = jit(lambda xs: [x.requires_grad_() for x in xs])(xs)
    assert all(x is y and x.requires_grad for x, y in zip(xs, results))


def test_a_device_is_entered_inside():
    def function():
        with torch.device("meta"):
            with torch.device("cpu"):
                inner = torch.ones(2)
            outer = torch.ones(2)
        return inner, outer, torch.ones(2)

    assert [x.device.type for x in jit(function)()] == ["cpu", "meta", "cpu"]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_warm_function_runs_as_python_under_a_transform(backend):
    compiled, x = ab.jit(lambda x: x + 1, backend=backend), torch.ones(2)
    for _ in range(3):
        compiled(x)
    assert torch.vmap(compiled)(torch.ones(3, 2)).sum() == 12 and compiled.captures == 1


def test_a_tensor_prints_with_its_history(capsys):
    layer = nn.Linear(3, 12)

    def function(x):
        y = layer(x)
        print(layer.bias, x, y, [y.sum(), y.max(0)[0]], y.detach(), f"{y.mean()} {y.mean():.2f} {y[0]}")
        y.relu_()
        with torch.no_grad():
            print(y, layer(x))
        print(torch.ones(1, requires_grad=True))

    compiled = jit(function)
    for x in (torch.zeros(2, 3), torch.zeros(2, 3, requires_grad=True), torch.zeros(2, 3, requires_grad=True) * 2):
        function(x)
        wanted = capsys.readouterr().out
        compiled(x)
        assert capsys.readouterr().out == wanted


def test_a_saved_program_gives_inference_tensors_where_eager_does(tmp_path):
    def function(x):
        with torch.inference_mode():
            inner, view = x + 1, x[:1]
        return inner, view, x * 2

    ab.capture(function, torch.ones(2)).save(tmp_path / "modes.abp")
    program = ab.load(tmp_path / "modes.abp", backend="torch")
    for run in (function, program, program):
        assert [y.is_inference() for y in run(torch.ones(2))] == [True, False, False]


def test_a_printed_tensor_names_the_step_that_its_path_took():
    weight = torch.nn.Parameter(torch.ones(2))

    def describe(x, count):
        y, texts = x + 1 if x.sum() > 0 else weight, []
        for step in range(count):
            texts.append(f"{y}")
            y = y * weight if step else y.exp()
        return texts, f"{y} {y - 1}"

    compiled = jit(describe)
    for sign, count in itertools.product((1, -1), (0, 1, 3)):
        assert compiled(torch.ones(2) * sign, count) == describe(torch.ones(2) * sign, count)
