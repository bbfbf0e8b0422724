"""Keeps `os.fork` safe while other threads capture, build or run programs.

A child has only the thread that forked, so whatever another thread held at that moment would be held for ever.
Every lock of ours therefore comes from `lock`, and what a child must not inherit half done goes under `no_fork`.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

IS_AVAILABLE = hasattr(os, "register_at_fork")
_MOST_SECONDS_FOR_IMPORTS = 20
_locks: weakref.WeakSet[Any] = weakref.WeakSet()

no_fork = threading.RLock()  # A fork waits for whoever holds this, so hold it briefly.


def lock() -> threading.RLock:
    """A reentrant lock that is free in a forked child, unless the thread that forked holds it."""
    made = threading.RLock()
    with no_fork:
        _locks.add(made)
    return made


def in_child(function: Callable[[], None]) -> Callable[[], None]:
    """Have a function called in each forked child, once the locks are renewed."""
    if IS_AVAILABLE:
        os.register_at_fork(after_in_child=function)
    return function


def _is_importing_elsewhere() -> bool:
    """Much of Anabranch and PyTorch is imported on first use, and a child would inherit the locks of such imports."""
    module_locks = sys.modules["_frozen_importlib"]._module_locks.copy()
    held = (reference() for name, reference in module_locks.items() if name.partition(".")[0] in ("anabranch", "torch"))
    return any(each is not None and each.owner not in (None, threading.get_ident()) for each in held)


def _before_fork() -> None:
    deadline = time.monotonic() + _MOST_SECONDS_FOR_IMPORTS
    no_fork.acquire()
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        no_fork.release()
        time.sleep(0.005)
        no_fork.acquire()


def _locks_of_cached_properties() -> list[Any]:
    """Before Python 3.12, all instances of a class share one lock for each `cached_property`."""
    modules = [module for name, module in sys.modules.items() if name.startswith("anabranch.") and module]
    classes = {
        id(value): value for module in modules for value in vars(module).values() if issubclass(type(value), type)
    }
    members: list[Any] = [member for cls in classes.values() for member in vars(cls).values()]
    return [vars(member)["lock"] for member in members if type(member) is functools.cached_property]


def _renew_locks() -> None:
    no_fork.release()
    for each in [*_locks, *(_locks_of_cached_properties() if sys.version_info < (3, 12) else ())]:
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()


if IS_AVAILABLE:
    os.register_at_fork(before=_before_fork, after_in_parent=no_fork.release, after_in_child=_renew_locks)
