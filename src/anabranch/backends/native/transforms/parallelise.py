"""Task parallelism: statements that take long and need nothing from each other become tasks that may overlap.

    while going: ... m1 ...                         parallel:
    while again: ... m2 ...                   ->        task 0: while going: ... m1 ...
                                                        task 1: while again: ... m2 ...

This tells `anabranch.schedule` what each statement reads and writes, and that decides.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from anabranch import schedule
from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer
from anabranch.schedule.stages import LIGHT_COST, hands_off_everything


def parallelise(function: Block, program: loops.Program) -> None:
    # A called function may run very often on very little, which the cost model cannot see.
    if function is not program.functions[loops.MAIN] and not hands_off_everything():
        return
    if promising := [block for block in loops.all_blocks(function) if _is_promising(block)]:
        planner = _Planner(function)
        arranged = [list(planner.arrange(block)) for block in promising]
        for block, statements in zip(promising, arranged, strict=True):
            block[:] = statements


def _own_cost(statement: loops.Statement) -> float:
    """One kernel that splits gains nothing from overlap. A branch or loop of them does: it needs fewer hand-offs."""
    return min(statement.cost, LIGHT_COST / 2) if statement.is_threaded else loops.cost(statement)


def _is_promising(block: Block) -> bool:
    """Whether planning could find anything, which is far quicker to tell than to plan."""
    return len(block) > 1 and (hands_off_everything() or sum(_own_cost(each) > LIGHT_COST for each in block) > 1)


def _is_pinned(statement: loops.Statement) -> bool:
    return statement.is_pinned or any(inner.is_pinned and inner.has_effect for inner in loops.walk([statement]))


def _mentioned(block: Block) -> list[loops.Symbol]:
    """The variables and data pointers."""
    return list(dict.fromkeys(x for each in loops.walk(block) for x in (*each.access.reads, *each.access.sets)))


class _Planner:
    def __init__(self, function: Block) -> None:
        self.order = {statement: place for place, statement in enumerate(loops.walk(function))}
        self.checks = {check for statement in self.order for check in statement.after}
        # Where each variable and data pointer is first and last mentioned.
        self.first: dict[loops.Symbol, int] = {}
        self.last: dict[loops.Symbol, int] = {}
        for statement, place in self.order.items():
            for symbol in (*statement.access.reads, *statement.access.sets):
                self.first.setdefault(symbol, -1 if isinstance(symbol, Buffer) and symbol.on_stack else place)
                self.last[symbol] = place

    def arrange(self, block: Block) -> Iterator[loops.Statement]:
        """The statements of a block in order, with those that overlap gathered."""
        for is_pinned, run in itertools.groupby(block, _is_pinned):
            statements = list(run)
            if is_pinned or not _is_promising(statements):
                yield from statements
                continue
            for stage in schedule.plan_stages([self.described(statement) for statement in statements]):
                groups = [statements[group.start : group.stop] for group in stage.groups]
                if stage.schedule is None:
                    yield from itertools.chain(*groups)
                    continue
                named = zip(stage.schedule.tasks, groups, strict=True)
                tasks = [loops.Task(task.name, group, *self.crossing(group)) for task, group in named]
                yield loops.Parallel(tasks, stage.schedule, *self.crossing([*itertools.chain(*groups)]))

    def crossing(self, block: Block) -> tuple[list[loops.Symbol], list[loops.Symbol]]:
        """What some neighbouring statements need from before them, and what they set for later ones."""
        inside = list(loops.walk(block))
        start, end = self.order[inside[0]], self.order[inside[-1]]
        sets = dict.fromkeys(symbol for statement in inside for symbol in statement.access.sets)
        return [x for x in _mentioned(block) if self.first[x] < start], [x for x in sets if self.last[x] > end]

    def described(self, statement: loops.Statement) -> schedule.Task:
        inside = list(loops.walk([statement]))
        reads = [symbol for each in inside for symbol in each.access.symbols]
        writes = [x for each in inside for x in each.access.symbols if x in each.access.writes or x in each.moves]
        awaited = {check for each in inside for check in each.after}
        return schedule.Task(
            statement.name + (f" at {statement.locations[0]}" if statement.locations else ""),
            self.names(reads, awaited),
            self.names(writes, self.checks.intersection(inside)),
            any(each.has_effect for each in inside),
            statement.may_fail or bool(statement.blocks),
            _own_cost(statement),
        )

    def names(self, symbols: Iterable[loops.Symbol], checks: Iterable[loops.Statement]) -> list[str]:
        places = sorted(self.order[check] for check in checks)
        return [*dict.fromkeys(symbol.name for symbol in symbols), *(f"the check of step {at}" for at in places)]
