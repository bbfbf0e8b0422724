"""How eager PyTorch lays each tensor out in memory, which results keep, and which decides whether `reshape` copies.

The rules are those of `orders`, which are tried on *samples*: tensors whose sizes are 2 unless known to be 1.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anabranch.ir import OPS, Module, Node, Region, Value, ops, sizes
from anabranch.passes.memory.flow import CALLS, COMPLEX_VIEWS, LIST_OPS, refers, tensor_in, transfers
from anabranch.passes.memory.strides import orders
from anabranch.passes.memory.strides.strided import Strided, channels_last, sorted_axes

# The rules by which a new tensor follows its models. Without one it is row-major.
#   "like"      The order of the models' axes, as for `clone` or arithmetic that broadcasts. The first has the most say.
#   "alike"     The same, unless all models are dense in one of the two formats. Other elementwise results have this.
#   "filled"    As "like", for a random draw, whose elements are those of the memory, in order.
#   "unless gaps"  Like the model if that has no gaps or repeats, as a leaf's `.grad` is.
#   "unless row-major"  Like the model, but with the usual strides if that is row-major, as a copy by NumPy is.
#   "attention" Like the first of three models if each has a last stride of 1, and no fourth requires grad.
#   "channels"  Channels-last if any model is, and else row-major.
#   "clear channels"  The same, but a model that is also row-major counts as that.
#   "joined"    Channels-last if all models are.
#   "pairs"     Like a model that has one last axis more or less, for the two parts of complex numbers.
#   "parted"    Like the tensor that it copies. In eager it is a view of its models, as `refusals` explains.
#   "kernel"    Whatever an opaque call gives for operands with eager's strides.
_LIKE_THE_FIRST = {ops.clone, ops.cast, ops.flip, ops.to_device, ops.update, ops.index_put, ops.bernoulli}
# For these eager makes a tensor of a Python number, which is then broadcast.
_WRAP_NUMBERS = {OPS[name] for name in "add sub mul div floordiv mod fmod lt le eq ne and or xor where".split()}

Ints = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    order: Ints | None  # The axes from the largest stride to the smallest, or None if only a run can tell.
    dense: bool = True  # Certainly without gaps or repeats.
    inputs: frozenset[int] = frozenset()  # All this holds if these inputs are row-major.
    is_both: bool = False  # Channels-last by its strides, and row-major too, as with one channel or one pixel.
    strides: Ints | None = None  # Of its sample, unless the order tells them. Those of axes of size 1 count.

    @property
    def in_order(self) -> bool:
        return self.is_both or (self.order is not None and list(self.order) == sorted(self.order))

    @property
    def row_major(self) -> bool:
        return self.dense and self.in_order

    @property
    def is_usual(self) -> bool:
        return self.in_order and not self.is_both and self.strides is None


@functools.lru_cache(4096)
def _described(shape: Ints, strides: Ints) -> tuple[Ints, bool, Ints | None]:
    """The order, `is_both` and the strides of a sample's layout. An axis that repeats keeps its row-major place."""
    axes = range(len(shape))
    order, is_both = sorted_axes(shape, strides, [axis for axis in axes if strides[axis]]), False
    if (real := [axis for axis in order if shape[axis] != 1]) == sorted(real):
        is_both = len(shape) in (4, 5) and Strided(0, shape, strides).is_channels_last()
        order = channels_last(len(shape)) if is_both else tuple(axes)
    return order, is_both, None if strides == tuple(Strided.dense(shape, order).strides) else strides


def _layout(shape: Ints, strides: Sequence[int] | None, dense: bool, inputs: frozenset[int]) -> Layout:
    """That of a sample, whose strides may be unknown."""
    if strides is None:
        return Layout(None if shape.count(2) > 1 else tuple(range(len(shape))), dense, inputs)
    order, is_both, own = _described(shape, tuple(strides))
    return Layout(order, dense, inputs, is_both, own)


@functools.lru_cache(4096)
def _following(rule: str, models: tuple[tuple[Ints, Ints], ...], shape: Ints, depths: Ints) -> Sequence[int]:
    samples = [Strided(0, *model) for model in models]
    return (orders.nested(samples[0], depths, shape) if depths else orders.following(rule, samples, shape)).strides


def _shape(value: Value) -> tuple[Any, ...]:
    return tensor.shape if (tensor := tensor_in(value.type)) else ()


