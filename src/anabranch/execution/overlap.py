"""Arguments that overlap a written one, or whose strides matter: the module then takes the memory behind them.

Each such input becomes a view of a flat tensor in a *pool*, which is a further input: a list of them. In the input's
own place go ints: for each tensor its number in the pool, its offset, its sizes and its strides.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from anabranch.errors import InputError
from anabranch.execution.results import tensors
from anabranch.ir import INT, Builder, ListType, Module, TensorType, Value, ops, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.room import room
from anabranch.ir.types import loosen
from anabranch.passes.functions import separate_entries
from anabranch.passes.memory.flow import tensor_in
from anabranch.passes.memory.strided import Strided


class Member(NamedTuple):
    low: int
    high: int
    place: int
    tensor: Any


class Pooled(NamedTuple):
    place: int
    order: tuple[int, ...]  # Of its axes, from the largest stride.
    pool: int


def _members(arrays: Any, inputs: Sequence[Any], places: Sequence[int]) -> list[Member]:
    return [Member._make((*arrays.span(x), place, x)) for place in places for x in tensors(inputs[place])]


def _are_apart(arrays: Any, inputs: Sequence[Any], places: Sequence[int]) -> bool:
    """The quick test that nearly every call passes: no two spans of memory meet."""
    spans: list[tuple[int, int]] = []
    for place in places:
        if type(value := inputs[place]) is list:
            spans += map(arrays.span, tensors(value))
        elif value is not None:
            spans.append(arrays.span(value))
    reach = 0
    for low, high in sorted(spans):
        if low < reach and low < high:
            return False
        reach = high if low < high else reach
    return True


def clusters(arrays: Any, inputs: Sequence[Any], places: Sequence[int]) -> list[list[Member]]:
    """The tensors of these inputs, grouped where their spans of memory meet."""
    members = _members(arrays, inputs, places)
    groups: list[list[Member]] = []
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


def _really_overlap(arrays: Any, group: Sequence[Member]) -> bool:
    """Whether two of them share an element, and do not just interleave."""
    if len({member.tensor.itemsize for member in group}) > 1:
        return True
    found = []
    for member in group:
        x, addresses = member.tensor, np.array(arrays.address(member.tensor))
        for size, stride in zip(x.shape, arrays.strides(x), strict=True):
            addresses = addresses[..., None] + np.arange(size) * stride * x.itemsize
        found.append(np.unique(addresses))
    return len(np.unique(np.concatenate(found))) < sum(map(len, found))


def clashing(
    arrays: Any, inputs: Sequence[Any], places: Sequence[int], written: Sequence[int], exactly: bool
) -> set[int]:
    """The inputs whose spans of memory meet a written one's. `exactly`, they must share an element."""
    found: set[int] = set()
    if not written or _are_apart(arrays, inputs, places):
        return found
    groups = [group for group in clusters(arrays, inputs, places) if len(group) > 1]
    while True:  # A list joins the pool whole, and brings along what its other items overlap.
        before = len(found)
        for group in groups:
            own = {member.place for member in group}
            if not own.isdisjoint([*written, *found]) and (not exactly or _really_overlap(arrays, group)):
                found |= own
        if len(found) == before:
            return found


def pool_inputs(
    arrays: Any, module: Module, inputs: Sequence[Any], places: Collection[int], written: Collection[int]
) -> tuple[tuple[Pooled, ...], list[Any]]:
    """Which variant of the module this call needs, and the inputs for that."""
    types: dict[int, Any] = {place: tensor_in(module.main.params[place].type) for place in places}
    keys = {place: (type_.dtype, type_.device, place in written) for place, type_ in types.items()}
    pools: dict[Any, list[Any]] = {keys[place]: [] for place in sorted(places)}
    ints: dict[tuple[int, int], list[int]] = {}
    apart = [[member] for member in _members(arrays, inputs, [place for place in places if place not in written])]
    for group in clusters(arrays, inputs, [place for place in places if place in written]) + apart:
        low, high, key = group[0].low, max(member.high for member in group), keys[group[0].place]
        if any(keys[member.place] != key for member in group):
            raise InputError("arguments of different dtypes overlap in memory, and one of them is written")
        for *_, place, x in group:
            offset = (arrays.address(x) - low) // x.itemsize if high > low else 0
            ints[place, id(x)] = [len(pools[key]), offset, *x.shape, *arrays.strides(x)]
        members = [member.tensor for member in group]
        pools[key].append(arrays.shared_base(members, low, high) if high > low else arrays.blank(members[0], 0))
    changed, variant = list(inputs), []
    for place in sorted(places):
        value = inputs[place]
        if type(value) is list and not all(isinstance(item, arrays.Tensor) for item in value):
            raise InputError(
                "tensors that overlap a written one may be in a list, but not beside None or nested deeper"
            )
        changed[place] = [number for x in tensors(value) for number in ints[place, id(x)]]
        strides = arrays.strides(next(tensors(value)))
        order = tuple(sorted(range(len(strides)), key=lambda axis: -(strides[axis] or 1 << 62)))
        variant.append(Pooled(place, order, list(pools).index(keys[place])))
    return tuple(variant), [*changed, *pools.values()]


def _view(pool: Value, ints: Value, start: Any, tensor: TensorType, order: Sequence[int]) -> Value:
    number, offset, *rest = (ops.list_get(ints, start + at) for at in range(2 + 2 * tensor.rank))
    shape = [known if isinstance(known, int) else size for known, size in zip(tensor.shape, rest, strict=False)]
    view = Strided(offset, [shape[axis] for axis in order], [rest[tensor.rank + axis] for axis in order])
    x = ops.gather_view(ops.list_get(pool, number), view.places(tensor.device))
    return ops.permute(x, dims=tuple(map(order.index, range(tensor.rank))))


@room()
def pooled_module(module: Module, variant: Sequence[Pooled]) -> Module:
    module = separate_entries(module)
    main, rewriter = module.main, Rewriter(module)
    types, pools = [param.type for param in main.params], {}
    for place, _, pool in variant:
        pools[pool] = ListType(tensor_in(types[place]).with_shape([None]))  # type: ignore[union-attr]
        types[place] = ListType(INT)

    def argument(params: Sequence[Value], place: int, order: Sequence[int], pool: int) -> Value:
        type_, ints, source = main.params[place].type, params[place], params[len(types) + pool]
        if isinstance(type_, TensorType):
            return _view(source, ints, 0, type_, order)
        width = 2 + 2 * type_.item.rank
        return structure.count_up(
            ops.list_len(ints) // width,
            [ops.list_new(item=loosen(type_.item))],
            lambda i, items: [ops.list_append(items, _view(source, ints, i * width, type_.item, order))],
        )[0]

    def body(*params: Value) -> list[Value]:
        arguments = list(params[: len(types)])
        for pooled in variant:
            arguments[pooled.place] = argument(params, *pooled)
        return rewriter.region(main, arguments)

    with Builder(Module(dict(module.functions))) as builder:
        structure.function("main", [*types, *(pools[pool] for pool in sorted(pools))], body)
    return builder.module
