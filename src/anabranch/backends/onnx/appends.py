"""Finds the lists that a loop only appends to, so that they can be scan outputs.

Inserting into an ONNX sequence copies it, which makes such a loop quadratic. A scan output is linear, but it takes
exactly one item in each iteration, always of one shape.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.backends.onnx.interface import NUMBER_DTYPES, as_tensor
from anabranch.ir import DType, Module, Node, Region, TensorType, Value, as_value, ops, sizes, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import dims, erase, loosen
from anabranch.passes import optimise

_MASK = DType.int32  # ONNX Runtime cannot split a scan output of bools.
Sizes = Mapping[Any, tuple[Value, int]]  # For a symbolic size, a value and the axis that has it.


@dataclass(frozen=True)
class Appended:
    """A carried list that starts with known items, and that the body uses only for these appends and reads."""

    place: int
    appends: list[Node]
    reads: list[Node]  # Of its length, or of its last item.
    once: bool  # Whether there is one append, which every iteration runs.
    sizes: Sizes  # Those known before the loop.

    @property
    def is_scan(self) -> bool:
        return self.once and not self.reads


def _is_simple_read(node: Node) -> bool:
    return node.op is ops.list_len or (node.op is ops.list_get and node.operands[1].constant == -1)


def appended_lists(main: Region) -> dict[Node, list[Appended]]:
    """For each loop, the lists whose new items all have one shape."""
    users: dict[Value, list[tuple[Node | None, int | None]]] = defaultdict(list)  # With the position of a yield.
    for node in main.walk():
        for operand in node.operands:
            users[operand].append((node, None))
        for region in node.regions:
            for place, result in enumerate(region.results):
                users[result].append((node, place))

    def uses_of(loop: Node, place: int) -> list[Node]:
        """The appends and simple reads, or nothing if the list has another use."""
        body = loop.regions[0]
        chain, uses, branches = [body.params[place]], [], []
        for value in chain:
            for user, position in users[value]:
                if user is not None and user.op is ops.list_append and user.operands[0] is value:
                    uses.append(user)
                    chain.append(user.result)
                elif user is not None and _is_simple_read(user):
                    uses.append(user)
                elif user is not None and user.op is ops.if_ and position is not None:
                    branches += [region.results[position] for region in user.regions]
                    if user.results[position] not in chain:
                        chain.append(user.results[position])
                elif user is not loop or position != place + 1:
                    return []
        return uses if {*branches, body.results[place + 1]} <= set(chain) else []

    def visit(region: Region, outer: ChainMap[Any, tuple[Value, int]]) -> Iterator[tuple[Node, Appended]]:
        known = outer.new_child(_sizes(region.params))
        for node in region.nodes:
            for place, initial in enumerate(node.operands[1:] if node.op is ops.loop else ()):
                uses = uses_of(node, place) if known_items(initial) is not None else []
                if not (appends := [use for use in uses if use.op is ops.list_append]):
                    continue
                shapes = {() if (item := a.operands[1]).is_scalar else item.type.shape for a in appends}
                once = len(appends) == 1 and appends[0] in node.regions[0].nodes
                once = once and node.regions[0].results[place + 1] is appends[0].result
                if once:
                    # Where a stack follows for certain, unequal shapes fail the run in any case.
                    stacked = (u for u, _ in users[node.results[place]] if u and u.op is ops.list_stack)
                    symbols = {symbol for dim in next(iter(shapes)) for symbol in sizes.symbols(dim)}
                    even = any(user in region.nodes for user in stacked) or all(s in known for s in symbols)
                else:
                    even = len(shapes) == 1 and all(isinstance(d, int) or d in known for d in next(iter(shapes)))
                if even:
                    yield node, Appended(place, appends, list(filter(_is_simple_read, uses)), once, dict(known))
            for inner in node.regions:
                yield from visit(inner, known)
            known.update({dim: at for dim, at in _sizes(node.results).items() if dim not in known})

    found: dict[Node, list[Appended]] = defaultdict(list)
    for loop, appended in visit(main, ChainMap()):
        found[loop].append(appended)
    return found


def _sizes(values: Sequence[Value]) -> dict[Any, tuple[Value, int]]:
    usable = (value for value in values if not value.is_list and not structure.is_undefined(value))
    return {dim: (v, axis) for v in usable for axis, dim in enumerate(dims(v.type)) if not isinstance(dim, int)}


def known_items(items: Value) -> list[Value] | None:
    """The items of a list that was made by straight-line code."""
    later: list[Value] = []
    while items.node is not None and items.node.op is ops.list_append:
        items, last = items.node.operands
        later.append(last)
    return [*items.node.operands, *later[::-1]] if items.node is not None and items.node.op is ops.list_new else None


class _Hoister(Rewriter):
    """Leaves the body of a loop one append to each such list, and no read.

    The old body appends to a list that starts empty in each iteration, and the loop carries the length and the last
    item of all that came before. Unless the body appends exactly once, the new items are padded to the most that there
    could be, and go out with a mask. After the loop, the masks pick the real items.
    """

    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.lists = appended_lists(source.main)
        self.before: dict[Node, Sequence[Value]] = {}  # For each read, the length and the last item so far.

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node in self.before:
            length, last = self.before[node]
            if node.op is ops.list_len:
                return [length + ops.list_len(operands[0])]
            structure.require(length + ops.list_len(operands[0]) > 0, IndexError, "list index out of range")
            return _last(operands[0], last)
        chosen = [appended for appended in self.lists.get(node, ()) if not appended.is_scan]
        return self.loop(node, operands, chosen) if chosen else super().node(node, operands)

    def loop(self, node: Node, operands: list[Value], chosen: list[Appended]) -> Sequence[Any]:
        count, initial = len(node.results), operands[1:]
        paddings = {appended.place: self.padding(appended) for appended in chosen if not appended.once}
        for appended in chosen:  # Each gets three more carried values: its masks, its length and its last item.
            start = initial[appended.place]
            items = known_items(start) or []
            last = items[-1] if items else ops.undefined(type=erase(start.type.item))
            initial += [ops.list_new(item=TensorType(_MASK, (None,))), as_value(len(items)), last]
            if not appended.once:
                initial[appended.place] = ops.list_new(item=erase(ops.unsqueeze(paddings[appended.place], axis=0).type))

        def body(*carried: Value) -> list[Value]:
            arguments, extras = list(carried[:count]), [carried[at : at + 3] for at in range(count, len(carried), 3)]
            for appended, (_, *before) in zip(chosen, extras, strict=True):
                arguments[appended.place] = ops.list_new(item=loosen(node.results[appended.place].type.item))
                self.before.update(dict.fromkeys(appended.reads, before))
            condition, *results = self.region(node.regions[0], arguments)
            for appended, (masks, length, last) in zip(chosen, extras, strict=True):
                fresh = results[appended.place]
                if appended.once:
                    item = self.new[appended.appends[0].operands[1]]
                    results += [masks, length + 1, item]
                else:
                    item, mask = _padded(fresh, len(appended.appends), paddings[appended.place])
                    results += [ops.list_append(masks, mask), length + ops.list_len(fresh), *_last(fresh, last)]
                results[appended.place] = ops.list_append(carried[appended.place], item)
            return [condition, *results]

        results = structure.repeat(operands[0], initial, body)
        for appended, masks in zip(chosen, results[count::3], strict=True):
            if not appended.once:
                results[appended.place] = _kept(operands[1 + appended.place], results[appended.place], masks)
        return results[:count]

    def padding(self, appended: Appended) -> Value:
        item = appended.appends[0].operands[1]
        if item.is_scalar:
            return ops.full(0, dtype=NUMBER_DTYPES[item.type.kind], device="cpu")

        def size(dim: Any) -> Any:
            value, axis = appended.sizes[dim]
            return self.new[value] if value.is_scalar else self.new[value].size(axis)

        shape = [dim if isinstance(dim, int) else size(dim) for dim in item.type.shape]
        return ops.full(0, *(ops.apply("maximum", dim, 0) for dim in shape), dtype=item.dtype, device=item.device)


def _last(items: Value, otherwise: Value) -> list[Value]:
    return structure.branch(ops.list_len(items) > 0, lambda: [ops.list_get(items, -1)], lambda: [otherwise])


def _padded(items: Value, most: int, padding: Value) -> tuple[Value, Value]:
    length = ops.list_len(items)
    rows = [
        structure.branch(length > at, lambda at=at: [as_tensor(ops.list_get(items, at))], lambda: [padding])[0]  # type: ignore[misc]
        for at in range(most)
    ]
    stacked = ops.concat(*(ops.unsqueeze(row, axis=0) for row in rows), axis=0)
    return ops.reshape(stacked, most, *padding.shape), ops.cast(ops.iota(most, device="cpu") < length, dtype=_MASK)


def _kept(start: Value, rows: Value, masks: Value) -> Value:
    """`start`, and then the rows that the masks keep."""

    def unpack() -> list[Value]:
        table = ops.list_cat(rows, axis=0)
        places = ops.select(ops.nonzero(ops.list_cat(masks, axis=0) > 0), 0, axis=1)

        def append(at: Value, items: Value) -> list[Value]:
            row = ops.select(table, ops.item(ops.select(places, at, axis=0)), axis=0)
            return [ops.list_append(items, row if isinstance(start.type.item, TensorType) else ops.item(row))]

        return structure.count_up(places.size(0), [start], append)

    return structure.branch(ops.list_len(rows) > 0, unpack, lambda: [start])[0]


def hoist_appends(module: Module) -> Module:
    hoister = _Hoister(module)
    if all(item.is_scan for items in hoister.lists.values() for item in items):
        return module
    return optimise(hoister.run())
