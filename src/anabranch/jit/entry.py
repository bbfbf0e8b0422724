"""One capture under `jit`, ready to be called: it runs the graph, writes state back and builds the result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anabranch import faults
from anabranch.capture import Captured
from anabranch.capture.driver import Fetched
from anabranch.capture.models.python_calls import OBSERVER
from anabranch.capture.outside import read_slot, write_slot
from anabranch.execution import Executable
from anabranch.execution.executable import Attempt
from anabranch.ir import matching, patterns
from anabranch.jit.quick_guards import QuickGuards
from anabranch.torchlib import private

Build = Callable[[Sequence[Any], Sequence[Any]], Any]  # From the results and the outside objects.


def _builder(pattern: patterns.Pattern) -> Build:
    match pattern:
        case patterns.Leaf(index):
            return lambda row, objects: row[index]
        case patterns.Object(cls, items, ()) if cls.real is tuple:
            parts = [_builder(item) for item in items]
            return lambda row, objects: tuple([part(row, objects) for part in parts])
    if any(isinstance(part, patterns.Const) and type(part.value) is Fetched for part in patterns.walk(pattern)):
        return lambda row, objects: patterns.build(_with_objects(pattern, objects), row)
    return lambda row, objects: patterns.build(pattern, row)


def _with_objects(pattern: Any, objects: Sequence[Any]) -> Any:
    if isinstance(pattern, patterns.Const):
        return patterns.Const(objects[pattern.value.position]) if type(pattern.value) is Fetched else pattern
    if isinstance(pattern, tuple):
        return tuple(_with_objects(part, objects) for part in pattern)
    if isinstance(pattern, (patterns.Object, patterns.Repeated, patterns.Choice)):
        return type(pattern)(*(_with_objects(part, objects) for part in vars(pattern).values()))
    return pattern


def _summary(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), private.version(value)
    if isinstance(value, (list, tuple)):
        return [_summary(item) for item in value]
    return value if isinstance(value, (int, float)) else id(value)


class Entry:
    def __init__(self, captured: Captured, backend: str) -> None:
        self.guards, self.reasons, self.state = captured.guards, captured.reasons, captured.state
        self.calls_python, self.report = captured.calls_python, captured.report
        self.executable = Executable(captured.module, backend, arrays="torch")
        self.enter: Callable[[Any, Any], Any] = self.guards.enter
        self.attempt: Attempt | None = None  # For warm calls with nothing to commit.
        self.build = _builder(captured.signature.result)
        self.gives_first = captured.signature.result == patterns.Leaf(0)
        self._is_plain, self._calls = not self.state and not self.calls_python, 0

    def __call__(self, inputs: Sequence[Any], objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        self._calls += 1
        if self._calls == 2:
            self._warm_up()
        if self._is_plain:
            return self.build(self.executable(inputs), objects)
        token = OBSERVER.set(lambda: _summary(self.guards.enter(args, kwargs, True)))
        try:
            row = self.executable(inputs, functools.partial(self._commit, objects))
        finally:
            OBSERVER.reset(token)
        self._commit(objects, dict(enumerate(row)))
        return self.build(row, objects)

    def _warm_up(self) -> None:
        """What is called twice will be called often, so it gets the shortest way."""
        self.attempt = self.executable.attempt if self._is_plain else None
        if self.executable.chosen == "native":
            try:
                self.enter = QuickGuards(self.guards).enter
            except Exception as error:
                faults.report("the guards could not be compiled, so they run as Python, which is slower", error)

    def _commit(self, objects: Sequence[Any], row: dict[int, Any]) -> None:
        for owner, state in zip(objects, self.state, strict=False):
            if all(place in row for place in state.results):
                value = patterns.build(state.pattern, row)
                if state.holds_objects and row[state.results[-1]]:
                    matching.apply_update(read_slot(owner, state.key), value)
                else:
                    write_slot(owner, state.key, value)
