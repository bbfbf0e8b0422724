"""Adjoints: the gradient that has reached a value, if any has.

PyTorch leaves a gradient that nothing contributes to as None, and skips the operations behind it. Zeros would not do,
because zero times infinity is NaN. So an adjoint has a flag, known now or at run time, and is undefined without it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anabranch.ir import BOOL, ListType, Type, Value, ops, structure
from anabranch.ir.types import loosen


@dataclass(frozen=True, eq=False)
class Adjoint:
    """Of a tensor: one part, of its shape. Of a list: a list for each part of the items' adjoints, and their flags."""

    parts: tuple[Value, ...]
    live: Any = True  # True, or a bool value.
    is_dense: bool = False  # Of a list: every item's flag is known to be true.

    @property
    def tensor(self) -> Value:
        (only,) = self.parts
        return only

    def assumed(self) -> Adjoint:
        """This adjoint, in code that runs only where it is live."""
        return replace(self, live=True)

    def item(self, position: Any) -> Adjoint:
        found = get_item(self.parts, position)
        return found.assumed() if self.is_dense else found


def part_types(type_: Type) -> list[Type]:
    if isinstance(type_, ListType):
        return [*map(ListType, part_types(type_.item)), ListType(BOOL)]
    return [type_]


def depth(type_: Type) -> int:
    """How many lists enclose the tensors."""
    return len(part_types(type_)) - 1


def flat_types(type_: Type) -> list[Type]:
    """The loose types of the values that `flatten` gives."""
    return [*map(loosen, part_types(type_)), BOOL]


def flatten(adjoint: Adjoint | None, types: Sequence[Type]) -> list[Any]:
    """The parts, which have these `types`, and then the flag."""
    if adjoint is None:
        return [*(ops.undefined(type=type_) for type_ in types), False]
    return [*adjoint.parts, adjoint.live]


def unflatten(values: Iterator[Any], type_: Type) -> Adjoint | None:
    """Take the adjoint of a value of this type from `values`."""
    *parts, live = [next(values) for _ in flat_types(type_)]
    return None if ops.known(live) is False else Adjoint(tuple(parts), ops.known(live))


def zeros_like(x: Value) -> Value:
    return ops.full(0, *x.shape, dtype=x.dtype, device=x.device)


def parts_or(adjoint: Adjoint | None, default: Callable[[], Sequence[Value]]) -> list[Value]:
    if adjoint is None:
        return list(default())
    return structure.branch(adjoint.live, lambda: adjoint.parts, default)


def tensor_or_zeros(adjoint: Adjoint | None, x: Value) -> Value:
    return parts_or(adjoint, lambda: [zeros_like(x)])[0]


def add(old: Adjoint | None, new: Adjoint | None, is_seldom_dead: bool = False) -> Adjoint | None:
    """If `old` `is_seldom_dead`, the sum stays outside the branch on its flag, where it can fuse with other work."""
    if old is None or new is None:
        return old or new
    if is_seldom_dead and old.live is not True and new.live is True and new.parts[0].is_tensor:
        x, shape = new.tensor, new.tensor.shape
        (so_far,) = parts_or(old, lambda: [ops.full(-0.0, *shape, dtype=x.dtype, device=x.device)])
        return Adjoint((so_far + x,))
    if new.live is not True:

        def total() -> list[Any]:
            return flatten(add(old, new.assumed(), is_seldom_dead), ())

        *parts, live = structure.branch(new.live, total, lambda: flatten(old, ()))
        return Adjoint(tuple(parts), True if old.live is True else live)
    return Adjoint(tuple(structure.branch(old.live, lambda: _sum(old.parts, new.parts), lambda: new.parts)))


def _sum(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
    a, b = first[0], second[0]
    if a.is_list:
        return structure.count_up(ops.list_len(b), first, lambda i, *parts: add_item(parts, i, get_item(second, i)))
    return [a + b]


def dead_items(type_: ListType, count: Any) -> list[Value]:
    """The parts of the adjoint of a list that has `count` items, none of them live."""
    empty = [ops.list_new(item=part) for part in [*part_types(type_.item), BOOL]]
    return structure.count_up(count, empty, lambda i, *parts: each(ops.list_append, parts, item=None))


def each(op: Any, parts: Sequence[Value], *where: Any, item: Adjoint | None) -> list[Value]:
    """Put an item's adjoint in the adjoint of a list, with `list_set`, `list_append` or `list_insert`."""
    values = flatten(item, [part.type.item for part in parts[:-1]])
    return [op(part, *where, value) for part, value in zip(parts, values, strict=True)]


def get_item(parts: Sequence[Value], position: Any) -> Adjoint:
    *values, live = (ops.list_get(part, position) for part in parts)
    return Adjoint(tuple(values), live)


def add_item(parts: Sequence[Value], position: Any, item: Adjoint | None) -> list[Value]:
    return each(ops.list_set, parts, position, item=add(get_item(parts, position), item))
