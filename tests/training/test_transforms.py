"""`torch.func` inside captured code."""

import pytest
import torch
from scripts import agree, network, standing
from torch import func, nn

import anabranch as ab


def curve(x, y):
    return (x[:, None] * y).sin() + x.sum()


def total(x, y):
    return curve(x, y).square().sum()


def pulled_back_by_rows(x, y):
    _, pullback = func.vjp(lambda x: x.cumsum(0).exp(), x)
    return func.vmap(pullback)(torch.eye(x.shape[0]))


OUTSIDE = func.vmap(func.grad(total, argnums=1), in_dims=(None, 0)), func.hessian(total), func.jacrev(curve, 1)
CASES = {
    "grad": lambda x, y: func.grad(total, argnums=(0, 1))(x, y),
    "second": lambda x, y: func.grad(lambda x: func.grad(total)(x, y).square().sum())(x),
    "grad_and_value": lambda x, y: func.grad_and_value(lambda p: (total(**p), p["y"]), has_aux=True)({"x": x, "y": y}),
    "vjp": lambda x, y: func.vjp(curve, x, y)[1](curve(x, y)),
    "jvp": lambda x, y: func.jvp(lambda x, y: {"a": curve(x, y), "b": y.detach()}, (x, y), (x.cos(), y)),
    "jacrev": lambda x, y: func.jacrev(lambda x, y: ((curve(x, y), y), x), (0, 1), has_aux=True)(x, y),
    "jacfwd": lambda x, y: func.jacfwd(lambda x, y: (curve(x, y), total(x, y)), (0, 1))(x, y),
    "hessian": lambda x, y: func.hessian(total, (0, 1))(x, y),
    "vmap": lambda x, y: func.vmap(curve, (1, None), 2)(curve(x, y), y),
    "vmap_nested": lambda x, y: torch.vmap(torch.vmap(torch.mul, (None, 0)), (0, None))(x, y),
    "vmap_trees": lambda x, y: func.vmap(lambda p: (p["a"] * p["b"], p["a"]), ({"a": 0, "b": None},))({"a": x, "b": y}),
    "vmap_jacrev": lambda x, y: func.vmap(func.jacrev(curve, 1), (None, 0))(x, curve(x, y)),
    "vmap_jacfwd": lambda x, y: func.vmap(func.jacfwd(curve, 1), (None, 0))(x, curve(x, y)),
    "vmap_hessian": lambda x, y: func.vmap(func.hessian(total, 1), (None, 0))(x, curve(x, y)),
    "vmap_jvp": lambda x, y: func.vmap(lambda t: func.jvp(lambda y: curve(x, y), (y,), (t,))[1])(curve(x, y)),
    "vmap_vjp": pulled_back_by_rows,
    "grad_vmap": lambda x, y: func.grad(lambda y: func.vmap(total, (None, 0))(x, curve(x, y)).sum())(y),
    "hessian_product": lambda x, y: func.jvp(lambda x: func.grad(total)(x, y), (x,), (x,)),
    "made_outside": lambda x, y: (OUTSIDE[0](x, curve(x, y)), OUTSIDE[1](x, y), OUTSIDE[2](x, y)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", CASES)
def test_transform(name):
    def script(jit):
        run = jit(CASES[name])
        return [run(torch.randn(rows), torch.randn(columns)) for rows, columns in ((3, 2), (1, 4))]

    agree(script, captures=1)


def test_gradients_for_each_sample():
    def script(jit):
        model = network()

        def loss(weights, x):
            return func.functional_call(model, weights, x).square().sum()

        @jit
        def run(xs):
            weights = {name: p.detach() for name, p in model.named_parameters()}
            return func.vmap(func.grad(loss), (None, 0))(weights, xs)

        return run(torch.randn(5, 3)), run(torch.randn(2, 3)), standing(model)

    agree(script, captures=1)


def test_learning_through_an_inner_step():
    def script(jit):
        model = network()
        optimiser = torch.optim.SGD(model.parameters(), 0.1)

        def loss(weights, x):
            return func.functional_call(model, weights, (x,)).square().mean()

        @jit
        def step(x):
            weights = dict(model.named_parameters())
            slopes = func.grad(loss)(weights, x)
            optimiser.zero_grad()
            loss({name: w - 0.5 * slopes[name] for name, w in weights.items()}, -x).backward()
            optimiser.step()

        for _ in range(3):
            step(torch.randn(4, 3))
        return standing(model)

    agree(script, captures=1)


def test_functional_call_with_tied_weights_and_buffers():
    def script(jit):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        weight, mean = torch.randn(3, 3, requires_grad=True), torch.zeros(3)
        run = jit(lambda x: func.functional_call(model, ({"0.weight": weight}, {"1.running_mean": mean}), x))
        run(torch.randn(4, 3)).square().sum().backward()
        return weight.grad, mean, model.state_dict(), standing(model)

    agree(script)


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -gradient)
    jvp = staticmethod(lambda ctx, tangent: 5 * tangent)


def squared_without_gradients(x):
    with torch.no_grad():
        return x * x


def padded_rows(x):
    return torch.nn.functional.embedding(torch.tensor([0, 1]), x[:, None], padding_idx=0)[:, 0]


@pytest.mark.parametrize("inner", [Reversed.apply, squared_without_gradients, padded_rows])
@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.hessian])
def test_forward_mode_is_refused_where_it_is_not_the_transposed_backward_pass(inner, transform):
    x = torch.tensor([1.0, 2.0])
    with pytest.raises(ab.CaptureError, match="forward and reverse mode differ"):
        ab.jit(lambda x: transform(lambda y: (inner(y) * y).sum())(x))(x)

    def beside_the_variable(x):
        return transform(lambda y: (inner(x) * y * y).sum())(x)

    torch.testing.assert_close(ab.jit(beside_the_variable)(x), beside_the_variable(x))


