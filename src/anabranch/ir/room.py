"""Room for work on a large graph: passes recurse once for each level of nesting, and make many lasting objects."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

RECURSION_LIMIT = 20_000
_lock = threading.Lock()
_users = 0
_before = 0, False


@contextmanager
def room() -> Iterator[None]:
    """Raise the recursion limit and pause the cycle collector, until the last thread that asked is done."""
    global _users, _before
    with _lock:
        if not _users:
            _before = sys.getrecursionlimit(), gc.isenabled()
            sys.setrecursionlimit(max(_before[0], RECURSION_LIMIT))
            gc.disable()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                sys.setrecursionlimit(_before[0])
                if _before[1]:
                    gc.enable()
