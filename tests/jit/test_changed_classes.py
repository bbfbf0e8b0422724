"""Classes, modules and settings that change between calls, as they do in a notebook or under a patching library."""

import abc
import copy
import copyreg
import decimal
import enum
import inspect
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import anabranch as ab

CASES = []


def case(make):
    """`make(monkeypatch)` gives a function, and one that changes its answer."""
    CASES.append(make)
    return make


def new_class(*bases, **attributes):
    return type("Thing", bases, attributes)


@case
def an_object_gets_another_class(patch):
    thing = new_class(scale=lambda self: 2)()
    return (lambda x: x * thing.scale()), lambda: setattr(thing, "__class__", new_class(scale=lambda self: 3))


@case
def a_class_gets_other_bases(patch):
    root = new_class()
    thing = new_class(new_class(root, scale=2))()
    return (lambda x: x * thing.scale), lambda: setattr(type(thing), "__bases__", (new_class(root, scale=3),))


@case
def a_class_gets_a_length(patch):
    thing = new_class()()
    return (lambda x: x if thing else -x), lambda: setattr(type(thing), "__len__", lambda self: 0)


@case
def a_class_gets_an_initialiser(patch):
    cls = new_class(scale=2)
    return (lambda x: x * cls().scale), lambda: setattr(cls, "__init__", lambda self: setattr(self, "scale", 3))


@case
def a_class_gets_a_fallback(patch):
    thing = new_class()()
    return (lambda x: x * getattr(thing, "scale", 2)), lambda: setattr(type(thing), "__getattr__", lambda *_: 3)


@case
def a_class_is_renamed(patch):
    cls = new_class()
    return (lambda x: x * len(cls.__name__)), lambda: setattr(cls, "__name__", "A")


@case
def a_class_is_registered(patch):
    kind, thing = abc.ABCMeta("Kind", (), {}), new_class()()
    return (lambda x: x if isinstance(thing, kind) else -x), lambda: kind.register(type(thing))


@case
def a_class_gets_a_subclass(patch):
    cls, kept = new_class(), []
    return (lambda x: x * len(cls.__subclasses__())), lambda: kept.append(new_class(cls))


@case
def a_class_gets_a_reducer(patch):
    thing, other = new_class(scale=2)(), new_class(scale=3)
    change = lambda: patch.setitem(copyreg.dispatch_table, type(thing), lambda _: (other, ()))
    return (lambda x: x * copy.copy(thing).scale), change


@case
def an_enum_falls_back_to_another_member(patch):
    class Size(enum.Enum):
        SMALL, LARGE = 1, 2

        @classmethod
        def _missing_(cls, value):
            return defaults[-1]

    defaults = [Size.SMALL]
    return (lambda x: x * Size(7).value), lambda: defaults.append(Size.LARGE)


@case
def a_function_gets_a_signature(patch):
    def step(a):
        pass

    other = inspect.signature(lambda a, b: None)
    return (lambda x: x * len(inspect.signature(step).parameters)), lambda: setattr(step, "__signature__", other)


@case
def tensors_get_another_method(patch):
    return (lambda x: x.sinc()), lambda: patch.setattr(torch.Tensor, "sinc", lambda x: x * 3)


@case
def tensors_get_another_operator(patch):
    return (lambda x: x % 2), lambda: patch.setattr(torch.Tensor, "__mod__", lambda x, y: x * 3)


@case
def a_layer_is_called_in_another_way(patch):
    layers = nn.Sequential(nn.Tanh())
    return (lambda x: layers(x)), lambda: setattr(layers[0], "_call_impl", lambda x: x * 3)


@case
def a_missing_module_arrives(patch):
    def f(x):
        try:
            import optional_extra
        except ImportError:
            return x
        return x * optional_extra.scale

    module = types.ModuleType("optional_extra")
    module.scale = 3
    return f, lambda: patch.setitem(sys.modules, "optional_extra", module)


@case
def decimals_get_fewer_digits(patch):
    return (lambda x: x * float(decimal.Decimal(1) / 3)), lambda: patch.setattr(decimal.getcontext(), "prec", 1)


@case
def a_key_is_replaced_by_an_equal_one(patch):
    table = {1: None}
    return (lambda x: torch.tensor(list(table))), lambda: table.update({1.0: table.pop(1)})


@case
def a_range_is_replaced_by_an_equal_one(patch):
    holder = types.SimpleNamespace(steps=range(0, 3, 2))
    return (lambda x: x * holder.steps.stop), lambda: setattr(holder, "steps", range(0, 4, 2))


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_the_next_call_sees_it(make, backend, monkeypatch):
    function, change = make(monkeypatch)
    compiled, x = ab.jit(function, backend=backend), torch.tensor([2.5, 3.0])
    before = function(x)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), before)
    change()
    after = function(x)
    assert after.dtype != before.dtype or not torch.equal(after, before)
    torch.testing.assert_close(compiled(x), after)


def test_anomaly_detection_finds_a_nan_in_a_backward_pass_inside():
    @ab.jit(backend="torch")
    def slope(x):
        x = x.clone().requires_grad_()
        (x.sqrt() * 0).sum().backward()
        return x.grad

    assert slope(torch.zeros(1)).isnan()
    with torch.autograd.set_detect_anomaly(True):
        assert slope(torch.ones(1)) == 0
        with pytest.raises(RuntimeError, match="nan values"):
            slope(torch.zeros(1))


def test_numpy_errors_that_would_raise_are_refused():
    compiled = ab.jit(lambda x: x.numpy() / x.numpy(), backend="torch")
    assert np.isnan(compiled(torch.zeros(1)))
    with np.errstate(all="raise"), pytest.raises(ab.CaptureError, match="seterr"):
        compiled(torch.zeros(1))


def test_a_registration_hook_is_not_skipped():
    layer = nn.BatchNorm1d(2)
    compiled = ab.jit(lambda x: setattr(layer, "running_mean", x + 1), backend="torch")
    compiled(torch.ones(2))
    with nn.modules.module.register_module_buffer_registration_hook(lambda module, name, buffer: buffer * 2):
        with pytest.raises(ab.CaptureError, match="registration hook"):
            compiled(torch.ones(2))


def test_a_module_is_copied_after_torch_compile_has_patched_its_class():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    layer, x = nn.Conv1d(1, 1, 1), torch.ones(1, 3)
    torch.testing.assert_close(ab.jit(lambda x: copy.deepcopy(layer)(x), backend="torch")(x), layer(x))
