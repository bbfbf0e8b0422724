"""Where the results of a call sit in PyTorch's autograd graph."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import anabranch as ab


def jit(target, backend="torch"):
    return ab.jit(target, backend=backend)


def leaf(*values):
    return torch.tensor(values or (0.5, 2.0), requires_grad=True)


def same(script, backend="torch"):
    torch.testing.assert_close(script(lambda f: jit(f, backend)), script(lambda f: f), equal_nan=True)


def recurrence(x, w, n: int):
    states, total = [], x.sum()
    for _ in range(n):
        x = (x * w).tanh()
        states.append(x)
        total = total + x.square().sum()
    return x, total, states


def test_one_loss_is_one_node_with_edges_to_what_the_path_used():
    a, b = leaf(), leaf()
    loss = jit(lambda x: (x * a if x.sum() > 0 else x * b).sum())(torch.ones(2))
    assert [edge.variable is a for edge, _ in loss.grad_fn.next_functions] == [True]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_the_last_state_of_a_loop_and_the_items_of_a_list_show_their_gradients(backend):
    def script(jit):
        compiled, found = jit(recurrence), []
        for n in (1, 4):
            x, w = leaf(), leaf()
            last, total, states = compiled(x, w, n)
            found.append(grad(total + last.sum(), [*states, w], retain_graph=True))
            states[n // 2].register_hook(lambda g: g.clamp(max=0.1))
            states[0].retain_grad()
            total.backward()
            found.append((x.grad, w.grad, states[0].grad))
        return found

    same(script, backend)


def test_the_backward_program_runs_once_unless_a_gradient_is_changed(capsys):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            print("backward")
            return g.clamp(-1, 1)

    def f(x):
        shared = Noisy.apply(x)
        mean = shared.sin()
        return mean, (mean * shared).exp()

    def script(jit):
        x = leaf()
        mean, sample = jit(f)(x)
        loss = mean.sum() + sample.sum()
        loss.backward(retain_graph=True)
        found = grad(loss, x, retain_graph=True), x.grad.clone()
        assert capsys.readouterr().out == "backward\n" * 2
        mean.grad_fn.register_prehook(lambda gradients: (gradients[0] * -3,))
        found += grad(loss, x)
        capsys.readouterr()
        return found

    same(script)


def test_a_copy_is_not_its_original():
    def f(x):
        h = x.exp()
        into = torch.empty(2).copy_(h)
        return h.clone(), h * 1, x.exp(), into, h.sum()

    def script(jit):
        x = leaf()
        *copies, loss = jit(f)(x)
        return grad(loss, [*copies, x], allow_unused=True)

    same(script)


def test_a_step_between_two_backward_passes():
    def script(jit):
        a, b = leaf(), leaf()
        first, second = jit(lambda: ((a * a).sum(), (b * b * a.sin().detach()).sum()))()
        first.backward()
        with torch.no_grad():
            a.sub_(a.grad)
        second.backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
        return a, b.grad

    same(script)


def test_kept_tensors_keep_no_earlier_graph():
    class Keeping(nn.Linear):
        def forward(self, x):
            before, self.last = self.last, super().forward(x).tanh()
            return (self.last * before).sum()

    model, x = Keeping(2, 2), torch.ones(2)
    model.last, compiled = torch.zeros(2), jit(model)
    gc.disable()
    try:
        compiled(x), compiled(x)
        node = weakref.ref(model.last.grad_fn)
        compiled(x), compiled(x)
        assert node() is None
    finally:
        gc.enable()


def test_only_the_used_items_of_a_list_argument_have_edges():
    def script(jit):
        x = leaf()
        items = [x.exp(), x.sin(), torch.ones(2)]
        items[0].sum().backward()
        results = jit(lambda items, n: [items[i] * 2 for i in range(1, n)])(items, 3)
        results[0].sum().backward()
        return x.grad, [y.requires_grad for y in results]

    same(script)


def test_leaves_made_inside():
    def f(x, w):
        points = [x.clone(), x * 2]
        for point in points:
            point.requires_grad_()
        hidden = torch.ones(2, requires_grad=True)
        return points[0], (points[0] * w).sin().sum() + points[1].sum(), hidden * 2

    def script(jit):
        found, compiled = [], jit(f)
        for w in (torch.ones(2), leaf()):
            start, score, other = compiled(torch.ones(2), w)
            (slope,) = grad(score, start, create_graph=True)
            (slope.square().sum() + other.sum()).backward()
            found.append((start.is_leaf, slope, start.grad, w.grad))
        return found

    same(script)


def test_a_second_derivative_by_an_intermediate():
    def script(jit):
        x = leaf()
        hidden, loss = jit(lambda x: ((h := x.exp()), h.pow(3).sum()))(x)
        (slope,) = grad(loss, x, create_graph=True)
        return grad(slope.sum(), [hidden, x])

    same(script)


def test_requires_grad_inside_follows_branches_loops_and_writes():
    def f(x, w, n: int):
        total, seen = torch.zeros(2), []
        for i in range(n):
            seen.append(total.requires_grad)
            total += w if i == 1 else x
        chosen = x * w if x.sum() > 0 else x
        fresh = x.clone().requires_grad_() if n else x
        return seen, chosen.requires_grad, total.requires_grad, (fresh * 2).requires_grad, (x > w).requires_grad

    compiled = jit(f)
    for x, w, n in [(1.0, leaf(), 3), (-1.0, leaf(), 0), (1.0, torch.ones(2), 3)]:
        assert compiled(torch.full((2,), x), w, n) == f(torch.full((2,), x), w, n)


def test_sparse_gradients_in_a_loop():
    def script(jit):
        torch.manual_seed(0)
        table = nn.Embedding(6, 2, sparse=True)

        def f(tokens):
            total = torch.ones(2)
            for token in tokens:
                total = total * table(token)
            return total.sum()

        jit(f)(torch.tensor([1, 4, 1])).backward()
        return table.weight.grad.coalesce()

    same(script)


def test_an_eager_checkpoint_around_several_results():
    def script(jit):
        x, w = leaf(), leaf()
        last, total, _ = checkpoint(jit(recurrence), x, w, 3, use_reentrant=False)
        return grad(total + last.sum(), [x, w, last])

    same(script)


def test_a_view_of_an_argument_shows_its_gradient():
    def script(jit):
        flat, loss = jit(lambda x: ((flat := x.view(1, 2)), flat.sin().sum()))(x := leaf())
        flat.retain_grad()
        (loss + flat.sum()).backward()
        return flat.grad, x.grad

    same(script)


def test_a_saved_tensor_that_is_overwritten_is_refused():
    def late(x, scale):
        y = (x * scale).sum()
        scale.data.mul_(2)
        return y

    def early(x, scale):
        scale.data.mul_(2)
        y = (x * scale.clone()).sum() + (x @ scale).argmax()
        scale.data.mul_(2)
        return y

    same(lambda jit: grad(jit(early)(x := leaf(), torch.ones(2)), x))
    with pytest.raises(ab.CaptureError, match=r"test_tape.py:\d+: .* modified in place"):
        jit(late)(leaf(), torch.ones(2)).backward()


def filled_by_a_loop(x, scale):
    table = torch.zeros(len(x))
    with torch.no_grad():
        for i in range(len(x)):
            table[i] = x[i] * scale[i]
    return (table * x).sum()


def clamped_on_one_path_before_each_use(x, scale):
    scale = scale * 2
    for _ in range(len(x)):
        if scale.sum() > 1:
            scale.data.clamp_(max=0.7)
        scale = scale * x + 1
    return scale.sum()


def changed_after_the_loop_that_made_it(x, scale):
    scale = scale * 2
    for _ in range(len(x)):
        scale = scale * x + 1
    scale.data.mul_(2)
    return scale.sum()


@pytest.mark.parametrize(
    "f", [filled_by_a_loop, clamped_on_one_path_before_each_use, changed_after_the_loop_that_made_it]
)
def test_a_write_that_no_saved_tensor_sees_is_followed(f):
    same(lambda jit: grad(jit(f)(x := leaf(), torch.ones(2)), x))


def changed_by_a_later_loop(x, scale):
    y = (x * scale).sum()
    for _ in range(len(x)):
        scale.data.mul_(2)
    return y


def changed_by_the_next_iteration(x, scale):
    y = x.sum()
    for _ in range(len(x)):
        scale.data.mul_(2)
        y = y + (x * scale).sum()
    return y


def changed_after_two_branches(x, scale):
    if x.sum() > -100:
        scale.data.mul_(2)
    y = (x[:1] * scale[:1]).sum()
    if x.sum() > -50:
        scale.data.mul_(2)
    return y


def changed_under_a_name_that_a_branch_picks(x, scale):
    y = (x * scale).sum()
    (scale if x.sum() > -100 else scale * 2).data.mul_(2)
    return y + scale.sum()


@pytest.mark.parametrize(
    "f",
    [
        changed_by_a_later_loop,
        changed_by_the_next_iteration,
        changed_after_two_branches,
        changed_under_a_name_that_a_branch_picks,
    ],
)
def test_a_saved_tensor_is_followed_through_branches_and_loops(f):
    with pytest.raises(ab.CaptureError, match="modified in place"):
        jit(f)(leaf(), torch.ones(2)).backward()


def test_a_detached_alias_that_a_branch_picks_gets_no_history_silently():
    def f(x, w):
        a, b = x * 2, x * 3
        picked = a.detach() if x.sum() > 0 else b
        picked.mul_(w)
        return picked.sum() + a.sum() + b.sum()

    compiled, ones = jit(f), torch.ones(2)
    assert compiled(ones, ones * 2) == f(ones, ones * 2)
    torch.testing.assert_close(grad(compiled(-ones, w := leaf()), w), grad(f(-ones, w), w))
    with pytest.raises(ab.CaptureError, match="detached"):
        compiled(ones, w)


def test_batched_gradients_are_a_clear_error():
    with pytest.raises(ab.Error, match="is_grads_batched"):
        torch.autograd.functional.jacobian(jit(lambda x: x.sin()), leaf(), vectorize=True)


def before_a_loop(x, w):
    step, total = (x * w).sqrt(), x
    while total > 0.5:
        total = total - step
    return total


def last_iteration(x, w):
    root = w
    while x > 0:
        x = x - root
        root = (x * w).sqrt() + 1
    return x


def far_from_the_branch(x, w):
    y = (torch.stack([x.log(), x]) @ torch.stack([w, w]).diag()).softmax(0)
    return y[0] if x > 0 else x


def in_a_list(x, w):
    options = [x * w, (x * w).log()]
    return options[int(x > 0)]


@pytest.mark.parametrize("f", [before_a_loop, last_iteration, far_from_the_branch, in_a_list])
def test_a_batch_has_no_nan_from_rows_that_do_not_use_a_value(f):
    x, w = leaf(-1.0, 0.0, 3.1), torch.tensor(1.3, requires_grad=True)
    wanted = grad(sum(f(row, w) for row in x), [x, w])
    batched = ab.batch(f, (0, None), backend="torch")
    torch.testing.assert_close(grad(batched(x, w).sum(), [x, w]), wanted)
    torch.testing.assert_close(jit(ab.grad(lambda x, w: batched(x, w).sum(), (0, 1)))(x, w), wanted)


def test_a_number_that_does_not_fit_the_tensor_beside_it_is_refused():
    with pytest.raises(ab.CaptureError, match="does not fit"):
        ab.batch(lambda x: x.argmax() if x.sum() > 0 else 0.5, backend="torch")(torch.ones(2, 2))


def test_gradients_switched_on_inside_a_call_under_no_grad():
    def f(x, w):
        before = x * w
        with torch.enable_grad():
            return before, (before * w).sum()

    def script(jit):
        compiled, w = jit(f), leaf()
        with torch.no_grad():
            before, energy = [compiled(torch.ones(2), w) for _ in range(4)][-1]
        return before.requires_grad, grad(energy, w)

    same(script, "auto")


def test_the_gradient_of_a_tensor_in_a_heap_is_refused_only_when_observed():
    def f(x):
        a, b = x * 2, x * 3
        (a if x.sum() > 0 else b).add_(x)
        return a, a[1:], (a * b).sum()

    same(lambda jit: grad(sum(map(torch.sum, jit(f)(x := leaf()))), x))
    a, _, loss = jit(f)(leaf())
    with pytest.raises(ab.Error, match="cannot be observed"):
        grad(loss + a.sum(), a)


def test_a_view_that_is_read_after_a_write_shows_its_gradient():
    def f(x):
        y = x * 2
        tail = y[1:]
        y.add_(x)
        return tail, tail.square().sum()

    def script(jit):
        tail, loss = jit(f)(leaf())
        return grad(loss + tail.sum(), tail)

    same(script)


@pytest.mark.parametrize(("kind", "places"), [(dict, (0, 2)), (list, (0, 2))])
def test_activation_maps_of_a_network_that_records_every_layer(kind, places):
    def script(jit):
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model, seen = nn.Sequential(*layers, nn.Linear(2, 1)), kind()
        for at, layer in enumerate(model):
            layer.register_forward_hook(lambda _, x, y, at=at: seen.append(y) if kind is list else seen.update({at: y}))
        score = jit(model)(torch.randn(2, 1, 4, 4)).square().sum()
        return grad(score, [model[0].weight, *(seen[at] for at in places)])

    same(script)


def test_a_view_of_a_written_tensor_that_branches_and_loops_read():
    def f(x, n: int):
        y = x * 2
        tail, total = y[1:], x.sum()
        y.add_(x)
        for _ in range(n):
            total = total + tail.square().sum()
        if x.sum() > 0:
            total = total * tail.sum()
        return tail, total

    def script(jit):
        tail, loss = jit(f)(leaf(), 2)
        return grad(loss + tail.sum(), tail)

    same(script)
