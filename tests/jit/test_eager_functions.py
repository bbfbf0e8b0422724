"""What passes between a graph and the functions that `ab.eager` marks."""

import copy
import dataclasses
import logging
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import anabranch as ab

pytestmark = pytest.mark.parametrize("backend", ["torch", "auto"])
EXAMPLES = [torch.arange(3.0 + n) for n in range(4)]


@dataclasses.dataclass
class Summary:
    total: torch.Tensor
    count: int


def test_arrays_and_their_scalars_are_results(backend):
    order = ab.eager(lambda x: (np.argsort(x.numpy())[::-1], {"size": np.int64(len(x))}))

    def f(x):
        places, facts = order(x)
        return x[places.copy()].tolist(), facts["size"] + 1

    compiled = ab.jit(f, backend=backend)
    assert list(map(compiled, EXAMPLES)) == list(map(f, EXAMPLES))
    assert compiled.captures == 1


def test_a_new_string_in_each_call(backend):
    name = ab.eager(lambda n: f"wé{n}")

    def f(x):
        text = ""
        for value in x:
            if (word := name(int(value))) == "wé4":
                break
            text += word
        return text

    compiled = ab.jit(f, backend=backend)
    assert list(map(compiled, EXAMPLES)) == list(map(f, EXAMPLES))
    assert compiled.captures == 1


def test_a_string_that_capture_must_know(backend):
    name = ab.eager(lambda: "sum")
    compiled = ab.jit(lambda x: getattr(torch, name())(x), backend=backend)
    assert list(map(compiled, EXAMPLES)) == [x.sum() for x in EXAMPLES]


def test_a_new_record_passes_on_the_gradient_of_a_weight(backend):
    weight = torch.tensor(2.0, requires_grad=True)
    summarise = ab.eager(lambda x: Summary((x * weight).sum(), len(x)))

    def f(x):
        found = summarise(x)
        found.count += 1
        return found.total * found.count

    compiled = ab.jit(f, backend=backend)
    for x in EXAMPLES:
        assert torch.autograd.grad(compiled(x), weight)[0] == x.sum() * (len(x) + 1)
    assert compiled.captures == 1


@pytest.mark.parametrize("kept", [np.zeros(2), [0.0, 0.0], {0: 0.0}])
def test_a_change_of_what_the_function_keeps_is_refused(backend, kept):
    fetch = ab.eager(lambda: (kept,))
    fetch()

    def f():
        fetch()[0][0] += 1

    with pytest.raises(ab.CaptureError, match=r"keeps|holds it"):
        ab.jit(f, backend=backend)()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [0, 1, 2], list.reverse),
        (lambda: {"inner": {"a": 1}}, lambda given: given["inner"].update(a=2)),
        (lambda: types.SimpleNamespace(stop=False), lambda given: setattr(given, "stop", True)),
    ],
)
def test_a_change_of_an_argument_that_the_call_made_is_an_error(backend, make, change):
    marked = ab.eager(change)

    def f():
        marked(made := make())
        return made

    with pytest.raises(ab.Error, match="changed a value"):
        ab.jit(f, backend=backend)()


def test_an_array_is_shuffled_in_place(backend):
    shuffle = ab.eager(lambda a: random.shuffle(a))

    def f():
        shuffle(order := np.arange(6))
        return order.tolist()

    compiled = ab.jit(f, backend=backend)
    for seed in range(3):
        random.seed(seed)
        expected = f()
        random.seed(seed)
        assert compiled() == expected


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data.div_(2)])
def test_a_write_to_a_gradient_that_the_call_made_is_an_error(backend, write):
    weight = nn.Parameter(torch.ones(1))
    change = ab.eager(lambda: write(weight.grad))

    def f():
        weight.sum().backward()
        change()
        return weight.grad * 1

    with pytest.raises(ab.Error, match="changed a value"):
        ab.jit(f, backend=backend)()


def test_each_call_sees_the_state_that_the_graph_has_made_and_then_written(backend):
    weight, seen = nn.Parameter(torch.ones(1)), []
    optimiser = torch.optim.Adam([weight])
    save = ab.eager(lambda: seen.append(copy.deepcopy(optimiser.state[weight]["step"])))

    def f():
        for _ in range(3):
            optimiser.zero_grad()
            weight.sum().backward()
            optimiser.step()
            save()

    ab.jit(f, backend=backend)()
    assert seen == [1, 2, 3]


