"""The methods of a compiled module: each is a graph where it can be, and Python where it cannot.

Nobody asked for these one by one, and most only keep books. So a refusal is no error here, and it is remembered for
that kind of call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

from anabranch.capture.python.marked import ResultUnknown
from anabranch.errors import BackendError, CaptureError
from anabranch.ir import Module, ops
from anabranch.jit.dispatcher import WARN_AT, Dispatcher
from anabranch.jit.entry import JitEntry

MAX_TRIES = WARN_AT - 1  # For one kind of call.


class RunsAsPython(Exception):
    """Nothing has run yet, and the caller is to call the method itself."""


def _kind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    return tuple(map(type, args)), tuple(kwargs), tuple(map(type, kwargs.values()))


def _computes(module: Module) -> bool:
    work = (node for node in module.walk() if not (node.regions or node.op.view or node.op is ops.undefined))
    has_loop = any(node.op is ops.loop for node in module.walk())
    return has_loop or any(result.is_tensor for node in work for result in node.results)


class MethodDispatcher(Dispatcher):
    def __init__(self, target: Any, backend: str) -> None:
        super().__init__(target, backend, fallback=True)
        self.declined: dict[Hashable, str] = {}  # Why each kind of call runs as Python.
        self.tries: Counter[Hashable] = Counter()

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JitEntry:
        kind = _kind(args, kwargs)
        if kind not in self.declined and self.tries[kind] == MAX_TRIES:
            self.declined[kind] = f"it was captured {MAX_TRIES} times"
        if kind not in self.declined:
            self.tries[kind] += 1
            try:
                return super()._capture(args, kwargs)
            except (CaptureError, BackendError) as error:
                self.declined[kind] = str(error)
            except ResultUnknown:
                pass  # This call shows the next what it needs.
        raise RunsAsPython

    def _entry(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> JitEntry:
        entry = super()._entry(args, kwargs)
        if not _computes(entry.executable.lowered.module):
            raise CaptureError("it computes no tensor")
        if type(found := entry.enter(args, kwargs)) is not tuple:
            raise CaptureError(f"{found} while it was being captured")
        if self.backend == "native":
            entry.executable.runner()
        return entry
