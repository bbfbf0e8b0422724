"""A module takes its inputs to be row-major, and apart from those that it writes. For others it has *variants*.

An input whose axes lie in another order is passed with its axes sorted, and the variant permutes them back. One that
overlaps a written input, or whose gaps matter, becomes a view of a flat tensor in a *pool*: a further input, which is a
list. In the input's own place go ints: its number in the pool, its offset, its sizes and its strides. The tensors
of a list go there too if their orders differ, and then the last int says which order each has.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anabranch.ir import INT, Builder, ListType, Module, TensorType, Type, Value, ops, structure
from anabranch.ir.limits import raised_limits
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import loosen
from anabranch.passes.functions import separate_entries
from anabranch.passes.memory.flow import tensor_in
from anabranch.passes.memory.heap import map_lists


class Passed(NamedTuple):
    """How a variant takes one input."""

    place: int
    order: tuple[int, ...]  # Of its axes, from the largest stride.
    ones: tuple[int, ...]  # Its axes of size 1.
    has_new_axis: bool  # Whether the first of them has a stride of 0, as after NumPy's `a[None]`.
    pool: int | None
    other_orders: tuple[tuple[int, ...], ...]  # Of later tensors of a list.


Variant = tuple[Passed, ...]


def _with_tensors(type_: Any, new: Type) -> Type:
    return ListType(_with_tensors(type_.item, new)) if isinstance(type_, ListType) else new


def _each(value: Value, type_: Any, make: Callable[[Value], Value]) -> Value:
    """Something of this type, whose tensors are made from the items of `value`."""
    if isinstance(type_, TensorType):
        return make(value)
    return map_lists([value], [loosen(type_.item)], [], lambda items: [_each(items[0], type_.item, make)])[0]


def _rebuilt(passed: Passed, type_: Any, given: Value, pools: Sequence[Value]) -> Value:
    """An input of the original module, of this type, from that of the variant."""
    tensor, order = tensor_in(type_), passed.order
    assert tensor is not None

    def unsorted(x: Value, order: Sequence[int] = order) -> Value:
        x = ops.expand(ops.select(x, 0, axis=0), *x.shape) if passed.has_new_axis else x
        return ops.permute(x, dims=tuple(map(order.index, range(len(order)))))

    def view(ints: Value) -> Value:
        number, offset, *rest = (ops.list_get(ints, at) for at in range(2 + 2 * len(order)))
        shape = [known if isinstance(known, int) else size for known, size in zip(tensor.shape, rest, strict=False)]

        def in_one_of(own: Sequence[int], *later: Sequence[int]) -> list[Value]:
            if later:
                is_own = ops.list_get(ints, -1).eq(len(passed.other_orders) - len(later))
                return structure.branch(is_own, lambda: in_one_of(own), lambda: in_one_of(*later))
            axes = [*(shape[axis] for axis in own), *(rest[len(own) + axis] for axis in own)]
            return [unsorted(ops.as_strided(ops.list_get(pools[passed.pool or 0], number), offset, *axes), own)]

        return in_one_of(order, *passed.other_orders)[0]

    def item(ints: Value) -> Value:
        return structure.branch(ops.list_len(ints) > 0, lambda: [view(ints)], lambda: [None])[0]

    if passed.pool is not None:
        return view(given) if type_ is tensor else _each(given, type_, item)
    return given if list(order) == sorted(order) else _each(given, type_, unsorted)


@raised_limits()
def variant_module(module: Module, variant: Variant) -> Module:
    module = separate_entries(module)
    main, rewriter = module.main, Rewriter(module)
    types, pools = [param.type for param in main.params], {}
    for place, order, ones, _, pool, _ in variant:
        tensor = tensor_in(types[place])
        assert tensor is not None
        sorted_type = tensor.with_shape(1 if axis in ones else tensor.shape[axis] for axis in order)
        types[place] = _with_tensors(types[place], sorted_type if pool is None else ListType(INT))
        if pool is not None:
            pools[pool] = ListType(tensor.with_shape([None]))

    def body(*params: Value) -> list[Value]:
        arguments = list(params[: len(types)])
        for passed in variant:
            place = passed.place
            arguments[place] = _rebuilt(passed, main.params[place].type, params[place], params[len(types) :])
        return rewriter.region(main, arguments)

    with Builder(Module(dict(module.functions))) as builder:
        structure.function("main", [*types, *(pools[pool] for pool in sorted(pools))], body)
    return builder.module
