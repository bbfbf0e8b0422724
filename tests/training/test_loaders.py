"""A `DataLoader` that the compiled code iterates, and the generators that shuffle it."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import anabranch as ab


class Noisy(data.Dataset):
    def __init__(self):
        self.features, self.labels = np.arange(33, dtype=np.float32).reshape(11, 3) / 33, np.arange(11) % 2

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.from_numpy(self.features[index]) + torch.randn(3), self.labels[index]


def examples():
    return data.TensorDataset(torch.randn(11, 3), torch.arange(11) % 2)


LOADERS = {
    "shuffled": lambda: data.DataLoader(examples(), 4, shuffle=True),
    "whole batches": lambda: data.DataLoader(data.Subset(examples(), range(9)), 4, drop_last=True),
    "draws for each item": lambda: data.DataLoader(Noisy(), 4, sampler=data.WeightedRandomSampler(torch.rand(11), 7)),
    "its own generator": lambda: data.DataLoader(examples(), 4, True, generator=torch.Generator().manual_seed(1)),
}


def trains(model, loader, optimiser, epochs):
    total = 0.0
    for _ in range(epochs):
        for x, y in loader:
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimiser.step()
            total += loss.item() * len(x)
    return total / len(loader)


@pytest.mark.parametrize("kind", LOADERS)
def test_training_sees_the_batches_that_eager_sees(kind):
    def outcome(function):
        torch.manual_seed(0)
        model, loader = nn.Linear(3, 2), LOADERS[kind]()
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        return [function(model, loader, optimiser, epochs) for epochs in (2, 3)], model.weight, torch.rand(1)

    torch.testing.assert_close(outcome(ab.jit(trains, backend="torch")), outcome(trains), rtol=1e-5, atol=1e-5)


def test_the_order_is_drawn_with_the_first_batch():
    def program(loader):
        batches = iter(loader)
        return torch.rand(1), len(batches), next(batches), torch.rand(1), next(batches)

    loader, outcomes = LOADERS["shuffled"](), []
    for function in (ab.jit(program, backend="torch"), program):
        torch.manual_seed(0)
        outcomes.append(function(loader))
    torch.testing.assert_close(*outcomes)


def test_workers_are_refused():
    with pytest.raises(ab.CaptureError, match="num_workers=0"):
        ab.jit(lambda loader: list(loader))(data.DataLoader(examples(), num_workers=1))


def test_a_generator_that_the_call_makes():
    def program(x, seed):
        generator = torch.Generator().manual_seed(seed)
        for _ in range(len(x)):
            x = x + torch.rand(x.shape, generator=generator)
        return x, torch.randperm(len(x), generator=generator), torch.multinomial(x, 1, generator=generator)

    compiled, state = ab.jit(program, backend="torch"), torch.get_rng_state()
    for seed in (2, 3, 5):
        torch.testing.assert_close(compiled(torch.ones(seed), seed), program(torch.ones(seed), seed))
    assert compiled.captures == 1 and torch.equal(torch.get_rng_state(), state)


def test_draws_by_position_and_into_a_transpose():
    def program(x):
        generator = torch.Generator().manual_seed(0)
        try:
            return torch.poisson(x, generator), torch.empty_like(x.t()).normal_(generator=generator)
        except RuntimeError:
            return None

    torch.testing.assert_close(ab.jit(program, backend="torch")(torch.ones(5, 7)), program(torch.ones(5, 7)))


def test_a_seed_must_be_an_int():
    with pytest.raises(RuntimeError, match="expected a long"):
        ab.jit(lambda seed: torch.rand(1, generator=torch.Generator().manual_seed(seed)))(torch.tensor(1))


@pytest.mark.parametrize(
    "wrap",
    [
        itertools.cycle,
        itertools.accumulate,
        itertools.pairwise,
        lambda loader: itertools.chain.from_iterable(loader),
        lambda loader: itertools.takewhile(lambda batch: True, loader),
        lambda loader: itertools.dropwhile(lambda batch: False, loader),
        lambda loader: itertools.zip_longest(loader, loader),
    ],
)
def test_itertools_starts_a_loader_when_python_does(wrap):
    def program(loader):
        batches = wrap(loader)
        return torch.rand(1), next(batches), torch.rand(1)

    loader, outcomes = data.DataLoader(torch.arange(6.0), 2, shuffle=True), []
    for function in (ab.jit(program, backend="torch"), program):
        torch.manual_seed(0)
        outcomes.append(function(loader))
    torch.testing.assert_close(*outcomes)


def test_a_shuffled_list_of_dicts():
    loader, outcomes = data.DataLoader([{"x": torch.randn(2), "label": n} for n in range(5)], 2, shuffle=True), []
    for function in (ab.jit(lambda: list(loader), backend="torch"), lambda: list(loader)):
        torch.manual_seed(0)
        outcomes.append(function())
    torch.testing.assert_close(*outcomes)
