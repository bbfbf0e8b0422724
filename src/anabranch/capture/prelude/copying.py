"""`copy.copy` and `copy.deepcopy`, with the protocol of `pickle` by which a class says how it is copied."""

from __future__ import annotations

import collections
import copy
import copyreg
import enum
import functools
import types
import weakref
from typing import Any

import numpy as np
import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import methods, replaces
from anabranch.capture.interpreter import constants

Deque, Ordered, Default = collections.deque, collections.OrderedDict, collections.defaultdict
_ATOMS = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, property, weakref.ref)


def is_atomic(value: Any) -> bool:
    """Whether copying gives the object itself."""
    return (constants.is_frozen(value) and not isinstance(value, np.ndarray)) or isinstance(value, _ATOMS)


def reducer(value: Any) -> Any:
    """The function that `copyreg` has for its class, or None."""
    return copyreg.dispatch_table.get(type(value))


def is_plain(value: Any) -> bool:
    """Whether the protocol would run no Python code, so that a copy of the items and the attributes does as well."""
    return False


def shallow(value: Any) -> Any:
    """That copy."""
    raise RuntimeError("`shallow` has a meaning only under capture")


def slot_names(cls: type) -> tuple[str, ...]:
    entries = (pair for base in cls.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return tuple(name for name, entry in entries if isinstance(entry, types.MemberDescriptorType))


def named_in_rows(value: Any, memo: Any) -> tuple[Any, ...] | None:
    """For a list of run-time length, the objects that its items may share. None if that cannot be told beforehand."""
    return None


def require_one_name_for_rows(value: Any, has_memo: bool) -> None:
    """Refuse a value in which an item of a list of run-time length may be met twice. Its `id` would not tell."""


def leaf_like(x: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if isinstance(x, torch.nn.Parameter):
        return torch.nn.Parameter(data, x.requires_grad)
    return data.requires_grad_() if x.requires_grad else data


def copy_of_root(root: torch.Tensor) -> torch.Tensor:
    return root.detach().clone()


def _copy_of_data(x: torch.Tensor, memo: Any) -> torch.Tensor:
    """Views of one tensor become views of one copy. A parameter is copied by itself."""
    if isinstance(x, torch.nn.Parameter):
        return x.detach().clone()
    root = intrinsics.root_of(x)
    if (id(root),) not in memo:
        memo[id(root),] = copy_of_root(root)
    return intrinsics.viewed_like(memo[id(root),], x).detach()


def _copy_of_tensor(x: torch.Tensor, memo: Any) -> torch.Tensor:
    if intrinsics.is_plain_data(x):
        return _copy_of_data(x, memo)
    made = leaf_like(x, _copy_of_data(x, memo))
    if x.requires_grad and not isinstance(x, torch.nn.Parameter):
        if not x.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        made.grad = None if x.grad is None else x.grad.detach().clone()
    return made


# The protocol


@replaces(object.__getstate__)
def _state(value: Any) -> Any:
    own = dict(vars(value)) if hasattr(value, "__dict__") else {}
    slots = {name: getattr(value, name) for name in slot_names(type(value)) if hasattr(value, name)}
    return (own or None, slots) if slots else own or None


def _blank(cls: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return cls.__new__(cls, *args, **named)


@replaces(object.__reduce_ex__)
def _reduce(value: Any, protocol: int) -> Any:
    if type(value).__reduce__ is not object.__reduce__:
        return value.__reduce__()
    if hasattr(type(value), "__getnewargs_ex__"):
        args, named = value.__getnewargs_ex__()
    else:
        args, named = value.__getnewargs__() if hasattr(type(value), "__getnewargs__") else (), {}
    items = iter(value) if isinstance(value, list) else None
    entries = iter(value.items()) if isinstance(value, dict) else None
    return _blank, (type(value), args, named), value.__getstate__(), items, entries


replaces(Ordered.__reduce__)(lambda x: (type(x), (), x.__getstate__(), None, iter(x.items())))
replaces(Default.__reduce__)(
    lambda x: (type(x), () if x.default_factory is None else (x.default_factory,), None, None, iter(x.items()))
)
replaces(Deque.__reduce__)(lambda x: (type(x), () if x.maxlen is None else ((), x.maxlen), x.__getstate__(), iter(x)))
replaces(set.__reduce__)(lambda x: (type(x), (list(x),), x.__getstate__()))
replaces(types.SimpleNamespace.__reduce__)(lambda x: (type(x), (), vars(x)))


def _set_state(made: Any, state: Any) -> None:
    if hasattr(made, "__setstate__"):
        return made.__setstate__(state)
    own, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if own is not None:
        vars(made).update(own)
    for name, part in (slots or {}).items():
        setattr(made, name, part)


def _rebuilt(value: Any, memo: Any) -> Any:
    """The copy is deep if there is a memo."""

    def passed(part: Any) -> Any:
        return part if memo is None else _deepcopy(part, memo)

    registered = reducer(value)
    recipe = value.__reduce_ex__(4) if registered is None else registered(value)
    if isinstance(recipe, str):
        return value
    make, args, *rest = recipe
    state, items, entries = (*rest, None, None, None)[:3]
    made = make(*passed(args))
    if memo is not None:
        memo[id(value)] = made
    if state is not None:
        _set_state(made, passed(state))
    for item in () if items is None else items:
        made.append(passed(item))
    for key, item in () if entries is None else entries:
        made[passed(key)] = passed(item)
    return made


# The `copy` methods, for subclasses


replaces(list.copy)(lambda items: list(list.__iter__(items)))
replaces(dict.copy)(lambda table: dict(dict.items(table)))
replaces(*methods("copy", Default), Default.__copy__)(lambda table: type(table)(table.default_factory, table))
replaces(*methods("copy", Deque), Deque.__copy__)(lambda x: type(x)(x) if x.maxlen is None else type(x)(x, x.maxlen))


@replaces(Ordered.copy)
def _copy_in_order(table: Any) -> Any:
    made = type(table)()
    for key in Ordered.keys(table):
        made[key] = table[key]
    return made


@replaces(copy.copy)
def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return leaf_like(value, value.detach())
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if type(value) is functools.partial:
        return functools.partial(value.func, *value.args, **value.keywords)
    if hasattr(type(value), "__copy__"):
        return value.__copy__()
    return shallow(value) if is_plain(value) else _rebuilt(value, None)


def _is_own_copy(key: Any) -> bool:
    return all(_is_own_copy(part) for part in key) if isinstance(key, tuple) else is_atomic(key)


def _has_items_to_copy(value: Any) -> bool:
    if isinstance(value, set):  # The order of its members does not matter here.
        members: Any = value
        return not all(_is_own_copy(member) for member in list.__iter__(members))
    return isinstance(value, (list, Deque))


def _deepen(table: Any, memo: Any) -> None:
    """Replace what a new dict holds by copies."""
    entries = list(dict.items(table))
    has_new_keys = not all([_is_own_copy(key) for key, _ in entries])  # noqa: C419
    if has_new_keys:
        dict.clear(table)
    for key, item in entries:
        if has_new_keys or not is_atomic(item):
            dict.__setitem__(table, _deepcopy(key, memo) if has_new_keys else key, _deepcopy(item, memo))


def _copy_of_plain(value: Any, memo: Any) -> Any:
    made = memo[id(value)] = shallow(value)
    if isinstance(made, dict):
        _deepen(made, memo)
    if hasattr(made, "__dict__"):
        _deepen(vars(made), memo)
    for name in slot_names(type(made)):
        if hasattr(made, name):
            object.__setattr__(made, name, _deepcopy(getattr(made, name), memo))
    return made


@replaces(copy.deepcopy)
def _deepcopy(value: Any, memo: Any = None) -> Any:
    if is_atomic(value):
        return value
    require_one_name_for_rows(value, memo is not None)
    memo = {} if memo is None else memo
    if isinstance(value, tuple):
        parts = [_deepcopy(part, memo) for part in value]
        return tuple(parts) if type(value) is tuple else tuple.__new__(type(value), parts)
    if isinstance(value, slice):
        return slice(*_deepcopy((value.start, value.stop, value.step), memo))
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _deepcopy(value.__self__, memo))
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, torch.Tensor):
        made: Any = _copy_of_tensor(value, memo)
    elif isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            intrinsics.refuse("a NumPy array of objects is copied deeply")
        made = value.copy("K")
    elif hasattr(type(value), "__deepcopy__"):
        made = value.__deepcopy__(memo)
    elif type(value) is list and (named := named_in_rows(value, memo)) is not None:
        for shared in named:
            _deepcopy(shared, memo)
        made = [_deepcopy(item, dict(memo)) for item in value]  # Nothing else in them can be met twice.
    elif type(value) is list:
        made = [_deepcopy(item, memo) for item in value]
    elif type(value) is Deque:
        made = Deque([_deepcopy(item, memo) for item in value], value.maxlen)
    elif type(value) is functools.partial:
        function, args, named = _deepcopy((value.func, value.args, value.keywords), memo)
        made = functools.partial(function, *args, **named)
    elif is_plain(value) and not _has_items_to_copy(value):
        made = _copy_of_plain(value, memo)
    else:
        made = _rebuilt(value, memo)
    memo[id(value)] = made
    return made
