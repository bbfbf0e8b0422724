"""The way from a Python call to a graph and back, for `jit` and for `Program`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from anabranch.execution.executable import Executable, FastPath
from anabranch.execution.state import Writer
from anabranch.guards import Checker
from anabranch.ir.interface import patterns
from anabranch.ir.interface.signature import Signature
from anabranch.ir.interface.slots import Write


class Entry:
    """One graph behind guards. `enter` gives its inputs and outside objects, for a call that it can serve."""

    enter: Checker

    def __init__(self, executable: Executable, signature: Signature, writes: Sequence[Write]) -> None:
        self.executable, self.signature, self.writes = executable, signature, writes
        self.fast_path: FastPath | None = None  # For warm calls with nothing to write back.
        self.build = patterns.builder(signature.result)
        self.gives_first = signature.result == patterns.Leaf(0)

    def __call__(self, inputs: Sequence[Any], objects: Sequence[Any], args: Any, kwargs: Any) -> Any:
        """A call that has passed the guards, and that the fast path has not taken."""
        raise NotImplementedError

    def new_writer(self, inputs: Sequence[Any], objects: Sequence[Any], known: Mapping[int, Any]) -> Writer:
        return Writer(self.writes, inputs, objects, known)

    def run(
        self, execute: Callable[..., Any], inputs: Sequence[Any], objects: Sequence[Any], known: Mapping[int, Any]
    ) -> Any:
        """Call the executable, or something around it, write the state back, and build the result. See `Writer`."""
        writer = self.new_writer(inputs, objects, known) if self.writes or known else None
        if self.signature.requires_grad:
            results = self._execute_with_flags(execute, inputs, writer or self.new_writer(inputs, objects, known))
        else:
            results = execute(inputs, writer and writer.commit)
        if writer and len(made := writer.finish(results)) > 1:  # It has more than the outside objects.
            return patterns.build(self.signature.result, results, made)
        return self.build(results, objects)

    def _execute_with_flags(self, execute: Callable[..., Any], inputs: Sequence[Any], writer: Writer) -> Any:
        """For a call that sets `requires_grad` of inputs. If it fails, each has the flag that it had got by then."""
        flags = [flag for flag in self.signature.requires_grad if not isinstance(inputs[flag.input], np.ndarray)]
        before = [inputs[flag.input].requires_grad for flag in flags]
        for flag in flags:
            inputs[flag.input].requires_grad_(flag.during)
        try:
            results = execute(inputs, writer.commit)
        except BaseException:
            for flag, first in zip(flags, before, strict=True):
                if flag.result is not None:
                    inputs[flag.input].requires_grad_(writer.stored.get(flag.result, first))
            raise
        for flag in flags:
            if flag.result is not None:
                inputs[flag.input].requires_grad_(results[flag.result])
        return results


class Callee:
    """What users call. Its dispatcher has the `newest` entry, if any, and takes all other calls in `call`."""

    _dispatcher: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._dispatcher
        entry = dispatcher.newest
        # The commonest call takes as few Python frames as it can: each costs a fifth of a tiny eager operation.
        if entry is not None and not kwargs and type(found := entry.enter(args, kwargs)) is tuple:
            if entry.fast_path is not None and (results := entry.fast_path(found[0])) is not None:
                return results[0] if entry.gives_first else entry.build(results, found[1])
            return entry(found[0], found[1], args, kwargs)
        return dispatcher.call(args, kwargs)
