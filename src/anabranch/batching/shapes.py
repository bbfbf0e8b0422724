"""What the per-example types say about shapes: which may differ by row, and what an empty batch gives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anabranch.batching.slots import Slot
from anabranch.ir import Module, Node, Region, Type, Value, ops, sizes, structure, types
from anabranch.ir.sizes import Expr

_COUNTING = (ops.nonzero, ops.list_stack, ops.list_tensor)
# List operations that pass items on, with how many positions follow their first operand.
_KEEPS_ITEMS = {ops.list_new: 0, ops.list_append: 0, ops.list_concat: 0, ops.list_slice: 3}
_KEEPS_ITEMS |= dict.fromkeys((ops.list_get, ops.list_set, ops.list_insert, ops.list_delete), 1)


def symbols_of(type_: Type) -> set[Expr]:
    return {symbol for dim in types.dims(type_) if dim is not None for symbol in sizes.symbols(dim)}


def _meetings(node: Node) -> list[tuple[Value, Sequence[Value]]]:
    """The values where paths meet in an `if` or a loop, each with its sources."""
    found: list[tuple[Value, Sequence[Value]]] = []
    if node.op is ops.if_:
        found = [(joined, [side.results[at] for side in node.regions]) for at, joined in enumerate(node.results)]
    elif node.op is ops.loop:
        body = node.regions[0]
        for at, sources in enumerate(zip(node.operands[1:], body.results[1:], strict=True)):
            found += [(body.params[at], sources), (node.results[at], sources)]
    return found


def with_callees(module: Module, nodes: Sequence[Node]) -> list[Node]:
    """These nodes, those inside them, and those of the functions that they call."""
    found, called = [inner for node in nodes for inner in node.walk()], set()
    for node in found:
        if "callee" in node.attrs and node.attrs["callee"] not in called:
            called.add(node.attrs["callee"])
            found += module.functions[node.attrs["callee"]].walk()
    return found


def flows(module: Module, nodes: Sequence[Node]) -> Iterator[tuple[Value, Value]]:
    """Each (source, target) where a value passes on unchanged: through a region, a call, or in and out of a list."""
    for node in with_callees(module, nodes):
        yield from ((source, joined) for joined, sources in _meetings(node) for source in sources)
        if node.op in (ops.call, ops.checkpoint):
            callee = module.functions[node.attrs["callee"]]
            yield from zip([*node.operands, *callee.results], [*callee.params, *node.results], strict=True)
        elif node.op in _KEEPS_ITEMS:
            positions = _KEEPS_ITEMS[node.op]
            yield from ((x, node.result) for x in (*node.operands[:1], *node.operands[1 + positions :]))


def _grows(before: Any, after: Any) -> bool:
    if before == after or not isinstance(before, Expr) or not isinstance(after, Expr):
        return False
    return before in sizes.symbols(after) and all(atom.kind != "broadcast" for atom in sizes.atoms(after))


def uneven(node: Node) -> set[Expr]:
    """The sizes of the results of an `if` or a loop that surely depend on the path taken."""
    found: set[Expr] = set()
    for at, joined in enumerate(node.results):
        if node.op is ops.if_:
            first, second = (side.results[at] for side in node.regions)
        else:
            first, second = node.regions[0].params[at], node.regions[0].results[at + 1]
        if joined.is_tensor and not structure.is_undefined(first) and not structure.is_undefined(second):
            for dim, a, b in zip(joined.type.shape, first.type.shape, second.type.shape, strict=True):
                if sizes.equal(a, b) is False or (node.op is ops.loop and _grows(a, b)):
                    found |= sizes.symbols(dim)
    return found


class Raggedness:
    """Follows which sizes depend on a row's data, through code that runs one row at a time."""

    def __init__(self) -> None:
        self.ragged: set[Expr] = set()

    def note(self, node: Node, shared: set[Expr]) -> None:
        """Take in a node, given the symbols that are known to be the same in all rows."""
        for region in node.regions:
            for inner in region.nodes:
                self.note(inner, shared)
        for result in node.results:
            if node.op in _COUNTING or node.op is ops.list_cat:
                self.ragged |= sizes.symbols(result.type.shape[node.attrs.get("axis", 0)]) - shared
            elif node.op in (ops.item, ops.list_len):
                self.ragged |= symbols_of(result.type) - shared
        if node.op in (ops.if_, ops.loop):
            self.ragged |= uneven(node) - shared
            for joined, sources in _meetings(node):
                for at, dim in enumerate(types.dims(joined.type) if not joined.is_list else ()):
                    if joined.is_scalar or any(self.holds(types.dims(x.type)[at : at + 1]) for x in sources):
                        self.ragged |= sizes.symbols(dim) - shared

    def holds(self, dims: Iterable[Any]) -> bool:
        return any(not self.ragged.isdisjoint(sizes.symbols(dim)) for dim in dims if dim is not None)


def empty_shapes(module: Module, function: Region, arguments: Sequence[Slot]) -> list[list[Any]]:
    """The shape of a row of each result, when there is no row to run. A size that only a run could tell is 0."""
    known: dict[Any, Any] = {}
    for param, slot in zip(function.params, arguments, strict=True):
        if param.is_tensor:
            known.update(zip(param.type.shape, slot.value.shape[slot.per_row :], strict=True))
        elif param.is_scalar and not slot.per_row:
            known.update(dict.fromkeys(types.dims(param.type), slot.value))

    def sizes_of(x: Value) -> list[Any]:
        """A size that a list's type leaves open goes by its value and axis."""
        return [(x, axis) if dim is None else dim for axis, dim in enumerate(types.dims(x.type))]

    joins = (ops.list_stack, ops.list_cat)
    joined = [(node.operands[0], node.result) for node in with_callees(module, function.nodes) if node.op in joins]
    likely: dict[Any, list[Any]] = {}
    for source, target in [*flows(module, function.nodes), *joined]:
        if not structure.is_undefined(source):
            pairs = list(zip(sizes_of(source)[::-1], sizes_of(target)[::-1], strict=False))[::-1]
            if target.node is not None and target.node.op is ops.list_cat:
                del pairs[target.node.attrs["axis"]]
            for option, dim in pairs:
                likely.setdefault(dim, []).append(option)

    def evaluate(dim: Any) -> Any:
        if isinstance(dim, int):
            return dim
        if dim not in known:
            known[dim] = None  # A loop's size may refer to itself.
            options = sorted(likely.get(dim, []), key=lambda option: not isinstance(option, int))
            found = next((x for x in map(evaluate, options) if x is not None), None)
            known[dim] = polynomial(dim) if found is None and isinstance(dim, Expr) else found
        return known[dim]

    def polynomial(dim: Expr) -> Any:
        factors = [[factor(atom) for atom in monomial] for monomial, _ in dim.terms]
        if any(x is None for term in factors for x in term):
            return None
        return sum(ops.product(term) * scale for term, (_, scale) in zip(factors, dim.terms, strict=True))

    def factor(atom: sizes.Atom) -> Any:
        if not atom.arguments:
            return evaluate(Expr((((atom,), 1),)))
        result, *others = [evaluate(argument) for argument in atom.arguments]
        if any(x is None for x in (result, *others)):
            return None
        for other in others:
            result = ops.apply(atom.kind, result, other)
        return ops.apply("maximum", result, 0) if atom.kind == "positive" else result

    shapes = [[evaluate(dim) for dim in x.type.shape] if x.is_tensor else [] for x in function.results]
    return [[0 if size is None else ops.apply("maximum", size, 0) for size in shape] for shape in shapes]
