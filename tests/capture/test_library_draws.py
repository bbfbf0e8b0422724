"""`random` and `np.random` draw what they draw in eager, and are left in the same state."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anabranch as ab


def teacher_forcing(x):
    total = x[0]
    for t in range(1, len(x)):
        total = x[t] if random.random() < 0.5 else total * 2
    return total


def python_draws(x):
    items = x.tolist()
    random.shuffle(items)
    numbers = random.randint(0, len(x)), random.uniform(1, 2), random.gauss(0, 1), random.betavariate(2, 3)
    return items, numbers, random.choice([torch.relu, torch.neg])(x), random.sample(range(len(x)), 2)


def mixup(x):
    share, order = np.random.beta(0.4, 0.4), torch.from_numpy(np.random.permutation(len(x)))
    return share * x + (1 - share) * x[order]


def numpy_draws(x):
    chances = x.double().softmax(0).numpy()
    order, items = np.arange(len(x)), [1, 2, 3, 4]
    np.random.shuffle(order)
    np.random.shuffle(items)
    picked = np.random.choice(len(x), p=chances)
    return picked, order, items, np.random.randint(0, 9, size=len(x)), np.random.rand(2, len(x)), np.random.sample()


def parameters_from_data(x):
    chances = (x.double().outer(x.double()) - 3).sigmoid().numpy()
    cut = np.random.randint(int(len(x) * 0.2), int(len(x) * 0.8))
    return cut, np.random.binomial(1, chances), np.random.zipf(x.sum().item() + 1), np.random.choice(9, 5, False)


def axes(x):
    table = x.outer(x + 1)
    return table.flip(random.choice([0, 1])), torch.rot90(table, random.randint(0, 3))


def seeded(x):
    random.seed(len(x))
    np.random.seed(3)
    return x + random.random() + np.random.normal()


def jacobian(x):
    return torch.func.jacfwd(lambda x: x * random.random())(x), torch.func.jacrev(lambda x: x * random.random())(x)


def unused(x):
    for _ in range(len(x)):
        random.random(), np.random.rand()
    return x


def three_calls(function):
    random.seed(0)
    np.random.seed(0)
    return [function(torch.arange(float(n))) for n in (4, 7, 2)], random.random(), np.random.rand()


PROGRAMS = teacher_forcing, python_draws, mixup, numpy_draws, parameters_from_data, axes, seeded, jacobian, unused


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("function", PROGRAMS)
def test_draws_from_the_global_generators(function, backend):
    compiled = ab.jit(function, backend=backend)
    torch.testing.assert_close(three_calls(compiled), three_calls(function))
    assert compiled.captures == 1 or function is python_draws  # `gauss` keeps a second number as state.


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.python, self.numpy = random.Random(1), np.random.default_rng(1)

    def forward(self, x):
        order = list(range(3))
        self.numpy.shuffle(order)
        noise = torch.as_tensor(self.numpy.normal(size=len(x)), dtype=x.dtype)
        return x * self.python.random() + noise + random.random() + np.random.rand(), order


def test_generators_that_a_module_holds_and_replaces():
    ours, theirs = Noisy(), Noisy()
    compiled = ab.jit(ours, backend="torch")
    torch.testing.assert_close(three_calls(compiled), three_calls(theirs))
    for module in (ours, theirs):
        module.python, module.numpy = random.Random(2), np.random.default_rng(2)
    torch.testing.assert_close(three_calls(compiled), three_calls(theirs))


def test_verify_gives_both_sides_the_same_draws():
    module, before = Noisy(), random.getstate()
    assert ab.verify(module, [(torch.ones(2),), (torch.ones(3),)], backend="torch")
    assert (random.getstate(), module.python.random()) == (before, random.Random(1).random())


def test_verify_finds_a_generator_behind_its_method():
    draw = random.Random(0).random
    assert ab.verify(lambda x: x * draw(), [(torch.ones(2),)], backend="torch")


class Inclusive(np.random.RandomState):
    def randint(self, low, high):
        return super().randint(low, high + 1)


def test_a_subclass_calls_the_method_of_its_base():
    ours, theirs = Inclusive(0), Inclusive(0)
    compiled = ab.jit(lambda: ours.randint(0, 1), backend="torch")
    assert [compiled() for _ in range(20)] == [theirs.randint(0, 1) for _ in range(20)]


def test_what_would_not_follow_the_draws_is_refused():
    generator, room = np.random.default_rng(0), np.zeros(2)

    def rewound():
        state, first = generator.bit_generator.state, generator.random()
        generator.bit_generator.state = state
        return first, generator.random()

    for function in (rewound, lambda: generator.random(out=room), lambda: generator.random(2, "d", np.empty(2))):
        with pytest.raises(ab.CaptureError):
            ab.jit(function, backend="torch")()
    assert not room.any()


def test_a_gradient_follows_the_path_that_was_drawn():
    x, found = torch.rand(9, 2, requires_grad=True), []
    for function in (ab.jit(teacher_forcing), teacher_forcing):
        random.seed(4)
        found.append(torch.autograd.grad(function(x).sum(), x))
    torch.testing.assert_close(*found)


def test_a_checkpoint_that_eager_would_run_with_other_draws_is_refused():
    compiled = ab.jit(lambda x: checkpoint(lambda y: y.sin() * random.random(), x, use_reentrant=False))
    with pytest.raises(ab.CaptureError, match="other random numbers"):
        compiled(torch.ones(2, requires_grad=True)).sum().backward()


def test_errors_are_eagers():
    def draw(x):
        return np.random.randint(0, len(x) - 2) + random.randrange(len(x) - 3)

    compiled = ab.jit(draw, backend="torch")
    compiled(torch.ones(5))
    for length in (2, 3):
        with pytest.raises(ValueError):
            compiled(torch.ones(length))


def test_a_program_that_draws_keeps_its_sizes_open():
    torch.testing.assert_close(three_calls(ab.capture(mixup, torch.ones(4))), three_calls(mixup))


def test_a_draw_is_not_saved(tmp_path):
    with pytest.raises(ab.Error, match=r"random\.random"):
        ab.capture(teacher_forcing, torch.ones(3)).save(tmp_path / "draws.abp")
