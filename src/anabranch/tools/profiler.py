"""Where compiled code spends its time: by source line, by kernel, and as a Chrome trace."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from anabranch import files
from anabranch.backends import timeline
from anabranch.errors import Error
from anabranch.ir import Location
from anabranch.ir.printer import source_line
from anabranch.tools.text import short, table, users_line


@dataclass
class Total:
    seconds: float = 0.0
    calls: int = 0


@dataclass(repr=False)
class Profile:
    """What ran inside `with profile()`. Print it for the dearest lines and kernels."""

    spans: list[timeline.Span] = field(default_factory=list)
    start: int = field(default_factory=time.monotonic_ns)
    seconds: float = 0.0  # Of the whole block, eager code and compilation included.

    def _kernels(self) -> Iterator[tuple[timeline.Span, list[Location]]]:
        for span in self.spans:
            if span.kind == "kernel":
                yield span, list(dict.fromkeys(map(users_line, span.locations)))

    @property
    def lines(self) -> dict[Location, Total]:
        """Time by source line, dearest first. A kernel that fuses several lines gives each an equal share."""
        totals: dict[Location, Total] = {}
        for span, lines in self._kernels():
            for line in lines:
                _add(totals.setdefault(line, Total()), span, len(lines))
        return _dearest_first(totals)

    @property
    def kernels(self) -> dict[tuple[str, Location | None], Total]:
        """Time by kernel name and the source line of its main operation, dearest first."""
        totals: dict[tuple[str, Location | None], Total] = {}
        for span, lines in self._kernels():
            _add(totals.setdefault((span.name, lines[0] if lines else None), Total()), span, 1)
        return _dearest_first(totals)

    def table(self, rows: int = 15) -> str:
        kernels, lines = self.kernels, self.lines
        whole = sum(total.seconds for total in kernels.values())
        if not kernels:
            return "No compiled kernel ran in the block."

        def figures(total: Total) -> list[str]:
            return [f"{total.seconds * 1e3:.3f}", f"{total.seconds / (whole or 1):.1%}", str(total.calls)]

        by_line = [[*figures(total), short(line), source_line(line)] for line, total in list(lines.items())[:rows]]
        by_kernel = [[*figures(total), short(line), name] for (name, line), total in list(kernels.items())[:rows]]
        return "\n\n".join(
            [
                f"{whole * 1e3:.3f} ms in compiled kernels, of {self.seconds * 1e3:.3f} ms in the block",
                table([["ms", "share", "calls", "line", "source"], *by_line], numbers=3),
                table([["ms", "share", "calls", "line", "kernel"], *by_kernel], numbers=3),
            ]
        )

    def __repr__(self) -> str:
        return self.table()

    def trace(self) -> dict[str, Any]:
        """The spans in Chrome's trace format, a row for each thread."""
        threads = {thread: at for at, thread in enumerate(dict.fromkeys(span.thread for span in self.spans))}
        events: list[dict[str, Any]] = [
            {"name": "thread_name", "ph": "M", "pid": 0, "tid": at, "args": {"name": f"thread {thread}"}}
            for thread, at in threads.items()
        ]
        for span in self.spans:
            if span.runs == 1:  # A sum of runs has no place on the time axis.
                times = {"ts": (span.start - self.start) / 1e3, "dur": span.duration / 1e3}
                row = {"ph": "X", "pid": 0, "tid": threads[span.thread]}
                lines = list(dict.fromkeys(map(str, span.locations)))
                events.append({"name": span.name, "cat": span.kind, **row, **times, "args": {"lines": lines}})
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for chrome://tracing or Perfetto."""
        files.write(path, json.dumps(self.trace()).encode())

    export_chrome_trace = save_trace  # The name in `torch.profiler`.


def _add(total: Total, span: timeline.Span, sharers: int) -> None:
    total.seconds += span.duration / sharers / 1e9
    total.calls += span.runs


def _dearest_first(totals: dict[Any, Total]) -> dict[Any, Total]:
    return dict(sorted(totals.items(), key=lambda pair: -pair[1].seconds))


@contextmanager
def profile() -> Iterator[Profile]:
    """Time every compiled call in the block, from any thread. Such calls run a build that has timers in it."""
    if timeline.spans is not None:
        raise Error("a profile is already being taken")
    made = Profile()
    timeline.spans = made.spans
    try:
        yield made
    finally:
        timeline.spans = None
        made.seconds = (time.monotonic_ns() - made.start) / 1e9
