"""The corners of Python's data model that libraries use: copying, overridden methods, metaclasses and second names."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import math
import types
import typing

import numpy as np
import pytest
import torch
from observe import require_same
from support import agree
from torch import nn

import anabranch as ab


def as_eager(make):
    """`make()` gives a function, and one that shows or changes what is outside it. Both are called in turn."""
    found = []
    for wrap in (lambda f: f, functools.partial(ab.jit, backend="torch")):
        torch.manual_seed(0)
        function, between = make()
        function = wrap(function)
        found.append([copy.deepcopy((function(torch.arange(3.0) - turn), between())) for turn in range(3)])
    require_same(found[1], found[0], 1e-5, make.__name__)


def arrays_are_copied():
    game = types.SimpleNamespace(board=np.zeros((2, 2)))
    game.row = game.board[0]

    def f(x):
        deep, flat, own = copy.deepcopy(game), copy.copy(game.board), x.numpy() * 2
        kept = copy.deepcopy(own)
        deep.row += 1
        flat += 2
        own += 3
        return deep.board.tolist(), deep.row.tolist(), flat.tolist(), kept.tolist()

    return f, game.board.tolist


def an_optimiser_is_copied_with_its_model():
    model = nn.Linear(3, 1)
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    torch.optim.lr_scheduler.StepLR(optimiser, 1)
    model(torch.ones(3)).backward()
    optimiser.step()

    def f(x):
        other, stepper = copy.deepcopy((model, optimiser))
        other(x).backward()
        stepper.step()
        return other.weight.detach()

    return f, model.weight.tolist


def layers_with_their_own_state_methods_are_copied():
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.Softmax(1), nn.GRU(3, 2))
    return (lambda x: copy.deepcopy(model)(x[None])[0].detach()), list


class Cached:
    __slots__ = ("__dict__", "items")

    def __init__(self):
        self.items, self.scale, self.method, self.partial = [1], 2.0, self.scaled, functools.partial(self.scaled)

    def scaled(self, x):
        return x * self.scale


class Forgetful(Cached):
    def __getstate__(self):
        return {"scale": 7.0}


class Restarts(Cached):
    def __reduce__(self):
        return Restarts, ()


def classes_say_how_they_are_copied():
    first = Cached()

    def f(x):
        deep, changed = copy.deepcopy(first), Restarts()
        deep.scale = changed.scale = 5.0
        deep.items.append(2)
        for member in copy.deepcopy({changed, changed}):
            member.items.append(3)
        others = copy.deepcopy(Forgetful()).scale, copy.copy(changed).scale, changed.items
        return deep.method(x), deep.partial(x), deep.items, copy.copy(first).items is first.items, others

    return f, lambda: first.items


class Dotted(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class OwnNamespace(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        self.__dict__ = self


def attributes_that_are_entries():
    dotted, own = Dotted(t=1.0), OwnNamespace(t=1.0)

    def f(x):
        dotted.t *= 0.5
        own.t *= 2
        own["u"] = x
        return dotted["t"] * own["t"] * own.u

    return f, lambda: (dict(dotted), dict(own))


class Masked(list):
    def __getitem__(self, key):
        return 7

    def __len__(self):
        return 1

    def __iter__(self):
        return iter([9])


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)


class DoublingInOrder(collections.OrderedDict):
    def __init__(self, **entries):
        super().__init__(**entries)
        for key, value in self.items():
            setattr(self, key, value)

    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)


class Gain(float):
    def __mul__(self, other):
        return other * float(self) + 1


def built_in_methods_use_only_the_overrides_that_python_does():
    gain = Gain(2.0)

    def f(x):
        items, table = Masked([3, 1, 2]), Doubling.fromkeys("a", 1)
        items.sort()
        items.reverse()
        table.setdefault("b", 1)
        lists = items.copy(), items == [3, 2, 1], 2 in items, items.index(2), items + [0], list(reversed(items))
        return lists, table.copy(), table | {"c": 1}, dict(DoublingInOrder(a=1).copy()), gain * x

    return f, list


def metaclasses_have_their_say():
    class Meta(type):
        def __instancecheck__(cls, value):
            return True

        def __getitem__(cls, key):
            return cls.scale

        def __getattr__(cls, name):
            return 4.0

        def __setattr__(cls, name, value):
            super().__setattr__(name, value * 2)

    class Registry(metaclass=Meta):
        scale = 1.0

    def f(x):
        Registry.scale = Registry.scale
        return isinstance(x, (str, Registry)), Registry[0], Registry.absent, vars(Registry)["scale"]

    return f, list


def read_only_holders_hand_on_what_changes():
    weights, array, entries = [1.0], np.ones(2), {"a": 1.0}
    level, objects, total = enum.Enum("Level", {"LOW": weights}), np.empty(1, object), array.sum
    field, proxy, objects[0] = dataclasses.field(metadata={"w": weights}), types.MappingProxyType(entries), weights

    def change():
        weights[0] += 1
        array[0] += 1
        entries["a"] += 1

    reads = [lambda: level.LOW.value[0], lambda: objects[0][0], lambda: field.metadata["w"][0], total]
    return [(lambda x, read=read: x * float(read()), change) for read in (*reads, lambda: proxy["a"])]


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner


def a_layer_is_wrapped_for_a_while():
    layers = nn.ModuleList([nn.Linear(3, 3)])

    def f(x):
        layers[0] = Wrapper(layers[0])
        y = layers[0].inner(x).detach()
        layers[0] = layers[0].inner
        return y

    return f, lambda: type(layers[0]).__name__


def single_dispatch_sees_new_registrations():
    describe = functools.singledispatch(lambda value: 0)
    describe.register(torch.Tensor, lambda value: value * 2)
    describe.register(collections.abc.Sequence, lambda value: [describe(item) for item in value])
    return (lambda x: describe([x, 1.0])), lambda: describe.register(float, lambda value: 1) and None


def exit_stacks_unwind():
    def f(x):
        log = []
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(log.append, 1)
                stack.enter_context(contextlib.suppress(KeyError))
                if x[1] > 0:
                    raise KeyError
                if x[2] > 0:
                    raise ValueError
        except ValueError:
            log.append(2)
        return log

    return f, list


def weights_from_outside_are_loaded():
    model, saved = nn.Linear(3, 2), nn.Linear(3, 2).state_dict()

    def f(x):
        model.load_state_dict(saved)
        return model(x).detach()

    return f, lambda: saved["bias"].add_(1)


@pytest.mark.parametrize(
    "make",
    [
        *(arrays_are_copied, an_optimiser_is_copied_with_its_model, layers_with_their_own_state_methods_are_copied),
        *(classes_say_how_they_are_copied, attributes_that_are_entries, metaclasses_have_their_say),
        *(built_in_methods_use_only_the_overrides_that_python_does, a_layer_is_wrapped_for_a_while),
        *(single_dispatch_sees_new_registrations, exit_stacks_unwind, weights_from_outside_are_loaded),
    ],
)
def test_as_eager(make):
    as_eager(make)


@pytest.mark.parametrize("place", range(5))
def test_a_read_only_holder_hands_on_what_changes(place):
    as_eager(lambda: read_only_holders_hand_on_what_changes()[place])


def test_a_typed_dict_cannot_be_asked_for_instances():
    point = typing.TypedDict("point", {"x": int})  # noqa: UP013

    def f(x):
        try:
            return x * isinstance({}, point)
        except TypeError:
            return x

    agree(f)


def test_a_change_that_a_second_name_would_miss_is_refused():
    options, entries, base = types.SimpleNamespace(rate=1.0), {"a": 1.0}, np.arange(3.0)
    named, proxy, backwards = vars(options), types.MappingProxyType(entries), base[::-1]
    records = np.zeros(2, [("reward", "f4"), ("action", "i8")])

    def by_attribute(x):
        options.rate *= 2
        return x * named["rate"]

    def behind_a_proxy(x):
        entries["a"] *= 2
        return x * proxy["a"]

    def under_a_view(x):
        base[0] += 1
        return torch.tensor(backwards.copy())

    def into_a_field(x):
        records["reward"][0] = x.sum().item()

    causes = ("second name", "MappingProxyType", "NumPy view", "writes to memory")
    for f, cause in zip((by_attribute, behind_a_proxy, under_a_view, into_a_field), causes, strict=True):
        with pytest.raises(ab.CaptureError, match=cause):
            ab.jit(f, backend="torch")(torch.ones(2))
    assert (options.rate, entries["a"], base[0], records["reward"][0]) == (1, 1, 0, 0)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_an_argument_that_is_trained_is_returned_as_itself(backend):
    def f(x):
        x.requires_grad_()
        if x.sum() < 0:
            return x
        (x * x).sum().backward()
        with torch.no_grad():
            x -= x.grad / 4
        return x

    compiled = ab.jit(f, backend=backend)
    for start, end in ((2.0, 1.0), (-2.0, -2.0)):
        x = torch.tensor([start])
        assert compiled(x) is x and x.item() == end and x.is_leaf and x.requires_grad


def test_code_that_a_library_has_renamed():
    code = Cached.scaled.__code__.replace(co_name="Other.scaled", co_qualname="Other.scaled")
    agree(functools.partial(types.FunctionType(code, globals()), types.SimpleNamespace(scale=3.0)))


def test_a_subclass_counts_on_from_its_base():
    class Base:
        calls = 10

    class Derived(Base):
        pass

    def count():
        Derived.calls += 1
        return Derived.calls

    compiled = ab.jit(count, backend="torch")
    assert (compiled(), compiled(), Base.calls) == (11, 12, 10)


def test_an_enum_has_a_say_in_a_value_that_it_lacks():
    class Kind(enum.Enum):
        A, UNKNOWN = 0, 1

        @classmethod
        def _missing_(cls, value):
            return cls.UNKNOWN if value > 0 else None

    agree(lambda x: Kind(int(x)).name, lambda: [(torch.tensor(n),) for n in (0, 5, -1)])


def test_flags_that_a_run_combines_are_not_called_invalid():
    access = enum.Flag("Access", "READ WRITE")
    compiled = ab.jit(lambda x: access(int(x)), backend="torch")
    assert compiled(torch.tensor(2)) is access.WRITE
    with pytest.raises(ab.CaptureError, match="has no name"):
        compiled(torch.tensor(3))


@pytest.mark.parametrize("ask", [lambda row: math.nan in row, lambda row: row[0] is math.nan])
def test_whether_two_nans_are_one_object_is_refused(ask):
    compiled = ab.jit(lambda x: ask([v if v > 0 else math.nan for v in x.tolist()]), backend="torch")
    assert compiled(torch.ones(2)) is False
    with pytest.raises(ab.CaptureError, match="NaN"):
        compiled(-torch.ones(2))
