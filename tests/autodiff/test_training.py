"""Compiled calls under PyTorch's autograd, against the same calls in eager."""

import copy
import gc
import importlib.util
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.utils.checkpoint import checkpoint

import anabranch as ab

both = pytest.mark.parametrize("backend", ["torch", "native"])


def jit(target, backend="torch"):
    return ab.jit(target, backend=backend)


def leaf(*values):
    return tensor(values, requires_grad=True)


def observed(run, arguments):
    torch.manual_seed(3)
    arguments = copy.deepcopy(arguments)
    results = run(*arguments)
    results = [y for y in (results if isinstance(results, (list, tuple)) else [results]) if torch.is_tensor(y)]
    tracked = [y for y in results if y.requires_grad]
    if tracked:
        sum((y * torch.linspace(0.5, 1.5, y.numel()).view(y.shape)).sum() for y in tracked).backward()
    inputs = [x for each in arguments for x in (each if isinstance(each, list) else [each]) if torch.is_tensor(x)]
    return results, [y.requires_grad for y in results], [x.grad for x in inputs]


def agree(function, *calls, backend="torch"):
    """Results, `requires_grad` and gradients are eager's, and a gradient is None exactly where eager's is."""
    compiled = jit(function, backend)
    for arguments in calls:
        torch.testing.assert_close(observed(compiled, arguments), observed(function, arguments), equal_nan=True)


@both
def test_an_untaken_branch_gives_no_nan_and_no_gradient(backend):
    def f(x, unused, n: int):
        root, kept = (x * unused).sqrt(), []
        for i in range(n):
            kept.append(root.log() if i else x * 2)
        if x.sum() > 0:
            return root
        return kept[0] if n else torch.ones(2)

    calls = [(leaf(*x), leaf(1.0, 2.0), n) for x, n in [((1.0, 4.0), 1), ((-1.0, 0.0), 3), ((-1.0, 0.0), 0)]]
    agree(f, *calls, backend=backend)


def test_an_unused_output_gives_no_nan():
    x = leaf(0.0, -1.0)
    jit(lambda x: (x.sqrt(), x * 3))(x)[1].sum().backward()
    assert x.grad.tolist() == [3.0, 3.0]


def test_what_is_not_differentiable_does_not_require_grad():
    def f(x, frozen):
        with torch.no_grad():
            scale = x.abs().max()
        return x.argmax(), x.detach() * 2, frozen * 2, scale, x * scale * x.sum().item(), x.floor(), x > 0

    agree(f, (leaf(1.5, -2.0), torch.ones(2)))


def test_ties_and_boundaries():
    def f(x, y):
        kinks = x.abs(), x.relu(), x.clamp(0, 1), x.clamp(y, y + 1), torch.maximum(x, y), torch.minimum(x, y)
        powers = x**2, x**0, x**y, 2**x, x.norm(), (x * 0).norm(), torch.atan2(x, y), F.leaky_relu(x), F.hardtanh(x)
        picks = x.max(), x.amax(0), x.max(0).values, x.min(0).values, x.cummax(0).values, x.prod(), x.cumprod(0)
        return *kinks, *powers, *picks

    arguments = leaf(0.0, 1.0, 1.0, 0.0, 0.5), leaf(0.0, 1.0, 2.0, 1.0, 0.0)
    for ours, theirs in zip(jit(f)(*arguments), f(*arguments), strict=True):
        found = [torch.autograd.grad(y.sum(), arguments, retain_graph=True, allow_unused=True) for y in (ours, theirs)]
        torch.testing.assert_close(*found, equal_nan=True)


@both
def test_lists_in_and_out(backend):
    def f(items, n: int):
        found = [items[0] * items[-1]]
        for i in range(n):
            found.append(found[-1].sin() + items[i])
        return found

    calls = [([leaf(1.0, float(i)) for i in range(count)], n) for count, n in [(4, 2), (1, 0), (3, 3)]]
    agree(f, *calls, ([leaf(1.0, 2.0), torch.ones(2), leaf(3.0, 4.0)], 2), backend=backend)


def iterate(x, w):
    while x.abs().sum() > 0.5:
        x = (x * w).tanh()
    return x


