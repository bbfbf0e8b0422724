"""Finding the parts of a region that are worth running as tasks, so that the rest stays plain serial code."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from anabranch.schedule.dependencies import Schedule, Task, analyse

# In nanoseconds: a task below the first is not handed to another thread alone, and overlap must save the second.
LIGHT_COST = 5_000.0
WORTHWHILE_SAVING = 30_000.0


@dataclass(frozen=True)
class Stage:
    """Consecutive tasks, cut into consecutive groups. With one group they simply run in order.

    Otherwise `schedule` has one task for each group, and the whole stage ends before the next begins.
    """

    groups: tuple[range, ...]
    schedule: Schedule | None = None


def hands_off_everything() -> bool:
    """The test mode in which no task is too small for another thread."""
    return os.environ.get("ANABRANCH_HAND_OFF") == "1"


def merge(tasks: Sequence[Task]) -> Task:
    """One task that runs these in order."""
    dearest = max(tasks, key=lambda task: task.cost)
    return Task(
        dearest.name if len(tasks) == 1 else f"{dearest.name} and {len(tasks) - 1} more",
        tuple(dict.fromkeys(buffer for task in tasks for buffer in task.reads)),
        tuple(dict.fromkeys(buffer for task in tasks for buffer in task.writes)),
        any(task.effect for task in tasks),
        any(task.fallible for task in tasks),
        sum(task.cost for task in tasks),
    )


def plan_stages(tasks: Sequence[Task]) -> list[Stage]:
    """Cover the tasks with stages. Nothing is reordered, so the first group that fails holds the first failure."""
    everything = hands_off_everything()
    light = -1.0 if everything else LIGHT_COST
    groups = _groups(analyse(tasks), light)
    merged = [merge(tasks[group.start : group.stop]) for group in groups]
    stages: list[Stage] = []
    for part in _series(analyse(merged), light):
        schedule = analyse(merged[part.start : part.stop])
        if len(part) > 1 and (everything or schedule.work - schedule.span >= WORTHWHILE_SAVING):
            stages.append(Stage(tuple(groups[part.start : part.stop]), schedule))
        else:
            first = stages.pop().groups[0] if stages and stages[-1].schedule is None else groups[part.start]
            stages.append(Stage((range(first.start, groups[part.stop - 1].stop),)))
    return stages


def _groups(schedule: Schedule, light: float) -> list[range]:
    """Join neighbours wherever that makes no heavy task wait for a heavy task that it could have run beside."""
    count = len(schedule.tasks)
    heavy = sum(1 << place for place, task in enumerate(schedule.tasks) if task.cost > light)
    below = [0] * count
    for place in reversed(range(count)):
        for later in schedule.successors[place]:
            below[place] |= below[later] | 1 << later

    def sides(place: int) -> tuple[int, int]:
        """The heavy tasks that end no later than this one, and those that start no sooner."""
        return (schedule.ancestors[place] | 1 << place) & heavy, (below[place] | 1 << place) & heavy

    groups: list[range] = []
    before = after = 0
    for place in range(count):
        up, down = sides(place)
        inside = (1 << place + 1) - (1 << groups[-1].start) if groups else 0
        # The new task makes the group's dependants wait for `up`, and its own dependants wait for the group's `before`.
        delays_group = after & ~down and up & ~before
        delays_task = down & ~after and before & ~up
        forks = after & ~inside & ~down and heavy >> place & 1
        if groups and not (delays_group or delays_task or forks):
            groups[-1] = range(groups[-1].start, place + 1)
            before, after = before | up, after | down
        else:
            groups.append(range(place, place + 1))
            before, after = up, down
    return groups


def _series(schedule: Schedule, light: float) -> list[range]:
    """Cut wherever all that comes later waits for all that comes earlier and costs anything worth overlapping."""
    count = len(schedule.tasks)
    heavy = sum(1 << place for place, task in enumerate(schedule.tasks) if task.cost > light)
    cuts, awaited = [count], -1
    for place in reversed(range(count)):
        if heavy >> place & 1:
            awaited &= schedule.ancestors[place]
        if not heavy & ((1 << place) - 1) & ~awaited:
            cuts.append(place)
    return [range(start, stop) for stop, start in zip(cuts, cuts[1:], strict=False)][::-1]