def _sample_shape(value: Value) -> Ints:
    return tuple(1 if size == 1 else 2 for size in _shape(value))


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
    if node.op in COMPLEX_VIEWS:
        return "pairs", node.operands
    if node.op in _LIKE_THE_FIRST:
        return "like", node.operands[:1]
    if node.op.elementwise:
        models = [x for x in node.operands if x.rank or node.op in _WRAP_NUMBERS]
        return "alike" if all(_sample_shape(x) == _sample_shape(result) for x in models) else "like", models
    if node.op is ops.conv and node.result.rank == 3:  # Eager makes the input of this one row-major.
        return "channels", node.operands[1:2]
    if node.op in (ops.conv, ops.max_pool, ops.concat, ops.list_cat) and node.result.rank in (4, 5):
        return ("channels", node.operands[:2]) if node.op in (ops.conv, ops.max_pool) else ("joined", node.operands)
    return "like", []


def _unexpanded(x: Value) -> Value:
    while x.node is not None and x.node.op in (ops.expand, ops.detach):
        x = x.node.operands[0]
    return x


def _may_broadcast(own: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Whether a size that is not known to be 1 may turn out to be, and be stretched."""
    return any(a not in (0, 1, b) and not sizes.less(1, a) for a, b in zip(own[::-1], wanted[::-1], strict=False))


def _takes_steps(x: Value) -> bool:
    """The last step of such a slice may reach past the next stride, and eager then takes it for row-major."""
    while node := x.made_by(ops.slice_):
        if any(step.type.value != 1 for step in node.operands[3::3]):
            return True
        x = node.operands[0]
    return False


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
        self.ones_matter = False  # Whether a size that turns out to be 1 may change the format of a result.
        self.doubtful: set[Value] = set()  # Row-major images that such a size may have left with other strides.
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

    def sample(self, x: Value) -> tuple[Ints, Ints]:
        """The shape and the strides, for a tensor whose order is known. An empty axis has no say in an order."""
        shape, layout = _sample_shape(x), self[x]
        strides = layout.strides or Strided.dense(shape, layout.order).strides
        return shape, tuple(0 if size == 0 else stride for size, stride in zip(_shape(x), strides, strict=True))

    def visit(self, node: Node, passed: list[tuple[Value, Value]]) -> bool:
        changed = False
        if node.op is ops.if_ and (side := self.side_taken(node)):
            passed = [(target, source) for target, source in passed if source in side.results]
        if self.doubtful and node.op not in (ops.reshape, ops.view):
            edges = [*passed, *((y, x) for y in node.results for x in node.operands)]
            self.doubtful.update(y for y, x in edges if x in self.doubtful and len(_shape(y)) in (4, 5))
        for target, source in passed:
            if source in self:
                is_alike = self[source].strides is None or _sample_shape(source) == _sample_shape(target)
                changed |= self.meet(target, self[source] if is_alike else replace(self[source], strides=None))
        if node.op in CALLS or node.regions or node.op in LIST_OPS or node.op is ops.undefined:
            return changed
        if node.op in ops.LAYOUT_QUERIES or (node.op is ops.opaque and node.attrs["effect"]):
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
        is_clear = all(sizes.less(1, size) for size in _shape(test.operands[0]))
        return branch.regions[layout.order != test.attrs["order"]] if is_clear else None

    def meet(self, value: Value, new: Layout) -> bool:
        old = self.get(value)
        if old is not None:
            order = old.order if old.order == new.order else None
            strides = old.strides if order and old.strides == new.strides else None
            new = Layout(order, old.dense and new.dense, old.inputs | new.inputs, old.is_both and new.is_both, strides)
        self[value] = new
        return new != old

    def allocated(self, node: Node, result: Value) -> Layout:
        shape, (rule, models) = _sample_shape(result), _models(node, result)
        if node.op is ops.list_stack and len(shape) in (5, 6) and (images := self.get(node.operands[0])):
            self.rules[result] = rule, []  # Eager's result keeps the format of images, along some axes.
            return Layout(tuple(range(len(shape))) if images.is_usual else None, True, images.inputs)
        tried = models = [x for x in models if x in self]
        if rule == "unless gaps":
            rule, tried = "like", [x for x in models if self[x].dense]
        if rule == "unless row-major":
            rule, tried = "like", [x for x in models if not self[x].in_order]
        if rule == "kernel" or node.op is ops.gradient:
            is_known, models = False, models if len(shape) > 1 else []
        elif rule == "attention":
            is_known, tried = self.of_attention(models)
        elif rule == "pairs":
            is_known = all(self[x].order is not None for x in models)
        elif rule in orders.FORMATS:
            models = [x for x in models if len(_shape(x)) == len(shape)]
            is_known, tried = self.by_format(rule, models)
        else:
            models = self.voters(tried, result)
            is_known, tried = self.have_a_clear_vote(models, result), [x for x in tried if self[x].order is not None]
            if not is_known and rule == "alike" and len(shape) == 4:  # Each has a say in the format.
                models += [x for x in node.operands if x in self and x not in models and len(_shape(x)) == 4]
        self.rules[result] = rule, models
        inputs = frozenset().union(*(self[x].inputs for x in models))
        self.drawn |= inputs if rule == "filled" else set()
        depths = node.attrs.get("depths", ()) if node.op is ops.arranged else ()
        if is_known and not depths and all(self[x].is_usual for x in tried):
            return Layout(tuple(range(len(shape))), True, inputs)
        is_copy = rule in ("like", "filled") and len(tried) == 1 and not depths
        if is_known and is_copy and self[tried[0]].dense and _shape(tried[0]) == _shape(result):
            return replace(self[tried[0]], inputs=inputs | self[tried[0]].inputs)
        samples = tuple(map(self.sample, tried)) if is_known else ()
        rule = "like" if rule == "attention" else rule
        if not all(self[x].dense for x in tried):  # A sample does not show the gaps, which rule out the special cases.
            rule = {"alike": "like", "clear channels": "channels"}.get(rule, rule)
        return _layout(shape, _following(rule, samples, shape, depths) if is_known else None, True, inputs)

    def voters(self, models: list[Value], result: Value) -> list[Value]:
        """The models that may have a say in the order, which ends with one that is not broadcast."""
        found = []
        for x in map(_unexpanded, models):
            if x in self and _sample_shape(x).count(2) > 1:
                found.append(x)
                if _shape(x) == _shape(result):
                    break
        return found

    def have_a_clear_vote(self, voters: list[Value], result: Value) -> bool:
        """An axis that turns out to be broadcast loses its place in the vote."""
        may_yield = any(_may_broadcast(_shape(x), _shape(result)) for x in voters[:1])
        return all(self[x].in_order if may_yield else self[x].order is not None for x in voters)

    def of_attention(self, models: list[Value]) -> tuple[bool, list[Value]]:
        """Whether the order is known, and the model that it is like, if any."""
        operands = [self[x] for x in models[:3]]
        innermost = (self.sample(x)[1][-1] for x in models[:3] if self[x].order)
        if not operands or operands[0].in_order or any(step != 1 for step in innermost):
            return True, []
        return len(models) == 3 and all(x.order and x.dense for x in operands), models[:1]

    def by_format(self, rule: str, models: list[Value]) -> tuple[bool, list[Value]]:
        """Whether the format is known, and the models that decide it."""
        known = [x for x in models if self[x].order is not None and (self[x].is_usual or not _takes_steps(x))]
        self.ones_matter |= any(x in self.doubtful or not self[x].is_usual for x in models)
        if len(known) == len(models):
            return True, known
        votes = (orders.votes_for_channels_last(rule, Strided(0, *self.sample(x))) for x in known)
        return (rule != "joined") in votes, known

    def viewed(self, node: Node, source: Layout) -> Layout:
        x, dense, attrs = node.operands[0], source.dense, node.attrs
        old, shape, sampled = _shape(x), _shape(node.result), _sample_shape(node.result)
        outermost = next((axis for axis in source.order or () if old[axis] != 1), None)
        strides = None if source.order is None else list(self.sample(x)[1])
        row_major = Strided.dense(sampled).strides
        if node.op in (ops.detach, ops.watch):
            return source
        if node.op is ops.contiguous:
            is_image = len(shape) in (4, 5)
            self.doubtful.update([] if source.is_usual else node.results)
            inputs = source.inputs if is_image else frozenset()
            return replace(source, inputs=inputs) if source.row_major else _layout(sampled, row_major, True, inputs)
        if node.op in (ops.gather_view, ops.as_strided):
            return _layout(sampled, row_major, False, source.inputs)
        if node.op in (ops.reshape, ops.view):
            dense = dense and (source.in_order or node.op is ops.view)
            is_known = source.in_order and (sampled[-1:] != (1,) or not strides or strides[-1] == 1)
            return _layout(sampled, row_major if is_known else None, dense, source.inputs)
        if node.op is ops.expand and not source.in_order and _may_broadcast(old, shape):
            return _layout(sampled, None, False, source.inputs)
        if node.op is ops.slice_:
            steps = [step.type.value for step in node.operands[3::3]]
            cuts = {axis for axis in attrs["axes"] if shape[axis] != old[axis]}
            dense = dense and cuts <= {outermost} and all(step == 1 for step in steps)
        elif strides is None:
            dense = dense and node.op in (ops.permute, ops.unsqueeze)
        elif node.op is ops.select:
            del strides[attrs["axis"]]
            dense = dense and (attrs["axis"] == outermost or old[attrs["axis"]] == 1)
        else:
            strides = list(Strided(0, _sample_shape(x), strides).viewed(node.op, (), attrs, sampled).strides)
            dense = dense and (node.op is not ops.expand or shape == (1,) * (len(shape) - len(old)) + old)
        return _layout(sampled, strides, dense, source.inputs)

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
