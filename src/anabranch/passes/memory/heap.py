"""References as run-time values: a handle into a list of flat storages, and where the elements lie in that one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anabranch.ir import BOOL, INT, ListType, ScalarType, TensorType, Type, Value, ops, structure
from anabranch.ir.types import loosen
from anabranch.passes.memory.aliases import MARKS, Heap
from anabranch.passes.memory.flow import tensor_in
from anabranch.passes.memory.strides.strided import Strided, equal, pick
from anabranch.passes.memory.views import Step, expanded, flatten

BAD_VIEW = "view size is not compatible with input tensor's size and stride. Use .reshape(...) instead."


def heap_type(heap: Heap) -> ListType:
    tensor = tensor_in(heap.example.type)
    assert tensor is not None
    return ListType(tensor.with_shape([None]))


def reference_parts(heap: Heap, tensor: TensorType) -> list[Type]:
    shape = [ScalarType(int, size) for size in loosen(tensor).shape]  # type: ignore[union-attr]
    return [INT, *shape, *[BOOL] * (heap.cut + heap.keeps_flag), *[INT] * (heap.moved * (tensor.rank + 1))]


def unless_cut(cut: Any, tracked: Value, otherwise: Callable[[], Value]) -> Value:
    return structure.branch(cut, lambda: [otherwise()], lambda: [tracked])[0] if tracked.dtype.is_float else tracked


@dataclass(frozen=True)
class Reference:
    heap: Heap
    handle: Any
    view: Strided
    whole: bool  # Certainly all of a row-major storage.
    cut: Any = False  # Whether it is detached.
    keeps_flag: Any = False  # Whether it still shows the `requires_grad` of its storage then.

    @staticmethod
    def allocate(heap: Heap, storages: Value, x: Value, order: Sequence[int] | None) -> tuple[Reference, Value]:
        """A reference to a new storage that holds `x` with its axes in this order, and the longer list."""
        whole = not heap.moved or order is None or list(order) == sorted(order)
        view = Strided.dense(x.shape, None if whole else order)
        flat = flatten(x if whole else ops.permute(x, dims=order))
        return Reference(heap, ops.list_len(storages), view, whole), ops.list_append(storages, flat)

    @staticmethod
    def unpack(heap: Heap, tensor: TensorType, bundle: Sequence[Any]) -> Reference:
        handle, *rest = bundle
        shape = [known if isinstance(known, int) else size for known, size in zip(tensor.shape, rest, strict=False)]
        end = tensor.rank + heap.cut + heap.keeps_flag
        marks, rest = rest[tensor.rank : end], rest[end:]
        view = Strided(rest[0], shape, rest[1:]) if heap.moved else Strided(0, shape, ())
        return Reference(heap, handle, view, not heap.moved, *marks)

    def pack(self) -> list[Any]:
        place = [self.view.offset, *self.view.strides] if self.heap.moved else []
        marks = [self.cut, self.keeps_flag][: self.heap.cut + self.heap.keeps_flag]
        return [self.handle, *self.view.shape, *marks, *place]

    def stand_in(self) -> Value:
        """A tensor of this shape that takes no memory, for the checks of a view."""
        tensor = heap_type(self.heap).item
        assert isinstance(tensor, TensorType)
        return ops.expand(ops.full(0, dtype=tensor.dtype, device=tensor.device), *self.view.shape)

    def viewed(self, step: Step) -> Reference:
        if step.op in MARKS:
            keeps_flag = "keeps_flag" in step.attrs and ops.known(self.keeps_flag | ops.apply("not", self.cut))
            return replace(self, cut=True, keeps_flag=keeps_flag)
        if step.op is ops.contiguous:
            return self
        if (shape := step.shape()) is None:
            shape = step.read(self.stand_in()).shape
        if self.whole and step.op in (ops.reshape, ops.view):
            return replace(self, view=Strided.dense(shape))
        view = Strided.dense(self.view.shape) if self.whole else self.view
        if step.op is ops.view:
            structure.require(view.can_view(shape), RuntimeError, BAD_VIEW)
        return replace(self, view=view.viewed(step.op, step.operands, step.attrs, shape), whole=False)

    def read(self, storages: Value) -> Value:
        flat = ops.list_get(storages, self.handle)
        if self.whole:
            x = ops.reshape(flat, *self.view.shape)
        else:
            x = ops.index(flat, self.view.places(flat.device), wrap=False, error="RuntimeError")

        def detached() -> Value:
            return unless_cut(self.keeps_flag, ops.detach(x), lambda: ops.detach(x, keeps_flag=True))

        return unless_cut(self.cut, x, detached)

    def require_no_repeats(self) -> None:
        if not self.whole:
            message = "unsupported operation: more than one element of the written-to tensor refers to one location"
            structure.require(ops.apply("not", self.view.repeats()), RuntimeError, message)

    def take(self, storages: Value) -> tuple[Value, Value]:
        """The storage, and the list without it. While the list held it too, a back end would have to copy it."""
        flat = ops.list_get(storages, self.handle)
        return flat, ops.list_set(storages, self.handle, ops.full(0, 0, dtype=flat.dtype, device=flat.device))

    def write(self, storages: Value, value: Value, tracked: bool) -> Value:
        """The list after the write."""
        value = expanded(value, self.view.shape)
        if self.whole:
            old, new = ops.list_get(storages, self.handle), flatten(value)
        else:
            old, storages = self.take(storages)
            places = self.view.places(old.device)
            new = ops.index_put(old, value, places, combine="set", wrap=False, error="RuntimeError")
        return ops.list_set(
            storages, self.handle, unless_cut(self.cut if tracked else True, new, lambda: ops.keep_history(new, old))
        )


def map_lists(
    lists: Sequence[Value], types: Sequence[Type], carried: Sequence[Any], body: Callable[..., Sequence[Any]]
) -> list[Value]:
    """New lists of these item types, then the carried values. `body(items, *carried)` gives new items and values."""

    def step(position: Value, *values: Value) -> list[Any]:
        made = body([ops.list_get(items, position) for items in lists], *values[len(types) :])
        return [*map(ops.list_append, values[: len(types)], made), *made[len(types) :]]

    return structure.count_up(ops.list_len(lists[0]), [*(ops.list_new(item=item) for item in types), *carried], step)


def intern(heap: Heap, storages: Value, value: Value, order: Sequence[int] | None) -> list[Any]:
    """The bundle for a new tensor or list of tensors, and then the longer list of storages."""
    if value.is_tensor:
        reference, storages = Reference.allocate(heap, storages, value, order)
        return [*reference.pack(), storages]
    types = bundle_parts(heap, value.type.item)
    return map_lists([value], types, [storages], lambda items, longer: intern(heap, longer, items[0], order))


def collected(storages: Value, floor: Any, handles: Sequence[Any]) -> list[Any]:
    """The list without the storages from `floor` on that none of the handles refers to, and then the new handles."""

    def collect() -> list[Any]:
        kept, moved = ops.list_slice(storages, 0, floor, 1), list[Any]()
        for handle in handles:
            known = pick(handle < floor, handle, -2)
            for earlier, new in zip(handles, moved, strict=False):
                known = pick(equal(handle, earlier), new, known)
            kept, new = structure.branch(
                equal(known, -2),
                lambda kept=kept, at=handle: [ops.list_append(kept, ops.list_get(storages, at)), ops.list_len(kept)],  # type: ignore[misc]
                lambda kept=kept, known=known: [kept, known],  # type: ignore[misc]
            )
            moved.append(new)
        return [kept, *moved]

    return structure.branch(ops.list_len(storages) > floor + 2 * len(handles), collect, lambda: [storages, *handles])


def bundle_parts(heap: Heap, type_: Any) -> list[Type]:
    if isinstance(type_, ListType):
        return [ListType(part) for part in bundle_parts(heap, type_.item)]
    return reference_parts(heap, type_)


def undefined_bundle(heap: Heap, type_: Any) -> list[Any]:
    """A handle of -1, or empty lists. Unlike an undefined value, these can be computed on."""
    parts: list[Any] = bundle_parts(heap, type_)
    if isinstance(type_, ListType):
        return [ops.list_new(item=part.item) for part in parts]
    return [-1, *(part.value or part.kind() for part in parts[1:])]


def extern(heap: Heap, storages: Value, type_: Any, bundle: Sequence[Value]) -> Value:
    """The tensor, or list of tensors, that a bundle refers to. It may be undefined."""
    if isinstance(type_, TensorType):
        reference = Reference.unpack(heap, type_, bundle)
        missing = [ops.undefined(type=loosen(type_))]
        return structure.branch(reference.handle >= 0, lambda: [reference.read(storages)], lambda: missing)[0]
    return map_lists(bundle, [loosen(type_.item)], [], lambda items: [extern(heap, storages, type_.item, items)])[0]


def input_contents(storages: Value, original: Value, handle: Any) -> list[Any]:
    """What an input holds now, given its first handle, and the handle after its last."""
    if original.is_tensor:
        return [ops.reshape(ops.list_get(storages, handle), *original.shape), handle + 1]
    return map_lists(
        [original], [loosen(original.type.item)], [handle], lambda items, at: input_contents(storages, items[0], at)
    )
