"""A compiled module is the module: its class, its attributes and its methods."""

import abc
import copy
import functools
import inspect
import pickle
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anabranch as ab
from anabranch.jit import dispatcher

X = torch.linspace(-1, 1, 6).view(3, 2)


class Model(nn.Module, abc.ABC):
    WIDTH = 2
    subclasses = []

    def __init_subclass__(cls):
        cls.subclasses.append(cls)

    def __init__(self, scale=1.0):
        super().__init__()
        self.layer, self.scale, self.calls = nn.Linear(2, 2), scale, 0

    def forward(self, x, shift=0.0):
        return self.layer(x) * self.scale + shift

    def settle(self, x, steps, log=None):
        """Applies the model again and again."""
        for _ in range(steps):
            x = self(x).tanh()
        if log is not None:
            log.write_text(str(type(self).WIDTH))
        self.calls += 1
        return x

    def width(self):
        return self.layer.in_features

    def doubled(self):
        with torch.no_grad():
            self.layer.weight.mul_(2)
        return self

    def like(self):
        return type(self)(3.0), self.__class__(4.0)


def jit(model):
    return ab.jit(model, backend="torch")


@pytest.fixture
def tries(monkeypatch):
    """The targets for which a capture was begun."""
    found, capture = [], dispatcher.capture_call
    monkeypatch.setattr(
        dispatcher, "capture_call", lambda target, *rest: found.append(target) or capture(target, *rest)
    )
    return found


def test_it_is_an_instance_with_the_same_attributes():
    model = Model()
    compiled = jit(model)
    assert isinstance(compiled, Model) and compiled.__class__ is Model and not Model.subclasses
    assert compiled.__wrapped__ is model and vars(compiled) is vars(model) and type(model) is Model
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert inspect.signature(compiled.settle) == inspect.signature(model.settle)
    assert compiled.settle.__doc__ == model.settle.__doc__ and compiled.settle == compiled.settle
    compiled.scale = 2.0
    assert compiled.eval().double() is compiled and not model.training and model.scale == 2
    assert [(type(x), x.scale) for x in compiled.like()] == [(Model, 3), (Model, 4)]
    assert not hasattr(compiled, "missing")


def test_methods_are_compiled_and_the_original_is_not():
    model = Model()
    compiled, want = jit(model), [model.settle(X, steps) for steps in (2, 5)]
    assert compiled.captures == 0
    assert_close([compiled.settle(X, steps) for steps in (2, 5)], want)
    assert compiled.captures == compiled.settle.captures == 1 and model.calls == 4 and not compiled.eager_methods
    assert compiled.doubled() is compiled
    assert_close(ab.capture(compiled.settle, X, 2)(X, 3), model.settle(X, 3))


def test_a_method_that_is_refused_runs_as_python_round_the_compiled_model(tmp_path, tries):
    model = Model()
    compiled = jit(model)
    for _ in range(3):
        assert_close(compiled.settle(X, 2, tmp_path / "log"), model.settle(X, 2))
    assert tries == [model.settle, model] and (tmp_path / "log").read_text() == "2" and model.calls == 6
    assert compiled.captures == 1 and list(compiled.eager_methods) == ["settle"]
    compiled.settle(X, 2)
    assert compiled.settle.captures == 1


def test_a_method_that_computes_nothing_gets_no_graph(tries):
    compiled = jit(Model())
    assert [compiled.width() for _ in range(3)] == [2, 2, 2] and compiled.captures == 0 and len(tries) == 1


def test_a_method_that_keeps_being_captured_ends_as_python():
    class Words(nn.Module):
        def length(self, text):
            return torch.ones(1) * len(text)

    compiled = jit(Words())
    assert [compiled.length("a" * count).item() for count in range(70)] == list(range(70))
    assert compiled.captures < 8


def test_forward_skips_the_hooks_and_otherwise_shares_the_capture():
    model = Model()
    compiled, want = jit(model), model(X)
    assert_close([compiled(X), compiled.forward(X)], [want, want])
    assert compiled.captures == 1
    compiled.register_forward_hook(lambda module, args, result: -result)
    assert_close([compiled(X), compiled.forward(X)], [-want, want])


def test_forward_can_be_wrapped_as_trainers_do():
    model = Model()
    compiled, want = jit(model), model(X)
    inner = compiled.forward.__func__

    @functools.wraps(inner)
    def forward(self, x):
        self.calls += 1
        return inner(self, x) + self.calls

    compiled.forward = types.MethodType(forward, compiled)
    assert_close([compiled(X), model(X), compiled.forward(X), compiled(X)], [want + n for n in (1, 2, 3, 4)])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_compiled_and_have_their_own_weights(duplicate):
    compiled = jit(Model())
    want, other = compiled.settle(X, 2), duplicate(compiled)
    compiled.doubled()
    assert_close(other.settle(X, 2), want)
    assert_close(duplicate(other.settle)(X, 2), want)
    assert isinstance(other, Model) and other.captures == 1


def test_a_container_keeps_its_protocol():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    compiled = jit(model)
    assert len(compiled) == 2 and list(compiled) == list(model) and compiled[0] is model[0]
    assert_close(compiled[:1](X), model[0](X))
    compiled.append(nn.ReLU())
    assert len(model) == 3
    assert_close(compiled(X), model(X))


def test_inside_another_capture_it_is_the_module():
    model = Model()
    compiled = jit(model)
    settle = compiled.settle

    def outer(x):
        compiled.calls += 10
        return compiled.settle(x, 2) + settle(x, 1) + compiled(x), model.calls, isinstance(compiled, Model)

    want = outer(X)
    assert_close(jit(outer)(X), (want[0], 24, True))


def test_a_replica_is_a_plain_module():
    model = Model()
    replica = jit(model)._replicate_for_data_parallel()
    assert type(replica) is Model and replica._modules is not model._modules
