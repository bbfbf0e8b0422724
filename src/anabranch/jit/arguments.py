"""Gives the calls of one function one form, however their arguments are spelt."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from anabranch.torchlib import private


def is_intercepted(target: Any) -> bool:
    """A module's hooks, and a `__call__` of its own, see its arguments as they were passed."""
    if not isinstance(target, torch.nn.Module):
        return False
    hooks = (getattr(target, name) or private.MODULE_GLOBALS[f"_global{name}"] for name in private.HOOK_TABLES)
    return private.has_own_call(target) or any(hooks)


def normalise(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """All that can be positional is, and the defaults are passed."""
    function: Any = target.forward if isinstance(target, torch.nn.Module) else target
    bound = inspect.ismethod(function)
    plain = function.__func__ if bound else function
    if not inspect.isfunction(plain) or is_intercepted(target):
        return args, kwargs
    code, defaults, named = plain.__code__, plain.__defaults__ or (), dict(kwargs)
    given, count = list(args), code.co_argcount
    for place in range(len(args) + bound, count):
        name = code.co_varnames[place]
        if name in named and place >= code.co_posonlyargcount:
            given.append(named.pop(name))
        elif count - place <= len(defaults):
            given.append(defaults[place - count])
        else:
            return args, kwargs
    named = {**(plain.__kwdefaults__ or {}), **named}
    keywords = code.co_varnames[count : count + code.co_kwonlyargcount]
    return tuple(given), {name: named.pop(name) for name in keywords if name in named} | named
