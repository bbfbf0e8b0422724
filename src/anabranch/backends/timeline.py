"""Where the executors report what they ran and when, while `anabranch.profile` listens."""

from __future__ import annotations

from typing import NamedTuple

from anabranch.ir.graph import Location


class Span(NamedTuple):
    """One run of a kernel or a task, or `runs` runs added up. Times are those of `time.monotonic_ns`."""

    name: str
    kind: str  # "kernel" for work, which holds no other kernel of its thread; "task" for what holds kernels.
    locations: tuple[Location, ...]  # Of the nodes that it computes.
    thread: int
    start: int
    duration: int
    runs: int = 1


# None unless a profile is being taken. A runner that finds a list here runs its timed form, and adds its spans.
spans: list[Span] | None = None
