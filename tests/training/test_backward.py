"""`backward()` and `.grad` inside captured code."""

import copy

import pytest
import torch
from scripts import agree, network, standing
from torch import nn

import anabranch as ab


def test_a_gradient_is_accumulated_in_place():
    def script(jit):
        model = network()
        run = jit(lambda x: model(x).sum().backward())
        run(torch.randn(2, 3))
        held = model[0].weight.grad
        run(torch.randn(5, 3))
        seen = held is model[0].weight.grad, held.clone(), held.requires_grad
        model.zero_grad()
        run(torch.randn(2, 3))
        return seen, standing(model)

    agree(script, captures=2)


def test_arguments_get_gradients():
    def run(x, y, z):
        z.requires_grad_()
        (x * y * z).sum().backward()
        return x.grad, y.grad

    def script(jit):
        x, y, z, compiled = torch.randn(3, requires_grad=True), torch.randn(3), torch.randn(3), jit(run)
        seen = [compiled(x, y, z)[0] is x.grad, x.grad.clone(), y.grad, z.grad.clone()]
        compiled(x, x, z)
        return seen, x.grad, z.grad

    agree(script)


def test_options_of_backward():
    def script(jit):
        model = network()

        @jit
        def run(x):
            y = model(x)
            y.backward(torch.full_like(y, 2), retain_graph=True, inputs=[model[0].bias])
            first = [p.grad is None for p in model.parameters()]
            torch.autograd.backward([y.sum(), y.square()], [None, y.detach()], retain_graph=True)
            return y, first

        y, first = run(torch.randn(2, 3))
        seen = standing(model)
        y.sum().backward()
        return first, seen, standing(model)

    agree(script)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradients_of_gradients():
    def script(jit):
        model = network()

        @jit
        def run(x):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
            w = torch.ones(2, requires_grad=True)
            w.pow(3).sum().backward(create_graph=True)
            return x.grad, torch.autograd.grad(w.grad.sum(), w)

        return run(torch.randn(2, 3)), standing(model)[:3]

    agree(script)


def test_hooks_on_parameters():
    def script(jit):
        model, seen = network(), []
        run = jit(lambda x: model(x).sum().backward())
        run(torch.randn(2, 3))
        handle = model[0].weight.register_hook(lambda g: g.clamp(-0.1, 0.1))
        model[2].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        run(torch.randn(2, 3))
        handle.remove()
        run(torch.randn(2, 3))
        return seen, standing(model)

    agree(script)


def test_descent_by_hand():
    def descend(x):
        w = torch.zeros(3, requires_grad=True)
        loss = (w - x).square().sum()
        while loss > 1e-3:
            loss.backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
            w.grad.zero_()
            loss = (w - x).square().sum()
        return w, loss

    def script(jit):
        w, loss = jit(descend)(torch.randn(3))
        seen = w.grad.clone()
        loss.backward()
        return w, loss, seen, w.grad

    agree(script)


def test_gradients_that_are_assigned():
    def run(x):
        w = x.clone()
        optimiser = torch.optim.Adam([w], 0.1)
        while w.sum() > 0:
            w.grad = w.exp()
            optimiser.step()
        return w, w.grad

    agree(lambda jit: jit(run)(torch.ones(3)))


def test_truncated_backpropagation():
    def script(jit):
        cell = nn.GRUCell(3, 2)

        @jit
        def run(xs):
            h, loss = torch.zeros(2), 0
            for t, x in enumerate(xs):
                h = cell(x, h)
                loss = loss + h.sum()
                if t % 3 == 2:
                    loss.backward()
                    h, loss = h.detach(), 0
            return h.detach()

        return run(torch.randn(8, 3)), standing(cell)

    agree(script)


def test_a_leaf_that_only_later_iterations_reach():
    def script(jit):
        a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))

        @jit
        def run(xs):
            y, other = a * 2, b.sum()
            for x in xs:
                y.sum().backward(retain_graph=True)
                y = b * x
            return other

        return run(torch.randn(1, 2)), b.grad is None, run(torch.randn(3, 2)), a.grad, b.grad

    agree(script)


