"""The C of control code: a function for each function of the program, and one for each task."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer, Expr, routines
from anabranch.backends.native.render.common import Renderer, braced
from anabranch.backends.native.render.interrupts import fuel, polling_loop
from anabranch.ir import Location

_UNSAFE_IN_COMMENT = re.compile(r"[^\w.<>+\- ]", re.ASCII)
_SHORT_LOOP = 300  # Statements. In a longer one, calls cost less time than compiling them away would.
_FAILURES = {
    loops.Failure.NEVER: "{};",
    loops.Failure.STATUS: "if ({}) {fail};",
    loops.Failure.NULL: "if (!({})) {fail};",
    loops.Failure.MEMORY: "if (AB_RARE({})) {{ ab_no_memory(cx); {fail}; }}",
}


@dataclass
class Listing:
    """What the functions of one program share."""

    is_timed: bool
    lines: list[str] = field(default_factory=list)
    needs: set[str] = field(default_factory=set)
    stages: int = 0
    timers: list[tuple[str, str, tuple[Location, ...]]] = field(default_factory=list)  # Name, kind, locations.
    places: dict[Location, int] = field(default_factory=dict)  # Where a run can fail, each with its number from 1.


def _comment(locations: Sequence[Location]) -> str:
    places = (f"{_UNSAFE_IN_COMMENT.sub('_', PurePath(at.file).name)}:{int(at.line)}" for at in locations[:8])
    return " ".join(dict.fromkeys(places))


def _is_short(block: Block) -> bool:
    return sum(1 for _ in loops.walk(block)) < _SHORT_LOOP


class ControlRenderer(Renderer):
    """Slots are the array `o`. Whatever fails goes to the label `fail`, which releases them all."""

    def __init__(self, listing: Listing) -> None:
        super().__init__(listing.needs)
        self.listing = listing
        self.slots: dict[Buffer, int] = {}
        self.moves: frozenset[Buffer] = frozenset()  # Of the statement at hand.
        self.comment = ""

    def function(self, name: str, body: Block) -> None:
        enter, leave = [], ""
        if name != loops.MAIN:
            too_deep = 'ab_raise(cx, AB_RECURSION_ERROR, "maximum recursion depth exceeded")'
            enter = [f"if (AB_TOO_DEEP()) {{ {too_deep}; goto fail; }}", f"if (AB_STOPPED({fuel(body)})) goto fail;"]
            leave, self.is_hot = "cx->depth--, ", _is_short(body)
        on_stack = dict.fromkeys(buffer for each in loops.walk(body) for buffer in each.allocates if buffer.on_stack)
        lines = []
        for x in on_stack:
            lines.append(f"_Alignas(64) char {x.name}_stack[{x.size or 1}]; {self.name(x)} = (void *){x.name}_stack;")
        lines += [*self.block(body[:1]), *enter, *self.block(body[1:]), f"return {leave}0;"]
        failure = [f"ab_release_all(cx, o, {len(self.slots)});", f"return {leave}1;"]
        self.define(f"int {name}(ab_context *cx, ab_word *in, ab_word *out)", lines, failure)

    def define(self, head: str, lines: list[str], failure: list[str]) -> None:
        by_type: dict[str, list[str]] = defaultdict(list)
        for type_, declarator in map(self.declared, self.symbols):
            by_type[type_].append(declarator)
        declarations = [f"ab_block *o[{len(self.slots) or 1}] = {{0}};"]
        for type_, names in by_type.items():
            declarations += [f"{type_} {', '.join(names[at : at + 16])};" for at in range(0, len(names), 16)]
        body = [*declarations, *lines, "fail: __attribute__((unused));", *failure]
        self.listing.lines += [*braced(f"static {head}", body), ""]

    def slot(self, buffer: Buffer) -> str:
        return f"o[{self.slots.setdefault(buffer.home or buffer, len(self.slots))}]" if buffer.owned else "0"

    def counting(self, verb: str, block: str) -> str:
        return f"{'HOT' if self.is_hot else 'AB'}_{verb}({block})"

    def place(self, place: loops.Place) -> str:
        assert place is not None
        if isinstance(place, loops.Own):
            return self.slot(place.buffer)
        return self.name(place.buffer if isinstance(place, loops.Data) else place)

    def expr(self, expr: Expr) -> str:
        if expr.kind in ("length", "filled"):
            return self.slot(expr.detail) + ("->length" if expr.kind == "length" else " != 0")
        return super().expr(expr)

    def operand(self, operand: Any) -> str:
        match operand:
            case loops.Take(buffer) if buffer in self.moves:
                return f"AB_MOVE({self.slot(buffer)})"
            case loops.Take(buffer) if buffer.owned:
                return self.counting("SHARE", self.slot(buffer))
            case loops.Take(buffer) | loops.Borrow(buffer):
                return self.slot(buffer)
            case loops.Slot(buffer) | loops.Own(buffer):
                return "&" + self.slot(buffer)
            case loops.Contents(buffer):
                return f"(void *){self.slot(buffer)}->words"
            case loops.Results():
                return "results"
        return super().operand(operand)

    def unpacked(self, places: Sequence[loops.Place], words: str) -> list[str]:
        return [f"{self.place(x)} = {words}[{at}].{self.member(x)};" for at, x in enumerate(places) if x]

    def packed(self, values: Sequence[loops.Operand], words: str, first: int = 0) -> list[str]:
        return [f"{words}[{at}].{self.member(x)} = {self.operand(x)};" for at, x in enumerate(values, first)]

    def block(self, block: Block) -> list[str]:
        lines = []
        for each in block:
            if (comment := _comment(each.locations)) and comment != self.comment:
                lines.append(f"/* {comment} */")
                self.comment = comment
            for buffer in (buffer for buffer in each.allocates if not buffer.on_stack):
                new = loops.Call(routines.NEW, [loops.Slot(buffer), buffer.size], loops.Data(buffer))
                lines += self.invocation(new)
            self.moves = each.moves
            own = self.nested(each) if each.blocks else self.statement(each)
            lines += self.timed(own, each.name, "kernel", each.locations) if each.is_timed else own
        return lines

    def timed(self, lines: list[str], name: str, kind: str, locations: tuple[Location, ...]) -> list[str]:
        if not self.listing.is_timed:
            return lines
        self.listing.timers.append((name, kind, locations))
        return braced("", ["i64 began = ab_now();", *lines, f"ab_record(cx, {len(self.listing.timers) - 1}, began);"])

    def failing(self, statement: loops.Statement) -> str:
        """The jump that follows an error, which notes the statement's place for the traceback."""
        if not statement.locations:
            return "goto fail"
        places = self.listing.places
        return f"AB_FAIL_AT({places.setdefault(statement.locations[0], len(places) + 1)})"

    def statement(self, statement: loops.Statement) -> list[str]:
        match statement:
            case loops.Let(variable, value):
                return [f"{self.name(variable)} = {self.expr(value)};"]
            case loops.Assign():
                return self.assignment(statement)
            case loops.Store(buffer, address, value):
                return [f"{self.name(buffer)}[{self.size(address)}] = {self.expr(value)};"]
            case loops.Release(buffer):
                return [f"{self.counting('DROP', self.slot(buffer))};"]
            case loops.Launch(procedure, arguments, results):
                return [f"{procedure.name}({', '.join(map(self.operand, [*arguments, *map(loops.Out, results)]))});"]
            case loops.Call():
                return self.invocation(statement)
            case loops.Check(condition, error, arguments):
                failing = f"{self.call(error, map(self.operand, arguments))}; {self.failing(statement)};"
                return [f"if (AB_RARE(!{self.atom(condition)})) {{ {failing} }}"]
            case loops.Enter(places):
                return self.unpacked(places, "in")
            case loops.Return(values):
                return self.packed(values, "out")
            case loops.GetItem(items, position, places):
                lines = [f"ab_word *item = {self.slot(items)}->words + ({self.size(position)}) * {len(places)};"]
                lines += [f"{self.counting('SHARE', 'item->p')};"] * isinstance(places[0], loops.Own)
                return braced("", lines + self.unpacked(places, "item"))
            case loops.PutItem(routine, items, position, values):
                call = self.call(routine, map(self.operand, [loops.Slot(items), position]))
                lines = [f"ab_word *item = {call};", f"if (!item) {self.failing(statement)};"]
                return braced("", lines + self.packed(values, "item"))
            case loops.Commit(result, first, has_block, values):
                lines = [f"{self.counting('DROP', f'cx->run->stores[{first}].p')};"] * has_block
                lines += self.packed(values, "cx->run->stores", first)
                return [*lines, f"cx->run->stored[{result}] = {bool(values):d};"]
            case loops.Alloc() | loops.Barrier() | loops.Assume():
                return []
        raise TypeError(f"a function cannot hold a {type(statement).__name__}")

    def assignment(self, assignment: loops.Assign) -> list[str]:
        """A place that the assignment also reads is set last. Of several counts of one block, the last is moved."""
        access, lines, last = assignment.access, [], []
        for number, (place, value) in enumerate(assignment.pairs):
            is_last = not isinstance(value, loops.Take) or all(value != x for _, x in assignment.pairs[number + 1 :])
            self.moves, to = assignment.moves if is_last else frozenset(), self.place(place)
            stays = isinstance(value, loops.Take) and value.buffer in self.moves and self.slot(value.buffer) == to
            if stays or value is place:
                continue
            symbol = place.buffer if isinstance(place, loops.OnBuffer) else place
            is_read = symbol in (access.takes if isinstance(place, loops.Own) else access.reads)
            if is_read and assignment.pairs[number + 1 :]:
                lines.append(f"ab_word next{number} = {self.word(value) if value is not None else '{0}'};")
                last.append(f"{to} = next{number}.{self.member(place)};")
            else:
                lines.append(f"{to} = {self.operand(value)};")
        return braced("", lines + last) if last else lines

    def invocation(self, call: loops.Call) -> list[str]:
        lines = []
        for source, to in call.handovers():
            lines += self.assignment(loops.Assign([(loops.Own(to), loops.Take(source))], moves=call.moves))
        text = self.call(call.routine, map(self.operand, call.arguments))
        if call.cache is not None:
            cache = f"cx->run->caches + {call.cache}"
            text = f"__atomic_load_n({cache}, __ATOMIC_ACQUIRE) ?: ab_cached({cache}, {text})"
        text = f"{self.place(call.result)} = {text}" if call.result else text
        text = _FAILURES[call.routine.failure].format(text, fail=self.failing(call))
        lines.append(f"if (AB_RARE(!{self.atom(call.unless)})) {text}" if call.unless else text)
        for places in (x.places for x in call.arguments if isinstance(x, loops.Results)):
            room = f"ab_word results[{len(places) + 1}] = {{{{0}}}};"
            lines = braced("", [room, *lines, *self.unpacked(places, "results")])
        return lines

    def nested(self, statement: loops.Statement) -> list[str]:
        if isinstance(statement, loops.Parallel):
            return self.parallel(statement)
        was_hot = self.is_hot
        self.is_hot |= isinstance(statement, loops.While) and _is_short(statement.body)
        first, *others = [self.block(block) for block in statement.blocks]
        self.comment, self.is_hot = "", was_hot
        if isinstance(statement, loops.If):
            return self.branch(statement, first, others[0])
        if isinstance(statement, loops.While):
            return polling_loop(statement, self.name(statement.condition), first)
        assert isinstance(statement, loops.Try)
        outcome = self.name(statement.outcome)
        made = dict.fromkeys(self.slot(x) for each in loops.walk(statement.body) for x in each.access.fills if x.owned)
        caught = [*(f"AB_DROP({slot});" for slot in made), f"if (!({outcome} = cx->error.probed)) goto fail;"]
        ending = [f"{outcome} = 0;", f"if (0) fail: __attribute__((unused)) {outcome} = 1;"]
        lines = braced("", ["__label__ fail;", *first, *ending])
        return lines + braced(f"if ({outcome})", [*caught, "ab_clear_error(cx);"])

    def parallel(self, stage: loops.Parallel) -> list[str]:
        """Tasks copy the variables and slots that they share from a frame, and copy back those that they write."""
        listing, plan, number = self.listing, stage.schedule, self.listing.stages
        listing.stages += 1
        self.needs.add("tasks")
        shared = dict.fromkeys(symbol for task in stage.tasks for symbol in (*task.inputs, *task.outputs))
        members = "".join(f"{self.declaration(symbol)}; " for symbol in shared)
        listing.lines.append(f"struct frame_{number} {{ ab_block **o; {members}}};")
        names = [f"task_{number}_{place}" for place in range(len(stage.tasks))]
        for name, task in zip(names, stage.tasks, strict=True):
            self.task(f"int {name}(ab_context *cx, struct frame_{number} *shared)", task)
        ends = list(itertools.accumulate(map(len, plan.successors), initial=0))
        ranks = {priority: rank for rank, priority in enumerate(sorted(plan.priorities))}
        rows = list(zip(plan.waits, ends, ends[1:], map(ranks.get, plan.priorities), strict=False))
        listing.lines += [
            f"static const ab_task tasks_{number}[] = {self.operand(rows)};",
            f"static const int32_t successors_{number}[] = {self.operand([*itertools.chain(*plan.successors), 0])};",
            f"static const ab_task_graph graph_{number} = {{{len(rows)}, tasks_{number}, successors_{number}}};",
            f"static int stage_{number}(ab_context *cx, void *frame, int task) {{",
            f"    static int (*const functions[])(ab_context *, struct frame_{number} *) = {{{', '.join(names)}}};",
            "    return functions[task](cx, frame);",
            "}",
        ]
        given = "".join(f", .{x.name} = {self.name(x)}" for x in stage.inputs)
        saving = int(min(plan.work - plan.span, 1e15))
        lines = [f"struct frame_{number} frame = {{o{given}}};"]
        lines.append(f"if (ab_run_stage(cx, &graph_{number}, stage_{number}, &frame, {saving})) goto fail;")
        return braced("", [*lines, *(f"{self.name(x)} = frame.{x.name};" for x in stage.outputs)])

    def task(self, head: str, task: loops.Task) -> None:
        inner = ControlRenderer(self.listing)
        locations = dict.fromkeys(at for each in task.body for at in each.locations[:1])
        lines = [f"{inner.name(x)} = shared->{x.name};" for x in task.inputs]
        lines += inner.timed(inner.block(task.body), task.name, "task", tuple(locations))
        lines += [f"shared->{x.name} = {inner.name(x)};" for x in task.outputs]
        written = loops.written_in(task.body).union(*(each.moves for each in loops.walk(task.body)))
        slots = {buffer: (inner.slot(buffer), f"shared->{self.slot(buffer)}") for buffer in list(inner.slots)}
        back = [f"{outer} = {own};" for buffer, (own, outer) in slots.items() if buffer in written]
        lines[:0] = [f"{own} = {outer};" for own, outer in slots.values()]
        inner.define(head, [*lines, *back, "return 0;"], [*back, "return 1;"])
