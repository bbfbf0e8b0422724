"""Which steps of a function run as parallel tasks: what each reads and writes, for `anabranch.schedule` to order."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from anabranch.backends.native.steps import Block, Buffer, Code, Nested, Step, buffer_number
from anabranch.schedule import Task, plan_stages
from anabranch.schedule.cost import ASSUMED_TRIPS
from anabranch.schedule.dependencies import Schedule
from anabranch.schedule.stages import LIGHT_COST, hands_off_everything


@dataclass
class Parallel:
    groups: list[list[Step]]
    schedule: Schedule


def cost(step: Step) -> float:
    if not isinstance(step, Nested):
        return step.cost
    dearest = max(sum(map(cost, block.steps)) for block in step.blocks)
    return dearest * (ASSUMED_TRIPS if step.kind == "loop" else 1)


def _own_cost(step: Step) -> float:
    """One kernel that splits gains nothing from overlap. A branch or loop of them does: it needs fewer hand-offs."""
    return min(step.cost, LIGHT_COST / 2) if step.shares else cost(step)


def _is_pinned(step: Step) -> bool:
    return step.pinned or any(inner.pinned and inner.effect for inner in step.walk())


class Accesses:
    """Where each token of a function is first and last mentioned. The first mention is the one that sets it."""

    def __init__(self, function: Block, buffers: Sequence[Buffer]) -> None:
        self.order = {step: place for place, step in enumerate(function.walk())}
        self.first: dict[str, int] = {}
        self.last: dict[str, int] = {}
        for step, place in self.order.items():
            for token in step.tokens():
                on_stack = token[1] == "d" and buffers[int(token[2:])].stack
                self.first.setdefault(token, -1 if on_stack else place)
                self.last[token] = place

    def span(self, steps: Sequence[Step]) -> range:
        return range(self.order[steps[0]], self.order[list(steps[-1].walk())[-1]] + 1)

    def touched(self, steps: Sequence[Step]) -> tuple[list[str], list[str]]:
        """The tokens that some neighbouring steps mention, and those that they write."""
        inside, span = [inner for step in steps for inner in step.walk()], self.span(steps)
        mentioned = list(dict.fromkeys(token for step in inside for token in step.tokens()))
        written = [token for token in mentioned if token[1] in "vwd" and self.first[token] in span]
        for step in inside:
            written += [*step.changes, *(f"$o{number}" for number in sorted(step.moved))]
            written += [buffer.slot for buffer in (*step.allocates, *step.makes)]
        return mentioned, list(dict.fromkeys(written))

    def task(self, step: Step) -> Task:
        def names(tokens: Iterable[str]) -> list[str]:
            return [token[1:] if buffer_number(token) is None else f"buffer {token[2:]}" for token in tokens]

        inside, (mentioned, written) = list(step.walk()), self.touched([step])
        guards = sorted({self.order[guard] for inner in inside for guard in inner.guards})
        may_stop = any(isinstance(inner, Code) and any("goto fail" in line for line in inner.lines) for inner in inside)
        return Task(
            step.name + (f" at {step.locations[0]}" if step.locations else ""),
            [*names(mentioned), *(f"the check of step {guard}" for guard in guards)],
            [*names(written), f"the check of step {self.order[step]}"],
            any(inner.effect for inner in inside),
            may_stop or bool(step.blocks or step.allocates),
            _own_cost(step),
        )


def has_choices(function: Block) -> bool:
    """Whether planning could find anything, which is far quicker to tell than to plan."""
    blocks = [function, *(block for step in function.walk() for block in step.blocks)]
    return any(_is_promising(block.steps) for block in blocks)


def _is_promising(steps: Sequence[Step]) -> bool:
    return len(steps) > 1 and (hands_off_everything() or sum(_own_cost(step) > LIGHT_COST for step in steps) > 1)


def arrange(block: Block, accesses: Accesses) -> Iterator[Step | Parallel]:
    """The steps of a block in order, with those that overlap gathered."""
    for pinned, run in itertools.groupby(block.steps, _is_pinned):
        steps = list(run)
        if pinned or not _is_promising(steps):
            yield from steps
            continue
        for stage in plan_stages([accesses.task(step) for step in steps]):
            groups = [steps[group.start : group.stop] for group in stage.groups]
            yield from [Parallel(groups, stage.schedule)] if stage.schedule else itertools.chain(*groups)
