"""The contract of `torch.autograd.Function`, and weights inside `ab.eager`."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import Function, grad
from torch.autograd.function import once_differentiable

import anabranch as ab


def jit(target):
    return ab.jit(target, backend="torch")


def leaf(*values):
    return torch.tensor(values or (0.0, 2.0), dtype=torch.float64, requires_grad=True)


def same(script):
    torch.testing.assert_close(script(jit), script(lambda target: target), equal_nan=True)


def two_derivatives(f):
    def script(jit):
        x = leaf()
        y = jit(f)(x)
        (first,) = grad(y.sin().sum(), x, create_graph=True)
        return y, first, grad(first.square().sum(), x)

    return script


class Exp(Function):
    @staticmethod
    def forward(x, scale=2.0):
        return (x * scale).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def vjp(ctx, g):
        return g * ctx.saved_tensors[0] * ctx.scale, None


class ExpInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * 3


def dirties_a_view(x):
    y = x * 0.5
    ExpInPlace.apply(y[1:])
    return y


def inner_gradient(x):
    return grad(Exp.apply(x, 0.1).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("f", [lambda x: Exp.apply(x), lambda x: Exp.apply(x, 0.5), dirties_a_view, inner_gradient])
def test_a_saved_result_has_its_history(f):
    same(two_derivatives(f))


def test_keywords_take_their_places():
    torch.testing.assert_close(
        two_derivatives(lambda x: Exp.apply(scale=0.5, x=x))(jit), two_derivatives(lambda x: Exp.apply(x, 0.5))(jit)
    )


def test_a_dirty_leaf_is_an_error():
    with pytest.raises(RuntimeError, match="leaf"):
        jit(lambda x: ExpInPlace.apply(x))(leaf())


class Asking(Function):
    @staticmethod
    def forward(ctx, a, b):
        return a * b + sum(ctx.needs_input_grad)

    @staticmethod
    def backward(ctx, g):
        first, second = ctx.needs_input_grad
        return g * (5 if second else 7) if first else None, g if second else None


def test_needs_input_grad_follows_the_path():
    def f(x, w, n: int):
        h = torch.ones_like(x)
        for _ in range(n):
            h = Asking.apply(x, h) * w
        return h + x

    def script(jit):
        found, compiled = [], jit(f)
        for n, frozen in [(1, False), (3, False), (2, True)]:
            x, w = leaf(), leaf().requires_grad_(not frozen)
            y = compiled(x, w, n)
            y.sum().backward()
            found.append((y, x.grad, w.grad))
        return found

    same(script)


class Pair(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(fixed := a + b)
        return a * 2, b * 3, fixed

    @staticmethod
    def backward(ctx, first, second, third):
        assert third is None
        return None if first is None else first * 2, None if second is None else second * 3


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_none_goes_in_and_comes_out(used):
    def script(jit):
        a, b = leaf(), leaf()
        results = jit(lambda a, b: Pair.apply(a.sin(), b.sqrt()))(a, b)
        sum(results[at].sum() for at in used).backward()
        return a.grad, b.grad, results[2].requires_grad

    same(script)


def test_once_differentiable():
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @once_differentiable
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0]

    x, compiled = leaf(), jit(lambda x: Square.apply(x))
    assert grad(compiled(x).sum(), x)[0].tolist() == [0.0, 4.0]
    assert not grad(compiled(x).sum(), x, create_graph=True)[0].requires_grad
    (first,) = grad(compiled(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()


@pytest.mark.parametrize(
    ("backward", "error"),
    [(Function.backward, NotImplementedError), (lambda ctx, g: g, RuntimeError), (lambda ctx, g: (g, g), RuntimeError)],
)
def test_a_faulty_backward_fails_in_the_backward_pass(backward, error):
    methods = {"forward": staticmethod(lambda ctx, x, n: x * n), "backward": staticmethod(backward)}
    faulty = type("Faulty", (Function,), methods)
    y = jit(lambda x: faulty.apply(x, 2))(leaf())
    with pytest.raises(error):
        y.sum().backward()


class Reversal(Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -Reversal.strength * g


def reversed_by(x, strength: float):
    Reversal.strength = strength * 2
    return Reversal.apply(x).sum()


def test_outside_state_may_change_only_between_steps():
    x, compiled, setting = leaf(), jit(lambda x: Reversal.apply(x).sum()), jit(reversed_by)
    for Reversal.strength in (1.0, 2.0, 3.0):
        assert grad(compiled(x), x)[0][0] == -Reversal.strength
    for strength in (2.0, 5.0):
        assert grad(setting(x, strength), x)[0][0] == -2 * strength
    for loss in (compiled(x), setting(x, 1.0)):
        Reversal.strength = 9.0
        with pytest.raises(ab.CaptureError, match=r"(?s)`strength`.*test_functions.py:\d+"):
            loss.backward()


def test_a_backward_that_writes_outside_is_refused():
    largest = torch.zeros((), dtype=torch.float64)

    class Noting(Reversal):
        @staticmethod
        def backward(ctx, g):
            largest.copy_(g.max())
            return g

    with pytest.raises(ab.CaptureError, match=r"largest\.copy_"):
        jit(lambda x: Noting.apply(x))(leaf())


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_weights_inside_an_eager_function_train(backend):
    def script(wrap):
        torch.manual_seed(0)
        layer, seen = nn.Linear(2, 2).double(), []
        encode = ab.eager(lambda x: layer(x))
        loss = wrap(lambda x: encode(encode(x).tanh()).square().sum())
        with torch.no_grad():
            loss(leaf()), loss(leaf())
        for x in (leaf().detach(), leaf(), leaf().detach(), leaf()):
            loss(x).backward()
            seen.append((x.grad, layer.weight.grad.clone(), layer.bias.grad.clone()))
        return seen

    torch.testing.assert_close(script(lambda f: ab.jit(f, backend=backend)), script(lambda f: f))


def test_a_weight_that_thaws_is_never_lost():
    layer = nn.Linear(2, 1).requires_grad_(False)
    encode = ab.eager(lambda x: layer(x))
    compiled = jit(lambda x: encode(x).sum())
    for _ in range(3):
        compiled(torch.ones(2))
    layer.requires_grad_()
    with pytest.raises(ab.CaptureError, match="would be lost"):
        compiled(torch.ones(2))
    compiled(torch.ones(2)).backward()
    assert layer.weight.grad.tolist() == [[1.0, 1.0]]


def test_an_eager_function_may_make_leaves_of_its_own():
    noisy = ab.eager(lambda x: x + torch.ones(2, requires_grad=True))
    compiled = jit(lambda x: noisy(x).detach())
    assert [compiled(torch.ones(2)).tolist() for _ in range(4)] == [[2.0, 2.0]] * 4


@pytest.mark.parametrize(
    ("f", "points"),
    [
        (torch.special.entr, (0.0, -0.0, -1.0, 0.5)),
        (torch.logit, (0.0, 1.0, 0.25, 2.0, -1.0)),
        (lambda x: torch.logit(x, 0.1), (0.0, 1.0, 0.25)),
        (torch.erfinv, (1.0, -1.0, 0.0, 0.7, 2.0)),
        (torch.special.ndtri, (0.0, 1.0, 1e-30, 0.7)),
        (lambda x: nn.functional.smooth_l1_loss(x, torch.zeros_like(x)), (torch.inf, -torch.inf, torch.nan, 0.5)),
        (lambda x: nn.functional.huber_loss(x, torch.zeros_like(x)), (torch.inf, -torch.inf, 0.5)),
    ],
)
def test_gradients_at_the_ends_of_a_domain(f, points):
    same(lambda jit: (y := jit(lambda x: f(x))(x := leaf(*points)), grad(y.sum(), x)))


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, options):
        ctx.options = options
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.options.scales[0], None


def test_state_that_backward_reaches_through_an_argument():
    x, compiled = leaf(), jit(lambda x, options: Scaled.apply(x, options).sum())
    for scale in (2.0, 3.0, 4.0):
        assert grad(compiled(x, SimpleNamespace(scales=[scale])), x)[0][0] == scale
    assert compiled.captures == 1
    loss = compiled(x, options := SimpleNamespace(scales=[2.0]))
    options.scales[0] = 5.0
    with pytest.raises(ab.CaptureError, match="changes after `apply`"):
        loss.backward()


def changed_later(x, n):
    y = Scaled.apply(x, options := SimpleNamespace(scales=[2.0]))
    options.scales = [3.0]
    return y


def written_later(x, n):
    y = Scaled.apply(x, SimpleNamespace(scales=(scales := torch.ones(1))))
    scales.mul_(3)
    return y


def changed_in_each_iteration(x, n: int):
    for step in range(n):
        Reversal.strength = float(step)
        x = Reversal.apply(x)
    return x


def written_in_each_iteration(x, n: int):
    options = SimpleNamespace(scales=torch.ones(1))
    for _ in range(n):
        options.scales.add_(1)
        x = Scaled.apply(x, options)
    return x


@pytest.mark.parametrize("f", [changed_later, written_later, changed_in_each_iteration, written_in_each_iteration])
def test_what_backward_reads_must_not_change_within_the_call(f):
    y = jit(f)(leaf(), 3)
    with pytest.raises(ab.CaptureError, match="changes after `apply`"):
        y.sum().backward()


def test_what_backward_reads_may_change_after_a_backward_pass_inside_the_call():
    def steps(x, options, n: int):
        for _ in range(n):
            Scaled.apply(x, options).sum().backward()
            options.scales.add_(1)
        return x.grad

    same(lambda jit: jit(steps)(leaf(), SimpleNamespace(scales=torch.ones(1)), 3))
