"""Finds which of `passes.memory.variants` the strides and overlaps of a call's inputs need, and adapts the inputs."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from anabranch.errors import InputError
from anabranch.execution.lowering import Lowered
from anabranch.ir import Module, Node, Value, ops
from anabranch.ir.interface.nested import leaves, mapped
from anabranch.passes.memory.aliases import closure
from anabranch.passes.memory.flow import refers, tensor_in, transfers
from anabranch.passes.memory.strides.strided import Strided, channels_last, sorted_axes
from anabranch.passes.memory.variants import Passed, Variant


class _Member(NamedTuple):
    low: int
    high: int
    place: int
    tensor: Any


def _clusters(arrays: Any, inputs: Sequence[Any], places: Collection[int]) -> list[list[_Member]]:
    """The tensors of these inputs, grouped where their spans of memory meet."""
    members = [_Member._make((*arrays.span(x), place, x)) for place in places for x in leaves(inputs[place])]
    groups: list[list[_Member]] = []
    reach = 0
    for member in sorted(members, key=lambda member: member[:2]):
        if member.low == member.high:
            groups.insert(0, [member])
        elif member.low < reach:
            groups[-1].append(member)
        else:
            groups.append([member])
        reach = max(reach, member.high) if member.low < member.high else reach
    return groups


def _are_apart(arrays: Any, values: list[Any]) -> bool:
    """A quick test for the usual call."""
    spans = sorted(map(arrays.span, leaves(values)))
    return all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


def _has_inner_channels(arrays: Any, x: Any) -> bool:
    steps = arrays.strides(x)
    return x.ndim in (4, 5) and steps[1] < steps[2] * x.shape[2]


def _order(arrays: Any, x: Any) -> tuple[int, ...]:
    """An axis that repeats keeps its place. So does one of size 1, but in an image or a permuted tensor."""
    if _has_inner_channels(arrays, x) and Strided(0, x.shape, arrays.strides(x)).is_channels_last():
        return channels_last(x.ndim)
    strides = [abs(stride) for stride in arrays.strides(x)]
    real = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and strides[axis]]
    if x.ndim > 3 or any(strides[a] < strides[b] for a, b in itertools.pairwise(real)):
        real = [axis for axis in range(x.ndim) if strides[axis]]
    return sorted_axes(x.shape, strides, real)


def _mixed_orders(arrays: Any, tensors: Any) -> list[tuple[int, ...]]:
    """The orders in a list, if that of its first tensor does not describe them all."""
    found = [(x, _order(arrays, x)) for x in leaves(tensors)]

    def fits(x: Any, own: Sequence[int]) -> bool:
        return [axis for axis in own if x.shape[axis] > 1] == [axis for axis in found[0][1] if x.shape[axis] > 1]

    return [] if all(itertools.starmap(fits, found)) else list(dict.fromkeys(order for _, order in found))


def _has_open_sizes(x: Value) -> bool:
    return x.is_tensor and not all(isinstance(size, int) for size in x.type.shape)


def _ones(x: Any) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(getattr(x, "shape", ())) if size == 1)


def _may_be(node: Node) -> Value | None:
    """The operand that eager may give back as it is. `contiguous` to another format lies between two permutations."""
    if node.op in (ops.contiguous, ops.watch):
        return node.operands[0]
    inner = node.operands[0].made_by(ops.contiguous) if node.op is ops.permute else None
    first = inner.operands[0].made_by(ops.permute) if inner else None
    return first.operands[0] if first else None


class Variants:
    def __init__(self, source: Module, lowered: Lowered) -> None:
        self.source, self.written, self.ordered = source, set(lowered.written), lowered.ordered
        self._lowered = lowered
        self.inputs = [place for place, param in enumerate(source.main.params) if refers(param)]
        self.dense = {*lowered.written, *lowered.row_major}
        # A call in which one of these has an axis of size 1, other than its first, gets a variant that knows it.
        self.sized = [p for p, x in enumerate(source.main.params) if lowered.ones_matter and _has_open_sizes(x)]
        self.watched = sorted({*self.dense, *lowered.ordered, *self.sized})
        self.images = [place for place in lowered.ordered if self._rank(place) in (4, 5)]

    @functools.cached_property
    def passed(self) -> set[int]:
        """The results that may be an input itself, and not just a view of it."""
        later, main = defaultdict[Value, list[Value]](list), self.source.main
        held = list(enumerate(main.results))
        for node in self.source.walk():
            same = [(node.result, x)] if (x := _may_be(node)) is not None else []
            for target, source in (*transfers(node, self.source), *same):
                later[source].append(target)
            held += [(node.attrs["result"], node.operands[0])] if node.op is ops.store else []
        given = closure(main.params, later)
        return {place for place, value in held if value in given}

    @functools.cached_property
    def _with_history(self) -> set[int]:
        """The inputs whose gradient history may matter."""
        if self._lowered.sees_history:
            return set(self.inputs)
        from anabranch.autodiff import Flow

        params = self._lowered.module.main.params
        reached = Flow(self._lowered.module, [True] * len(params)).values
        return {place for place in self.inputs if params[place] in reached}.union(self._lowered.tracked)

    def _rank(self, place: int) -> int:
        return tensor_in(self.source.main.params[place].type).rank  # type: ignore[union-attr]

    def adapt(self, arrays: Any, inputs: Sequence[Any]) -> tuple[Variant, list[Any]] | None:
        """The variant that this call needs and the inputs for that, or None if the module itself serves."""
        is_dense = all(map(arrays.is_contiguous, leaves([inputs[place] for place in self.watched])))
        suspects = () if is_dense else self.watched
        strided = [place for place in suspects if not all(map(arrays.is_contiguous, leaves(inputs[place])))]
        for place in self.images:
            if place not in strided and any(_has_inner_channels(arrays, x) for x in leaves(inputs[place])):
                strided.append(place)
        may_overlap = self.written and not _are_apart(arrays, [inputs[place] for place in self.inputs])
        shared = self._overlapping(arrays, inputs, set()) if may_overlap else set()
        has_ones = [place for place in self.sized if any(axis > 0 for axis in _ones(inputs[place]))]
        strided += [place for place in has_ones if place not in strided]
        if not strided and not shared:
            return None
        orders = {place: _order(arrays, next(leaves(inputs[place]))) for place in {*strided, *shared}}
        changed = list(inputs)
        for place in strided:
            changed[place] = mapped(lambda x, order=orders[place]: arrays.permuted(x, order), inputs[place])  # type: ignore[misc]
        gapped = {p for p in self.dense.intersection(strided) if not all(map(arrays.is_contiguous, leaves(changed[p])))}
        lists = (place for place in strided if place in self.ordered and type(inputs[place]) is list)
        mixed = {place: found for place in lists if (found := _mixed_orders(arrays, inputs[place]))}
        gapped.update(mixed)
        if not gapped.isdisjoint(self.written):
            shared = self._overlapping(arrays, inputs, gapped & self.written)
        is_row_major = not (shared or gapped) and all(list(order) == sorted(order) for order in orders.values())
        if is_row_major and not has_ones:
            return None
        read = gapped.difference(shared, self.written, mixed)
        without_repeats = functools.partial(self._without_repeats, arrays)
        inputs = [mapped(without_repeats, x) if place in read else x for place, x in enumerate(inputs)]
        numbers, pools = self._pool(arrays, inputs, changed, shared, gapped - shared, mixed)
        variant = []
        for place in sorted({*orders, *shared, *self.ordered, *self.sized}):
            order, ones = orders.get(place, tuple(range(self._rank(place)))), _ones(inputs[place])
            ones = () if is_row_major and ones == (0,) and place not in orders else ones  # As without a variant.
            has_new_axis = place in orders and 0 in ones and not order[0] and not arrays.strides(inputs[place])[0]
            others = tuple(mixed.get(place, ())[1:])
            variant.append(Passed(place, order, ones, has_new_axis, numbers.get(place), others))
        return tuple(variant), [*changed, *pools]

    def _without_repeats(self, arrays: Any, x: Any) -> Any:
        made = arrays.without_repeats(x)
        if made is not x and any(node.op is ops.stride for node in self.source.walk()):
            raise InputError("an expanded leaf that requires grad goes to code that reads strides; expand it inside")
        return made

    def _overlapping(self, arrays: Any, inputs: Sequence[Any], found: set[int]) -> set[int]:
        """These inputs, and all whose spans of memory meet one of theirs or a written one's."""
        groups = [{x.place for x in group} for group in _clusters(arrays, inputs, self.inputs) if len(group) > 1]
        # A list joins the pool whole, and brings along what its other items overlap.
        while more := [group for group in groups if not group <= found and group & (found | self.written)]:
            found = found.union(*more)
        return found

    def _pool(
        self,
        arrays: Any,
        inputs: Sequence[Any],
        changed: list[Any],
        shared: set[int],
        apart: set[int],
        mixed: Mapping[int, list[tuple[int, ...]]],
    ) -> tuple[dict[int, int], list[list[Any]]]:
        """Put ints in the places of these inputs. Gives the number of each one's pool, and the pools."""
        types: dict[int, Any] = {place: tensor_in(self.source.main.params[place].type) for place in shared | apart}
        keys = {place: (type_.dtype, type_.device, place in shared) for place, type_ in sorted(types.items())}
        pools: dict[Any, list[Any]] = {key: [] for key in keys.values()}
        ints: dict[tuple[int, int], list[int]] = {}
        alone = [[member] for group in _clusters(arrays, inputs, apart) for member in group]
        for group in _clusters(arrays, inputs, shared) + alone:
            low, high, key = group[0].low, max(member.high for member in group), keys[group[0].place]
            if any(keys[member.place] != key for member in group):
                raise InputError("arguments of different dtypes overlap in memory, and one of them is written")
            for *_, place, x in group:
                offset = (arrays.address(x) - low) // x.itemsize if high > low else 0
                ints[place, id(x)] = [len(pools[key]), offset, *x.shape, *arrays.strides(x)]
                ints[place, id(x)] += [mixed[place].index(_order(arrays, x))] if place in mixed else []
            members = [member.tensor for member in group]
            if arrays.needs_gradient(members) and self._with_history.isdisjoint(member.place for member in group):
                members = list(map(arrays.detached, members))
            pools[key].append(arrays.shared_base(members, low, high) if high > low else arrays.blank(members[0], 0))

        def described(place: int, value: Any) -> list[Any]:
            if type(value) is list:
                return [described(place, item) for item in value]
            return [] if value is None else ints[place, id(value)]

        for place in keys:
            changed[place] = described(place, inputs[place])
        return {place: list(pools).index(key) for place, key in keys.items()}, list(pools.values())
