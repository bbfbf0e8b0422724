"""A capture for an object that the program has let go of is dropped, and the object with it."""

import gc
import types
import weakref

import pytest
import torch
from torch import nn

import anabranch as ab
from anabranch.jit import dispatcher

X = torch.ones(2, 3)


def alive(references):
    gc.collect()
    return [reference() is not None for reference in references]


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_replaced_model_is_freed(backend):
    holder, weights = types.SimpleNamespace(), []
    compiled = ab.jit(lambda x: holder.model(x), backend=backend)
    for _ in range(3):
        holder.model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
        weights.append(weakref.ref(holder.model[0].weight))
        torch.testing.assert_close(compiled(X), holder.model(X))
    assert alive(weights) == [False, False, True]


def test_models_that_take_turns_keep_their_captures():
    holder, models = types.SimpleNamespace(), [nn.Linear(3, 3) for _ in range(3)]
    compiled = ab.jit(lambda x: holder.model(x), backend="torch")
    for holder.model in models * 2:
        torch.testing.assert_close(compiled(X), holder.model(X))
    assert compiled.captures == 3


def test_a_search_may_try_more_optimisers_than_there_can_be_captures(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_CAPTURES", 2)

    @ab.jit(backend="torch")
    def step(model, optimiser):
        optimiser.zero_grad()
        model(X).sum().backward()
        optimiser.step()

    weights = []
    for _ in range(3):
        model = nn.Linear(3, 1)
        optimiser, before = torch.optim.Adam(model.parameters(), lr=0.5), model.bias.item()
        step(model, optimiser)
        step(model, optimiser)
        assert model.bias.item() == pytest.approx(before - 1, abs=1e-4)
        weights.append(weakref.ref(model.weight))
    assert alive(weights) == [False, False, True]
