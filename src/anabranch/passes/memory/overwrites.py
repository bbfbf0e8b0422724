"""Purification for a call in this process, where a write to an input goes to the input's memory at once.

    y = mul(x, 2)                         y = snapshot(mul(x, 2))
    write(select(x, i), v)       ->       overwrite(0, v, i * width, 1)
    z = sum(x)                            z = sum(load(0))

So a write costs what it touches, no other element is stored to, and a failure leaves what eager leaves. Back ends
may compute a value as late as its last use, so a `snapshot` pins whatever is read before a write.

An input may instead be *shadowed*: its writes still go to memory, but the graph reads a pure variable that begins as a
copy. Autodiff needs that, and it lets the passes fuse several updates of a whole tensor.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from anabranch.ir import DType, Module, Node, Value, ops, structure
from anabranch.ir.types import loosen
from anabranch.passes.memory.aliases import MARKS, Aliases
from anabranch.passes.memory.flow import CALLS, LIST_OPS
from anabranch.passes.memory.heap import map_lists
from anabranch.passes.memory.purify import Purifier
from anabranch.passes.memory.scatters import Scatter, find_scatters
from anabranch.passes.memory.strides.strided import Strided, from_the_start
from anabranch.passes.memory.views import expanded, flatten

_COMPUTES_NOTHING = {*LIST_OPS, ops.size, ops.list_len, ops.opaque}


class Patch(NamedTuple):
    """The operands of an `overwrite`."""

    value: Value
    place: Sequence[Any] = ()
    combine: str = "set"

    def applied_to(self, flat: Value) -> Value:
        start, *strides = self.place
        places = Strided(start, self.value.shape[self.value.rank - len(strides) :], strides).places(flat.device)
        return ops.index_put(flat, self.value, places, combine=self.combine, wrap=False, error="RuntimeError")


def _snapshot(x: Value) -> Value:
    return ops.snapshot(x)[0]


def _load(handle: Any, shape: Sequence[Any], like: Value, inputs: tuple[int, ...]) -> Value:
    return ops.load(handle, *shape, inputs=inputs, dtype=like.dtype, device=like.device)[0]


def _stand_in(like: Value, shape: Sequence[Any]) -> Value:
    """A tensor that takes no memory, for the checks of what is done to it."""
    return ops.expand(ops.full(0, dtype=like.dtype, device=like.device), *shape)


def _permuted(view: Strided, order: Sequence[int]) -> Strided:
    return Strided(view.offset, [view.shape[axis] for axis in order], [view.strides[axis] for axis in order])


def _indexed(view: Strided, value: Value, indices: Sequence[Value], combine: str) -> Patch:
    """For indices of the leading axes, which are in range and not negative."""
    starts = sum((index * stride for index, stride in zip(indices, view.strides, strict=False)), view.offset)
    value = expanded(value, [*starts.shape, *view.shape[len(indices) :]])
    return Patch(value, [starts, *view.strides[len(indices) :]], combine)


def _masked(view: Strided, mask: Value, value: Value) -> Patch:
    ops.expand(mask, *view.shape)
    skipped = len(view.shape) - mask.rank
    axes = [skipped + axis for axis, size in enumerate(mask.type.shape) if size != 1]
    mask = expanded(ops.reshape(mask, *(mask.size(axis - skipped) for axis in axes)), [view.shape[a] for a in axes])
    if not axes:
        mask, view, axes = ops.unsqueeze(mask, axis=0), Strided(view.offset, [1, *view.shape], [0, *view.strides]), [0]
    places = ops.nonzero(mask)
    view = _permuted(view, [*axes, *(axis for axis in range(len(view.shape)) if axis not in axes)])
    return _indexed(view, value, [ops.select(places, at, axis=1) for at in range(len(axes))], "set")


def _chosen(view: Strided, mask: Value, value: Value) -> Patch:
    """For a mask and a value of the view's shape."""
    numbers = ops.select(ops.nonzero(flatten(mask)), 0, axis=1)
    places = view.position(numbers) if view.shape else numbers + view.offset
    return Patch(ops.index(flatten(value), numbers, wrap=False, error="RuntimeError"), [places])


