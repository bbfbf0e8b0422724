"""Assignable variables, and their conversion to SSA.

A variable is a `Value` that several nodes have as their result. Code that needs a running list or counter deep inside
loops and calls assigns one, and `promote` then threads it through every branch, loop and function in between.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anabranch.ir import Builder, Module, Node, Region, Type, Value, current, ops, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.functions import reachable


class Variable(Value):
    """Its type may be loose. It is local to the region that assigns it first."""

    __slots__ = ()


def assign(variable: Variable, op: Any, *operands: Any, **attrs: Any) -> None:
    op.emit(operands, attrs).results[:] = [variable]


@contextmanager
def inserting(region: Region, place: int | None = None) -> Iterator[None]:
    """Emit into `region` before the node at `place`, or at its end."""
    with current().inside(Region(), closed=True) as new:
        yield
    place = len(region.nodes) if place is None else place
    region.nodes[place:place] = new.nodes


def copy_function(module: Module, name: str) -> str:
    """Add a copy of a function under a new name. It calls what the original calls."""
    old, rewriter, new = module.functions[name], Rewriter(module), module.unused_name(name)
    with Builder(module):
        structure.function(new, [param.type for param in old.params], lambda *params: rewriter.region(old, params))
    return new


class Usage:
    """Which variables each function takes from its caller, and which it gives back."""

    def __init__(self, module: Module) -> None:
        self.taken: dict[str, list[Variable]] = {name: [] for name in module.functions}
        self.given: dict[str, list[Variable]] = {name: [] for name in module.functions}
        changed = True
        while changed:
            changed = False
            for name, function in module.functions.items():
                taken = list(self._outer(function, set(function.params)))
                assigned = set(self.assigned(function.nodes))
                given = [variable for variable in taken if variable in assigned]
                changed |= (set(taken), set(given)) != (set(self.taken[name]), set(self.given[name]))
                self.taken[name], self.given[name] = taken, given

    def _outer(self, region: Region, local: set[Value]) -> dict[Variable, None]:
        """The variables that are read before anything here has assigned them."""
        found: dict[Variable, None] = {}

        def read(values: Sequence[Value]) -> None:
            found.update((v, None) for v in values if isinstance(v, Variable) and v not in local)

        for node in region.nodes:
            read([*node.operands, *self._of_callee(node, self.taken)])
            for inner in node.regions:
                read(list(self._outer(inner, set())))
            local.update(value for value in node.results if isinstance(value, Variable) and value not in found)
        read(region.results)
        return found

    def _of_callee(self, node: Node, table: dict[str, list[Variable]]) -> list[Variable]:
        return table[node.attrs["callee"]] if node.op in (ops.call, ops.checkpoint) else []

    def assigned(self, nodes: Sequence[Node]) -> list[Variable]:
        inner = (each for node in nodes for each in node.walk())
        values = (value for node in inner for value in (*node.results, *self._of_callee(node, self.given)))
        return list(dict.fromkeys(value for value in values if isinstance(value, Variable)))


class _Promoter(Rewriter):
    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.usage = Usage(source)

    def function(self, name: str, types: Sequence[Type]) -> None:
        old, taken = self.source.functions[name], self.usage.taken[name]

        def body(*params: Value) -> list[Value]:
            self.new = dict(zip(taken, params[len(types) :], strict=True))
            return self.region(old, params[: len(types)]) + self.read(self.usage.given[name])

        made = structure.function(name, [*types, *(variable.type for variable in taken)], body)
        for param, original in zip(made.params, old.params, strict=False):
            param.name = original.name

    def read(self, variables: Sequence[Variable]) -> list[Value]:
        return [self.new[variable] for variable in variables]

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op in (ops.call, ops.checkpoint):
            name = node.attrs["callee"]
            changed = self.usage.given[name]
            types = (*node.attrs["results"], *(variable.type for variable in changed))
            results = node.op(*operands, *self.read(self.usage.taken[name]), callee=name, results=types)
        elif node.op in (ops.if_, ops.loop):
            changed, results = self.thread(node, operands)
        else:
            return super().node(node, operands)
        self.new.update(zip(changed, results[len(node.results) :], strict=True))
        return results[: len(node.results)]

    def thread(self, node: Node, operands: list[Value]) -> tuple[list[Variable], list[Value]]:
        assigned = self.usage.assigned([inner for region in node.regions for inner in region.nodes])
        changed = [variable for variable in assigned if variable in self.new]
        before, count = self.read(changed), len(node.regions[0].params)

        def emit(region: Region) -> Callable[..., list[Value]]:
            def body(*params: Value) -> list[Value]:
                self.new.update(zip(changed, params[count:] or before, strict=True))
                results = self.region(region, params[:count]) + self.read(changed)
                for local in set(assigned).difference(changed):
                    self.new.pop(local, None)
                return results

            return body

        if node.op is ops.if_:
            return changed, structure.branch(operands[0], *map(emit, node.regions))
        varying = self.loops.setdefault(node, structure.Varying())
        return changed, structure.repeat(operands[0], [*operands[1:], *before], emit(node.regions[0]), varying)


def promote(module: Module, root: str = "main", types: Sequence[Type] | None = None) -> Module:
    """`root` and the functions that it may lead to, in SSA form and with their types inferred afresh."""
    promoter = _Promoter(Module({name: module.functions[name] for name in reachable(module, root)}))
    with Builder() as builder:
        for name, function in promoter.source.functions.items():
            declared = [param.type for param in function.params]
            promoter.function(name, types if name == root and types is not None else declared)
    return builder.module
