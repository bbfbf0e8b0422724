"""The user's source, annotated with what capture made of it."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from anabranch.backends import native
from anabranch.backends.native.build import compiler
from anabranch.errors import BackendError, CaptureError
from anabranch.ir import Location, Module, Node, ops
from anabranch.ir.printer import Reasons, source_line
from anabranch.passes import for_backend
from anabranch.program import Program
from anabranch.tools.text import is_internal, is_library, plural, short, users_line

_EXPORTS = {"save": "save", "onnx": "to_onnx", "c": "to_c"}
_DECISIONS = {"graph": "graph", "static": "decided at capture time", "unrolled": "unrolled at capture time"}
_NOTE_COLUMN = 56
_MOST_WARNINGS = 5
_LONGEST_GAP = 12  # Of lines without a note. Longer stretches are left out.


@dataclass(repr=False)
class Explanation:
    """Print it for the report."""

    name: str
    nodes: int = 0
    decisions: dict[Location, set[str]] = field(default_factory=dict)  # "graph", "static" or "unrolled".
    pins: list[tuple[Location | None, str, str]] = field(default_factory=list)  # Where, what and why.
    opaque: Reasons = field(default_factory=list)
    slow: Reasons = field(default_factory=list)  # What keeps it from native code, and the opaque nodes that repeat.
    recaptures: list[str] = field(default_factory=list)
    obstacles: dict[str, Reasons] = field(default_factory=dict)  # For "native", "save", "onnx" and "c".
    error: CaptureError | None = None
    _read: Any = source_line

    def _notes(self) -> Iterator[tuple[Location, str]]:
        for place, how in self.decisions.items():
            if "graph" in how or not is_library(place.file):
                yield place, " or ".join(text for key, text in _DECISIONS.items() if key in how)
        yield from ((place, f"pins {what}") for place, what, _ in self.pins if place)
        yield from ((place, f"opaque: {name}") for place, name in self.opaque if place)
        yield from ((place, f"blocks {', '.join(what)}") for (place, _), what in self._blocked().items() if place)

    def _blocked(self) -> dict[tuple[Location | None, str], list[str]]:
        found: dict[tuple[Location | None, str], list[str]] = {}
        for key, reasons in self.obstacles.items():
            for place, why in dict.fromkeys((place and users_line(place), why) for place, why in reasons):
                found.setdefault((place, why), []).append(_EXPORTS.get(key, "native code"))
        return found

    def _source(self) -> Iterator[str]:
        """Each function that has a note. Of a library's, only the lines with notes."""
        functions: dict[tuple[str, str], dict[int, dict[str, None]]] = {}
        for place, note in self._notes():
            functions.setdefault((place.file, place.function), {}).setdefault(place.line, {})[note] = None
        for (file, function), notes in sorted(functions.items(), key=lambda item: is_library(item[0][0])):
            whole = self._read is source_line and not is_library(file)
            shown, last = sorted(_around(file, sorted(notes)) if whole else notes), 0
            texts = [linecache.getline(file, n).rstrip() if whole else self._read(Location(file, n)) for n in shown]
            margin = min((len(text) - len(text.lstrip()) for text in texts if text), default=0)
            yield from ("", f"{file}, in {function}" if function else file)
            for number, text in zip(shown, texts, strict=True):
                if whole and 0 < last < number - 1:
                    yield "      ..."
                note = f"  <- {'; '.join(notes[number])}" if number in notes else ""
                yield f"{number:>5} | {text[margin:]:<{_NOTE_COLUMN}}{note}".rstrip()
                last = number

    def __repr__(self) -> str:
        if self.error is not None:
            return f"{self.name} cannot be captured.\n\n{self.error}"
        kinds = [kind for how in self.decisions.values() for kind in how]
        counts = [f"{kinds.count(key)} {text}" for key, text in _DECISIONS.items() if key in kinds]
        lines = [f"Slow{f' at {short(place)}' if place else ''}: {why}" for place, why in self.slow[:_MOST_WARNINGS]]
        if len(self.slow) > _MOST_WARNINGS:
            lines.append(f"Slow in {plural(len(self.slow) - _MOST_WARNINGS, 'more place')}, listed below")
        lines += [*[""] * bool(lines), f"{self.name}: one graph of {plural(self.nodes, 'node')}"]
        lines += [f"Branches and loops: {', '.join(counts) or 'none'}", *self._source(), ""]
        sections = {
            "Pinned": [f"{short(place)}  {what}: {why}" for place, what, why in self.pins],
            "Opaque": [f"{short(place)}  {name}" for place, name in self.opaque],
            "Captured again": self.recaptures,
            "Obstacles to export and to native code": [
                f"{short(place) + '  ' if place else ''}{', '.join(blocked)}: {why}"
                for (place, why), blocked in self._blocked().items()
            ],
        }
        for title, items in sections.items():
            lines += [f"{title}:{'' if items else ' nothing'}", *(f"  {item}" for item in dict.fromkeys(items))]
        return "\n".join(lines)