@both
def test_several_forward_calls_retain_graph_and_second_derivatives(backend):
    compiled = jit(iterate, backend)
    x, w = (tensor(row, dtype=torch.float64, requires_grad=True) for row in ([2.0, -1.0], [0.5, 0.7]))

    def gradients(f):
        loss = (f(x.exp(), w) * f(f(x, w) * 9, w * 0.5)).sum()
        found = [torch.autograd.grad(loss, [x, w], retain_graph=keep) for keep in (True, False)]
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return found

    torch.testing.assert_close(gradients(compiled), gradients(iterate))
    assert torch.autograd.gradcheck(compiled, [x, w])
    assert torch.autograd.gradgradcheck(compiled, [x, w])


@both
def test_a_saved_input_that_changes_is_an_error_and_others_may_change(backend):
    def f(rows, offset, w):
        total = offset
        for t in range(len(rows)):
            total = total + rows[t] * w
        return total.tanh()

    compiled, rows, offset, w = jit(f, backend), torch.rand(3, 2), torch.zeros(2), leaf(0.1, 0.2)
    (wanted,) = torch.autograd.grad(f(rows, offset, w).sum(), w)
    y = compiled(rows, offset, w)
    offset.add_(1)
    y.add_(1)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), w)[0], wanted)
    y = compiled(rows, offset, w)
    rows.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_native_code_never_reads_the_replaced_memory_of_an_input():
    x, w = (tensor(row, dtype=torch.float64, requires_grad=True) for row in ([2.0, -1.0], [0.5, 0.7]))
    y = jit(iterate, "native")(x, w)
    x.data = torch.zeros_like(x)
    with pytest.raises(RuntimeError, match="was replaced"):
        y.sum().backward()


@both
def test_gradients_share_no_memory(backend):
    compiled, a, b = jit(lambda a, b: (a + b).sin(), backend), leaf(0.0, 0.0), leaf(0.0, 0.0)
    for _ in range(2):
        compiled(a, b).sum().backward()
    a.grad.zero_()
    assert b.grad.tolist() == [2.0, 2.0]


def test_backward_frees_what_was_saved():
    compiled, x = jit(iterate), torch.rand(2) + 1
    compiled(x + 1, leaf(0.5, 0.5))
    alive, y = weakref.ref(x), compiled(x, leaf(0.5, 0.5))
    del x
    gc.disable()
    try:
        y.sum().backward()
        assert alive() is None
    finally:
        gc.enable()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3)
        self.first.bias.requires_grad_(False)
        self.register_buffer("scale", torch.ones(3))

    def forward(self, x):
        print("forward")
        y = self.norm(self.first(x)) * self.scale.clone()
        self.scale.mul_(0.9)
        return (self.rare(y) if x.sum() > 0 else y).sin().mean()


@both
def test_an_optimiser_follows_eager_with_state_frozen_and_unused_parameters(backend, capsys):
    torch.manual_seed(0)
    eager, batches = Stateful(), torch.randn(8, 5, 3)
    compiled = jit(copy.deepcopy(eager), backend)
    for model in (eager, compiled):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        for batch in batches:
            optimiser.zero_grad()
            model(batch).backward()
            optimiser.step()
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    assert capsys.readouterr().out == "forward\n" * 16


def noisy(h):
    print("noisy")
    for _ in range(len(h) // 32):
        h = F.dropout(h, 0.25)
    return h


@both
def test_dropout_has_one_mask_also_under_checkpoint_and_create_graph(backend, capsys):
    def f(x, n: int):
        h = F.dropout(x, 0.25)
        for _ in range(n):
            h = checkpoint(noisy, h, use_reentrant=False)
        return h

    compiled, x = jit(f, backend), torch.ones(64, requires_grad=True)
    for create_graph in (False, True):
        y = compiled(x, 2)
        assert 0 < y.count_nonzero() < 64
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], y)
    assert capsys.readouterr().out == "noisy\n" * 4