def test_it_runs_in_the_modes_of_its_place(backend):
    weight, seen = nn.Parameter(torch.ones(1)), []

    @ab.eager
    def look():
        seen.append((torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled(), weight.requires_grad))

    def f():
        with torch.autocast("cpu"):
            look()
        with torch.inference_mode():
            look()
        weight.requires_grad_(False)
        look()
        weight.requires_grad_(True)

    ab.jit(f, backend=backend)()
    assert seen == [(True, False, True), (False, True, True), (False, False, False)]
    assert weight.requires_grad


def test_an_array_argument_is_no_change(backend):
    seen = []
    note = ab.eager(lambda a: seen.append(a.sum()))

    def f(a):
        note(a)
        return a + 1

    assert ab.jit(f, backend=backend)(np.ones(2)).tolist() == [2, 2]
    assert seen == [2]


def test_a_change_is_seen_after_the_call_has_made_a_gradient(backend):
    weight = nn.Parameter(torch.zeros(1))
    optimiser = torch.optim.SGD([weight], 1.0)
    halve = ab.eager(lambda: optimiser.param_groups[0].update(lr=0.5))

    def f():
        for _ in range(2):
            weight.sum().backward()
            optimiser.step()
            halve()

    with pytest.raises(ab.Error, match="changed a value"):
        ab.jit(f, backend=backend)()


def test_a_late_write_through_data_to_a_large_weight_that_the_graph_writes(backend):
    weight = torch.ones(600, 600)
    clamp = ab.eager(lambda step: step == 5 and weight.data.clamp_(max=0.1) is None)

    def f(steps):
        for step in range(steps):
            weight.add_(1)
            clamp(step)

    with pytest.raises(ab.Error, match="changed a value"):
        ab.jit(f, backend=backend)(8)


def test_a_buffer_that_is_returned_again_and_again(backend):
    buffer = np.zeros(1)

    @ab.eager
    def step():
        buffer[0] += 1
        return buffer

    step()
    assert ab.jit(lambda n: sum([step()[0].item() for _ in range(n)]), backend=backend)(3) == 2 + 3 + 4
    with pytest.raises(ab.Error, match="changed a value"):
        ab.jit(lambda: step() - step(), backend=backend)()


def test_a_kept_dict_may_be_new_each_time_but_not_be_reused(backend):
    rows = []
    log = ab.eager(rows.append)

    def f(n, reuses):
        row = {"step": 0}
        for step in range(n):
            if reuses:
                row["step"] = step
                log(row)
            else:
                new = {}
                new["step"] = step
                if step % 2:
                    log(new)

    ab.jit(f, backend=backend)(4, False)
    assert rows == [{"step": 1}, {"step": 3}]
    with pytest.raises(ab.CaptureError, match="keeps a list, a dict"):
        ab.jit(f, backend=backend)(4, True)


def test_a_gradient_through_a_kept_argument_is_refused(backend):
    weight, kept = nn.Parameter(torch.ones(1)), []
    keep = ab.eager(lambda x: kept.append(x))

    def f():
        keep(weight * 3)

    ab.jit(f, backend=backend)()
    assert kept[0].requires_grad
    assert kept[0].item() == 3
    with pytest.raises(ab.CaptureError, match="would be lost"):
        kept[0].backward()
    with pytest.raises(ab.CaptureError, match="would be lost"):
        torch.autograd.grad(kept[0], weight, allow_unused=True)


def test_a_gradient_through_the_state_is_refused(backend):
    weight, features = nn.Parameter(torch.ones(1)), {}
    penalty = ab.eager(lambda: features["hidden"].square().sum())

    def f():
        features["hidden"] = weight * 3
        return features["hidden"].sum() + penalty()

    f()
    with pytest.raises(ab.CaptureError, match="would be lost"):
        ab.jit(f, backend=backend)()


def test_a_hook_on_a_copy_is_refused(backend):
    weight = nn.Parameter(torch.ones(1))
    clip = ab.eager(lambda x: x.requires_grad and x.register_hook(torch.sign))

    def f():
        clip(hidden := weight * 2)
        return hidden

    with pytest.raises(ab.CaptureError, match="sets a hook"):
        ab.jit(f, backend=backend)()


def test_only_results_with_a_history_require_grad(backend):
    weight = nn.Parameter(torch.ones(2))
    both = ab.eager(lambda x: (x * weight, x.sum()))
    compiled = ab.jit(lambda x: both(x), backend=backend)
    for _ in range(2):
        assert [y.requires_grad for y in compiled(torch.ones(2))] == [True, False]


def test_a_batch_that_is_a_list_is_spread(backend):
    fetch = ab.eager(lambda: [torch.ones(2, 2), torch.ones(2)])
    compiled = ab.jit(lambda: torch.mv(*fetch()).tolist(), backend=backend)
    assert [compiled() for _ in range(3)] == [[2, 2]] * 3


