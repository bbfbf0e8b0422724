"""How eager PyTorch lays each tensor out in memory, which decides whether `reshape` and `contiguous` copy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anabranch.ir import Module, Node, Region, Value, ops, sizes
from anabranch.passes.memory.flow import CALLS, LIST_OPS, refers, tensor_in, transfers

_ALWAYS_ROW_MAJOR = {ops.constant, ops.full, ops.iota, ops.random, ops.matmul, ops.linear, ops.list_stack}
_ALWAYS_ROW_MAJOR |= {ops.list_tensor, ops.layer_norm, ops.softmax, ops.batch_call}
_LIKE_THE_FIRST = {ops.clone, ops.flip, ops.to_device, ops.update, ops.index_put, ops.bernoulli}
_UP_TO_THE_KERNEL = {ops.attention, ops.opaque, ops.gradient, ops.nonzero, ops.custom_gradient}


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...] | None  # The axes from the largest stride to the smallest, or None if unknown.
    dense: bool = True  # Certainly without gaps or repeats.
    inputs: frozenset[int] = frozenset()  # All this holds if these inputs are row-major.

    @property
    def in_order(self) -> bool:
        return self.order is not None and list(self.order) == sorted(self.order)

    @property
    def row_major(self) -> bool:
        return self.dense and self.in_order


def _layout(shape: Sequence[Any], order: Iterable[int] | None, dense: bool, inputs: frozenset[int]) -> Layout:
    """An axis of size 1 has no place in the order."""
    axes = None if order is None else tuple(order)
    real = [axis for axis in (range(len(shape)) if axes is None else axes) if shape[axis] != 1]
    if len(real) <= 1 or (axes is not None and real == sorted(real)):
        axes = tuple(range(len(shape)))
    return Layout(axes, dense, inputs)


def only_splits(old: Sequence[Any], new: Sequence[Any]) -> bool:
    """Whether a reshape merges no axes, and so is a view whatever the strides."""
    old, new = [dim for dim in old if dim != 1], [dim for dim in new if dim != 1]
    for end in (0, -1):
        while old and new and old[end] == new[end]:
            del old[end], new[end]
    return len(old) <= 1


def _steps(region: Region, module: Module) -> Iterator[tuple[Node, list[tuple[Value, Value]]]]:
    """Nodes with what they hand on, in the order of the flow, so that only a back edge needs another sweep."""
    for node in region.nodes:
        step = node, list(transfers(node, module))
        if node.op is ops.loop:
            yield step
        for inner in node.regions:
            yield from _steps(inner, module)
        yield step


class Layouts(dict[Value, Layout]):
    """The layout of each tensor, and of the tensors in each list. One that is never defined has no entry."""

    def __init__(self, module: Module) -> None:
        called = {node.attrs["callee"] for node in module.walk() if node.op in CALLS}
        for name, function in module.functions.items():
            for place, param in enumerate(function.params):
                if name not in called and (tensor := tensor_in(param.type)):
                    inputs = frozenset([place] if name == "main" and tensor.rank else ())
                    self[param] = Layout(tuple(range(tensor.rank)), True, inputs)
        steps = [step for function in module.functions.values() for step in _steps(function, module)]
        repeats = any(node.op is ops.loop or node.op in CALLS for node, _ in steps)
        while any([self.visit(*step) for step in steps]) and repeats:  # noqa: C419
            pass

    def visit(self, node: Node, passed: list[tuple[Value, Value]]) -> bool:
        changed = False
        for target, source in passed:
            changed |= source in self and self.meet(target, self[source])
        if node.op in CALLS or node.regions or node.op in LIST_OPS or node.op is ops.undefined:
            return changed
        known = [operand for operand in node.operands if operand in self]
        for result in filter(refers, node.results):
            if not node.op.view:
                changed |= self.meet(result, self.allocated(node, result, known))
            elif node.operands[0] in self:
                changed |= self.meet(result, self.viewed(node, self[node.operands[0]]))
        return changed

    def meet(self, value: Value, new: Layout) -> bool:
        old = self.get(value)
        if old is not None:
            new = Layout(
                old.order if old.order == new.order else None, old.dense and new.dense, old.inputs | new.inputs
            )
        self[value] = new
        return new != old

    def allocated(self, node: Node, result: Value, operands: list[Value]) -> Layout:
        tensor = tensor_in(result.type)
        assert tensor is not None
        shape, order = tensor.shape, None
        operands = operands[:1] if node.op in _LIKE_THE_FIRST else operands
        voters = [x for x in operands if x.is_list or sum(dim != 1 for dim in x.type.shape) > 1]
        if node.op in _ALWAYS_ROW_MAJOR or tensor.rank <= 1:
            return Layout(tuple(range(tensor.rank)))
        if node.op not in _UP_TO_THE_KERNEL and all(self[x].in_order for x in voters):
            order = tuple(range(tensor.rank))
        elif (node.op.elementwise or node.op in _LIKE_THE_FIRST) and voters[0].rank == tensor.rank:
            first = self[voters[0]].order
            if voters[0].type.shape == shape or all(self[x].order == first for x in voters):
                order = first
        return _layout(shape, order, True, frozenset().union(*(self[x].inputs for x in voters)))

    def viewed(self, node: Node, source: Layout) -> Layout:
        old, shape, order, dense = node.operands[0].type.shape, node.result.type.shape, source.order, source.dense
        identity = tuple(range(len(shape)))
        outermost = next((axis for axis in order or () if old[axis] != 1), None)
        axis = node.attrs.get("axis", 0)
        if node.op in (ops.detach, ops.watch):
            return source
        if node.op is ops.contiguous:
            return replace(source, order=identity, dense=True)
        if node.op is ops.gather_view:
            order, dense = identity, False
        elif node.op in (ops.reshape, ops.view):
            order = identity if source.in_order else None
            dense = dense and (source.in_order or node.op is ops.view)
        elif node.op is ops.slice_:
            steps = [step.type.value for step in node.operands[3::3]]
            cuts = {axis for axis in node.attrs["axes"] if shape[axis] != old[axis]}
            dense = dense and cuts <= {outermost} and all(step == 1 for step in steps)
        elif order is None:
            dense = dense and node.op in (ops.permute, ops.unsqueeze)
        elif node.op is ops.permute:
            order = tuple(map(node.attrs["dims"].index, order))
        elif node.op is ops.unsqueeze:
            order = (axis, *(other + (other >= axis) for other in order))
        elif node.op is ops.select:
            order = tuple(other - (other > axis) for other in order if other != axis)
            dense = dense and (axis == outermost or old[axis] == 1)
        else:
            added = len(shape) - len(old)
            order, dense = (*range(added), *(other + added for other in order)), dense and shape == (1,) * added + old
        return _layout(shape, order, dense, source.inputs)

    def aliases(self, node: Node) -> bool | None:
        """Whether a node with the `view` trait shares its operand's storage. None if only a run can tell."""
        x = node.operands[0]
        if node.op not in (ops.reshape, ops.contiguous) or x not in self or self[x].row_major:
            return True
        if node.op is ops.reshape:
            return only_splits(x.type.shape, node.result.type.shape) or None
        large = [axis for axis in self[x].order or () if sizes.less(1, x.type.shape[axis])]
        return False if large != sorted(large) and all(sizes.less(0, dim) for dim in x.type.shape) else None

    def assumes(self, node: Node) -> frozenset[int]:
        """The inputs that must be row-major for the answer of `aliases` to hold."""
        x = node.operands[0]
        if x not in self or node.op not in (ops.reshape, ops.contiguous):
            return frozenset()
        free = node.op is ops.reshape and only_splits(x.type.shape, node.result.type.shape)
        return frozenset() if free else self[x].inputs