@pytest.mark.parametrize(
    "inner",
    [
        lambda y: torch.fmax(y, y.flip(0)),
        lambda y: torch.polar(y, y).real,
        lambda y: y.clamp(min=y.flip(0), max=y * 1),
        lambda y: y.scatter_reduce(0, torch.tensor([0, 0]), y, reduce="amax"),
    ],
)
def test_forward_mode_is_refused_where_it_takes_another_slope_at_a_kink(inner):
    with pytest.raises(ab.CaptureError, match="forward and reverse mode differ"):
        ab.jit(lambda x: torch.func.jacfwd(inner)(x))(torch.zeros(2))


@pytest.mark.parametrize(
    "inner", [lambda y: torch.prelu(y, torch.full((1,), 0.25)), lambda y: y.clamp(min=torch.zeros(2))]
)
def test_forward_mode_is_right_or_refused_at_a_kink_and_right_beside_it(inner):
    def slopes(x):
        return func.jacfwd(inner)(x)

    compiled, beside, at = ab.jit(slopes), torch.tensor([-1.0, 2.0]), torch.tensor([0.0, 2.0])
    torch.testing.assert_close(compiled(beside), slopes(beside))
    if torch.equal(slopes(at), func.jacrev(inner)(at)):
        torch.testing.assert_close(compiled(at), slopes(at))
    else:
        with pytest.raises(ab.CaptureError, match="forward and reverse mode differ"):
            compiled(at)


reverse = Reversed.apply


def test_apply_may_be_kept_under_a_name_of_its_own():
    x = torch.ones(2, requires_grad=True)
    ab.jit(lambda x: reverse(x))(x).sum().backward()
    assert x.grad.tolist() == [-1, -1]


def doubled_in_a_loop(y):
    for _ in range(len(y)):
        y *= 2
    return y


@pytest.mark.parametrize("inner", [nn.ReLU(inplace=True), lambda y: y[1:].mul_(2), doubled_in_a_loop])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: func.jvp(f, (x,), (torch.ones_like(x),)),
        lambda f, x: func.jacrev(f)(x),
        lambda f, x: func.grad(lambda y: f(y).sum())(x),
    ],
)
def test_a_function_may_write_a_copy_of_its_variable_but_not_the_variable(transform, inner):
    def on_a_copy(x):
        return transform(lambda y: inner(y.clone()), x)

    x = torch.tensor([-1.0, 2.0, 3.0])
    torch.testing.assert_close(ab.jit(on_a_copy, backend="torch")(x), on_a_copy(x))
    with pytest.raises(ab.CaptureError, match="writes to the argument by which it is differentiated"):
        ab.jit(lambda x: transform(inner, x.clone()))(x)
