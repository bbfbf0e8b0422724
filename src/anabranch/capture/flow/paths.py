"""Run-time branches, and the ways in which a path can end.

`fork` interprets each side of a branch, undoes it, and joins what differs. When only some paths go on after it (the
others returned, say), the branch stays *open*: what is interpreted next goes into its other side. Whatever
catches the exit closes it. So the code that interprets a statement or an expression never sees a partial exit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from anabranch.capture.flow import packing
from anabranch.capture.flow.abstract import AbstractState, Describer, Unifier
from anabranch.capture.interpreter.heap import Heap, Moment, Slot
from anabranch.capture.interpreter.signals import Exit, Refusal
from anabranch.capture.interpreter.values import DEAD, MISSING, Choice, Frame, Order, Status, choose, options_of
from anabranch.capture.syntax.code import EVERYTHING
from anabranch.errors import CaptureError
from anabranch.ir import Builder, Location, Region, Value, ops, structure

MAX_NESTING = 64
MAX_OPEN_BRANCHES = 4  # More are closed and opened again as one, so that early exits are siblings and do not nest.
Convert = Callable[[Status], Status]


def normal(value: Any = None) -> Status:
    return Status(value, label="normal")


def leave(label: str, value: Any = None) -> NoReturn:
    raise Exit(Status(value, label=label))


def labels(outcome: Any) -> set[str]:
    return {status.label for _, status in options_of(outcome)}


class Checkpoint(NamedTuple):
    heap: Moment
    facts: int
    open_branches: int
    scopes: list[Any]
    nodes: int


@dataclass
class Side:
    """One side of a branch, after it was interpreted and undone."""

    region: Region
    outcome: Any
    changes: dict[Slot, Any] = field(default_factory=dict)
    facts: list[tuple[Value, bool]] = field(default_factory=list)


class OpenBranch(NamedTuple):
    condition: Value
    truth: bool  # The side that is open.
    other: Side
    start: Checkpoint
    location: Location | None


class Paths(Builder):
    heap: Heap
    frame: Frame

    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[Value, bool] = {}  # In the order in which they were learnt.
        self.excluded: dict[Value, list[Any]] = {}  # The conditions that are false if this one is true.
        self.open_branches: list[OpenBranch] = []

    def unhandled(self, outcome: Any) -> Any:
        """The outcome, once an exception that nothing would catch is raised by the graph instead."""
        raise NotImplementedError

    def refused(self, condition: Value, truth: bool, refusal: Refusal, is_open: bool = False) -> None:
        """Hears that one side of a branch cannot be captured. An open one holds the code after the branch too."""

    def can_defer(self, refusal: Refusal, branch: Location | None) -> bool:
        """Whether that side may be left to refuse the runs that take it."""
        return False

    # What is known on the current path

    def known(self, condition: Any) -> bool | None:
        condition = ops.known(condition)
        if not isinstance(condition, Value):
            return condition
        name, operands = (condition.node.attrs.get("fn"), condition.node.operands) if condition.node else (None, [])
        if name == "not":
            inner = self.known(operands[0])
            return None if inner is None else not inner
        if name in ("and", "or") and condition not in self.facts:
            deciding = name == "or"
            return deciding if deciding in map(self.facts.get, operands) else None
        return self.facts.get(condition)

    def assume(self, condition: Any, truth: bool) -> None:
        if self.known(condition) is None:
            self.facts[condition] = truth
            name = condition.node and condition.node.attrs.get("fn")
            if name in ("not", "and" if truth else "or"):
                for operand in condition.node.operands:
                    self.assume(operand, truth != (name == "not"))
            for other in self.excluded.get(condition, ()) if truth else ():
                self.assume(other, False)

    def satisfies(self, value: Any, test: Callable[[Any], bool]) -> Any:
        """Whether the alternative that a value has passes a test. A branch on that learns which are left."""
        passing, failing = list[Any](), list[Any]()
        for when, option in options_of(self.refine(value)):
            (passing if test(option) else failing).append(when)
        found = packing.any_of(passing) if failing else True
        if isinstance(found, Value) and len(passing) > 1:
            self.excluded[found] = failing
        return found

    def refine(self, value: Any) -> Any:
        """`value` without the alternatives that this path excludes."""
        while type(value) is Choice:
            answers = [self.known(when) for when, _ in value.options]
            if True in answers:
                value = value.options[answers.index(True)][1]
            elif False in answers:
                kept = [option for option, answer in zip(value.options, answers, strict=True) if answer is None]
                value = choose(kept or value.options[-1:])
            else:
                break
        return value

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(
            self.heap.now(), len(self.facts), len(self.open_branches), self.scopes, len(self.region.nodes)
        )

    def restore(self, point: Checkpoint, nodes: bool = True) -> None:
        self.heap.undo(point.heap)
        while len(self.facts) > point.facts:
            self.facts.popitem()
        del self.open_branches[point.open_branches :]
        self.scopes = point.scopes
        if nodes:
            self.truncate(point.nodes)

    def enter(self, region: Region) -> None:
        if len(self.scopes) > MAX_NESTING:
            raise Refusal(f"run-time branches and loops are nested more than {MAX_NESTING} deep", "nest them less")
        self.scopes = [*self.scopes, (region, {})]

    # Branches

    def fork(
        self,
        condition: Any,
        then: Callable[[], Any],
        otherwise: Callable[[], Any],
        live: int = EVERYTHING,
        learn: bool = True,
    ) -> Any:
        """The value of `then()` or `otherwise()`. `live` is the variables that are read afterwards."""
        answer = self.known(condition)
        if answer is not None:
            return then() if answer else otherwise()
        start, location, sides = self.checkpoint(), self.location, []
        resuming = self.frame.resuming
        for truth, function in ((True, then), (False, otherwise)):
            self.frame.resuming = resuming
            self.enter(Region())
            if learn:
                self.assume(condition, truth)
            try:
                sides.append(self._finish(self.unhandled(self.run(function, live)), start))
            except Refusal as refusal:
                self.location = location
                if not self.can_defer(refusal, location) or any(side.outcome is DEAD for side in sides):
                    self.refused(condition, truth, refusal)
                    raise
                self._refuse_at_run_time(refusal, start)
                sides.append(self._finish(DEAD, start))
            self.location = location
        for truth, (side, other) in ((True, sides), (False, sides[::-1])):
            if other.outcome is DEAD:
                return self.resume(self._splice(condition, truth, side, other))
            if labels(side.outcome) == {"normal"} and "normal" not in labels(other.outcome):
                self.open_branches.append(OpenBranch(condition, truth, other, start, location))
                self.enter(side.region)
                return self.resume(self._redo(side))
        return self.resume(self._join(condition, sides, start, live))

    def each(self, value: Any, function: Callable[[Any], Any], live: int = EVERYTHING) -> Any:
        """`function` of the alternative that `value` has at run time."""
        value = self.refine(value)
        if type(value) is not Choice:
            return function(value)
        half = len(value.options) // 2
        first, second = value.options[:half], value.options[half:]

        def side(options: Sequence[tuple[Any, Any]], others: Sequence[tuple[Any, Any]]) -> Any:
            for when, _ in others:
                self.assume(when, False)
            if len(options) == 1:
                self.assume(options[0][0], True)
            return self.each(choose(options), function, live)

        condition = packing.any_of([when for when, _ in first])
        return self.fork(condition, lambda: side(first, second), lambda: side(second, first), live)

    def _refuse_at_run_time(self, refusal: Refusal, start: Checkpoint) -> None:
        """Begin a side of a branch again, as one that only raises."""
        self.restore(start)
        self.enter(Region())
        structure.require(False, CaptureError, str(refusal.error()))

    def _finish(self, outcome: Any, start: Checkpoint) -> Side:
        changes = {slot: self.heap.get(slot) for slot in self.heap.changes(start.heap)}
        facts = [self.facts.popitem() for _ in range(len(self.facts) - start.facts)]
        side = Side(self.region, outcome, changes, facts[::-1])
        self.restore(start, nodes=False)
        return side

    def _redo(self, side: Side) -> Any:
        for slot, value in side.changes.items():
            self.heap.put(slot, value)
        self.facts.update(side.facts)
        return side.outcome

    def _splice(self, condition: Value, truth: bool, side: Side, dead: Side) -> Any:
        """One side always raises, so the other needs no region."""
        regions = [Region(), dead.region]
        packing.merge(condition, regions if truth else regions[::-1], [], [])
        self.region.nodes += side.region.nodes
        return self._redo(side)

    def live_after(self, outcome: Any, live: int) -> int:
        """The variables of the current frame that are read after a path with this outcome."""
        mask = 0
        for label in labels(outcome):
            if label == "normal":
                mask |= live
            elif self.frame.protected or label == "yield":
                return EVERYTHING
            elif label not in ("return", "raise"):
                mask |= self.frame.loop_live
        return mask

    def is_live(self, slot: Slot, live: int) -> bool:
        bit = self.frame.code.bits.get(slot[1]) if slot[0] == id(self.frame) else None
        return bit is None or bool(bit & live)

    def describer(self, moment: Moment) -> Describer:
        return Describer(self.heap, self.refine, lambda value: self.heap.is_newer(value, moment))

    def _join(self, condition: Value, sides: Sequence[Side], start: Checkpoint, live: int) -> Any:
        slots = list(dict.fromkeys(slot for side in sides for slot in side.changes))
        pictures: list[AbstractState] = []
        for side in sides:
            self.facts.update(side.facts)
            mask = self.live_after(side.outcome, live)
            roots: dict[Any, Any] = {"outcome": side.outcome}
            for slot in slots if side.outcome is not DEAD else ():
                if self.is_live(slot, mask):
                    roots[slot] = side.changes.get(slot, self.heap.get(slot))
            pictures.append(self.describer(start.heap).state(roots))
            self.restore(start, nodes=False)
        shapes, rows = Unifier().states(*pictures), []
        for side, picture in zip(sides, pictures, strict=True):
            with self.inside(side.region):
                rows.append(packing.flatten_picture(shapes, picture))
        row = packing.merge(condition, [side.region for side in sides], *rows)
        for slot in slots:
            if slot not in shapes:
                self.heap.put(slot, MISSING)
        return packing.install(self.heap, shapes, row)["outcome"]

    # Exits

    def run(self, function: Callable[[], Any], live: int = EVERYTHING, convert: Convert | None = None) -> Any:
        """How the paths through `function` end: a `Status`, a choice of them, or `DEAD`."""
        depth = len(self.open_branches)
        try:
            outcome: Any = normal(function())
        except Exit as exit_:
            outcome = exit_.outcome
        except Refusal as refusal:
            branch = self.open_branches[depth] if len(self.open_branches) > depth else None
            if (
                not branch
                or "return" not in labels(branch.other.outcome)
                or not self.can_defer(refusal, branch.location)
            ):
                for each in self.open_branches[depth:]:
                    self.location = each.location
                    self.refused(each.condition, each.truth, refusal, is_open=True)
                raise
            self._refuse_at_run_time(refusal, branch.start)
            self.open_branches.append(branch)
            outcome = DEAD
        return self.close(depth, outcome, live, convert)

    def close(self, depth: int, outcome: Any, live: int, convert: Convert | None = None) -> Any:
        """Close the open branches past `depth`, given how the innermost path ends."""

        def converted(outcome: Any) -> Any:
            return choose((when, convert(status)) for when, status in options_of(outcome)) if convert else outcome

        outcome = converted(outcome)
        while len(self.open_branches) > depth:
            condition, truth, other, start, location = self.open_branches[-1]
            side = self._finish(self.unhandled(outcome), start)
            self.location = location
            with self.inside(other.region):
                other.outcome = self.unhandled(converted(other.outcome))
            outcome = self._join(condition, [side, other] if truth else [other, side], start, live)
        return outcome

    def resume(self, outcome: Any) -> Any:
        """Go on along the paths that end normally, and give their value."""
        if type(outcome) is Status and outcome.label == "normal":
            return outcome.parts[0]
        condition, going, leaving = self.partition(self.refine(outcome), "normal")
        if going is DEAD:
            raise Exit(leaving)
        if leaving is not DEAD:
            other = Side(Region(), leaving, facts=[(condition, False)])
            self.open_branches.append(OpenBranch(condition, True, other, self.checkpoint(), self.location))
            self.enter(Region())
            self.assume(condition, True)
            for when, _ in options_of(leaving):
                if when is not True:
                    self.assume(when, False)
        return self.simplified(going).parts[0]

    def partition(self, outcome: Any, label: str) -> tuple[Any, Any, Any]:
        """The condition that the outcome has this label, the outcome if so, and the outcome if not."""
        having = [option for option in options_of(outcome) if option[1].label == label]
        rest = [option for option in options_of(outcome) if option[1].label != label]
        condition = packing.any_of([when for when, _ in having]) if rest else bool(having)
        return condition, choose(having), choose(rest)

    def simplified(self, value: Any) -> Any:
        """`value`, with its like alternatives merged."""
        if type(value) is not Choice:
            return value
        described = self.describer(self.heap.now())(value)
        shape = Unifier()(described)
        return packing.realise(self.heap, packing.fill(shape, iter(packing.flatten(shape, described))))

    def catch(self, function: Callable[[], Any], convert: Convert, live: int = EVERYTHING) -> Any:
        """The value of `function`, where `convert` may turn an exit into a normal end."""
        return self.resume(self.run(function, live, convert))

    def flatten_branches(self, depth: int, live: int) -> None:
        """To be called between statements, where no value is held outside the heap."""
        if len(self.open_branches) - depth > MAX_OPEN_BRANCHES:
            written = {slot: self.heap.get(slot) for slot in self.heap.changes(self.open_branches[depth].start.heap)}
            self.resume(self.close(depth, normal(), live))
            for slot, value in written.items():  # The join hid what is known on the paths that go on.
                if type(value) in (int, float, bool, str, Order):
                    self.heap.put(slot, value)
