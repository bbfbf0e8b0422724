"""The C of control code: a function for each function of the graph, and one for each task."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from anabranch.backends.native import liveness, tasks
from anabranch.backends.native.statements import indent
from anabranch.backends.native.steps import TOKEN, Block, Buffer, Code, Nested, Step
from anabranch.ir import Location

_UNSAFE_IN_COMMENT = re.compile(r"[^\w.<>+\- ]", re.ASCII)
_INLINE_FORMS = {
    **{f"AB_{name}": f"HOT_{name}" for name in ("DROP", "SHARE")},
    **{f"ab_{name}": f"hot_{name}" for name in ("new", "writable")},
    **{f"ab_list_{name}": f"hot_list_{name}" for name in ("insert", "replace", "vacate", "delete")},
}
_HAS_INLINE_FORM = re.compile(rf"\b({'|'.join(_INLINE_FORMS)})\b")
_SHORT_LOOP = 300  # Steps. In a longer one, calls cost less time than compiling them away would.
_LEAST_FUEL = 1 << 16  # For a trip of unknown cost: it looks up often enough even if each takes milliseconds.
_FUEL_AT_ONCE = 1 << 22  # A loop that cannot burn more pays before it begins.


@dataclass
class Listing:
    """What the functions of one program share."""

    types: dict[str, str]
    buffers: Sequence[Buffer]
    timed: bool
    definitions: list[str] = field(default_factory=list)
    schedules: list[str] = field(default_factory=list)
    timers: list[tuple[str, str, tuple[Location, ...]]] = field(default_factory=list)  # Name, kind, locations.


class FunctionWriter:
    def __init__(self, listing: Listing, accesses: tasks.Accesses | None) -> None:
        self.listing, self.accesses = listing, accesses
        self.variables: dict[str, None] = {}
        self.slots: dict[int, int] = {}
        self.place = ""
        self.is_hot = False

    def function(self, name: str, body: Block) -> None:
        enter, leave = [], ""
        if name != "run_main":
            too_deep = 'ab_raise(cx, AB_RECURSION_ERROR, "maximum recursion depth exceeded")'
            enter = [f"if (AB_TOO_DEEP()) {{ {too_deep}; goto fail; }}", f"if (AB_STOPPED({_fuel(body)})) goto fail;"]
            leave, self.is_hot = "cx->depth--, ", len(list(body.walk())) < _SHORT_LOOP
        lines = [*self.step(body.steps[0]), *enter, *self.block(Block(body.steps[1:])), f"return {leave}0;"]
        arrays = []
        for buffer in (buffer for step in body.walk() for buffer in step.allocates if buffer.stack):
            data = self.render(buffer.data)
            arrays.append(
                f"_Alignas(64) char room{buffer.number}[{buffer.size or 1}]; {data} = (void *)room{buffer.number};"
            )
        failure = [f"ab_release_all(cx, o, {len(self.slots)});", f"return {leave}1;"]
        self.define(f"int {name}(ab_context *cx, ab_word *in, ab_word *out)", [*arrays, *lines], failure)

    def define(self, head: str, lines: list[str], failure: list[str]) -> None:
        by_type: dict[str, list[str]] = {}
        for token in self.variables:
            ctype = self.listing.types[token]
            by_type.setdefault(ctype.rstrip(" *"), []).append("*" * ctype.count("*") + token[1:])
        declared = [
            f"{ctype} {', '.join(names[at : at + 16])};"
            for ctype, names in by_type.items()
            for at in range(0, len(names), 16)
        ]
        body = indent([f"ab_block *o[{len(self.slots) or 1}] = {{0}};", *declared, *lines])
        self.listing.definitions.append(
            "\n".join([f"static {head} {{", *body, "fail: __attribute__((unused));", *indent(failure), "}"])
        )

    def slot(self, number: int) -> str:
        home = self.listing.buffers[number].home
        return f"o[{self.slots.setdefault(number if home is None else home, len(self.slots))}]"

    def render(self, text: str, moved: Iterable[int] = ()) -> str:
        def spell(match: re.Match[str]) -> str:
            token, number = match[0], int(match[0][2:])
            if token[1] in "vwd":
                self.variables[token] = None
                return token[1:]
            if not self.listing.buffers[number].owned:
                return "0"
            slot = self.slot(number)
            return slot if token[1] == "o" else f"AB_{'MOVE' if number in moved else 'SHARE'}({slot})"

        text = TOKEN.sub(spell, text)
        return _HAS_INLINE_FORM.sub(lambda match: _INLINE_FORMS[match[0]], text) if self.is_hot else text

    def block(self, block: Block) -> list[str]:
        parts = tasks.arrange(block, self.accesses) if self.accesses else block.steps
        return [line for part in parts for line in (self.step(part) if isinstance(part, Step) else self.stage(part))]

    def step(self, step: Step) -> list[str]:
        lines = []
        places = (f"{_UNSAFE_IN_COMMENT.sub('_', PurePath(at.file).name)}:{int(at.line)}" for at in step.locations[:8])
        if (place := " ".join(dict.fromkeys(places))) and place != self.place:
            lines.append(f"/* {place} */")
            self.place = place
        for buffer in (buffer for buffer in step.allocates if not buffer.stack):
            lines.append(self.render(f"if (!({buffer.data} = ab_new(cx, &{buffer.slot}, {buffer.size}))) goto fail;"))
        if isinstance(step, Nested):
            return lines + self.nested(step)
        assert isinstance(step, Code)
        own = [self.render(line, step.moved) for line in step.lines]
        if own[:1] == ["{"]:
            own[1:-1] = indent(own[1:-1])
        return lines + (self.timed(own, step.name, "kernel", step.locations) if step.timed else own)

    def timed(self, lines: list[str], name: str, kind: str, locations: tuple[Location, ...]) -> list[str]:
        if not self.listing.timed:
            return lines
        self.listing.timers.append((name, kind, locations))
        return [
            "{",
            *indent(["i64 began = ab_now();", *lines, f"ab_record(cx, {len(self.listing.timers) - 1}, began);"]),
            "}",
        ]

    def nested(self, step: Nested) -> list[str]:
        was_hot = self.is_hot
        self.is_hot |= step.kind == "loop" and len(list(step.walk())) < _SHORT_LOOP
        subject, bodies = self.render(step.subject), [indent(self.block(body)) for body in step.bodies]
        self.place, self.is_hot = "", was_hot
        if step.kind == "if":
            return [f"if ({subject}) {{", *bodies[0], *(["} else {", *bodies[1]] if bodies[1] else []), "}"]
        if step.kind == "loop":
            loop = _loop(step, subject, bodies[0])
            if step.flag is None:
                return loop
            flag = self.render(step.flag)
            quick, careful = (indent([f"const b8 {flag} = {value};", *loop]) for value in (1, 0))
            return [f"if ({flag}) {{", *quick, "} else {", *careful, "}"]
        releases = [f"AB_DROP({self.slot(number)});" for number in sorted(liveness.born(step.walk()))]
        caught = [*releases, f"if (!({subject} = cx->error.probed)) goto fail;", "ab_clear_error(cx);"]
        ending = [f"{subject} = 0;", f"if (0) fail: __attribute__((unused)) {subject} = 1;"]
        return [
            "{",
            "    __label__ fail;",
            *bodies[0],
            *indent(ending),
            "}",
            f"if ({subject}) {{",
            *indent(caught),
            "}",
        ]

    def stage(self, stage: tasks.Parallel) -> list[str]:
        """Tasks copy the variables and slots that they share from a frame, and copy back those that they write."""
        accesses, listing, schedule = self.accesses, self.listing, stage.schedule
        assert accesses is not None
        number, span = len(listing.schedules), accesses.span([*itertools.chain(*stage.groups)])
        listing.schedules.append(f"stage {number}\n{schedule}")
        at = len(listing.definitions)
        shared: dict[str, None] = {}
        for place, group in enumerate(stage.groups):
            shared |= dict.fromkeys(self.task(number, place, group, schedule.tasks[place].name))
        members = "".join(f"{listing.types[token]} {token[1:]}; " for token in shared)
        listing.definitions.insert(at, f"struct frame_{number} {{ ab_block **o; {members}}};")
        ends = list(itertools.accumulate(map(len, schedule.successors), initial=0))
        ranks = {priority: rank for rank, priority in enumerate(sorted(schedule.priorities))}
        rows = zip(schedule.waits, ends, ends[1:], map(ranks.get, schedule.priorities), strict=False)
        functions = ", ".join(f"task_{number}_{place}" for place in range(len(stage.groups)))
        listing.definitions.append(
            _STAGE.format(
                number=number,
                count=len(stage.groups),
                tasks=", ".join("{{{}, {}, {}, {}}}".format(*row) for row in rows),
                successors=", ".join(map(str, [*itertools.chain(*schedule.successors), 0])),
                functions=functions,
            )
        )
        given = "".join(f", .{token[1:]} = {token}" for token in shared if accesses.first[token] < span.start)
        saving = int(min(schedule.work - schedule.span, 1e15))
        lines = [
            f"struct frame_{number} frame = {{o{given}}};",
            f"if (ab_run_stage(cx, &graph_{number}, stage_{number}, &frame, {saving})) goto fail;",
            *(f"{token} = frame.{token[1:]};" for token in shared if accesses.last[token] >= span.stop),
        ]
        return ["{", *indent(map(self.render, lines)), "}"]

    def task(self, stage: int, place: int, steps: list[Step], name: str) -> list[str]:
        """Define a task's function, and give the variables that it shares."""
        accesses = self.accesses
        assert accesses is not None
        inner, span = FunctionWriter(self.listing, accesses), accesses.span(steps)
        mentioned, written = accesses.touched(steps)
        given = [token for token in mentioned if token[1] in "vwd" and accesses.first[token] < span.start]
        kept = [t for t in written if t[1] in "vwd" and accesses.last.get(t, -1) >= span.stop and t in mentioned]
        locations = tuple(dict.fromkeys(at for step in steps for at in step.locations[:1]))
        lines = inner.timed([line for step in steps for line in inner.step(step)], name, "task", locations)
        lines[:0] = [inner.render(f"{token} = shared->{token[1:]};") for token in given]
        lines += [inner.render(f"shared->{token[1:]} = {token};") for token in kept]
        slots = {number: (inner.slot(number), f"shared->{self.slot(number)}") for number in list(inner.slots)}
        lines[:0] = [f"{own} = {outer};" for own, outer in slots.values()]
        back = [f"{outer} = {own};" for number, (own, outer) in slots.items() if f"$o{number}" in written]
        head = f"int task_{stage}_{place}(ab_context *cx, struct frame_{stage} *shared)"
        inner.define(head, [*lines, *back, "return 0;"], [*back, "return 1;"])
        return [*given, *kept]


