"""A module as nested boxes with edges, ready to draw.

Besides the graph's own regions, the nodes that one inlined call made form a box. So a model folds by its layers.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch import schedule
from anabranch.ir import Location, Module, Node, Region, Value, ops
from anabranch.ir.printer import Printer
from anabranch.ir.uses import Reads
from anabranch.tools.text import plural, short

_UNDRAWN = (ops.const, ops.constant, ops.undefined, ops.size)
_SMALLEST_FRAME = 4  # A call that made fewer nodes gets no box of its own.
_LABEL_WIDTH = 36
_CALLEE = re.compile(r"([A-Za-z_][\w.]*)\(")


def place_of(location: Location | None) -> str | None:
    """The key that links a box to lines of source and of generated code."""
    return short(location) if location else None


@dataclass(eq=False)
class Box:
    kind: str
    label: str
    note: str = ""
    detail: str = ""
    location: Location | None = None
    children: list[Box] | None = None
    edges: dict[tuple[int, int], str] = field(default_factory=dict)  # Between children, with the reason.
    weight: int = 1

    def as_json(self) -> dict[str, Any]:
        made: dict[str, Any] = {"kind": self.kind, "detail": self.detail, "place": place_of(self.location)}
        made |= {"label": _clipped(self.label), "note": _clipped(self.note)}
        if self.children is not None:
            made["children"] = [child.as_json() for child in self.children]
            made["edges"] = [[*ends, why] for ends, why in self.edges.items()]
        return made


def _is_drawn(node: Node) -> bool:
    is_literal = node.op is ops.full and len(node.operands) == 1 and node.operands[0].constant is not None
    return node.op not in _UNDRAWN and not is_literal


def _clipped(text: str) -> str:
    return text if len(text) <= _LABEL_WIDTH else text[: _LABEL_WIDTH - 1] + "…"


def _holding(kind: str, label: str, children: list[Box], **rest: Any) -> Box:
    weight = sum(child.weight for child in children)
    return Box(kind, label, plural(weight, "node"), children=children, weight=weight, **rest)


Edges = dict[tuple[Box, Box], str]


class Drawing:
    """`arguments` is how many inputs of "main" are drawn. The rest are weights, which would hide the structure."""

    def __init__(self, module: Module, arguments: int, read: Callable[[Location], str]) -> None:
        self.read = read
        self.printer, self.reads = Printer(source=lambda location: ""), Reads()
        self.text = self.printer.module(module)
        functions = [
            self.region("function", name, body, body.params[: arguments if name == "main" else None], 0)
            for name, body in module.functions.items()
        ]
        self.root = functions[0] if len(functions) == 1 else _holding("function", "module", functions)

    def port(self, label: str, values: Sequence[Value]) -> Box:
        detail = "\n".join(f"{self.printer.names[x]}: {self.printer.type(x.type)}" for x in values)
        note = self.printer.type(values[0].type) if len(values) == 1 else f"{len(values)} values"
        return Box("port", label, note, detail, weight=0)

    def node(self, node: Node) -> Box:
        common: Any = {
            "detail": f"{self.printer.shown[node]}\n{place_of(node.location) or ''}",
            "location": node.location,
        }
        depth = len(node.location.stack()) if node.location else 0
        if node.op is ops.if_:
            names = zip(("then", "else"), node.regions, strict=True)
            return _holding("if", "if", [self.region("side", name, side, [], depth) for name, side in names], **common)
        if node.regions:
            box = self.region("loop", node.op.name, node.regions[0], node.regions[0].params, depth)
            box.detail, box.location = common["detail"], node.location
            return box
        name = next((node.attrs[key] for key in ("fn", "callee", "name", "channel") if key in node.attrs), None)
        label = node.op.name if name is None else name if node.op is ops.scalar else f"{node.op.name} {name}"
        is_number = all(x.is_scalar for x in (*node.operands, *node.results))
        kind = "effect" if node.op.has_effect(node) or node.op is ops.check else "number" if is_number else "node"
        note = ", ".join(self.printer.type(x.type) for x in node.results if not x.is_scalar)
        return Box(kind, label, note, **common)

    def region(self, kind: str, label: str, region: Region, inputs: Sequence[Value], depth: int) -> Box:
        nodes = [node for node in region.nodes if _is_drawn(node)]
        drawn = [self.node(node) for node in nodes]
        if kind == "function":
            ports = {x: self.port(x.name or "input", [x]) for x in inputs}
        else:
            ports = dict.fromkeys(inputs, self.port("carried", inputs)) if inputs else {}
        makers = ports | {x: box for node, box in zip(nodes, drawn, strict=True) for x in node.results}
        readers = [(box, self.reads.of(node)) for node, box in zip(nodes, drawn, strict=True)]
        ends = []
        if region.results and kind != "side":
            ends.append(self.port("return" if kind == "function" else "next", region.results))
            readers.append((ends[0], region.results))
        edges: Edges = {}
        for box, values in readers:
            for x in values:
                x = x.node.operands[0] if x.node is not None and x.node.op is ops.size else x
                if x in makers:
                    edges[makers[x], box] = "data"
        plan = schedule.analyse([schedule.node_task(node) for node in nodes])
        for box, before in zip(drawn, plan.predecessors, strict=True):
            for earlier, reasons in before.items():
                edges.setdefault((drawn[earlier], box), reasons[0].hazard.value)
        made = _holding(kind, label, [*dict.fromkeys(ports.values()), *self.frames(drawn, max(depth, 1)), *ends])
        _attach(made, edges, {*ports.values(), *drawn, *ends})
        return made

    def frames(self, drawn: list[Box], depth: int) -> list[Box]:
        """Put each run of boxes that come from one call, `depth` calls below the outermost function, into a box."""

        def call_of(box: Box) -> Any:
            stack = box.location.stack() if box.location else []
            return (stack[depth].caller, stack[depth].function) if len(stack) > depth else None

        made = []
        for call, group in itertools.groupby(drawn, call_of):
            run = list(group)
            inner = run if call is None or len(run) < _SMALLEST_FRAME else self.frames(run, depth + 1)
            if inner is run:
                made += run
                continue
            if len(inner) == 1:  # A wrapper that only passes the call on shares the box of what it calls.
                inner = inner[0].children or []
            # Every module's function is "forward", so the line of the call has the better name.
            line = self.read(call[0]).strip()
            label = named[1] if (named := _CALLEE.search(line)) else call[1]
            made.append(_holding("frame", label, inner, detail=f"{line}\n{place_of(call[0])}", location=call[0]))
        return made


def _attach(region: Box, edges: Edges, own: set[Box]) -> None:
    """Draw each edge in the innermost frame that holds both its ends."""
    paths: dict[Box, list[tuple[Box, int]]] = {}

    def visit(holder: Box, path: list[tuple[Box, int]]) -> None:
        for at, child in enumerate(holder.children or []):
            paths[child] = [*path, (holder, at)]
            if child not in own:
                visit(child, paths[child])

    visit(region, [])
    for (start, end), why in edges.items():
        (holder, a), (_, b) = next(pair for pair in zip(paths[start], paths[end], strict=False) if pair[0] != pair[1])
        if holder.edges.get((a, b)) != "data":
            holder.edges[a, b] = why
