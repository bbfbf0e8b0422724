"""Which tasks must wait for which, and why."""

from __future__ import annotations

import enum
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass


class Hazard(enum.Enum):
    READ_AFTER_WRITE = "read after write"
    WRITE_AFTER_READ = "write after read"
    WRITE_AFTER_WRITE = "write after write"
    EFFECT_ORDER = "effect order"


@dataclass(frozen=True)
class Task:
    """A piece of a region: an operation, a fused kernel, or a whole loop or branch.

    A buffer is any hashable name for memory or for a variable. Views and aliases go by the name of their buffer, and
    to release or reuse a buffer is to write it.
    """

    name: str
    reads: Collection[Hashable] = ()
    writes: Collection[Hashable] = ()
    effect: bool = False
    fallible: bool = False  # It may fail, or never end.
    cost: float = 0.0  # Nanoseconds of one core, roughly.


@dataclass(frozen=True)
class Reason:
    hazard: Hazard
    buffer: Hashable = None

    def __str__(self) -> str:
        return self.hazard.value if self.buffer is None else f"{self.hazard.value} of {self.buffer}"


@dataclass(frozen=True)
class Schedule:
    """Tasks in program order, by position. Any order that respects the edges gives the serial result."""

    tasks: tuple[Task, ...]
    predecessors: tuple[dict[int, tuple[Reason, ...]], ...]  # No edge here follows from the others.
    successors: tuple[tuple[int, ...], ...]
    ancestors: tuple[int, ...]  # Bit i says that task i must end first.
    priorities: tuple[float, ...]  # The cost of the dearest path that starts with each task.

    @property
    def waits(self) -> tuple[int, ...]:
        return tuple(map(len, self.predecessors))

    @property
    def work(self) -> float:
        return sum(task.cost for task in self.tasks)

    @property
    def span(self) -> float:
        """The cost of the critical path: the least time on any number of cores."""
        return max(self.priorities, default=0.0)

    def __str__(self) -> str:
        lines = []
        for place, task in enumerate(self.tasks):
            traits = [f"cost {task.cost:.0f}", *["effect"] * task.effect, *["may fail"] * task.fallible]
            lines.append(f"task {place}: {task.name} ({', '.join(traits)})")
            for earlier, reasons in self.predecessors[place].items():
                lines.append(f"  after {earlier}: {', '.join(map(str, reasons))}")
        return "\n".join(lines)


def analyse(tasks: Sequence[Task], hazards: Collection[Hazard] = tuple(Hazard)) -> Schedule:
    """The dependencies of tasks that are given in program order. Only tests leave hazards out."""
    found: list[dict[int, list[Reason]]] = [{} for _ in tasks]
    for earlier, later, reason in _conflicts(tasks):
        if reason.hazard in hazards:
            found[later].setdefault(earlier, []).append(reason)

    predecessors, ancestors = [], [0] * len(tasks)
    successors: list[list[int]] = [[] for _ in tasks]
    for later, edges in enumerate(found):
        kept = {}
        for earlier in sorted(edges, reverse=True):  # A path to an earlier task leads through a later one.
            if not ancestors[later] >> earlier & 1:
                ancestors[later] |= ancestors[earlier] | 1 << earlier
                kept[earlier] = tuple(edges[earlier])
                successors[earlier].append(later)
        predecessors.append(dict(reversed(kept.items())))

    priorities = [0.0] * len(tasks)
    for place in reversed(range(len(tasks))):
        priorities[place] = tasks[place].cost + max((priorities[later] for later in successors[place]), default=0.0)
    return Schedule(
        tuple(tasks), tuple(predecessors), tuple(map(tuple, successors)), tuple(ancestors), tuple(priorities)
    )


def _conflicts(tasks: Sequence[Task]) -> Iterator[tuple[int, int, Reason]]:
    """Effects keep their order, and stay on their side of each fallible task. Fallible tasks pass one another."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    last_effect: list[int] = []
    fallible_since: list[int] = []
    for place, task in enumerate(tasks):
        for buffer in dict.fromkeys(task.reads):
            if buffer in writer:
                yield writer[buffer], place, Reason(Hazard.READ_AFTER_WRITE, buffer)
            readers.setdefault(buffer, []).append(place)
        for buffer in dict.fromkeys(task.writes):
            for reader in readers.pop(buffer, ()):
                if reader != place:
                    yield reader, place, Reason(Hazard.WRITE_AFTER_READ, buffer)
            if buffer in writer:
                yield writer[buffer], place, Reason(Hazard.WRITE_AFTER_WRITE, buffer)
            writer[buffer] = place
        if task.effect or task.fallible:
            for earlier in (last_effect + fallible_since) if task.effect else last_effect:
                yield earlier, place, Reason(Hazard.EFFECT_ORDER)
        if task.effect:
            last_effect, fallible_since = [place], []
        elif task.fallible:
            fallible_since.append(place)
