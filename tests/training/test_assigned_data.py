"""`weight.data = new` under run-time branches and loops."""

import copy

import pytest
import torch
from scripts import agree
from torch import nn

import anabranch as ab


def batches(count):
    return [torch.randn(4, 3) for _ in range(count)]


def descends(layer, optimiser, inputs):
    for x in inputs:
        layer.zero_grad()
        layer(x).square().mean().backward()
        for p in layer.parameters():
            p.data = p.data - 0.1 * p.grad


def clips(layer, optimiser, inputs):
    for x in inputs:
        layer(x).sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        layer.weight.data = layer.weight.data.clamp(-0.3, 0.3)


def prunes(layer, optimiser, inputs):
    if inputs[0].sum() > 0:
        layer.weight.data = layer.weight.data * (layer.weight.data.abs() > 0.2)
    layer(inputs[0]).square().sum().backward()


def rescales(layer, optimiser, inputs):
    if inputs[0].sum() > 0:
        layer.weight.data = layer.weight.data * 2
    else:
        layer.weight.data = layer.weight.data * 3
    layer.weight.data = layer.weight.data.clamp(-0.5, 0.5)


def freezes(layer, optimiser, inputs):
    if inputs[0].sum() > 0:
        layer.bias.data = layer.bias.data * 2
    else:
        layer.bias.data = layer.bias.data * 3
    layer.bias.requires_grad = False


def set_up():
    layer = nn.Linear(3, 2)
    return layer, torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("step", [descends, clips, prunes, rescales, freezes])
def test_the_weights_stay_the_optimisers(step, backend):
    def script(jit):
        layer, optimiser = set_up()
        compiled, seen = jit(lambda inputs: step(layer, optimiser, inputs)), []
        for count in (3, 1, 5, 2):
            compiled(batches(count))
            pairs = zip(layer.parameters(), optimiser.param_groups[0]["params"], strict=True)
            seen.append([(p is q, p.requires_grad, p.detach().clone(), copy.deepcopy(p.grad)) for p, q in pairs])
        return seen

    agree(script, backend)


@pytest.mark.parametrize("keep", [torch.Tensor.detach, lambda p: p.detach().numpy(), lambda p: p.data[0]])
def test_an_outside_alias_keeps_the_old_values(keep):
    layer, optimiser = set_up()
    compiled = ab.jit(lambda inputs: descends(layer, optimiser, inputs))
    compiled(batches(3))
    alias = keep(layer.weight)
    before = copy.deepcopy(alias)
    with pytest.raises(ab.CaptureError, match="shares its memory"):
        compiled(batches(3))
    torch.testing.assert_close(alias, before, atol=0, rtol=0)


def kept_before(layer, x, count):
    first = layer.bias.data
    for _ in range(count):
        layer.bias.data = layer.bias.data + 1
    return first + 0


def kept_each_time(layer, x, count):
    seen = []
    for _ in range(count):
        seen.append(layer.bias.detach())
        layer.bias.data = layer.bias.data + 1
    return torch.stack(seen)


def shared_with_the_source(layer, x, count):
    for _ in range(count):
        new = layer.bias.data + 1
        layer.bias.data = new
        new *= 2
    return layer.bias.detach() + 0


def saved_for_the_gradient(layer, x, count):
    x = x.clone().requires_grad_()
    for _ in range(count):
        loss = layer(x).sum()
        layer.weight.data = layer.weight.data * 2
        loss.backward()
    return x.grad


def restored(layer, x, count):
    old = layer.bias.data
    for _ in range(count):
        layer.bias.data = layer.bias.data * 2
    layer.bias.data = old
    return layer.bias + 0


def source_of_a_gradient(layer, x, count):
    a, total = x[:2].clone().requires_grad_(), 0
    for _ in range(count):
        grown = a.exp()
        total = total + grown.sum()
        layer.bias.data = grown
        layer.bias.data.mul_(2)
    total.backward()
    return a.grad


@pytest.mark.parametrize(
    "function",
    [kept_before, kept_each_time, shared_with_the_source, saved_for_the_gradient, restored, source_of_a_gradient],
)
def test_what_could_tell_a_write_from_an_assignment_is_refused(function):
    with pytest.raises(ab.CaptureError):
        ab.jit(function)(nn.Linear(3, 2), torch.ones(3), 20)


def test_an_argument_that_both_sides_reshape():
    def turned(x):
        if x.sum() > 0:
            x.unsqueeze_(0)
        else:
            x.unsqueeze_(1)
        x.t_()

    compiled = ab.jit(turned)
    for sign, shape in ((1, (3, 1)), (-1, (1, 3))):
        compiled(x := torch.ones(3) * sign)
        assert x.shape == shape


def test_a_perturbation_that_is_drawn_in_place_and_then_assigned():
    def attack(x):
        delta = torch.zeros_like(x).uniform_(-0.1, 0.1)
        delta.data = delta.clamp(-x, 1 - x)
        delta.requires_grad = True
        (x + delta).square().sum().backward()
        return delta.grad

    agree(lambda jit: jit(attack)(torch.rand(5)))


def test_zeros_that_have_gained_a_history_pass_it_on():
    def flags(w):
        total, target = torch.zeros(3), torch.zeros(3)
        total += w
        target.copy_(total)
        return target.requires_grad, torch.zeros(3).uniform_().requires_grad

    assert ab.jit(flags)(torch.ones(3, requires_grad=True)) == (True, False)


def test_gradients_that_are_zeroed_in_place_in_some_iterations():
    def script(jit):
        layer, optimiser = set_up()

        def accumulates(inputs):
            for step, x in enumerate(inputs):
                if not (loss := layer(x).square().sum()).isfinite():
                    continue
                loss.backward()
                if step % 2:
                    optimiser.step()
                    optimiser.zero_grad(set_to_none=False)

        jit(accumulates)(torch.stack(batches(5)))
        return layer.weight.detach(), layer.weight.grad

    agree(script)


def restored_leaf(layer, x, count):
    w = torch.ones(2, requires_grad=True)
    old = w.data
    w.data = w.data * 2
    w.data = old
    return w + 0


def found_by_key(layer, x, count):
    backup = {p: p.data.clone() for p in layer.parameters()}
    for p in layer.parameters():
        p.data = p.data * 2
    return [backup[p] - p if p in backup else None for p in layer.parameters()]


def leaf_no_more(layer, x, count):
    x[:2] += layer.bias
    return x.is_leaf


def copied_with_its_views(layer, x, count):
    state = layer.state_dict()
    copies = copy.deepcopy([state["weight"], layer.weight.detach(), state["weight"][:, 1]])
    copies[0].zero_()
    return copies


@pytest.mark.parametrize("function", [restored_leaf, found_by_key, leaf_no_more, copied_with_its_views])
def test_what_tells_tensors_and_memory_apart(function):
    agree(lambda jit: jit(function)(nn.Linear(3, 2), torch.ones(3), 20))


def test_a_deep_copy_of_tensors_that_a_branch_has_picked():
    def copied(x, y):
        low, high = (x, y) if x.sum() < y.sum() else (y, x)
        return copy.deepcopy({"low": low, "high": high})

    agree(lambda jit: jit(copied)(torch.randn(3), torch.randn(3)))