def test_a_module_whose_tensors_are_replaced_is_out_of_reach(backend):
    class Layer(nn.Linear):
        @ab.eager
        def forward(self, x):
            return x @ self.weight.T

    layer, x = Layer(2, 1), torch.ones(2)
    layer(x)
    with pytest.raises(ab.CaptureError, match="functional_call"):
        ab.jit(lambda: torch.func.functional_call(layer, {"weight": layer.weight * 2}, x), backend=backend)()


def test_a_second_derivative_is_refused(backend):
    weight, squash = nn.Parameter(torch.ones(1)), ab.eager(torch.tanh)
    squash(weight)

    def f():
        hidden = weight * 1
        (slope,) = torch.autograd.grad(squash(hidden).sum(), hidden, create_graph=True)
        (slope + weight).sum().backward()

    with pytest.raises(ab.CaptureError, match="only once"):
        ab.jit(f, backend=backend)()


def test_tensors_keep_their_identity_and_their_gradient(backend):
    weight, seen = nn.Parameter(torch.ones(1)), []

    @ab.eager
    def combine(parameter, first, second, leaf):
        seen.append((parameter is weight, first is second, leaf.grad.item()))
        return parameter * first

    def f(x):
        leaf = x.clone().requires_grad_()
        (leaf * 3).sum().backward()
        hidden = weight * 2
        return combine(weight, hidden, hidden, leaf).sum()

    compiled = ab.jit(f, backend=backend)
    assert [torch.autograd.grad(compiled(torch.ones(1)), weight)[0].item() for _ in range(3)] == [4] * 3
    assert seen == [(True, True, 3)] * 3


def test_a_gradient_by_one_argument_while_another_has_a_history(backend):
    weight, product = nn.Parameter(torch.full((1,), 2.0)), ab.eager(lambda a, b: a * b)

    def f(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(product(x, weight * 3).sum(), x)[0].item()

    compiled = ab.jit(f, backend=backend)
    assert [compiled(torch.ones(1)) for _ in range(3)] == [6] * 3


def test_rows_of_one_buffer_are_apart(backend):
    buffer = torch.zeros(2)

    @ab.eager
    def push(row):
        buffer[row] = row + 1
        return buffer[row]

    compiled = ab.jit(lambda: (push(0) + push(1)).item(), backend=backend)
    assert [compiled() for _ in range(3)] == [3] * 3


def test_each_new_form_of_a_result_is_an_error_once(backend):
    forms = [None, 1, (1, 2), "a", 0.5]
    pick = ab.eager(lambda at: forms[at])
    compiled = ab.jit(lambda at: pick(at), backend=backend)
    assert compiled(0) is None
    for at in range(1, len(forms)):
        with pytest.raises(ab.Error, match="The next call allows for it"):
            compiled(at)
        assert compiled(at) == forms[at]


def test_a_late_write_through_data_to_a_large_weight_that_the_graph_only_reads(backend):
    weight = torch.ones(600, 600)
    clamp = ab.eager(lambda step: step == 5 and weight.data.clamp_(max=0.1) is None)

    def f(steps):
        total = torch.zeros(())
        for step in range(steps):
            total = total + weight.sum()
            clamp(step)
        return total

    with pytest.raises(ab.Error, match="changed a value"):
        ab.jit(f, backend=backend)(8)


def test_a_log_filter_sees_the_state_and_the_parts_of_the_message(backend):
    state, seen, logger = types.SimpleNamespace(step=0), [], logging.Logger("steps")

    def f(x):
        state.step += 1
        logger.warning("size %d", len(x))

    compiled = ab.jit(f, backend=backend)
    logger.addHandler(logging.NullHandler())
    compiled(EXAMPLES[0])
    logger.filters = [lambda record: seen.append(state.step)]
    compiled(EXAMPLES[0])
    logger.filters = [lambda record: seen.append((record.msg, record.args, record.funcName))]
    ab.jit(f, backend=backend)(EXAMPLES[1])
    assert seen == [2, ("size %d", (4,), "f")]


@pytest.mark.parametrize("others", [0, 10_000])
def test_a_write_by_a_callback_that_was_added_later_is_noticed(others, backend):
    weight, callbacks, history = torch.ones(2), [], [0.5] * others

    @ab.eager
    def notify():
        history.append(0.5)
        for callback in callbacks:
            callback()

    def train(steps):
        for _ in range(steps):
            weight.add_(1)
            notify()

    compiled = ab.jit(train, backend=backend)
    compiled(2)
    compiled(2)
    callbacks.append(lambda: weight.data.clamp_(max=1))
    with pytest.raises(ab.Error, match="changed a value"):
        compiled(2)
