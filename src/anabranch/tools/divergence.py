"""Finds the first source line at which compiled code computes another tensor than eager does.

The graph runs again with a tap on every tensor, filed under each line of its call chain. Then eager runs, and each
result of a PyTorch call must turn up among the taps of its line, in order.
"""

from __future__ import annotations

import bisect
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anabranch.ir import Location, Module, Node, Value, ops
from anabranch.ir.rewrite import Rewriter
from anabranch.tools.comparison import Tolerance
from anabranch.tools.text import is_internal
from anabranch.torchlib.arguments import values_in

MAX_BYTES = 1 << 29  # Of tapped tensors. A difference that comes later is not located.
_TAP_BYTES = 1024  # What a tap costs besides its elements.
_LINE_TAPS = 64  # More than one run of a line is likely to have.
_UNTAPPED = (ops.if_, ops.loop, ops.undefined, ops.call, ops.checkpoint, ops.list_get)
Line = tuple[str, int]


class Taps(Rewriter):
    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.seen: dict[Line, list[tuple[int, torch.Tensor]]] = {}  # Each with its time, which only grows.
        self.room = MAX_BYTES
        # Functions that are batched or differentiated as a whole must stay free of effects.
        self.spared: set[Node] = set()
        pending = [node for node in source.walk() if "callee" in node.attrs and node.op is not ops.call]
        for node in pending:
            inner = set(source.functions[node.attrs["callee"]].walk()) - self.spared
            self.spared |= inner
            pending += [other for other in inner if "callee" in other.attrs]

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        results = super().node(node, operands)
        if node.location is not None and node.op not in _UNTAPPED and node not in self.spared:
            lines = {(place.file, place.line) for place in node.location.stack()}
            for x in operands[:1] if node.op is ops.write else results:
                if isinstance(x, Value) and x.is_tensor:
                    ops.opaque(x, name="tap", function=functools.partial(self._record, lines), results=(), effect=True)
        return results

    def _record(self, lines: set[Line], x: torch.Tensor) -> tuple[()]:
        self.room -= x.nbytes + _TAP_BYTES
        if self.room > 0:
            x = x.detach().clone()
            for line in lines:
                self.seen.setdefault(line, []).append((MAX_BYTES - self.room, x))
        return ()


class Comparer(TorchFunctionMode):
    """Run eager code inside it. Then `found` is the first line that differs, and the name of the call there."""

    def __init__(self, taps: Taps, tolerance: Tolerance) -> None:
        super().__init__()
        self.taps, self.tolerance = taps, tolerance
        self.line: Line | None = None
        self.earliest = self.latest = 0  # Times of taps: of the last match before this line, and of the last of all.
        self.found: tuple[Location, str] | None = None
        self.done = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        frame = inspect.currentframe()
        while frame is not None and is_internal(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is not None and not self.done and "empty" not in name:
            place = Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
            in_place = name.endswith("_") and (not name.endswith("__") or name.startswith("__i"))
            for x in values_in(result, torch.Tensor):
                # A call that changes nothing, such as `x.float()`, may have left no node.
                if in_place or not any(self.tolerance.same(x, given) for given in values_in(args, torch.Tensor)):
                    self._look_up(place, name, x.detach())
        return result

    def _look_up(self, place: Location, name: str, want: torch.Tensor) -> None:
        """Capture may emit the nodes of one line in any order, but not before those of the lines that ran earlier."""
        if (line := (place.file, place.line)) != self.line:
            self.line, self.earliest = line, self.latest
        seen = self.taps.seen.get(line, [])
        start = bisect.bisect_left(seen, self.earliest, key=lambda tap: tap[0])
        if self.done or start == len(seen):
            return
        for at in range(start, len(seen)):
            if self.tolerance.same(seen[at][1], want):
                self.latest = max(self.latest, seen[at][0])
                return
        self.done = True
        if self.taps.room > 0 or len(seen) - start > _LINE_TAPS:  # Else the taps may just have run out.
            self.found = place, name