def test_a_returned_loss_has_been_used_up():
    model = network()

    @ab.jit(backend="torch")
    def run(x):
        loss = model(x).square().sum()
        loss.backward()
        return loss

    loss = run(torch.randn(2, 3))
    assert loss.requires_grad and not loss.is_leaf
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_failure_keeps_the_gradients_so_far():
    def script(jit):
        model = network()

        @jit
        def run(x):
            model(x).sum().backward()
            assert x.sum() > 100

        with pytest.raises(AssertionError):
            run(torch.randn(2, 3))
        return standing(model)

    agree(script)


@pytest.mark.parametrize(
    "run",
    [
        lambda w, x: x.sum().backward(),
        lambda w, x: (w * x).backward(),
        lambda w, x: (w * x).backward(torch.ones(5)),
        lambda w, x: (w if x.sum() > 100 else x).sum().backward(),
        lambda w, x: setattr(w, "grad", x[:1]),
    ],
)
def test_errors_are_eagers(run):
    for target in (run, ab.jit(run, backend="torch")):
        with pytest.raises(RuntimeError) as raised:
            target(torch.ones(3, requires_grad=True), torch.ones(3))
        assert not isinstance(raised.value, ab.Error)


def twice(w, x):
    loss = (w * x).exp().sum()
    loss.backward()
    loss.backward()  # Refused


def shared_by_iterations(w, x):
    features = w.exp()
    for row in x:
        (features * row).sum().backward()  # Refused


def never_detached(w, x):
    h = torch.zeros(3)
    for row in x:
        h = (h * w + row).tanh()
        h.sum().backward()  # Refused


def after_a_step(w, x):
    loss = w.square().sum()
    with torch.no_grad():
        w += 1
    loss.backward()  # Refused


def changes_a_leaf(w, x):
    w.sum().backward()
    w -= w.grad  # Refused


def sparse(w, x):
    nn.functional.embedding(x.long(), w[:, None], sparse=True).sum().backward()  # Refused


def picked(w, x):
    v = x.clone().requires_grad_()  # Refused
    v.sum().backward()
    return v if x.sum() > 0 else w


@pytest.mark.parametrize(
    "run", [twice, shared_by_iterations, never_detached, after_a_step, changes_a_leaf, sparse, picked]
)
def test_refusals_name_the_line(run):
    w = torch.ones(3, requires_grad=True)
    with pytest.raises(ab.CaptureError, match="# Refused"):
        ab.jit(run, backend="torch")(w, torch.ones(3))
    assert w.grad is None


def test_history_from_before_the_call_is_refused():
    w, run = torch.ones(3, requires_grad=True), ab.jit(lambda x: x.sum().backward(), backend="torch")
    run(w)
    with pytest.raises(ab.CaptureError, match="before the call"):
        run(w * 2)


def test_grad_follows_the_path_and_runs_hooks():
    def script(jit):
        a, b = torch.randn(2, requires_grad=True), torch.randn(2, requires_grad=True)
        a.register_hook(lambda g: g * 2)

        @jit
        def slopes(x, allow_unused):
            return torch.autograd.grad((a * x if x.sum() > 0 else b * x).sum(), [a, b], allow_unused=allow_unused)

        with pytest.raises(RuntimeError, match="not have been used"):
            slopes(torch.ones(2), False)
        return slopes(torch.ones(2), True), slopes(-torch.ones(2), True)

    agree(script)


def test_a_new_gradient_has_the_strides_of_its_parameter():
    w = torch.randn(3, 2).t().requires_grad_()
    ab.jit(lambda: w.square().sum().backward(), backend="torch")()
    assert w.grad.stride() == w.stride()
    torch.testing.assert_close(w.grad, 2 * w)


def test_a_view_that_a_branch_makes_and_a_loop_reads_shows_its_gradient():
    def f(x, n: int):
        y, total = x * 2, x.sum()
        if n > 0:
            tail = y[1:]
            y.add_(x)
            for _ in range(n):
                total = total + tail.square().sum()
        else:
            tail = x * 3
        return tail, total

    def script(jit):
        tail, loss = jit(f)(torch.randn(3, requires_grad=True), 2)
        return torch.autograd.grad(loss + tail.sum(), tail)

    agree(script)


