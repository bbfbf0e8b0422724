"""The thread that builds better versions of programs, one at a time, while calls go on with the code that they have."""

from __future__ import annotations

import atexit
import collections
import contextlib
import gc
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from anabranch import faults, forks, settings

_MOST_SECONDS_AT_EXIT = 5


class Warming(Protocol):
    def promote(self) -> None:
        """Ask for the versions that the calls so far suggest, however short those were."""


@dataclass(eq=False)
class Job:
    work: Callable[[], None]
    consequence: str  # Of a failure: see `faults.report`.
    has_failed: bool = False
    ended: threading.Event = field(default_factory=threading.Event)

    @property
    def is_pending(self) -> bool:
        return self in _jobs


warming: weakref.WeakSet[Warming] = weakref.WeakSet()
failures: list[
    tuple[str, Exception]
] = []  # A warning belongs in the user's thread, so they wait for `report_failures`.
_jobs: collections.deque[Job] = collections.deque()  # The first is under way.
_thread: threading.Thread | None = None
_groups: set[int] = set()  # Of the processes that it has started.
_files = forks.lock()
_is_exiting = False
is_building = False  # Whether the thread has work.


def wait_for_compilation() -> None:
    """Build the better code that the calls so far suggest, and return when it is in use. Call it after warming up."""
    _wait()
    with forks.no_fork:
        programs = list(warming)
    for _ in range(2):  # A program may want one version for sizes that repeat, and one for the rest.
        for program in programs:
            program.promote()
        _wait()
    report_failures()


def _wait() -> None:
    for job in list(_jobs):
        if not _is_exiting:
            job.ended.wait()


def collect_if_due() -> None:
    """For a first call, which is slow anyway, and whose imports and graphs bring the next full collection near.

    A later build would set that off, and hold the GIL for a tenth of a second or more.
    """
    if settings.builds_in_background() and gc.isenabled() and 2 * gc.get_count()[2] > gc.get_threshold()[2] > 0:
        gc.collect()


def submit(job: Job) -> None:
    """Have the thread do a job. With `ANABRANCH_BACKGROUND=0`, or where no thread can start, do it now."""
    global _thread, is_building
    if settings.builds_in_background():
        with forks.no_fork, contextlib.suppress(RuntimeError):
            if _thread is None and not _is_exiting:
                started = threading.Thread(target=_serve, name="anabranch compilation", daemon=True)
                started.start()
                _thread, is_building = started, True
            _jobs.append(job)
            return
    do_now(job)


def do_now(job: Job) -> None:
    _attempt(job)
    report_failures()


def _serve() -> None:
    global _thread, is_building
    while True:
        with forks.no_fork:
            if not _jobs or _is_exiting:
                _thread, is_building = None, False
                return
        try:
            _attempt(_jobs[0])
        finally:
            _jobs.popleft().ended.set()


def _politely(work: Callable[[], None]) -> None:
    from anabranch.ir.limits import beside_users_code  # The early build of the runtime must not wait for `ir`.

    try:
        with beside_users_code(is_deep=False):
            work()
    except RecursionError:
        with beside_users_code(is_deep=True):
            work()


def _attempt(job: Job) -> None:
    work, job.work = job.work, lambda: None  # Whoever keeps the job must not keep what it works on.
    try:
        _politely(work) if is_current() else work()
    except Exception as error:
        job.has_failed = True
        if not (_is_exiting and is_current()):  # Its compiler was killed on purpose.
            failures.append((job.consequence, error))


def report_failures() -> None:
    with forks.no_fork:
        found, failures[:] = list(failures), []
    for consequence, error in found:
        faults.report(consequence, error)


def is_current() -> bool:
    """Whether this is the background thread."""
    return threading.current_thread() is _thread


def using_files() -> contextlib.AbstractContextManager[object]:
    """The process does not exit while the background thread is in here, so that it leaves no files behind."""
    return _files if is_current() else contextlib.nullcontext()


@contextlib.contextmanager
def ending_at_exit(group: int) -> Iterator[None]:
    """Kill this group of processes, which the background thread has started, if Python exits meanwhile."""
    _groups.add(group)
    try:
        if _is_exiting:
            _kill(group)
        yield
    finally:
        _groups.discard(group)


def _kill(group: int) -> None:
    with contextlib.suppress(OSError):  # It has ended already.
        os.killpg(group, signal.SIGKILL)


@atexit.register
def _stop() -> None:
    global _is_exiting
    _is_exiting = True
    for group in list(_groups):
        _kill(group)
    _files.acquire(timeout=_MOST_SECONDS_AT_EXIT)
    report_failures()


@forks.in_child
def _forget_thread() -> None:
    """A child asks again for the versions that it needs."""
    global _thread, is_building
    _thread, is_building = None, False
    _jobs.clear()
    _groups.clear()
    failures.clear()
