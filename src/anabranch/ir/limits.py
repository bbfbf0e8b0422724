"""Python's limits for a large graph: passes recurse once for each level of nesting, and make many lasting objects."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from anabranch import forks

_T = TypeVar("_T")
RECURSION_LIMIT = 20_000
_MANY_OBJECTS, _MOST_UNVISITED = 10_000, 1_500_000  # The latter take about 200 MB.
_SWITCH_INTERVAL = 5e-5  # Seconds. With Python's own 5 ms, each call into PyTorch could wait that long for the GIL.


class _Setting:
    """A setting of the interpreter that threads borrow. The last one puts it back, unless the user has changed it."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], None], wanted: Callable[[Any], Any]) -> None:
        self.get, self.put, self.wanted = get, put, wanted
        self.users: list[int] = []  # A thread's identifier for each time that it has asked.
        self.before = self.during = None
        forks.in_child(self._forget_other_threads)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        thread = threading.get_ident()
        with forks.no_fork:
            if not self.users:
                self.before = self.get()
                self.put(self.wanted(self.before))
                self.during = self.get()
            self.users.append(thread)
        try:
            yield
        finally:
            if thread in self.users:  # A child may unwind the work of a thread that it has forgotten.
                self._leave(thread)

    def _leave(self, thread: int) -> None:
        with forks.no_fork:
            self.users.remove(thread)
            if not self.users and self.get() == self.during:
                self.put(self.before)

    def _forget_other_threads(self) -> None:
        for thread in [thread for thread in self.users if thread != threading.get_ident()]:
            self._leave(thread)


class _Collector(_Setting):
    """Pauses the cycle collector by a first threshold of 0, which leaves `gc.enable` and `gc.disable` to the user.

    When it resumes, it would go over a large graph's objects once for each generation, holding the GIL for seconds.
    So those go straight to the oldest, dead or alive, and are collected together when enough have gathered.
    """

    def __init__(self) -> None:
        super().__init__(gc.get_threshold, self._put, lambda old: (0, *old[1:]))
        self.unvisited = 0

    def _put(self, thresholds: tuple[int, ...]) -> None:
        young = gc.get_count()[0]
        if thresholds[0] and young > _MANY_OBJECTS and gc.isenabled() and not gc.get_freeze_count():
            self.unvisited += young
            gc.freeze()
            gc.unfreeze()
        gc.set_threshold(*thresholds)

    def collect_if_due(self) -> None:
        if self.unvisited > _MOST_UNVISITED:
            self.unvisited = 0
            gc.collect()


_recursion = _Setting(sys.getrecursionlimit, sys.setrecursionlimit, lambda old: max(old, RECURSION_LIMIT))
_collector = _Collector()
# Python keeps whole microseconds, and rounds down.
_switching = _Setting(
    sys.getswitchinterval, lambda new: sys.setswitchinterval(new + 5e-7), lambda old: min(old, _SWITCH_INTERVAL)
)
_needed: ContextVar[tuple[_Setting, _Setting]] = ContextVar("limits", default=(_recursion, _collector))


@contextmanager
def raised_limits(collects: bool = False) -> Iterator[None]:
    """Raise the recursion limit and pause the cycle collector, until the last thread that asked is done.

    With `collects`, the garbage is freed at the end, however much there is.
    """
    first, second = _needed.get()
    if not _collector.users:
        _collector.collect_if_due()
    with first.borrowed(), second.borrowed():
        try:
            yield
        finally:
            if collects and gc.isenabled():
                gc.collect(0)


@contextmanager
def beside_users_code(is_deep: bool) -> Iterator[None]:
    """For a thread that works while the user's code runs: under `raised_limits` it hands the GIL back quickly.

    The user's code would see another recursion limit, so that is raised only for work that `is_deep`.
    """
    token = _needed.set((_switching, _collector))
    try:
        with _recursion.borrowed() if is_deep else nullcontext():
            yield
    finally:
        _needed.reset(token)


def in_a_large_frame(function: Callable[..., _T], *args: Any) -> _T:
    """For a call that goes deep. CPython keeps frames in chunks of 16 kB, and maps and unmaps one each time that a call
    crosses the end of the last, which can take longer than the work. This frame gets a chunk with room for the rest."""
    return function(*args)


in_a_large_frame.__code__ = in_a_large_frame.__code__.replace(co_stacksize=2**17)