_STAGE = """static const ab_task tasks_{number}[] = {{{tasks}}};
static const int32_t successors_{number}[] = {{{successors}}};
static const ab_task_graph graph_{number} = {{{count}, tasks_{number}, successors_{number}}};
static int stage_{number}(ab_context *cx, void *frame, int task) {{
    static int (*const functions[])(ab_context *, struct frame_{number} *) = {{{functions}}};
    return functions[task](cx, frame);
}}"""


def _loop(step: Nested, subject: str, lines: list[str]) -> list[str]:
    """One that does little in a trip pays its fuel for many trips at a time."""
    (body,), head = step.bodies, f"while ({subject}) {{"
    fuel = _fuel(body)
    if fuel < _LEAST_FUEL and step.trips is not None and fuel * step.trips < _FUEL_AT_ONCE:
        return [f"if (AB_STOPPED({fuel * step.trips})) goto fail;", head, *lines, "}"]
    if fuel < _LEAST_FUEL and not any(block.repeats for inner in body.walk() for block in inner.blocks):
        pay = f"    if (AB_RARE(!++trips) && AB_STOPPED({256 * fuel})) goto fail;"
        return [f"for (u8 trips = 0; {subject};) {{", pay, *lines, "}"]
    return [head, f"    if (AB_STOPPED({fuel})) goto fail;", *lines, "}"]


def _fuel(body: Block) -> int:
    steps = list(body.walk())
    allocates = any(not buffer.stack for step in steps for buffer in step.allocates)
    if not (allocates or any(step.timed or step.name in ("call", "list_insert", "list_delete") for step in steps)):
        return 16 * len(steps) + 1
    return int(min(max(_LEAST_FUEL, sum(step.cost for step in steps)), 2**30))
