"""A copy of all that a call could change, so that eager and compiled code can start from the same state."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import logging
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from anabranch.tools.text import is_library

_ABSENT = object()


def frozen(value: Any) -> Any:
    """A result as nested tuples of (type, parts), which later writes cannot change."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return type(value), {key: frozen(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), dict(enumerate(map(frozen, value)))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), {field.name: frozen(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def _is_users(code: types.CodeType) -> bool:
    return not is_library(code.co_filename)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


class Snapshot:
    """The tensors, containers, attributes, closure cells and globals that can be reached from named roots.

    Of library code it follows closures, but not globals or class attributes.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.values: dict[str, Any] = {}  # Tensors, numbers and lengths by their path, for comparing.
        self._undo: list[Any] = []
        self._pending = collections.deque(roots.items())
        seen: dict[int, Any] = {}
        while self._pending:
            path, value = self._pending.popleft()
            if value is None or isinstance(value, (int, float, str)):
                self.values[path] = value
            elif id(value) not in seen:
                seen[id(value)] = value
                self._visit(path, value)

    def restore(self) -> None:
        with torch.no_grad():
            for undo in self._undo:
                undo()

    def _visit(self, path: str, value: Any) -> None:
        reach = self._pending.extend
        if isinstance(value, torch.Tensor):
            self.values[path] = saved = value.detach().clone()
            grad = value.grad if value.is_leaf else None
            self._undo.append(functools.partial(_restore_tensor, value, saved, grad))
            reach([(f"{path}.grad", grad)] if grad is not None else [])
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            reach([("self", value.__self__), (path, value.__func__)])
        elif isinstance(value, types.BuiltinMethodType):
            reach([(f"{path}.__self__", value.__self__)])
        elif isinstance(value, functools.partial):
            reach([(path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords)])
        elif isinstance(value, (staticmethod, classmethod, property)):
            reach([(path, value.fget if isinstance(value, property) else value.__func__)])
        elif isinstance(value, type):
            self._class(value)
        elif not isinstance(value, (types.ModuleType, logging.Logger)):
            self._object(path, value)

    def _object(self, path: str, value: Any) -> None:
        reach = self._pending.extend
        if isinstance(value, (dict, list, tuple, set, collections.deque)):
            self.values[f"len({path})"] = len(value)
            entries = list(dict.items(value) if isinstance(value, dict) else enumerate(value))
            is_members = path.endswith(("._parameters", "._buffers", "._modules"))
            reach((f"{path.rpartition('.')[0]}.{k}" if is_members else f"{path}[{k!r}]", x) for k, x in entries)
            if not isinstance(value, tuple):
                self._undo.append(functools.partial(_restore_items, value, entries))
        if type(value).__module__.startswith("anabranch."):  # What it has compiled is no state of the program.
            reach([(path, getattr(value, "__wrapped__", None))])
            return
        if isinstance(getattr(value, "__dict__", None), dict):
            self._undo.append(functools.partial(_restore_items, vars(value), list(vars(value).items())))
            reach((f"{path}.{name}", x) for name, x in vars(value).items())
        for cls in type(value).__mro__:
            for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    self._undo.append(functools.partial(slot.__set__, value, getattr(value, name)))
                    reach([(f"{path}.{name}", getattr(value, name))])
        if isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.RandomState):
            self._undo.append(functools.partial(value.set_state, value.get_state(legacy=False)))
        elif isinstance(value, np.random.Generator):
            self._undo.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        reach((cls.__name__, cls) for cls in type(value).__mro__)

    def _class(self, cls: type) -> None:
        members = dict(vars(cls))
        if any(isinstance(x, types.FunctionType) and _is_users(x.__code__) for x in members.values()):
            self._pending.extend((f"{cls.__name__}.{name}", x) for name, x in members.items())
            self._undo.append(functools.partial(_restore_class, cls, members))

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                self._pending.append((name, cell.cell_contents))
                self._undo.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
        if _is_users(code):
            self._object(function.__name__, function)
            self._pending.append((f"{function.__name__}.__defaults__", function.__defaults__))
            self._globals(function.__globals__, list(dict.fromkeys(_global_names(code))))

    def _globals(self, space: dict[str, Any], names: list[str], nested: bool = False) -> None:
        self._undo.append(functools.partial(_restore_names, space, {name: space.get(name, _ABSENT) for name in names}))
        for name in filter(space.__contains__, names):
            self._pending.append((name, space[name]))
            file = getattr(space[name], "__file__", None) if isinstance(space[name], types.ModuleType) else None
            if file and not nested and not is_library(file):
                self._globals(vars(space[name]), names, nested=True)


def _restore_tensor(tensor: torch.Tensor, saved: torch.Tensor, grad: torch.Tensor | None) -> None:
    """A tensor that is unchanged is not written, as that would spoil a backward pass that has saved it."""
    if tensor.shape != saved.shape:
        tensor.resize_(saved.shape)
    if tensor.layout == torch.strided and not tensor.is_meta:
        if not ((tensor == saved) | ((tensor != tensor) & (saved != saved))).all():
            tensor.copy_(saved)
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad


def _restore_items(container: Any, entries: list[tuple[Any, Any]]) -> None:
    now = list(dict.items(container) if isinstance(container, dict) else enumerate(container))
    if len(now) == len(entries) and all(a == b and x is y for (a, x), (b, y) in zip(now, entries, strict=True)):
        return
    if isinstance(container, dict):
        base = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        base.clear(container)
        for key, value in entries:
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(value for _, value in entries)


def _restore_names(space: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if value is _ABSENT:
            space.pop(name, None)
        else:
            space[name] = value


def _restore_class(cls: type, members: dict[str, Any]) -> None:
    for name in vars(cls).keys() - members.keys():
        delattr(cls, name)
    for name, value in members.items():
        if vars(cls).get(name, _ABSENT) is not value:
            setattr(cls, name, value)
