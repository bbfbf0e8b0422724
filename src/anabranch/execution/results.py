"""Gives results the aliasing that they have in eager, whatever memory the back end left them in."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import Module, Value, ops
from anabranch.passes.memory.aliases import closure
from anabranch.passes.memory.flow import CALLS, LIST_OPS, refers, transfers
from anabranch.passes.memory.origins import DETACHED, MOVED, PERHAPS_A_COPY, UNSHARED

# A back end may answer these with the memory of an operand, or of the first.
_ANY_OPERAND = {ops.update, ops.concat, ops.list_stack, ops.list_cat, ops.custom_gradient}
_FIRST_OPERAND = {ops.cast, ops.to_device, ops.index, ops.index_put, ops.flip, ops.sum_to, ops.scan, ops.keep_history}


def tensors(value: Any) -> Iterator[Any]:
    """The tensors of an input or result that is a tensor, lists of them, or undefined."""
    if type(value) is list:
        for item in value:
            yield from tensors(item)
    elif value is not None:
        yield value


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is list:
        return [mapped(change, item) for item in value]
    return None if value is None else change(value)


class Sharing:
    """Which results of a pure module may share memory with a constant, with which inputs, and with each other."""

    def __init__(self, module: Module) -> None:
        sources: dict[Value, list[Value]] = defaultdict(list)
        for node in module.walk():
            for target, source in transfers(node, module):
                sources[target].append(source)
            if node.op in _ANY_OPERAND:
                sources.update(dict.fromkeys(node.results, list(filter(refers, node.operands))))
            elif node.op.view or node.op in _FIRST_OPERAND or (node.op is ops.reduce and not node.attrs["axes"]):
                sources[node.result] = node.operands[:1]
        places = {param: place for place, param in enumerate(module.main.params)}
        self.reached = {
            place: closure([result], sources) for place, result in enumerate(module.main.results) if refers(result)
        }
        self.inputs = {place: {places[x] for x in found if x in places} for place, found in self.reached.items()}
        self.constant = {place for place, found in self.reached.items() if any(map(_is_constant, found))}
        self.lists = {place for place in self.reached if module.main.results[place].is_list}

    def suspects(self, places: Sequence[int]) -> list[int]:
        """Those of these results that may share memory with an input, with one another, or among their items."""
        counts = Counter(value for place in places for value in self.reached[place] if not _only_passes(value))
        return [
            place
            for place in places
            if self.inputs[place] or place in self.lists or any(counts[value] > 1 for value in self.reached[place])
        ]


def _only_passes(value: Value) -> bool:
    return value.node is not None and (value.node.op is ops.undefined or value.node.op in CALLS | LIST_OPS)


def _is_constant(value: Value) -> bool:
    node = value.node
    return node is not None and (node.op is ops.constant or (node.op is ops.full and not value.rank))


def unshare(arrays: Any, row: list[Any], places: Sequence[int], fixed: Sequence[Any]) -> None:
    """Copy the tensors at these places of the row, as far as they overlap each other or the `fixed` tensors."""
    mine = [x for place in places for x in tensors(row[place])]
    if not mine:
        return
    spans = [(*arrays.span(x), number) for number, x in enumerate(mine)] + [(*arrays.span(x), -1) for x in fixed]
    spans.sort()
    clashes, reach, holder = set(), 0, -1
    for low, high, number in spans:
        if low < reach:
            clashes.add(number if number >= 0 else holder)
        if high > reach and (number < 0 or low >= reach):
            reach, holder = high, number
    # Empty tensors overlap nothing, yet one object is still not two.
    seen = set(map(id, fixed))
    for number, x in enumerate(mine):
        if id(x) in seen:
            clashes.add(number)
        seen.add(id(x))
    if clashes - {-1}:
        new = iter([arrays.clone(x) if number in clashes else x for number, x in enumerate(mine)])
        for place in places:
            row[place] = mapped(lambda _: next(new), row[place])


def _dense(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _view_of(arrays: Any, base: Any, shape: Sequence[int], offset: int, strides: Sequence[int]) -> Any:
    """The offset and strides count the elements of `base` in row-major order."""
    if not arrays.is_contiguous(base):
        axes = list(zip(base.shape, arrays.strides(base), _dense(base.shape), strict=True))
        first, *others = (
            sum(flat // inner % size * step for size, step, inner in axes)
            for flat in (offset, *(offset + s for s in strides))
        )
        offset, strides = first, [other - first for other in others]
    return arrays.view(
        base, offset, shape, [step if size > 1 else 1 for size, step in zip(shape, strides, strict=True)]
    )


class Origins:
    """Rebuilds aliases from the origins that a module reports: see `passes.memory.origins`."""

    def __init__(self, module: Module, origins: Sequence[tuple[int, int]], end: int) -> None:
        starts = [*(start for _, start in origins), end]
        self.traced = [(place, start, starts[k + 1]) for k, (place, start) in enumerate(origins)]
        self.is_list = [result.is_list for result in module.main.results]

    def take(self, arrays: Any, row: list[Any], inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
        """Take the views of inputs out of the row, so that nobody copies them. Gives the work left to `restore`."""
        found = []
        for place, start, end in self.traced:
            if row[place] is None or row[start] is None:
                continue
            if self.is_list[place]:
                row[place] = list(row[place])
                entries = [(row[place], at, trace) for at, trace in enumerate(zip(*row[start:end], strict=True))]
            else:
                entries = [(row, place, tuple(row[start:end]))]
            for holder, at, (origin, kind, *view) in entries:
                computed, base = holder[at], None
                if origin < 0 and len(self.traced) == len(entries) == 1:
                    continue
                if computed is None or origin == UNSHARED or (kind & MOVED and 0 in computed.shape):
                    continue
                if origin >= 0:
                    item, number = divmod(origin, len(inputs))
                    base = inputs[number][item] if type(inputs[number]) is list else inputs[number]
                    if base is None:
                        continue
                    holder[at] = None if not getattr(computed, "requires_grad", False) else computed
                found.append((place, None if holder is row else at, origin, kind, view, computed, base))
        return found

    def restore(self, arrays: Any, row: list[Any], found: list[tuple[Any, ...]]) -> None:
        """To be called after the writes to the inputs, whose views then have the right history."""

        def get(place: int, at: int | None) -> Any:
            return row[place] if at is None else row[place][at]

        def set_(place: int, at: int | None, kind: int, alias: Any, computed: Any) -> None:
            holder, key = (row, place) if at is None else (row[place], at)
            holder[key] = arrays.with_history_of(alias, computed, kind & DETACHED)

        groups: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
        for place, at, origin, kind, view, computed, base in found:
            if base is None:
                groups[origin].append((place, at, kind, view))
            else:
                alias = _view_of(arrays, base, computed.shape, view[0], view[1:]) if kind & MOVED else base
                set_(place, at, kind, alias, computed)
        for members in groups.values():
            if len(members) == 1:
                continue
            if any(kind & PERHAPS_A_COPY for _, _, kind, _ in members):
                raise CaptureError(
                    "a tensor and a `reshape` or `contiguous` of it are both results, and whether they share memory "
                    "depends on strides that the graph does not know\nhint: call `.clone()` on one of them"
                )
            members.sort(
                key=lambda member: (member[2] & MOVED, not member[2] & DETACHED if member[2] & MOVED else member[2])
            )
            values = [get(*member[:2]) for member in members]
            base = values[0]
            if members[0][2] & MOVED:
                ends = (
                    view[0] + sum((size - 1) * step for size, step in zip(x.shape, view[1:], strict=True))
                    for x, (*_, view) in zip(values, members, strict=True)
                )
                base = arrays.blank(base, max(ends) + 1)
                for x, (*_, view) in zip(values, members, strict=True):
                    cut = tuple(slice(None if step else 1) for step in view[1:])  # An expanded axis is written once.
                    _view_of(arrays, base, x[cut].shape, view[0], view[1:])[...] = x[cut]
            for x, (place, at, kind, view) in zip(values, members, strict=True):
                set_(place, at, kind, _view_of(arrays, base, x.shape, view[0], view[1:]) if kind & MOVED else base, x)
