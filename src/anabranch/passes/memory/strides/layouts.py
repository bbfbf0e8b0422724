"""How eager PyTorch lays each tensor out in memory, which results keep, and which decides whether `reshape` copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.ir import Module, Node, Region, Value, ops, sizes
from anabranch.ir.types import fits_both_formats
from anabranch.passes.memory.flow import CALLS, LIST_OPS, refers, tensor_in, transfers
from anabranch.passes.memory.strides.strided import channels_last

# The rules by which a new tensor follows its models. Without one it is row-major.
#   "like"      The order of the models' axes, as for an elementwise result or `empty_like`. The first has the most say.
#   "filled"    The same for a random draw, whose elements are those of the memory, in order.
#   "unless gaps"  Like the model if that has no gaps or repeats, as a leaf's `.grad` is.
#   "attention" Like the first of three models if each has a last stride of 1, and no fourth requires grad.
#   "channels"  Channels-last if any model is, and else row-major.
#   "clear channels"  The same, but a model that is also row-major counts as that.
#   "joined"    Channels-last if all models are.
#   "parted"    Like the tensor that it copies. In eager it is a view of its models, as `refusals` explains.
#   "kernel"    Whatever an opaque call gives for operands with eager's strides.
_LIKE_THE_FIRST = {ops.clone, ops.flip, ops.to_device, ops.update, ops.index_put, ops.bernoulli}


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...] | None  # The axes from the largest stride to the smallest, or None if only a run can tell.
    dense: bool = True  # Certainly without gaps or repeats.
    inputs: frozenset[int] = frozenset()  # All this holds if these inputs are row-major.
    is_both: bool = False  # Channels-last by its strides, and row-major too, as with one channel or one pixel.

    @property
    def in_order(self) -> bool:
        return self.is_both or (self.order is not None and list(self.order) == sorted(self.order))

    @property
    def row_major(self) -> bool:
        return self.dense and self.in_order


def _layout(shape: Sequence[Any], order: Iterable[int] | None, dense: bool, inputs: frozenset[int]) -> Layout:
    """An axis of size 1 has no place in the order, unless it makes a convolution take the tensor for channels-last."""
    axes = None if order is None else tuple(order)
    real = [axis for axis in (range(len(shape)) if axes is None else axes) if shape[axis] != 1]
    if len(real) <= 1 or (axes is not None and real == sorted(real)):
        if len(shape) in (4, 5) and axes == channels_last(len(shape)) and any(size != 1 for size in shape[1:]):
            return Layout(axes, dense, inputs, is_both=True)
        axes = tuple(range(len(shape)))
    return Layout(axes, dense, inputs)


def _models(node: Node, result: Value) -> tuple[str, list[Value]]:
    """The rule for what a node allocates, and the operands that it applies to."""
    if node.op is ops.arranged:
        return node.attrs["rule"], node.operands[:1] if node.attrs["rule"] == "parted" else node.operands[1:]
    if node.op is ops.opaque:
        return "kernel", [x for x in node.operands if x.is_tensor]
    if node.op is ops.gradient:  # The usual outcome of eager's backward formulas: see `gradients`.
        return "like", [node.operands[2 * node.attrs["outputs"] + node.results.index(result)]]
    if node.op is ops.custom_gradient:
        return "like", [node.operands[node.results.index(result)]]
    if node.op.elementwise or node.op in _LIKE_THE_FIRST:
        return "like", node.operands if node.op.elementwise else node.operands[:1]
    if node.op is ops.conv and node.result.rank == 3:  # Eager makes the input of this one row-major.
        return "channels", node.operands[1:2]
    if node.op in (ops.conv, ops.max_pool, ops.concat, ops.list_cat) and node.result.rank in (4, 5):
        return ("channels", node.operands[:2]) if node.op in (ops.conv, ops.max_pool) else ("joined", node.operands)
    return "like", []


def _single_channels(module: Module) -> set[Any]:
    """The sizes that a convolution requires to be 1, on every path."""
    convolutions = (node for node in module.main.nodes if node.op is ops.conv and node.attrs["groups"] == 1)
    return {node.operands[0].type.shape[1] for node in convolutions if node.operands[1].type.shape[1] == 1}


def _unexpanded(x: Value) -> Value:
    while x.node is not None and x.node.op in (ops.expand, ops.detach):
        x = x.node.operands[0]
    return x


def _takes_steps(x: Value) -> bool:
    """The last step of such a slice may reach past the next stride, and eager then takes it for row-major."""
    while node := x.made_by(ops.slice_):
        if any(step.type.value != 1 for step in node.operands[3::3]):
            return True
        x = node.operands[0]
    return False


def _voted(rank: int, votes: Sequence[Sequence[int]]) -> list[int]:
    """Each vote orders some axes, outermost first. This is the insertion sort of PyTorch's `TensorIterator`."""
    inward = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for other in reversed(range(start)):
            a, b = inward[other], inward[moving]
            vote = next((vote for vote in votes if a in vote and b in vote), None)
            if vote is not None and vote.index(a) > vote.index(b):
                break
            if vote is not None:
                inward[other], inward[moving], moving = b, a, other
    return inward[::-1]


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
        self.rules: dict[Value, tuple[str, list[Value]]] = {}  # How each new tensor follows which models.
        self.drawn: set[int] = set()  # The inputs whose order decides that of a random draw, or the choice of a kernel.
        self.ones = _single_channels(module)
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

    def shape(self, value: Value) -> tuple[Any, ...]:
        shape = tensor.shape if (tensor := tensor_in(value.type)) else ()
        return tuple(1 if size in self.ones else size for size in shape) if self.ones else shape

    def keeps_strides(self, node: Node) -> bool:
        """Whether a tensor that is both row-major and channels-last stays so. Other kernels make it row-major."""
        if node.op is ops.arranged and node.attrs == {"rule": "like"} and node.operands == node.operands[:1] * 2:
            return fits_both_formats(self.shape(node.result))  # It is a clone.
        if node.op not in (ops.clone, ops.cast, ops.flip, ops.add, ops.sub, ops.mul, ops.div):
            return False
        shape, shapes = self.shape(node.result), [*map(self.shape, node.operands)]
        return fits_both_formats(shape) and shapes.count(shape) == 1 and (node.op is not ops.div or shapes[0] == shape)

    def visit(self, node: Node, passed: list[tuple[Value, Value]]) -> bool:
        changed = False
        if node.op is ops.if_ and (side := self.side_taken(node)):
            passed = [(target, source) for target, source in passed if source in side.results]
        for target, source in passed:
            changed |= source in self and self.meet(target, self[source])
        if node.op in CALLS or node.regions or node.op in LIST_OPS or node.op is ops.undefined:
            return changed
        if node.op is ops.has_order or (node.op is ops.opaque and node.attrs["effect"]):
            self.drawn.update(*(self[x].inputs for x in node.operands if x.is_tensor and x in self))
        if node.op is ops.watch:
            self.rules[node.result] = "like", node.operands[:1]
        for result in filter(refers, node.results):
            if not node.op.view:
                changed |= self.meet(result, self.allocated(node, result))
            elif node.operands[0] in self:
                changed |= self.meet(result, self.viewed(node, self[node.operands[0]]))
        return changed

    def side_taken(self, branch: Node) -> Region | None:
        """Where the branch tests an order that is known. The inputs that it rests on are among `drawn`."""
        test = branch.operands[0].made_by(ops.has_order)
        layout = self.get(test.operands[0]) if test else None
        if not (test and layout and layout.order and layout.dense):
            return None
        is_clear = all(sizes.less(1, size) for size in self.shape(test.operands[0]))
        return branch.regions[layout.order != test.attrs["order"]] if is_clear else None

    def meet(self, value: Value, new: Layout) -> bool:
        old = self.get(value)
        if old is not None:
            order = old.order if old.order == new.order else None
            new = Layout(order, old.dense and new.dense, old.inputs | new.inputs, old.is_both and new.is_both)
        self[value] = new
        return new != old

    def allocated(self, node: Node, result: Value) -> Layout:
        shape, (rule, models) = self.shape(result), _models(node, result)
        models = [x for x in models if x in self]
        if rule == "unless gaps":
            rule, models = "like", [x for x in models if self[x].dense]
        order: Sequence[int] | None
        kept = [x for x in models if self.shape(x) == shape] if self.keeps_strides(node) else []
        if rule == "kernel" or node.op is ops.gradient:
            order, models = None, models if len(shape) > 1 else []
        elif rule == "attention":
            order = self.of_attention(models)
        elif kept and self[kept[0]].is_both:
            order, models = self[kept[0]].order, kept
        elif rule in ("channels", "clear channels", "joined"):
            models = [x for x in models if len(self.shape(x)) == len(shape)]
            models = [x for x in models if not (rule == "clear channels" and self[x].is_both and self[x].dense)]
            order = self.by_channels(models, len(shape), rule == "joined")
        else:
            models = self.voters(models, shape)
            order = self.by_votes(models, shape)
            if order and node.op is ops.arranged and (depths := node.attrs.get("depths")):
                order = sorted(order, key=depths.__getitem__)
        self.rules[result] = rule, models
        inputs = frozenset().union(*(self[x].inputs for x in (*models, *kept)))
        self.drawn |= inputs if rule == "filled" else set()
        return _layout(shape, order, True, inputs)

    def vote(self, x: Value, rank: int) -> list[int]:
        """Its axes that are not broadcast, as those of a result of this rank, from the outermost."""
        shape = self.shape(x)
        return [axis + rank - len(shape) for axis in self[x].order or range(len(shape)) if shape[axis] not in (0, 1)]

    def voters(self, models: list[Value], shape: Sequence[Any]) -> list[Value]:
        """The models that may have a say in the order, which ends with one that is not broadcast."""
        found = []
        for x in map(_unexpanded, models):
            if x in self and len(self.vote(x, len(shape))) > 1:
                found.append(x)
                if tuple(self.shape(x)) == tuple(shape):
                    break
        return found

    def by_votes(self, models: list[Value], shape: Sequence[Any]) -> Sequence[int] | None:
        rank, votes = len(shape), [self.vote(x, len(shape)) for x in models]
        if any(self[x].order is None for x in models):
            return None
        # An axis that turns out to be broadcast loses its place in the vote.
        pairs = (pair for x in models[:1] for pair in zip(self.shape(x)[::-1], shape[::-1], strict=False))
        may_yield = any(own not in (1, wanted) and not sizes.less(1, own) for own, wanted in pairs)
        return None if may_yield and any(vote != sorted(vote) for vote in votes) else _voted(rank, votes)

    def of_attention(self, models: list[Value]) -> Sequence[int] | None:
        operands = [self[x] for x in models[:3]]
        if not operands or operands[0].in_order or any(x.order and x.order[-1] != 3 for x in operands):
            return range(4)
        return operands[0].order if len(models) == 3 and all(x.order and x.dense for x in operands) else None

    def by_channels(self, models: list[Value], rank: int, needs_all: bool) -> Sequence[int] | None:
        last = channels_last(rank)
        unknown = [x for x in models if self[x].order is None or (self[x].order == last and _takes_steps(x))]
        models = [x for x in models if x not in unknown]
        # An axis of size 1 counts too, where `unsqueeze` put it outside the batch or inside the channels.
        orders = [(x, order) for x in models if (order := self[x].order) is not None and not self[x].is_both]
        votes = [self.vote(x, rank) if order[0] == 0 and order[-1] == 1 else [] for x, order in orders]
        are_last = [vote != sorted(vote) and vote == [axis for axis in last if axis in vote] for vote in votes]
        are_last += [True for x in models if self[x].is_both]
        if unknown and (all(are_last) if needs_all else not any(are_last)):
            return None
        return last if are_last and (all if needs_all else any)(are_last) else range(rank)

    def viewed(self, node: Node, source: Layout) -> Layout:
        old, shape, order, dense = self.shape(node.operands[0]), self.shape(node.result), source.order, source.dense
        identity = tuple(range(len(shape)))
        outermost = next((axis for axis in order or () if old[axis] != 1), None)
        axis = node.attrs.get("axis", 0)
        if node.op in (ops.detach, ops.watch):
            return source
        if node.op is ops.contiguous:
            if source.is_both and dense:
                return source
            return Layout(identity, True, source.inputs if len(shape) in (4, 5) else frozenset())
        if node.op in (ops.gather_view, ops.as_strided):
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
            others = [other + (other >= axis) for other in order]
            at = others.index(axis + 1) if axis + 1 in others else len(others)
            order = (*others[:at], axis, *others[at:])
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