def _around(file: str, noted: list[int]) -> set[int]:
    """The lines of the function that holds the noted ones, but for long stretches between them."""
    lines = linecache.getlines(file)
    if noted[-1] > len(lines):
        return set(noted)

    def indent(number: int) -> int:
        return len(lines[number - 1]) - len(lines[number - 1].lstrip())

    heads = (
        n for n in range(noted[0], 0, -1) if lines[n - 1].lstrip().startswith("def ") and indent(n) < indent(noted[0])
    )
    first, last = next(heads, noted[0]), noted[-1]
    for number in range(last + 1, len(lines) + 1):
        if lines[number - 1].strip():
            if indent(number) <= indent(first):
                break
            last = number
    anchors = [first, *noted]
    return {n for n in range(first, last + 1) if any(-_LONGEST_GAP // 2 <= n - at <= _LONGEST_GAP for at in anchors)}


def _repeated(module: Module) -> list[Node]:
    """The nodes in loops and in recursive functions, and in whatever those call."""

    def reached(nodes: list[Node]) -> list[Node]:
        entered = set()
        for node in nodes:  # It grows meanwhile.
            if node.op is ops.call and (name := node.attrs["callee"]) not in entered:
                entered.add(name)
                nodes += module.functions[name].walk()
        return nodes

    found = [inner for node in module.walk() if node.op is ops.loop for inner in node.regions[0].walk()]
    for name, function in module.functions.items():
        if any(node.op is ops.call and node.attrs["callee"] == name for node in reached([*function.walk()])):
            found += function.walk()
    return reached(found)


def _slow(module: Module, obstacles: Reasons) -> Reasons:
    """Of the obstacles of one kind, only the first that has a line: the rest often follow from it."""
    leaves = 'so backend="auto" runs the whole program on PyTorch\'s kernels'
    first: dict[str, Location | None] = {}
    for place, what in obstacles:
        first[what] = first.get(what) or place
    found: Reasons = [(place, f"native code cannot run {what}, {leaves}") for what, place in first.items()]
    try:
        compiler.find()
    except BackendError as error:
        found.append((None, f"native code cannot be built ({error}), {leaves}"))
    calls = (node for node in _repeated(module) if node.op is ops.opaque)
    found += [(node.location, f"{node.attrs['name']} is opaque, so each iteration calls Python") for node in calls]
    return list(dict.fromkeys((place and users_line(place), why) for place, why in found))


def _describe(explanation: Explanation, program: Program, module: Module) -> Explanation:
    calls = (node for node in module.walk() if node.op is ops.opaque)
    explanation.opaque = list(dict.fromkeys((x.location and users_line(x.location), x.attrs["name"]) for x in calls))
    explanation.nodes = sum(1 for _ in program.module.walk())
    explanation.obstacles = {**program.obstacles(), "native": native.obstacles(for_backend(program.module))}
    explanation.slow = _slow(module, explanation.obstacles["native"])
    return explanation


def explain(target: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """What capture makes of a function or module, for these example arguments. Nothing is run or changed.

    A compiled target also tells why it captured again. A `Program` needs no arguments.
    """
    if isinstance(target, Program):
        made = Explanation("program", _read=target.source)
        places = (node.location for node in target.module.walk() if node.op in (ops.if_, ops.loop))
        made.decisions = {users_line(place): {"graph"} for place in places if place}
        return _describe(made, target, target.module)
    from anabranch.capture import capture_call
    from anabranch.jit.arguments import normalise
    from anabranch.jit.compiled import original
    from anabranch.jit.progress import name_of

    made = Explanation(name_of(original(target)), recaptures=list(map(str, getattr(target, "recaptures", ()))))
    try:
        captured = capture_call(original(target), *normalise(original(target), args, kwargs))
        program = Program(captured.module, captured.signature, captured.outside)
    except CaptureError as error:
        made.error = error
        return made
    for place, how in captured.report.decisions.items():
        if not is_internal(place.file) or "graph" in how:
            made.decisions.setdefault(users_line(place), set()).update(how)
    made.pins = [(place and users_line(place), what, why) for place, what, why in captured.report.pins]
    return _describe(made, program, captured.module)
