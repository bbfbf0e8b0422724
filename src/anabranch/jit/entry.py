"""One capture under `jit`, ready to be called: it runs the graph, writes state back and builds the result."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anabranch import faults
from anabranch.autodiff import Flow
from anabranch.backends import bars
from anabranch.backends.host import Commit
from anabranch.backends.native.build import link
from anabranch.capture import Captured
from anabranch.capture.builtins.python_calls import OBSERVER
from anabranch.execution import Executable
from anabranch.execution.executable import Attempt
from anabranch.guards import Checker, native, python
from anabranch.ir.interface import patterns
from anabranch.jit import histories, inference, late_reads, nested, state, turns  # noqa: F401
from anabranch.torchlib import private

_STALE = object()


def _summary(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), private.version(value)
    if isinstance(value, (list, tuple)):
        return [_summary(item) for item in value]
    return value if isinstance(value, (int, float)) else id(value)


def _gives_history(executable: Executable) -> bool:
    """Whether a result may be computed from an input in a way that a gradient can follow."""
    module = executable.lowered.module
    flow = Flow(module, [True] * len(module.main.params))
    return not flow.computed.keys().isdisjoint(flow.behind(flow.results.values()))


class Entry:
    def __init__(
        self, captured: Captured, backend: str, dispatch: Callable[[Any, Any], Any], tracks_gradients: bool
    ) -> None:
        """`dispatch` takes a call whose guards another thread has undone in the meantime."""
        self.guards, self.state = captured.guards, captured.state
        self.calls_python, self.report = captured.calls_python, captured.report
        self.executable = Executable(captured.module, backend, arrays="torch")
        self.enter: Checker = python.checker(self.guards)
        self.attempt: Attempt | None = None  # For warm calls with nothing to commit.
        self.build = state.builder(captured.signature.result)
        self.gives_first = captured.signature.result == patterns.Leaf(0)
        self._dispatch, self._flags = weakref.WeakMethod(dispatch), captured.signature.requires_grad
        self._inference, self._ending = captured.inference, captured.ending
        # Called under `no_grad`, it switches gradients on. Its graph detaches all that it computes outside that part.
        self._enables_grad = tracks_gradients and not torch.is_grad_enabled() and _gives_history(self.executable)
        # Python that runs midway may wait for another thread, so such a call must not hold that thread up.
        self._contended = [] if self.calls_python else [place for place, x in enumerate(self.state) if x.is_read]
        self._locks: tuple[list[int], list[Any]] = [], []  # The ids of those objects at the last call, and their locks.
        self._is_plain, self._calls = not (self.state or self.calls_python or self.report.shows_bars), 0
        self._late_reads = captured.late_reads

    def __call__(self, inputs: Sequence[Any], objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        self._calls += 1
        if self._calls == 2:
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
        if self._late_reads:
            return late_reads.watching(self._late_reads, self._run_and_write, inputs, objects, args, kwargs)
        return self._run_and_write(inputs, objects, args, kwargs)

    def _run_and_write(self, inputs: Sequence[Any], objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        if self._is_plain:
            return self.build(self._run(inputs), objects)
        writer = state.Writer(self.state, inputs, objects)
        token = OBSERVER.set(lambda: self._observe(args, kwargs)) if self.calls_python else None
        try:
            row = (self._run_with_bars if self.report.shows_bars else self._run)(inputs, writer.commit)
        finally:
            if token:
                OBSERVER.reset(token)
        return self.build(row, objects, writer.finish(row))

    def _run_with_bars(self, inputs: Sequence[Any], commit: Commit) -> Sequence[Any]:
        with bars.closing():
            return self._run(inputs, commit)

    def _run(self, inputs: Sequence[Any], commit: Commit | None = None) -> Sequence[Any]:
        for flag in self._flags:
            inputs[flag.input].requires_grad_(flag.during)
        if self._inference.is_set or torch.is_inference_mode_enabled():
            row = inference.run(self.executable, self._inference, inputs, commit)
        elif self._ending:
            row = histories.run(self.executable, self._ending, inputs, commit)
        elif self._enables_grad:
            with torch.enable_grad():
                row = self.executable(inputs, commit)
        else:
            row = self.executable(inputs, commit)
        for flag in self._flags:
            if flag.result is not None:
                inputs[flag.input].requires_grad_(row[flag.result])
        return row

    @functools.cached_property
    def _look_midway(self) -> Checker:
        return python.checker(self.guards, midway=True)

    def _observe(self, args: Any, kwargs: Any) -> Any:
        found = self._look_midway(args, kwargs)
        return _summary(found[0] if type(found) is tuple else found)

    def _warm_up(self) -> None:
        """What is called twice will be called often, so it gets the shortest way."""
        is_bare = self._is_plain and not (self._inference.is_set or self._flags or self._ending or self._enables_grad)
        self.attempt = self.executable.attempt if is_bare else None
        if self.executable.chosen == "native":
            try:
                self.enter = native.checker(self.guards, self.enter, link.load_shared("guards.c"))
            except Exception as error:
                faults.report("the guards could not be compiled, so they run as Python, which is slower", error)