def test_data_is_set_after_backward():
    def step(model, x):
        model.zero_grad()
        model(x).square().sum().backward()
        for p in model.parameters():
            p.data = p.data - 0.1 * p.grad.data

    def own_leaf(x):
        w = x.clone().requires_grad_()
        (w * w).sum().backward()
        w.data = w.data - 0.1 * w.grad
        return w.detach(), w.grad, w.is_leaf

    def script(jit):
        model, run = network(), jit(step)
        for rows in (2, 5, 3):
            run(model, torch.randn(rows, 3))
        return standing(model), jit(own_leaf)(torch.randn(3))

    agree(script)


def attack(x, steps):
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(steps):
        (x + delta).sin().sum().backward()
        delta.data = (delta + 0.3 * delta.grad.sign()).clamp(-0.7, 0.7)
        delta.grad.zero_()
    return delta.detach()


def keeps_the_old_data(x, steps):
    w = x.clone().requires_grad_()
    old = w.data
    w.data = w.data * steps
    return old, w.detach()


def leaves_the_argument_alone(x, steps):
    w = x.detach().requires_grad_()
    w.data = w.data * steps
    return x, w.detach()


def keeps_the_new_data(x, steps):
    w, new = x.clone().requires_grad_(), x * steps
    w.data = new
    return new.sum(), w.detach().sum()


@pytest.mark.parametrize("function", [attack, keeps_the_old_data, leaves_the_argument_alone, keeps_the_new_data])
def test_data_of_a_leaf_that_the_call_made_is_set(function):
    def script(jit):
        run = jit(function)
        return [run(torch.randn(4), steps) for steps in (2, 0, 5)]

    agree(script, captures=1)


@pytest.mark.parametrize("trains", [False, True])
def test_a_detached_parameter_comes_back_as_an_alias(trains):
    def script(jit):
        p = nn.Parameter(torch.ones(2))
        optimiser = torch.optim.SGD([p], 0.25)

        def step(x):
            if trains:
                optimiser.zero_grad()
                (p * x).sum().backward()
                optimiser.step()
            return p.detach()

        with torch.set_grad_enabled(trains):
            alias = jit(step)(torch.ones(2))
        alias[0] = 7
        return p.tolist(), alias is p, alias.requires_grad

    agree(script)


def test_an_argument_requires_grad_only_on_the_path_that_says_so():
    def function(w, x, flag):
        if flag:
            x.requires_grad_()
        (x * w).sum().backward()
        return x * 2

    def script(jit):
        run, w = jit(function), torch.ones(2, requires_grad=True)
        calls = [(torch.randn(2), torch.tensor(flag)) for flag in (False, True, False)]
        return [(run(w, x, flag).requires_grad, x.requires_grad, x.grad) for x, flag in calls], w.grad

    agree(script)


class SometimesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3 if gradient.sum() > 0 else None


def frozen_before_backward(w, v):
    loss = (w * v).sum()
    w.requires_grad_(False)
    loss.backward()


def through_none(w, v):
    (SometimesNone.apply(w) * v).sum().backward()


def copied(w, v):
    (w * v).sum().backward()
    deep, shallow, parameter = copy.deepcopy(w), copy.copy(w), copy.deepcopy(nn.Parameter(v.detach()))
    return deep.requires_grad, deep.grad, shallow.requires_grad, isinstance(parameter, nn.Parameter)


@pytest.mark.parametrize("function", [frozen_before_backward, through_none, copied])
def test_which_leaves_have_a_gradient(function):
    def script(jit):
        run = jit(function)
        calls = [
            (torch.ones(2, requires_grad=True), torch.full((2,), sign, requires_grad=True)) for sign in (1.0, -1.0)
        ]
        return [(run(w, v), w.grad, v.grad) for w, v in calls]

    agree(script)


def test_an_empty_batch_gives_normalisation_a_gradient_of_zero():
    def script(jit):
        norm = nn.BatchNorm1d(2)
        jit(norm)(torch.ones(0, 2, 9)).sum().backward()
        return standing(norm)

    agree(script)
