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
from anabranch.ir import DType, Module, Node, Region, TensorType, Value, ops, sizes, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import dims, erase

Sizes = Mapping[Any, tuple[Value, int]]  # For a symbolic size, a value and the axis that has it.


@dataclass(frozen=True)
class Appended:
    """A carried list that starts with known items, and that the body does nothing with but these appends."""

    place: int
    appends: list[Node]
    once: bool  # Whether there is one append, which every iteration runs.
    sizes: Sizes  # Those known before the loop.


def appended_lists(main: Region) -> dict[Node, list[Appended]]:
    """For each loop, the lists whose new items all have one shape."""
    users: dict[Value, list[tuple[Node | None, int | None]]] = defaultdict(list)  # With the position of a yield.
    for node in main.walk():
        for operand in node.operands:
            users[operand].append((node, None))
        for region in node.regions:
            for place, result in enumerate(region.results):
                users[result].append((node, place))

    def appends_of(loop: Node, place: int) -> list[Node]:
        body = loop.regions[0]
        chain, appends, branches = [body.params[place]], [], []
        for value in chain:
            for user, position in users[value]:
                if user is not None and user.op is ops.list_append:
                    appends.append(user)
                    chain.append(user.result)
                elif user is not None and user.op is ops.if_ and position is not None:
                    branches += [region.results[position] for region in user.regions]
                    chain += [user.results[position]] * (user.results[position] not in chain)
                elif user is not loop or position != place + 1:
                    return []
        return appends if {*branches, body.results[place + 1]} <= set(chain) else []

    def visit(region: Region, outer: ChainMap[Any, tuple[Value, int]]) -> Iterator[tuple[Node, Appended]]:
        known = outer.new_child(_sizes(region.params))
        for node in region.nodes:
            for place, initial in enumerate(node.operands[1:] if node.op is ops.loop else ()):
                if known_items(initial) is None or not (appends := appends_of(node, place)):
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
                    yield node, Appended(place, appends, once, dict(known))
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
    """Turns conditional or repeated appends into one append per iteration.

    The body appends to a list that starts empty in each iteration. What it holds is padded to the most that it could
    hold, and goes out with a mask. After the loop, the mask picks the real items.
    """

    def __init__(self, source: Module) -> None:
        super().__init__(source)
        self.lists = appended_lists(source.main)

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        chosen = [appended for appended in self.lists.get(node, ()) if not appended.once]
        if not chosen:
            return super().node(node, operands)
        count, initial = len(node.results), operands[1:]
        paddings = [self.padding(appended) for appended in chosen]
        masks = [ops.list_new(item=TensorType(DType.bool, (None,))) for _ in chosen]
        for appended, padding in zip(chosen, paddings, strict=True):
            initial[appended.place] = ops.list_new(item=erase(ops.unsqueeze(padding, axis=0).type))

        def body(*carried: Value) -> list[Value]:
            arguments = list(carried[:count])
            for appended in chosen:
                arguments[appended.place] = ops.list_new(item=erase(node.results[appended.place].type.item))
            condition, *results = self.region(node.regions[0], arguments)
            for appended, padding, old_masks in zip(chosen, paddings, carried[count:], strict=True):
                rows, mask = _padded(results[appended.place], len(appended.appends), padding)
                results[appended.place] = ops.list_append(carried[appended.place], rows)
                results.append(ops.list_append(old_masks, mask))
            return [condition, *results]

        results = structure.repeat(operands[0], initial + masks, body)
        for appended, all_masks in zip(chosen, results[count:], strict=True):
            results[appended.place] = _kept(operands[1 + appended.place], results[appended.place], all_masks)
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


def _padded(items: Value, most: int, padding: Value) -> tuple[Value, Value]:
    length = ops.list_len(items)
    rows = [
        structure.branch(length > at, lambda at=at: [as_tensor(ops.list_get(items, at))], lambda: [padding])[0]  # type: ignore[misc]
        for at in range(most)
    ]
    stacked = ops.concat(*(ops.unsqueeze(row, axis=0) for row in rows), axis=0)
    return ops.reshape(stacked, most, *padding.shape), ops.iota(most, device="cpu") < length


def _kept(start: Value, rows: Value, masks: Value) -> Value:
    """`start`, and then the rows that the masks keep."""

    def unpack() -> list[Value]:
        table = ops.list_cat(rows, axis=0)
        places = ops.select(ops.nonzero(ops.list_cat(masks, axis=0)), 0, axis=1)

        def append(at: Value, items: Value) -> list[Value]:
            row = ops.select(table, ops.item(ops.select(places, at, axis=0)), axis=0)
            return [ops.list_append(items, row if isinstance(start.type.item, TensorType) else ops.item(row))]

        return structure.count_up(places.size(0), [start], append)

    return structure.branch(ops.list_len(rows) > 0, unpack, lambda: [start])[0]


def hoist_appends(module: Module) -> Module:
    hoister = _Hoister(module)
    return module if all(item.once for items in hoister.lists.values() for item in items) else hoister.run()