def test_a_checkpoint_saves_only_its_arguments():
    def block(h, w):
        return ((h * w).sin() * w).cos().tanh().sigmoid().exp()

    def saved_elements(step):
        def f(h, w, n: int):
            for _ in range(n):
                h = step(h, w)
            return h

        arguments = torch.rand(1237, requires_grad=True), torch.rand(1237, requires_grad=True), 20
        agree(f, arguments)
        y = jit(f)(*arguments)
        gc.collect()
        return sum(type(x) is torch.Tensor and x.shape == y.shape for x in gc.get_objects())

    assert saved_elements(lambda h, w: checkpoint(block, h, w, use_reentrant=False)) < 30 < 60 < saved_elements(block)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x, limit)
        return x.round()

    @staticmethod
    def backward(ctx, g):
        x, limit = ctx.saved_tensors
        return g * (x.abs() < limit) * 3, None


@both
def test_a_function_with_its_own_backward(backend):
    def f(x, limit):
        while x.sum() > 1:
            x = Clipped.apply(x * 0.3, limit) + x * 0.1
        return x

    agree(f, (leaf(9.0, 2.0), leaf(2.0)), (leaf(0.1, 0.2), leaf(2.0)), backend=backend)


def test_a_function_may_ask_for_none_in_place_of_zeros():
    class Largest(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x.argmax()

        @staticmethod
        def backward(ctx, g, place):
            return g * (2 if place is None else 5)

    agree(lambda x: Largest.apply(x)[0], (leaf(1.0, 2.0),))


@both
def test_opaque_operators_use_pytorch_autograd(backend):
    def f(m, n: int):
        for _ in range(n):
            m = m * 0.5 + torch.linalg.eigvals(m).abs().sum() * 0.1
        return m

    agree(f, (torch.rand(3, 3, requires_grad=True), 2), backend=backend)


@both
def test_a_python_call_runs_once(backend):
    calls = []

    @ab.eager
    def outside(x):
        calls.append(1)
        return x.sin() * 2

    def f(x, n: int):
        for _ in range(n):
            x = outside(x) + x
        return x

    agree(f, (leaf(1.0, 2.0), 3), backend=backend)
    compiled, x = jit(f, backend), leaf(1.0, 2.0)
    y = compiled(x, 3).sum()
    calls.clear()
    y.backward(retain_graph=True)
    y.backward()
    assert not calls


def test_an_eager_checkpoint_around_a_compiled_call():
    compiled, x, w = jit(iterate), leaf(2.0, -1.0), leaf(0.5, 0.7)
    for reentrant in (False, True):
        w.grad = None
        checkpoint(compiled, x, w, use_reentrant=reentrant).sum().backward()
        torch.testing.assert_close(w.grad, torch.autograd.grad(iterate(x, w).sum(), w)[0])


@both
def test_a_whole_optimisation_loop_is_one_graph_and_differentiable(backend):
    def descend(x, target, n: int):
        for _ in range(n):
            (g,) = torch.autograd.grad((x - target).cosh().sum(), x, create_graph=True)
            x = x - 0.3 * g
        return x

    agree(descend, (leaf(1.0, -1.0), leaf(0.2, 0.1), 4), (leaf(1.0), leaf(0.2), 0), backend=backend)


def test_a_gradient_after_two_exits_and_one_through_earlier_iterations():
    def f(x, w):
        h, total = x, torch.zeros(2)
        for i in range(len(x) * 5):
            if total.sum() > 100:
                break
            x = x.detach().requires_grad_()
            loss = (x * x).sum()
            if loss < 0.1:
                break
            x = x - 0.2 * torch.autograd.grad(loss, x)[0]
            h = (h * w).tanh()
            total = total + torch.autograd.grad(h.sum(), w, retain_graph=True)[0]
        return x.detach(), total

    agree(f, (tensor([1.0, 2.0]), leaf(0.9, 1.1)))


def test_the_example_converges_and_follows_eager():
    spec = importlib.util.spec_from_file_location("example", Path(__file__).parents[2] / "examples/adaptive_depth.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    ours, theirs = (tensor(rows) for rows in zip(*example.compare(300, "native")))
    torch.testing.assert_close(ours[:, 0], theirs[:, 0], rtol=0.02, atol=2e-3)
    assert ours[-1, 0] < 0.05 and ours[-10:, 1].min() == 1 and len(ours[:, 2].unique()) > 1
