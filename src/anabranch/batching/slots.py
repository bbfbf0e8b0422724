"""What stands for a per-example value in a batch, and the moves between sets of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import DType, ListType, Region, TensorType, Type, Value, as_value, current, ops, structure, types

# The tensors that hold one Python number for each row.
NUMBER_DTYPES = {bool: DType.bool, int: DType.int64, float: DType.float64}
RAGGED = "batch cannot stack values whose shape differs from row to row"


class NoBatchedForm(Exception):
    """The operation cannot run on all rows at once, so it has to run on one row after another."""


@dataclass(frozen=True)
class Slot:
    """A value that all rows share, or one with a new first axis for the rows (in a list, each item has that axis).

    A slot that only some rows fill, such as the result of an early `return`, holds zeros in the others. While no
    row has filled it, even its shape is unknown: it is undefined, and the bool `defined` is false.

    A tensor of which the code only picks parts, as in `x[t]`, is not worth moving when the rows change. It stays
    whole as the `table`, and `value` holds the place of each row in it.
    """

    value: Value
    per_row: bool = False
    defined: Any = True
    table: Value | None = None

    @property
    def shared(self) -> Value:
        if self.per_row:
            raise NoBatchedForm
        return self.value

    @property
    def rank(self) -> int:
        """The rank of one row."""
        return (self.value if self.table is None else self.table).rank - self.per_row


def missing(type_: Type, per_row: bool = False) -> Slot:
    return Slot(ops.undefined(type=type_), per_row, False)


def with_rank(x: Value, rank: int) -> Value:
    """Give each row of `x` this rank, by leading axes of size 1."""
    while x.rank <= rank:
        x = ops.unsqueeze(x, axis=1)
    return x


def on_device(device: str, x: Value) -> Value:
    return x if x.device == device else ops.to_device(x, device=device)


def anywhere(mask: Value) -> Value:
    return ops.item(ops.reduce(mask, fn="any", axes=(0,)))


def everywhere(mask: Value) -> Value:
    return ops.item(ops.reduce(mask, fn="all", axes=(0,)))


def require_same_shape(first: Sequence[Any], second: Sequence[Any]) -> None:
    for a, b in zip(first, second, strict=True):
        place = current().location
        message = f"{place}: {RAGGED}: a size is " if place else f"{RAGGED}: a size is "
        structure.require(ops.apply("eq", a, b), CaptureError, message, a, " in one row and ", b, " in another")


def _map_list(items: Value, item: Type, change: Callable[[Value], Value]) -> Value:
    def step(position: Value, done: Value) -> list[Value]:
        return [ops.list_append(done, change(ops.list_get(items, position)))]

    return structure.count_up(ops.list_len(items), [ops.list_new(item=item)], step)[0]


def _if_defined(slot: Slot, type_: Type, make: Callable[[], Value]) -> Value:
    return structure.branch(slot.defined, lambda: [make()], lambda: [ops.undefined(type=type_)])[0]


def row_of(slot: Slot, row: Value, type_: Type) -> Value:
    """One row's own value, of the per-example `type_`."""
    if not slot.per_row:
        return slot.value
    if slot.table is not None:
        return ops.select(slot.table, ops.item(ops.select(slot.value, row, axis=0)), axis=0)

    def pick(x: Value, type_: Type) -> Value:
        if isinstance(type_, ListType):
            return _map_list(x, types.loosen(type_.item), lambda item: pick(item, type_.item))
        picked = ops.select(x, row, axis=0)
        return picked if isinstance(type_, TensorType) else ops.item(picked)

    return _if_defined(slot, types.loosen(type_), lambda: pick(slot.value, type_))


