"""Gives results the aliasing and the strides that they have in eager, whatever memory the back end left them in."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from anabranch.errors import CaptureError
from anabranch.ir.interface.nested import all_leaves, leaves, mapped
from anabranch.passes.memory.origins import DETACHED, MOVED, PERHAPS_A_COPY, UNRECORDED, UNSHARED, VIEWED
from anabranch.passes.memory.sharing import Sharing


def copy_inputs(sharing: Sharing, arrays: Any, results: list[Any], inputs: Sequence[Any]) -> None:
    """Copy the results that are inputs themselves."""
    for place, numbers in sharing.passed:
        given = set(map(id, leaves([inputs[number] for number in numbers])))
        results[place] = mapped(lambda x, given=given: arrays.clone(x) if id(x) in given else x, results[place])  # type: ignore[misc]


def separate(sharing: Sharing, arrays: Any, results: list[Any], inputs: Sequence[Any]) -> None:
    """Copy the results that share memory with anything."""
    for place in sharing.constants:
        results[place] = mapped(arrays.clone, results[place])
    if sharing.suspects and (sharing.shared or len(sharing.suspects) > 1 or type(results[sharing.suspects[0]]) is list):
        _unshare(arrays, results, sharing.suspects, [x for place in sharing.shared for x in leaves(inputs[place])])


def _unshare(arrays: Any, results: list[Any], places: Sequence[int], fixed: Sequence[Any]) -> None:
    """Copy the tensors at these places of the results, as far as they overlap each other or the `fixed` tensors."""
    mine = [x for place in places for x in leaves(results[place])]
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
            results[place] = mapped(lambda _: next(new), results[place])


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
        offset = first
        strides = [other - first if size > 1 else 1 for size, other in zip(shape, others, strict=True)]
    return arrays.view(base, offset, shape, strides)


class _Found(NamedTuple):
    """One traced tensor among the results."""

    place: int
    path: tuple[int, ...]  # Its positions, if the result is a list or a list of lists.
    origin: int
    kind: int
    offset: int
    strides: Sequence[int]
    computed: Any
    base: Any  # The input that it lies in, or None.

    def get(self, results: list[Any]) -> Any:
        return functools.reduce(operator.getitem, self.path, results[self.place])

    def set(self, results: list[Any], value: Any) -> None:
        *outer, last = self.place, *self.path
        functools.reduce(operator.getitem, outer, results)[last] = value

    def set_alias(self, arrays: Any, results: list[Any], alias: Any) -> None:
        self.set(results, arrays.detached(alias) if self.kind & (DETACHED | UNRECORDED) else alias)

    def within(self, arrays: Any, base: Any) -> Any:
        return _view_of(arrays, base, self.computed.shape, self.offset, self.strides) if self.kind & MOVED else base


def _traces(value: Any, trace: Sequence[Any], path: tuple[int, ...] = ()) -> Iterator[tuple[Any, Any, Sequence[Any]]]:
    """Each tensor of a result, with its positions and its own part of the trace."""
    if type(value) is not list:
        yield path, value, trace
        return
    for position, (item, *own) in enumerate(zip(value, *trace, strict=False)):
        yield from _traces(item, own, (*path, position))


class Origins:
    """Rebuilds aliases and strides from the origins that a module reports: see `passes.memory.origins`."""

    def __init__(self, origins: Sequence[tuple[int, int]], end: int) -> None:
        starts = [*(start for _, start in origins), end]
        self.traced = [(place, start, starts[k + 1]) for k, (place, start) in enumerate(origins)]

    def take(self, results: list[Any], inputs: Sequence[Any]) -> list[_Found]:
        """Take the views of inputs out of the results, so that nobody copies them. Gives the work left to `restore`."""
        found, items = [], functools.cache(lambda number: all_leaves(inputs[number]))
        for place, start, end in self.traced:
            if results[place] is None or results[start] is None:
                continue
            results[place] = mapped(lambda x: x, results[place])  # New lists, which `set` may change.
            for path, computed, (origin, kind, offset, *strides) in _traces(results[place], results[start:end]):
                if computed is None:
                    continue
                if origin == UNSHARED or (kind & MOVED and 0 in computed.shape):
                    origin, kind = UNSHARED, 0
                position, number = divmod(origin, len(inputs)) if origin >= 0 else (0, None)
                base = None if number is None else inputs[number]
                if type(base) is list:
                    base = items(number)[position]
                origin = UNSHARED if base is None and origin >= 0 else origin
                found.append(_Found(place, path, origin, kind, offset, strides, computed, base))
                if base is not None:
                    found[-1].set(results, None)
        return found

    def restore(self, arrays: Any, results: list[Any], found: list[_Found], record: Callable[[], Any] = bool) -> None:
        """`record` gives the results their histories, once they lie where they should."""
        groups: dict[Any, list[_Found]] = defaultdict(list)
        for number, each in enumerate(found):
            if each.base is None:
                groups[number if each.origin == UNSHARED else each.origin].append(each)
            else:
                each.set_alias(arrays, results, each.within(arrays, each.base))
        for first, *others in groups.values():
            if others:
                _share(arrays, results, [first, *others])
            else:
                first.set(results, _alone(arrays, first, first.get(results)))
        record()
        for each in found:
            if each.kind & (UNRECORDED | DETACHED) == UNRECORDED:
                x = each.get(results)
                if getattr(x if each.base is None else each.base, "requires_grad", False):
                    each.set(results, arrays.unrecorded_view(x))


def _alone(arrays: Any, found: _Found, x: Any) -> Any:
    return arrays.laid_out(x, tuple(found.strides)) if found.kind & MOVED else arrays.contiguous(x)


def _share(arrays: Any, results: list[Any], members: list[_Found]) -> None:
    """Make these results, which lie in one storage of the program's own, views of one tensor."""
    if any(each.kind & PERHAPS_A_COPY for each in members):
        raise CaptureError(
            "a tensor and a `reshape` or `contiguous` of it are both results, and whether they share memory "
            "depends on strides that the graph does not know\nhint: call `.clone()` on one of them"
        )
    members.sort(key=lambda each: each.kind & VIEWED)
    values = [each.get(results) for each in members]
    if members[0].kind & VIEWED:
        ends = (
            each.offset + sum((size - 1) * step for size, step in zip(x.shape, each.strides, strict=True))
            for x, each in zip(values, members, strict=True)
        )
        base = arrays.blank(values[0], max(ends) + 1)
        for x, each in zip(values, members, strict=True):
            cut = tuple(slice(None if step else 1) for step in each.strides)  # An expanded axis is written once.
            arrays.view(base, each.offset, x[cut].shape, each.strides)[...] = x[cut]
    else:
        base = _alone(arrays, members[0], values[0])
    for x, each in zip(values, members, strict=True):
        alias = arrays.view(base, each.offset, x.shape, each.strides) if each.kind & VIEWED else base
        each.set_alias(arrays, results, alias)
