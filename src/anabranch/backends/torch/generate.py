"""Writes a pure module as Python source: a function for each of its functions, and a variable for each value.

Every tensor and list is dropped after its last use, which frees memory early. A function takes its arguments in a list,
which it empties. The flags of `ownership` are further parameters, false by default, and further results.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from anabranch.backends import host
from anabranch.backends.torch import kernels
from anabranch.backends.torch.expressions import Expressions, filling, number_place
from anabranch.backends.torch.inputs import copy_of
from anabranch.backends.torch.ownership import CHANGES, REARRANGEMENTS, Ownership, allocates
from anabranch.backends.torch.regions import compile_region, straight_runs
from anabranch.ir import Location, Module, Node, Region, Value, ops
from anabranch.ir.interface import patterns
from anabranch.ir.interface.arrays import to_tensor
from anabranch.ir.uses import Reads

FILE = "<anabranch graph>"
# Python refuses more than 20 nested blocks, so a node this deep becomes a function of its own.
MAX_DEPTH = 12
_LIST_STATEMENTS = {
    ops.list_append: "{0}.append({1})",
    ops.list_set: "{0}[{1}] = {2}",
    ops.list_insert: "{0}.insert({1}, {2})",
    ops.list_delete: "del {0}[{1}]",
    ops.list_concat: "{0} += {1}",
}


class Generator:
    def __init__(self, module: Module, compile_regions: bool = False, timed: bool = False) -> None:
        self.module, self.compile_regions, self.timed = module, compile_regions, timed
        self.namespace: dict[str, Any] = {"torch": torch, "F": F, "kernels": kernels, "copy_of": copy_of}
        self.namespace |= {"build": patterns.build, "deliver": host.deliver}
        self.functions = {name: f"function{place}" for place, name in enumerate(module.functions)}
        self.devices = {value.device for node in module.walk() for value in node.results if value.is_tensor}
        self.expressions, self.reads, self.serials = Expressions(self.name, self.bind), Reads(), itertools.count()
        self.names: dict[Value, str] = {}
        self.fixed: set[Value] = set()  # Literals and globals, which are never assigned or dropped.
        self.finished: list[tuple[str, Location | None]] = []
        self.lines: list[tuple[str, Location | None]] = []
        self.location: Location | None = None  # Of the node that is being written.
        self.depth = 0
        self.ownership = Ownership(module, self.reads)
        self.flags: dict[Value, str] = {}  # Whether a value is owned, as an expression. Absent where it never is.
        self.changing = self.bind(frozenset().union(*self.ownership.changed.values()))
        # The values that are needed as they are, not only as the Python numbers behind them.
        self.needed = {value for function in module.functions.values() for value in function.results}
        for node in module.walk():
            skipped = number_place(node)
            self.needed.update(value for place, value in enumerate(node.operands) if place != skipped)
            self.needed.update(value for region in node.regions for value in region.results)

    def source(self) -> str:
        for name, function in self.module.functions.items():
            flags = self.new_flags(function.params)
            self.function(self.functions[name], function, function.params, flags)
        self.namespace["locations"] = [location for _, location in self.finished]
        return "\n".join(text for text, _ in self.finished)

    def name(self, value: Value) -> str:
        if value not in self.names:
            self.names[value] = f"v{next(self.serials)}"
        return self.names[value]

    def row(self, values: Iterable[Value]) -> str:
        return f"[{', '.join(map(self.name, values))}]"

    def bind(self, value: Any) -> str:
        name = f"g{next(self.serials)}"
        self.namespace[name] = value
        return name

    def line(self, text: str) -> None:
        self.lines.append(("    " * self.depth + text, self.location))

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head)
        self.depth, length = self.depth + 1, len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self.depth -= 1

    @contextmanager
    def definition(self, head: str) -> Iterator[None]:
        outer, self.lines, self.depth = (self.lines, self.depth), [], 0
        with self.block(head):
            yield
        self.finished += self.lines
        self.lines, self.depth = outer

    @contextmanager
    def timing(self, nodes: Sequence[Node]) -> Iterator[None]:
        timed = self.timed and any(value.is_tensor for node in nodes for value in node.results)
        if timed:
            self.line("start = kernels.monotonic_ns()")
        yield
        if timed:
            name = nodes[0].op.name if len(nodes) == 1 else "compiled region"
            locations = tuple(dict.fromkeys(node.location for node in nodes if node.location))
            self.line(f"kernels.record({self.bind(name)}, {self.bind(locations)}, start)")

    def drop(self, values: Iterable[Value]) -> None:
        names = [self.name(value) for value in values if not value.is_scalar and value not in self.fixed]
        if names:
            self.line(f"del {', '.join(names)}")

    def flagged(self, values: Iterable[Value]) -> list[Value]:
        return [value for value in values if value in self.ownership.changed]

    def new_flags(self, values: Iterable[Value]) -> list[str]:
        """Variables for the flags of those values that need one."""
        made = {value: f"owned{next(self.serials)}" for value in self.flagged(values)}
        self.flags |= made
        return list(made.values())

    def moved(self, user: Node | Region, value: Value) -> str:
        """Whether the user may change the value in place, as an expression."""
        return self.flags.get(value, "False") if self.ownership.moves(user, value) else "False"

    def assign(self, targets: Sequence[str], user: Node | Region, values: Sequence[Value]) -> None:
        """The targets are for the values, and then for their flags."""
        sources = [*map(self.name, values), *(self.moved(user, value) for value in self.flagged(values))]
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0] != pair[1]]
        if pairs:
            self.line(" = ".join(", ".join(side) for side in zip(*pairs, strict=True)))

    def function(
        self, name: str, region: Region, params: Sequence[Value], flags: Sequence[str], outlined: bool = False
    ) -> None:
        with self.definition(f"def {name}(arguments, stores{''.join(f', {flag}=False' for flag in flags)}):"):
            self.line(f"{self.row(params)} = arguments")
            self.line("arguments.clear()")
            self.region(region, params if outlined else ())
            results = self.flagged(region.results)
            owned = [self.flags.get(value, "False") if outlined else self.moved(region, value) for value in results]
            self.line(f"return [{', '.join([*map(self.name, region.results), *owned])}]")

    def region(self, region: Region, given: Iterable[Value] = ()) -> list[Value]:
        """Write the nodes, and give what the caller is to drop once it has taken the results."""
        deaths = self.reads.deaths(region, given)
        self.drop(deaths.get(None, ()))
        runs = straight_runs(region) if self.compile_regions else {}
        done: set[Node] = set()
        for place, node in enumerate(region.nodes):
            dead, self.location = deaths.get(node, []), node.location
            if node in done:
                continue
            if node in runs:
                self.compiled(runs[node], [value for member in runs[node] for value in deaths.get(member, ())])
                done.update(runs[node])
            elif node.regions and self.depth >= MAX_DEPTH:
                self.outline(node, dead)
            elif node.regions or node.op is ops.call:
                getattr(self, f"_{node.op.name}")(node, [value for value in dead if value not in node.results])
                self.drop(value for value in dead if value in node.results)
            else:
                if node.op in CHANGES:
                    with self.timing([node]):
                        self.change(node, region.nodes[place + 1 : place + 2])
                elif not self.define(node):
                    with self.timing([node]):
                        self.statement(node)
                if allocates(node):
                    self.flags |= {value: "True" for value in node.results if value not in self.fixed}
                elif node.op in REARRANGEMENTS:
                    self.flags[node.result] = self.moved(node, node.operands[0])
                self.drop(dead)
        return deaths.get(region, [])

    def define(self, node: Node) -> bool:
        """Name the result of a node that costs nothing at run time."""
        if node.op is ops.const:
            value = node.attrs["value"]
            text = repr(value) if math.isfinite(value) else self.bind(value)
            self.names[node.result] = f"({text})" if text.startswith("-") else text
        elif node.op is ops.undefined:
            self.names[node.result] = "None"
        elif node.op is ops.constant:
            self.names[node.result] = self.bind(to_tensor(node.attrs["value"], node.result.type))
        elif node.op is not ops.full or node.result.rank:
            return False
        elif node.result not in self.needed:
            self.names[node.result] = "None"
        elif node.operands[0].constant is not None:
            dtype, device = getattr(torch, node.result.dtype.name), torch.device(node.result.device)
            self.names[node.result] = self.bind(kernels.full((), node.operands[0].constant, dtype, device))
        else:
            return False
        self.fixed.add(node.result)
        return True

    def statement(self, node: Node) -> None:
        attrs, operands = node.attrs, node.operands
        if node.op is ops.check:
            error = f"build({self.bind(attrs['error'])}, {self.row(operands[1:])})"
            self.line(f"if not {self.name(operands[0])}: raise {error}")
        elif node.op is ops.emit:
            self.line(
                f"deliver({self.bind(attrs['channel'])}, build({self.bind(attrs['message'])}, {self.row(operands)}))"
            )
        elif node.op is ops.store:
            self.line(f"stores[{attrs['result']:d}] = {self.name(operands[0])}")
        elif node.op is ops.snapshot:
            self.line(f"{self.name(node.result)} = copy_of({self.name(operands[0])})")
        elif node.op is ops.load:
            self.line(f"{self.name(node.result)} = stores.memory.load({attrs['inputs']}, *{self.row(operands)})")
        elif node.op is ops.overwrite:
            how = f"{attrs['inputs']}, {self.bind(attrs['combine'])}"
            self.line(f"stores.memory.overwrite({how}, *{self.row(operands)})")
        elif node.op is ops.opaque:
            if attrs["effect"]:
                self.line(f"stores.flush({self.changing})")
            self.line(f"{self.row(node.results)} = {self.bind(attrs['function'])}(*{self.row(operands)})")
        else:
            self.line(f"{self.row(node.results)[1:-1]} = {self.expressions.of(node)}")

    def change(self, node: Node, following: list[Node]) -> None:
        """An update of a tensor or a list: in place if nothing else holds it, else on a copy."""
        base, result = node.operands[0], self.name(node.result)
        old, *rest = map(self.name, node.operands)
        copy, alone = f"{old}.copy()" if base.is_list else f"{old}.clone()", self.moved(node, base)
        if alone != "False":
            for other in map(self.name, self.ownership.overlapping[node]):
                self.line(f"{other} = kernels.apart({other}, {old})")
            if slots := self.ownership.changed[base]:
                stores = (after for after in following if after.op is ops.store and after.operands[0] is node.result)
                replaced = next((store.attrs["result"] for store in stores), None)
                alone += f" and not stores.hold({old}, {self.bind(slots)}, {replaced})"
            copy = old if alone == "True" else f"{old} if {alone} else {copy}"
        self.line(f"{result} = {copy}")
        if node.op is ops.update:
            window = self.expressions.window(node, result, node.operands[2:])
            self.line(f"{window}.{'copy_' if node.attrs['combine'] == 'set' else 'add_'}({rest[0]})")
        elif node.op is ops.index_put:
            how = f"{self.bind(node.attrs['combine'])}, {self.expressions.indexing(node)}"
            self.line(f"{result} = kernels.index_put({result}, {rest[0]}, ({', '.join(rest[1:])},), {how})")
        else:
            self.line(_LIST_STATEMENTS[node.op].format(result, *rest))

    def invoke(
        self, function: str, arguments: Sequence[Value], flags: list[str], dead: Iterable[Value], results: list[Value]
    ) -> None:
        self.line(f"arguments = {self.row(arguments)}")
        self.drop(dead)
        targets = [*map(self.name, results), *self.new_flags(results)]
        self.line(f"[{', '.join(targets)}] = {function}({', '.join(['arguments', 'stores', *flags])})")

    def variables(self, values: Iterable[Value]) -> list[Value]:
        """What a function needs to be passed so as to read `values`."""
        found = [each for value in values for each in (value, filling(value)) if each is not None]
        return [value for value in dict.fromkeys(found) if value not in self.fixed]

    def outline(self, node: Node, dead: list[Value]) -> None:
        name, inputs = f"part{next(self.serials)}", self.variables(self.reads.of(node))
        flags = sorted({self.flags.get(value, "False") for value in inputs} - {"True", "False"})
        self.function(name, Region([], [node], node.results), inputs, flags, outlined=True)
        self.invoke(name, inputs, flags, (value for value in dead if value not in node.results), node.results)
        self.drop(value for value in dead if value in node.results)

    def compiled(self, nodes: list[Node], dead: list[Value]) -> None:
        """A straight run of nodes as one function for `torch.compile`."""
        nodes = [node for node in nodes if not self.define(node)]
        made, gone = {value for node in nodes for value in node.results}, set(dead)
        read = self.variables(value for node in nodes for value in node.operands)
        inputs, name = self.row(value for value in read if value not in made)[1:-1], f"run{next(self.serials)}"
        outputs = self.row(value for node in nodes for value in node.results if value not in gone or value.is_scalar)
        self.finished.append((f"@{self.bind(compile_region)}", None))
        with self.definition(f"def {name}({inputs}):"):
            for node in nodes:
                self.location = node.location
                self.statement(node)
            self.line(f"return {outputs}")
        with self.timing(nodes):
            self.line(f"{outputs} = {name}({inputs})")
        self.drop(value for value in dead if value not in made)

    def _call(self, node: Node, dead: list[Value]) -> None:
        flags = [self.moved(node, value) for value in self.flagged(node.operands)]
        self.invoke(self.functions[node.attrs["callee"]], node.operands, flags, dead, node.results)

    def _if(self, node: Node, dead: list[Value]) -> None:
        targets = [*map(self.name, node.results), *self.new_flags(node.results)]
        for head, region in zip((f"if {self.name(node.operands[0])}:", "else:"), node.regions, strict=True):
            with self.block(head):
                left = self.region(region, dead)
                self.assign(targets, region, region.results)
                self.drop(left)

    def _loop(self, node: Node, dead: list[Value]) -> None:
        (body,) = node.regions
        names, flags = list(map(self.name, node.results)), self.new_flags(node.results)
        self.names.update(zip(body.params, names, strict=True))
        self.flags.update(zip(self.flagged(body.params), flags, strict=True))
        targets = [f"going{next(self.serials)}", *names, *flags]
        free, params = set(self.reads.free(body)), set(body.params)
        self.assign(targets, node, node.operands)
        self.drop(value for value in dead if value not in free)
        with self.block(f"while {targets[0]}:"):
            left = self.region(body)
            self.assign(targets, body, body.results)
            self.drop(value for value in left if value not in params)
        self.drop(value for value in dead if value in free)

    def _probe(self, node: Node, dead: list[Value]) -> None:
        with self.block("try:"):
            self.region(node.regions[0])
            self.line(f"{self.name(node.result)} = 0")
        with self.block("except Exception as error:"):
            self.line(f"{self.name(node.result)} = kernels.failure_code(error)")
        self.drop(dead)
