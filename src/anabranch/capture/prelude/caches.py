"""`functools.lru_cache` around a function that the program defines, and the calls that `builtins/caches.py` emits."""

from __future__ import annotations

import functools
from typing import Any

import torch

from anabranch.capture.builtins.registry import DECLINED, builtin, replaces
from anabranch.capture.interpreter import constants
from anabranch.capture.interpreter.values import ITEMS, Items


def _is_same_key(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple):
        if len(a) != len(b):
            return False
        for x, y in zip(a, b):  # noqa: B905
            if not _is_same_key(x, y):
                return False
        return True
    return a is b if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor) else a == b


def _position(keys: Any, key: Any) -> int:
    for place in range(len(keys)):
        if _is_same_key(keys[place], key):
            return place
    return -1


@builtin(_position)
def _known_position(m: Any, keys: Any, key: Any) -> Any:
    """Interpreting the search would take quadratic time."""
    found = m.refine(m.heap.read(m.concrete(keys), ITEMS))
    if type(found) is not Items or not _is_known((key, found.parts)):
        return DECLINED
    return found.parts.index(key) if key in found.parts else -1


def _is_known(key: Any) -> bool:
    return all(map(_is_known, key)) if type(key) is tuple else constants.is_frozen(key) or isinstance(key, type)


def _require_hashable(value: Any) -> None:
    if isinstance(value, tuple):
        for part in value:
            _require_hashable(part)
    elif isinstance(value, (list, dict, set)):
        raise TypeError(f"unhashable type: '{type(value).__name__}'")


@replaces(type(functools.cache(len)))
def _cached(function: Any, maxsize: Any, typed: bool, info: Any) -> Any:
    """The keys are in a list, the last used at its end, so that they may be known only at run time."""
    keys: list[Any] = []
    values: list[Any] = []
    hits = misses = 0

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal hits, misses
        given = (*args, *kwargs.values())
        _require_hashable(given)
        is_bare = len(given) == 1 and not kwargs and type(args[0]) in (int, str)  # CPython tells these from floats.
        key = (given, tuple(kwargs), tuple([type(x) for x in given]) if typed or is_bare else ())
        place = _position(keys, key)
        if place >= 0:
            hits += 1
            if maxsize is None:
                return values[place]
            keys.append(keys.pop(place))
            values.append(values.pop(place))
            return values[-1]
        misses += 1
        value = function(*args, **kwargs)
        keys.append(key)
        values.append(value)
        if maxsize is not None and len(keys) > maxsize:
            del keys[0], values[0]
        return value

    def cache_clear() -> None:
        nonlocal hits, misses
        hits = misses = 0
        keys.clear()
        values.clear()

    wrapper.cache_clear = cache_clear  # type: ignore[attr-defined]
    wrapper.cache_info = lambda: info(hits, misses, maxsize, len(keys))  # type: ignore[attr-defined]
    return wrapper


def once(memo: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not memo.is_filled:
        memo.value = function(*args, **kwargs)
        memo.is_filled = True
    return memo.value


def ask(marked: Any, /, *args: Any, **kwargs: Any) -> Any:
    return marked.call(*args, **kwargs)


def fill(marked: Any, /, *args: Any, **kwargs: Any) -> None:
    ask(marked, *args, **kwargs)
