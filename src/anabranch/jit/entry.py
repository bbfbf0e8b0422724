"""One capture under `jit`: its guards, its locks, and the modes of PyTorch that it runs in."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from anabranch import faults
from anabranch.autodiff import Flow
from anabranch.backends import bars
from anabranch.backends.host import Commit
from anabranch.backends.native.build import link
from anabranch.capture import Captured
from anabranch.capture.python.running import CALL, Call
from anabranch.execution import Executable
from anabranch.execution.entry import Entry
from anabranch.execution.state import Writer
from anabranch.guards import native, python
from anabranch.ir.explaining import explain
from anabranch.jit import histories, inference, late_reads, nested, turns  # noqa: F401

_STALE = object()
_NOT_HANDLED = "Ctrl-C ends a compiled call at once, so no `except` or `finally` of this `try` has run"


def _gives_history(executable: Executable) -> bool:
    """Whether a result may be computed from an input in a way that a gradient can follow, or the program asks."""
    module = executable.lowered.module
    flow = Flow(module, [True] * len(module.main.params))
    return executable.lowered.sees_history or not flow.computed.keys().isdisjoint(flow.behind(flow.results.values()))


class JitEntry(Entry):
    def __init__(
        self, captured: Captured, backend: str, dispatch: Callable[[Any, Any], Any], tracks_gradients: bool
    ) -> None:
        """`dispatch` takes a call whose guards another thread has undone in the meantime."""
        super().__init__(Executable(captured.module, backend, arrays="torch"), captured.signature, captured.state)
        self.guards, self.calls_python, self.report = captured.guards, captured.calls_python, captured.report
        self.enter = python.checker(self.guards)
        self._dispatch, self._was_called = weakref.WeakMethod(dispatch), False
        self._inference, self._ending, self._late_reads = captured.inference, captured.ending, captured.late_reads
        # Called under `no_grad`, it switches gradients on. Its graph detaches all that it computes outside that part.
        self._enables_grad = tracks_gradients and not torch.is_grad_enabled() and _gives_history(self.executable)
        # Python that runs midway may wait for another thread, so such a call must not hold that thread up.
        self._contended = [] if self.calls_python else [place for place, x in enumerate(self.writes) if x.is_read]
        self._locks: tuple[list[int], list[Any]] = [], []  # The ids of those objects at the last call, and their locks.

    def __call__(self, inputs: Sequence[Any], objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        if not self._was_called:
            self._was_called = True
            try:
                return self(inputs, objects, args, kwargs)
            finally:
                self._warm_up()
        if not self._contended:
            return self._call(inputs, objects, args, kwargs)
        ids, known = [id(objects[place]) for place in self._contended], self._locks
        if known[0] != ids:
            known = self._locks = ids, turns.locks_for(ids)
        result = turns.take(known[1], self._call_in_turn, inputs, objects, args, kwargs)
        return self._dispatch()(args, kwargs) if result is _STALE else result  # type: ignore[misc]

    def _call_in_turn(self, may_be_stale: bool, inputs: Any, objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        if may_be_stale:
            found = self.enter(args, kwargs)
            if type(found) is not tuple or not all(map(operator.is_, found[1], objects)):
                return _STALE
            inputs = found[0]
        return self._call(inputs, objects, args, kwargs)

    def _call(self, inputs: Sequence[Any], objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        token = None
        if self.calls_python:
            survey = functools.partial(self._survey, args, kwargs)
            token = CALL.set(Call(inputs, survey, [], {}))
        execute = self._execute_with_bars if self.report.shows_bars else self._execute
        try:
            if self._late_reads:
                return late_reads.watching(self._late_reads, functools.partial(self.run, execute), inputs, objects, {})
            return self.run(execute, inputs, objects, {})
        except KeyboardInterrupt as error:
            for location in sorted(self.report.interrupt_handlers, key=str):
                error.add_note(explain(_NOT_HANDLED, "move the `try` out of the compiled code", location))
            raise
        finally:
            if token:
                CALL.reset(token)

    def new_writer(self, inputs: Sequence[Any], objects: Sequence[Any], known: Mapping[int, Any]) -> Writer:
        writer = Writer(self.writes, inputs, objects, known)
        if self.calls_python and (under_way := CALL.get()):
            under_way.writers.append(writer)
        return writer

    def _execute_with_bars(self, inputs: Sequence[Any], commit: Commit | None) -> Sequence[Any]:
        with bars.closing():
            return self._execute(inputs, commit)

    def _execute(self, inputs: Sequence[Any], commit: Commit | None) -> Sequence[Any]:
        if self._inference.is_set or torch.is_inference_mode_enabled():
            return inference.run(self.executable, self._inference, inputs, commit)
        if self._ending:
            return histories.run(self.executable, self._ending, inputs, commit)
        if self._enables_grad:
            with torch.enable_grad():
                return self.executable(inputs, commit)
        return self.executable(inputs, commit)

    @functools.cached_property
    def _survey(self) -> Callable[[Any, Any], list[Any]]:
        return python.surveyor(self.guards)

    def _warm_up(self) -> None:
        """The fast path, and guards in C. The first call is slow anyway, so it prepares them."""
        changes_outside = self.writes or self.calls_python or self.report.shows_bars or self.signature.requires_grad
        needs_python = self._inference.is_set or self._ending or self._enables_grad or self.report.interrupt_handlers
        if not (changes_outside or needs_python):
            self.fast_path = self.executable.fast_path("torch")
        if self.executable.chosen == "native":
            try:
                self.enter = native.checker(self.guards, self.enter, link.load_shared("guards.c"))
            except Exception as error:
                faults.report("the guards could not be compiled, so they run as Python, which is slower", error)