def _count(value: Value) -> Any:
    """How many tensors an input holds."""
    if value.is_tensor or not hasattr(value.type.item, "item"):
        return 1 if value.is_tensor else ops.list_len(value)
    return map_lists([value], [], [0], lambda items, total: [total + _count(items[0])])[0]


def _copy(value: Value) -> Value:
    if value.is_tensor:
        return _snapshot(value)
    return map_lists([value], [loosen(value.type.item)], [], lambda items: [_copy(items[0])])[0]


class Overwriter(Purifier):
    """With `differentiable`, all written inputs are shadowed, and it is the caller who copies them."""

    def __init__(self, source: Module, aliases: Aliases, differentiable: bool = False, distinct: bool = False) -> None:
        super().__init__(source, aliases, distinct)
        main, writes = source.main, self.writes
        self.differentiable = differentiable
        self.places = {main.params[place]: place for place in writes.inputs}
        self.finals = [param for param, place in self.places.items() if differentiable and writes.inputs[place]]
        targets = [(node, aliases.root(target)) for node in aliases.order for target, _ in writes.targets(node)]
        scatters = {each.write: each for each in find_scatters(source)} if self.places else {}
        # Every run replaces all of these, so a copy costs no more than the program does.
        replaced = {
            aliases.root(node.operands[0])
            for node in main.nodes
            if node.op is ops.write and node not in scatters and not node.attrs.get("masked")
            if self.is_whole(node.operands[0])
        }.intersection(writes.variables)
        counts = Counter(root for _, root in targets)
        self.shadowed = {
            param
            for param in self.places
            if differentiable or self.watches_copies or (param in replaced and counts[param] > 1)
        }
        self.scatters = {
            each.node: each
            for write, each in scatters.items()
            if self.reaches_input(write.operands[0]) and aliases.root(write.operands[0]) not in replaced
        }
        self.patches: dict[Node, Patch] = {}
        # For each class that is read from memory, the time of the last write. One in a loop or a call lasts to its end.
        self.horizons: dict[Value, float] = {}
        live = {aliases.class_of(param) for param in self.places if param not in self.shadowed}
        for outer, following in zip(main.nodes, [*main.nodes[1:], None], strict=False) if live else ():
            written = [target for node in outer.walk() for target, _ in writes.targets(node)]
            written += [x for node in outer.walk() if node.op in CALLS for x in node.operands]
            for each in live.intersection(map(aliases.class_of, written)):
                self.horizons[each] = aliases.born[following] if following else float("inf")
        self.in_main = set(main.walk()) if live else set()

    def is_whole(self, target: Value) -> bool:
        return all(view.op in MARKS for view in self.aliases.chain(target))

    def reaches_input(self, target: Value) -> bool:
        heap = self.writes.heap(target)
        return bool(heap.inputs) if heap else self.aliases.root(target) in self.places

    def is_shadowed(self, target: Value) -> bool:
        heap = self.writes.heap(target)
        return (self.source.main.params[heap.inputs[0]] if heap else self.aliases.root(target)) in self.shadowed

    def enter(self, param: Value, given: Value) -> None:
        self.allocated(param, _copy(given) if param in self.shadowed and not self.differentiable else given)

    def commit_inputs(self, target: Value) -> None:
        """The memory of an input is always up to date."""

    def dispatch(self, node: Node) -> None:
        super().dispatch(node)
        if node.op is ops.probe and self.horizons and not self.probing:
            self.bind(node.results, [_snapshot(self.new[node.result])])

    def computed(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        results = super().computed(node, operands)
        return results if node.op in _COMPUTES_NOTHING else [self.pinned(node, result) for result in results]

    def pinned(self, node: Node, value: Any) -> Any:
        if self.probing or not isinstance(value, Value) or value.is_list:
            return value
        now = self.aliases.born[node] if node in self.in_main else -1
        is_at_risk = any(now < self.horizons.get(self.aliases.class_of(x), -1) for x in node.operands)
        return _snapshot(value) if is_at_risk else value

    def operation(self, node: Node) -> None:
        if scatter := self.scatters.get(node):
            self.patches[scatter.write] = self.scattered(scatter)
            if not self.is_shadowed(scatter.write.operands[0]):
                shape = self.shape(scatter.reshaped)
                return self.allocated(node.result, _stand_in(node.result, [shape[axis] for axis in scatter.order]))
        return super().operation(node)

    def scattered(self, scatter: Scatter) -> Patch:
        node, target = scatter.node, scatter.write.operands[0]
        whole = self.strided(target)
        is_reshaped = scatter.reshaped.type.shape != target.type.shape
        view = _permuted(Strided.dense(self.shape(scatter.reshaped)) if is_reshaped else whole, scatter.order)
        if node.op is ops.where:
            patch = _masked(view, *map(self.defined, node.operands[:2]))
        else:
            value, *indices = map(self.defined, node.operands[1:])
            ops.index(
                _stand_in(value, view.shape[: len(indices)]),
                *indices,
                wrap=node.attrs["wrap"],
                error=node.attrs["error"],
            )
            if node.attrs["wrap"]:
                indices = [from_the_start(index, size) for index, size in zip(indices, view.shape, strict=False)]
            patch = _indexed(view, value, indices, node.attrs["combine"])
        if not is_reshaped:
            return patch
        start, *strides = patch.place
        numbers = Strided(start, patch.value.shape[start.rank :], strides).places(target.device)
        return patch._replace(
            place=[expanded(whole.position(numbers), numbers.shape) if whole.shape else numbers + whole.offset]
        )

    def writes_all_of_its_target(self, write: Node) -> bool:
        target, is_patch = write.operands[0], write in self.patches or write.attrs.get("masked", False)
        return not (is_patch and self.reaches_input(target)) or self.is_shadowed(target)

    def write(self, node: Node) -> None:
        target = node.operands[0]
        if self.probing or not self.reaches_input(target):
            return super().write(node)
        heap, reference = self.writes.heap(target), self.references.get(target)
        if node.attrs.get("masked"):
            patch = _chosen(self.strided(target), self.defined(node.operands[-1]), self.defined(node.operands[1]))
        else:
            patch = self.patches.get(node) or self.window(target, self.defined(node.operands[1]))
        is_shadowed = self.is_shadowed(target)
        if heap is None or reference is None:
            root = self.aliases.root(target)
            inputs: tuple[int, ...] = (self.places[root],)
            self.overwrite(0, patch, inputs)
            if is_shadowed:
                return super().write(node)
            self.state[root] = _load(0, self.state[root].shape, root, inputs)
            return None
        storages, handle, inputs = self.state[heap], reference.handle, tuple(heap.inputs)
        is_input = handle < sum(_count(self.originals[self.source.main.params[place]]) for place in inputs)
        if is_shadowed:
            structure.branch(is_input, lambda: self.overwrite(handle, patch, inputs), list)
            return super().write(node)

        def in_memory() -> list[Value]:
            self.overwrite(handle, patch, inputs)
            size = ops.list_get(storages, handle).size(0)
            loaded = _load(handle, [size], target, inputs)
            return [ops.list_set(storages, handle, loaded)]

        def in_the_heap() -> list[Value]:
            value = _snapshot(patch.value)  # It may be a view of an input.
            if not patch.place:
                return [ops.list_set(storages, handle, flatten(value))]
            flat, emptied = reference.take(storages)
            return [ops.list_set(emptied, handle, _snapshot(patch._replace(value=value).applied_to(flat)))]

        (self.state[heap],) = structure.branch(is_input, in_memory, in_the_heap)
        return None

    def written_value(self, node: Node) -> Value:
        """A variable must not become a view of an input that is overwritten later."""
        return self.pinned(node, super().written_value(node))

    def window(self, target: Value, value: Value) -> Patch:
        reference = self.references.get(target)
        value = expanded(value, self.shape(target))
        if reference.whole if reference else self.is_whole(target):
            return Patch(value)
        view = self.strided(target)
        return Patch(value, [view.offset, *view.strides])

    def overwrite(self, handle: Any, patch: Patch, inputs: tuple[int, ...]) -> list[Value]:
        is_differentiated = (self.differentiable or self.watches_copies) and patch.value.dtype is not DType.bool
        value = ops.detach(patch.value) if is_differentiated else patch.value
        return ops.overwrite(handle, value, *patch.place, inputs=inputs, combine=patch.combine)
