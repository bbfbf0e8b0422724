"""Translates a legal module into an ONNX model: control flow, failures, and the model's inputs and outputs.

ONNX has no assertion. A check is a `Gather` that is out of range when it fails, named after the error so that the
runtime quotes it. Each check feeds a token, always true, on which later loops and the first output depend: so no
optimiser drops a check, and none is put off until after a loop that it keeps from running for ever.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from anabranch.backends.onnx.appends import appended_lists, known_items
from anabranch.backends.onnx.graph import Writer, declare, element_type, is_widened, onnx_type
from anabranch.backends.onnx.interface import Interface
from anabranch.backends.onnx.operators import translate
from anabranch.ir import BOOL, INT, DType, ListType, Module, Node, Region, TensorType, Type, Value, ops
from anabranch.ir.interface import patterns

_PASSING = {ops.if_, ops.loop, ops.list_new, ops.list_append, ops.list_insert}
_SPLITTABLE = ("FLOAT", "DOUBLE", "INT32", "INT64")  # ONNX Runtime splits no other type into a sequence.
Outputs = list[tuple[ir.Value, Any]]


def _describe(error: patterns.Pattern) -> str:
    """The class of an exception, and the constant parts of its message."""
    parts = (part for part in patterns.walk(error) if isinstance(part, (patterns.Const, patterns.Leaf)))
    text = "".join(str(part.value) if isinstance(part, patterns.Const) else "{}" for part in parts)
    return f"{error.cls.name}: {text}" if isinstance(error, patterns.Object) else text


def _live_nodes(main: Region) -> set[Node]:
    """Rules leave some values unused. A node that can fail stays."""
    live: set[Node] = set()
    used: set[Value] = set()

    def visit(region: Region) -> None:
        used.update(region.results)
        for node in reversed(region.nodes):
            if node.fallible or node.regions or not used.isdisjoint(node.results):
                live.add(node)
                used.update(node.operands)
                for inner in node.regions:
                    visit(inner)

    visit(main)
    return live


class _Emitter:
    def __init__(self, main: Region, writer: Writer) -> None:
        self.write = writer
        self.values: dict[Value, ir.Value] = {}
        self.live, self.lists = _live_nodes(main), appended_lists(main)
        self.undefined: set[Value] = set()
        self.token: ir.Value | None = None  # Of the current region; None before its first check.

    def get(self, value: Value) -> ir.Value:
        return self.placeholder(value.type) if value in self.undefined else self.values[value]

    def placeholder(self, type_: Type) -> ir.Value:
        if isinstance(type_, ListType):
            return self.write("SequenceEmpty", dtype=element_type(type_))
        shape = [dim if isinstance(dim, int) and dim > 0 else 0 for dim in getattr(type_, "shape", ())]
        zeros = self.write("Expand", np.float32(0), np.array(shape, np.int64))
        return self.write("Cast", zeros, to=element_type(type_))

    def note(self, token: ir.Value) -> None:
        self.token = self.after_checks(token)

    def after_checks(self, condition: ir.Value) -> ir.Value:
        return condition if self.token is None else self.write("And", self.token, condition)

    def nodes(self, region: Region, skipped: Sequence[Node] = ()) -> None:
        for position, node in enumerate(region.nodes):
            if node in self.live and node not in skipped:
                where = node.location
                self.write.place = f"({os.path.basename(where.file)}:{where.line})" if where else ""
                self.node(node)
            if node.op is ops.check and node.operands[0].constant is False:
                # What follows never runs, and its shapes may be nonsense that a runtime would refuse to load.
                self.undefined.update(v for later in region.nodes[position:] for n in later.walk() for v in n.results)
                return

    def node(self, node: Node) -> None:
        if node.op is ops.check:
            if node.operands[0].constant is False:  # Not a constant, or a runtime would fold it and fail at load.
                failed = self.write("Squeeze", self.write("RandomUniform", shape=[1], low=1.0, high=2.0))
            else:
                failed = self.write("Not", self.get(node.operands[0]))
            index = self.write("Cast", failed, to=ir.DataType.INT64)
            self.note(self.write("Gather", [True], index, label=_describe(node.attrs["error"])))
        elif node.op is ops.undefined or (node.op not in _PASSING and not self.undefined.isdisjoint(node.operands)):
            self.undefined.update(node.results)
        else:
            build = {ops.if_: self.branch, ops.loop: self.loop}.get(node.op)
            results = build(node) if build else translate(self.write, node, list(map(self.get, node.operands)))
            self.values.update(zip(node.results, results, strict=True))

    def typed(self, values: Sequence[Value]) -> Outputs:
        return [(self.get(value), onnx_type(value.type)) for value in values]

    def last_token(self) -> Outputs:
        return [(self.write.constant(np.array(True)) if self.token is None else self.token, onnx_type(BOOL))]

    def branch(self, node: Node) -> list[ir.Value]:
        outer = self.token
        checks = not node.results or any(inner.op is ops.check for inner in node.walk())

        def side(region: Region) -> Outputs:
            self.token = None
            self.nodes(region)
            return self.typed(region.results) + (self.last_token() if checks else [])

        first, second = (self.write.graph([], lambda region=region: side(region)) for region in node.regions)  # type: ignore[misc]
        self.token, count = outer, len(node.results)
        results = self.write.many(
            "If", count + checks, [self.get(node.operands[0])], then_branch=first, else_branch=second
        )
        if checks:
            self.note(results.pop())
        return [declare(new, old.type) for new, old in zip(results, node.results, strict=True)]

    def loop(self, node: Node) -> list[ir.Value]:
        write, body = self.write, node.regions[0]
        scans = {item.place: item.appends[0] for item in self.lists.get(node, ()) if item.is_scan}
        carried = [place for place in range(len(node.results)) if place not in scans]
        # A loop's condition is its token's input too, and the token gives every loop an output.
        initial = [None, self.after_checks(self.get(node.operands[0])), True]
        initial += [self.get(node.operands[1 + place]) for place in carried]
        inputs = [declare(write.value(), type_) for type_ in (INT, BOOL, BOOL, *(body.params[p].type for p in carried))]
        self.values.update(zip((body.params[place] for place in carried), inputs[3:], strict=True))
        outer, self.token = self.token, None

        def iteration() -> Outputs:
            self.nodes(body, list(scans.values()))
            outputs = [(self.after_checks(self.get(body.results[0])), onnx_type(BOOL)), *self.last_token()]
            outputs += self.typed([body.results[1 + place] for place in carried])
            return outputs + self.typed([append.operands[1] for append in scans.values()])

        graph = write.graph(inputs, iteration)
        for output, append in zip(reversed(graph.outputs), reversed(scans.values()), strict=False):
            declare(output, append.operands[1].type)
        token, *outputs = write.many("Loop", 1 + len(node.results), initial, body=graph)
        self.token = outer
        self.note(token)
        results = dict(zip([*carried, *scans], outputs, strict=True))
        for place in scans:
            results[place] = self.sequence(results[place], node.operands[1 + place])
        return [declare(results[place], old.type) for place, old in enumerate(node.results)]

    def sequence(self, scanned: ir.Value, start: Value) -> ir.Value:
        """The items of `start`, and then the rows of a scan output, whose other sizes are wrong when it has none."""

        def stored(x: ir.Value) -> ir.Value:
            return self.write("Cast", x, to=element_type(start.type)) if is_widened(start.type) else x

        items = self.rows(stored(scanned), start.type)
        for position, item in enumerate(known_items(start) or ()):
            items = self.write("SequenceInsert", items, stored(self.get(item)), position)
        return items

    def rows(self, x: ir.Value, type_: ListType) -> ir.Value:
        write = self.write
        if element_type(type_).name in _SPLITTABLE:
            return write("SplitToSequence", x, axis=0, keepdims=0)
        place, goes_on, items = inputs = [declare(write.value(), each) for each in (INT, BOOL, type_)]

        def iteration() -> Outputs:
            more = write("SequenceInsert", items, write("Gather", x, place, axis=0))
            return [(goes_on, onnx_type(BOOL)), (more, onnx_type(type_))]

        count = write("Squeeze", write("Shape", x, end=1))
        return write("Loop", count, True, self.placeholder(type_), body=write.graph(inputs, iteration))

    def output(self, value: Value, present: Value | None, gated: bool) -> tuple[ir.Value, Any]:
        write, result, type_ = self.write, self.get(value), onnx_type(value.type)
        if present is not None:
            if value.is_tensor and value.dtype is DType.bfloat16:  # No optional can hold that.
                result, type_ = write("Cast", result, to=ir.DataType.FLOAT), ir.TensorType(ir.DataType.FLOAT)
            condition, inner, type_ = self.get(present), type_, ir.OptionalType(type_)
            empty = ir.Attr("type", ir.AttributeType.TYPE_PROTO, ir.TypeAndShape(inner, None))
            condition = self.after_checks(condition) if gated else condition
            return write.branch(
                condition, type_, lambda: write("Optional", result), lambda: write("Optional", type=empty)
            ), type_
        if gated and self.token is not None:
            return write.branch(self.token, type_, lambda: result, lambda: self.placeholder(value.type)), type_
        return write("Identity", result), type_


def emit_model(module: Module, interface: Interface) -> ir.Model:
    main = module.main
    emitter = _Emitter(main, Writer([name for name, _ in (*interface.inputs, *interface.outputs)]))
    axes: dict[Any, str] = {}  # The name of each dynamic axis, by the size that the graph has for it.
    captured: dict[Any, str] = {}
    for param, (name, type_) in zip(main.params, interface.inputs, strict=True):
        value = emitter.values[param] = declare(ir.Value(name=name), type_)
        if isinstance(type_, TensorType):
            for axis, (dim, old) in enumerate(zip(param.type.shape, type_.shape, strict=True)):
                if not isinstance(dim, int):
                    axes[dim] = captured.setdefault(old or dim, interface.axis_names.get(old) or f"{name}_dim{axis}")
            value.shape = ir.Shape([axes.get(dim, dim) for dim in param.type.shape])
    emitter.nodes(main)
    results: Any = iter(main.results)
    outputs: list[ir.Value] = []
    for name, optional in interface.outputs:
        result = next(results)
        value, type_ = emitter.output(result, next(results) if optional else None, not outputs)
        declare(value, result.type)
        value.name, value.type = name, type_
        if result.is_tensor:
            shape = enumerate(result.type.shape)
            value.shape = ir.Shape([d if isinstance(d, int) else axes.get(d, f"{name}_dim{at}") for at, d in shape])
        outputs.append(value)
    return emitter.write.model([emitter.values[param] for param in main.params], outputs)
