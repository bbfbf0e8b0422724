"""Python's limits for a large graph: passes recurse once for each level of nesting, and make many lasting objects."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from anabranch import forks

RECURSION_LIMIT = 20_000
_users: list[int] = []  # A thread's identifier for each time that it has asked.
_before = 0, False


@contextmanager
def raised_limits() -> Iterator[None]:
    """Raise the recursion limit and pause the cycle collector, until the last thread that asked is done."""
    global _before
    thread = threading.get_ident()
    with forks.no_fork:
        if not _users:
            _before = sys.getrecursionlimit(), gc.isenabled()
            sys.setrecursionlimit(max(_before[0], RECURSION_LIMIT))
            gc.disable()
        _users.append(thread)
    try:
        yield
    finally:
        if thread in _users:  # A child may unwind the work of a thread that it has forgotten.
            _leave(thread)


def _leave(thread: int) -> None:
    with forks.no_fork:
        _users.remove(thread)
        if not _users:
            sys.setrecursionlimit(_before[0])
            if _before[1]:
                gc.enable()


@forks.in_child
def _forget_other_threads() -> None:
    for thread in [thread for thread in _users if thread != threading.get_ident()]:
        _leave(thread)