@dataclass(frozen=True)
class Rows:
    """The rows that run the code being batched. There is at least one."""

    count: Any
    device: str
    # Where cheap code runs on more rows than took its branch, the mask of those that did.
    active: Value | None = None

    @property
    def dim(self) -> Any:
        return self.count.type.value if isinstance(self.count, Value) else self.count

    def fit(self, x: Value) -> Value:
        """`x`, with a type that says that its first size is the number of rows. Later broadcasts need no check."""
        return x if not x.is_tensor or x.type.shape[0] == self.dim else ops.reshape(x, self.count, *x.shape[1:])

    def type_for(self, slot: Slot) -> Type:
        """The type that `slot` has with a value for each of these rows."""

        def stacked(type_: Type, dim: Any) -> Type:
            if isinstance(type_, ListType):
                return ListType(stacked(type_.item, None))
            if isinstance(type_, TensorType):
                return type_.with_shape((dim, *type_.shape[slot.per_row :]))
            return TensorType(NUMBER_DTYPES[type_.kind], (dim,), self.device)

        return stacked(slot.value.type, self.dim)

    def spread(self, slot: Slot) -> Slot:
        """`slot` with a value for each row."""
        if slot.per_row:
            return slot

        def repeat(x: Value) -> Value:
            if x.is_list:
                return _map_list(x, self.type_for(Slot(x)).item, repeat)  # type: ignore[union-attr]
            if x.is_tensor:
                return ops.expand(x, self.count, *x.shape)
            return ops.full(x, self.count, dtype=NUMBER_DTYPES[x.type.kind], device=self.device)

        return Slot(_if_defined(slot, self.type_for(slot), lambda: repeat(slot.value)), True, slot.defined)

    def positions(self, mask: Value) -> Value:
        found = ops.nonzero(on_device(self.device, mask))
        return ops.select(found, 0, axis=1)

    def among(self, positions: Value) -> Rows:
        return Rows(positions.size(0), self.device)

    def take(self, slots: Sequence[Slot], positions: Value) -> list[Slot]:
        """The slots for the rows at these ascending positions. Taking all rows copies nothing."""
        part = self.among(positions)

        def each(change: Callable[[Value], Value]) -> list[Value]:
            def changed(x: Value) -> Value:
                return _map_list(x, part.type_for(Slot(x, True)).item, changed) if x.is_list else change(x)  # type: ignore[union-attr]

            return [_if_defined(s, part.type_for(s), lambda s=s: changed(s.value)) for s in slots if s.per_row]  # type: ignore[misc]

        def gather(x: Value) -> Value:
            return ops.index(x, on_device(x.device, positions), wrap=False, error="IndexError")

        if not any(slot.per_row for slot in slots):
            return list(slots)
        taken = iter(structure.branch(part.count.eq(self.count), lambda: each(part.fit), lambda: each(gather)))
        return [replace(slot, value=next(taken)) if slot.per_row else slot for slot in slots]

    def place(self, wholes: Sequence[Slot], parts: Sequence[Slot], positions: Value) -> list[Slot]:
        """`wholes`, whose rows at these ascending positions become `parts`. All of them are per row."""
        if any(slot.value.is_list for slot in parts):
            raise NoBatchedForm

        def blank(part: Value) -> Value:
            return ops.full(0, self.count, *part.shape[1:], dtype=part.dtype, device=part.device)

        def checked(whole: Value, part: Value) -> Value:
            require_same_shape(whole.shape[1:], part.shape[1:])
            return whole

        def put(whole: Slot, part: Value) -> list[Slot]:
            (base,) = structure.branch(whole.defined, lambda: [checked(whole.value, part)], lambda: [blank(part)])
            places = on_device(base.device, positions)
            made = ops.index_put(base, part, places, combine="set", wrap=False, error="IndexError")
            return [Slot(made, True)]

        def some(whole: Slot, part: Slot) -> Slot:
            return self.choose(part.defined, lambda: put(whole, part.value), lambda: [whole])[0]

        def every(part: Slot) -> Slot:
            return replace(part, value=_if_defined(part, self.type_for(part), lambda: self.fit(part.value)))

        return self.choose(
            positions.size(0).eq(self.count), lambda: list(map(every, parts)), lambda: list(map(some, wholes, parts))
        )

    def choose(
        self, condition: Any, then: Callable[[], Sequence[Slot]], otherwise: Callable[[], Sequence[Slot]]
    ) -> list[Slot]:
        """An `if` on a bool that all rows share."""
        condition, builder = ops.known(condition), current()
        if isinstance(condition, bool):
            return list(then() if condition else otherwise())
        regions, sides = [Region(), Region()], []
        for region, build in zip(regions, (then, otherwise), strict=True):
            with builder.inside(region):
                sides.append(build())
        pairs = list(zip(*sides, strict=True))
        per_row = [a.per_row or b.per_row for a, b in pairs]
        differ = [a.defined is not b.defined for a, b in pairs]
        results = []
        for region, side in zip(regions, sides, strict=True):
            with builder.inside(region):
                values = [(self.spread(s) if wide else s).value for s, wide in zip(side, per_row, strict=True)]
            results.append(values + [slot.defined for slot, varies in zip(side, differ, strict=True) if varies])
        joined = structure.close_branch(condition, regions, results)
        flags = iter(joined[len(pairs) :])
        return [
            Slot(as_value(value), wide, next(flags) if varies else slot.defined)
            for value, wide, varies, slot in zip(joined, per_row, differ, sides[0], strict=False)
        ]
