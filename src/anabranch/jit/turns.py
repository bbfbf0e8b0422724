"""A run reads its state when it starts and writes it when it ends, so runs that share an object take turns."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from anabranch import forks

_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By the id of an object.
_last_thread: threading.Thread | None = None  # The one whose turn ended last.


def locks_for(ids: Sequence[int]) -> list[Any]:
    """They are in one order for all threads, so none waits for another in a circle."""
    with forks.no_fork:
        return [_locks.get(key) or _locks.setdefault(key, forks.lock()) for key in sorted(set(ids))]


def take(locks: Sequence[Any], function: Callable[..., Any], *args: Any) -> Any:
    """`function(may_be_stale, *args)` under the locks.

    What this thread read before it had them still holds, unless another has ended a turn since this one's last.
    """
    global _last_thread
    thread, count = threading.current_thread(), 0
    try:
        for lock in locks:
            lock.acquire()
            count += 1
        return function(_last_thread is not thread, *args)
    finally:
        _last_thread = thread
        for lock in locks[:count]:
            lock.release()
