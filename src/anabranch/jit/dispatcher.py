"""Finds the capture whose guards hold for a call, or makes one."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

from anabranch import backends, forks
from anabranch.capture import Plan, capture_call
from anabranch.capture.interpreter.signals import TooMuchWork
from anabranch.capture.plan import GRADIENT_CHANGED
from anabranch.capture.python.marked import ResultUnknown
from anabranch.errors import CaptureError
from anabranch.jit.arguments import normalise
from anabranch.jit.entry import JitEntry
from anabranch.jit.orphans import orphans
from anabranch.jit.progress import name_of, progress
from anabranch.torchlib import private

WARN_AT = 8
MAX_CAPTURES = 64
FIXED_CAPTURES = 2  # Later captures also serve calls that find more of an optimiser's state set up.


class Dispatcher:
    def __init__(self, target: Any, backend: str, fallback: bool) -> None:
        self.target, self.backend, self.fallback = target, backend, fallback
        self.entries: list[JitEntry] = []  # The newest first.
        self.newest: JitEntry | None = None
        self.captures = 0
        self.recaptures: list[str] = []
        self.varying: set[str] = set()
        self.first_pins = Plan.first_pins  # Of the newest capture.
        self.gradients_vary = False
        self.gave_up = False
        self.too_much_work: str | None = None  # Finding that out is slow, so it is done once.
        self.learning = 0  # Calls that ran as Python, to see what an `ab.eager` function returns.
        self.set_up: set[Any] = set()  # The lines with a library's lock for which one call has run as Python.
        self.lock = forks.lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dispatcher, (self.target, self.backend, self.fallback)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = normalise(self.target, args, kwargs)
        captures = self.captures
        for entry in self.entries:
            found = entry.enter(args, kwargs)
            if type(found) is tuple:
                return entry(found[0], found[1], args, kwargs)
        if self.gave_up or private.active_tool():
            return self.target(*args, **kwargs)
        try:
            with self.lock:
                made = self._capture(args, kwargs) if self.captures == captures else None
        except (CaptureError, ResultUnknown) as error:
            self._run_eagerly(error)
        else:
            if made is None:
                return self.call(args, kwargs)
            found = made.enter(args, kwargs)
            if type(found) is not tuple:
                raise CaptureError(f"{found} while it was being captured\nhint: it cannot be part of a graph")
            with progress("compiling and running", self.target):
                return made(found[0], found[1], args, kwargs)
        return self.target(*args, **kwargs)

    def _run_eagerly(self, error: BaseException) -> None:
        if isinstance(error, ResultUnknown):
            self.learning += 1
            if self.learning == WARN_AT:
                message = (
                    f"`{name_of(self.target)}` runs as Python until `{error}` has been called once, to show its result"
                )
                warnings.warn(message, stacklevel=4)
        elif not self.fallback:
            raise error
        else:
            self.gave_up = True
            warnings.warn(f"`{name_of(self.target)}` runs eagerly, because {error}", stacklevel=4)

    def _reason(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        failed = self.entries[0].enter(args, kwargs)
        if type(failed) is tuple:
            return "another thread changed what it reads"
        if failed.problem == "has another value":
            # A number that has changed once will change again, so the graph takes it as an input.
            self.varying.add(failed.label)
        if all(label != failed.label for label, _ in self.first_pins[0]):
            self.first_pins = Plan.first_pins
        self.gradients_vary |= failed.problem == GRADIENT_CHANGED
        return str(failed)

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JitEntry:
        name, reason = name_of(self.target), self._reason(args, kwargs) if self.entries else None
        self._drop_orphans()
        if len(self.entries) >= MAX_CAPTURES:
            raise CaptureError(
                f"`{name}` was captured {MAX_CAPTURES} times, the limit; this time {reason}\n"
                "hint: pass what varies as a tensor or a number"
            )
        backends.expect(self.backend, self.target)
        with progress("capturing", self.target):
            entry = self._entry(args, kwargs)
        self.entries, self.newest = [entry, *self.entries], entry
        self.captures += 1
        self.recaptures += [reason] if reason else []
        if self.captures == WARN_AT:
            warnings.warn(f"`{name}` has been captured {WARN_AT} times; this time {reason}", stacklevel=4)
        return entry

    def _drop_orphans(self) -> None:
        if lost := set(map(id, orphans(self.entries))):
            self.entries, self.newest = [entry for entry in self.entries if id(entry) not in lost], None

    def _plan(self) -> Plan:
        return Plan(
            pinned=set(self.first_pins[0]),
            pins=list(self.first_pins[1]),
            first_pins=self.first_pins,
            varying=self.varying,
            defers=not self.fallback,  # Only before the graph runs can Python take over.
            fixes_gradients=not self.gradients_vary,
            fixes_optimiser_state=self.captures < FIXED_CAPTURES,
        )

    def _entry(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JitEntry:
        plan = self._plan()
        if self.too_much_work:
            raise TooMuchWork(self.too_much_work)
        try:
            captured = capture_call(self.target, args, kwargs, plan)
        except TooMuchWork as error:
            self.too_much_work = str(error)
            raise
        except CaptureError:
            if plan.unfilled:  # With the entry in the cache, the graph would need no call of Python.
                raise ResultUnknown(plan.unfilled) from None
            if plan.locks_at and plan.locks_at not in self.set_up:
                self.set_up.add(plan.locks_at)
                raise ResultUnknown("a function that takes a lock") from None
            raise
        self.first_pins = plan.first_pins
        try:
            return JitEntry(captured, self.backend, self.call, plan.tracks_gradients)
        except CaptureError:
            # Writes through the tensors of a list argument are beyond a list of run-time length, and so are those to a
            # weight that has been given other memory.
            has_lists = any(param.is_list for param in captured.module.main.params)
            if not (has_lists or plan.sets_data):
                raise
            plan = dataclasses.replace(self._plan(), static_lists=has_lists, overwrites_data=plan.sets_data)
            return JitEntry(
                capture_call(self.target, args, kwargs, plan), self.backend, self.call, plan.tracks_gradients
            )
