"""Makes a module say which storage each result lies in, so that the caller can give results eager's aliasing.

A result that may share a storage with an input or another result gets further int results: its origin, its kind, and
an offset and strides, in elements of the origin taken as row-major. A list gets a list of each.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from anabranch.ir import INT, Module, Node, Region, Type, Value, as_value, ops, structure
from anabranch.ir.types import loosen
from anabranch.passes.functions import separate_entries
from anabranch.passes.memory.aliases import Aliases
from anabranch.passes.memory.bundles import Bundler, lifted
from anabranch.passes.memory.flow import CALLS, refers, tensor_in
from anabranch.passes.memory.heap import map_lists
from anabranch.passes.memory.strided import Strided, equal, pick

# An origin of 0 or more is `input + item * len(inputs)`. One below UNSHARED names an allocation.
UNSHARED = -1
# The bits of a kind. Without MOVED, the result is the origin itself and has no strides.
MOVED, DETACHED, NEEDS_ROW_MAJOR = 1, 2, 4
_NAME = "the name of the next allocation"


def _width(value: Value) -> int:
    tensor = tensor_in(value.type)
    return 3 + tensor.rank if tensor else 0


def _is_flat(value: Value) -> bool:
    return value.is_tensor or (value.is_list and tensor_in(value.type) is value.type.item)


def _fresh(value: Value, origin: Any, step: int) -> list[Any]:
    """The trace of whole storages that are named from `origin` on, and then the next name."""
    if value.is_tensor:
        return [origin, *[0] * (_width(value) - 1), origin + step]
    types = lifted([INT] * _width(value), value.type.item)
    return map_lists([value], types, [origin], lambda items, at: _fresh(items[0], at, step))


class _Tracer(Bundler):
    def __init__(self, source: Module, aliases: Aliases, places: list[int]) -> None:
        super().__init__(source)
        self.aliases = aliases
        self.classes = {aliases.class_of(source.main.results[place]) for place in places}
        stores = (node for node in aliases.order if node.op is ops.store and node.attrs["result"] in places)
        self.classes.update(aliases.class_of(node.operands[0]) for node in stores)
        self.called = {node.attrs["callee"] for node in aliases.order if node.op in CALLS}
        self.traces: dict[Value, Sequence[Any]] = {}
        self.slots: dict[int, int] = {}
        end = len(source.main.results)
        for place in places:
            self.slots[place], end = end, end + _width(source.main.results[place])
        self.allocating: set[Node] = set()
        for node in aliases.order:
            own = node.op is ops.watch or aliases.allocates(node)
            inside = (each in self.allocating for region in node.regions for each in region.nodes)
            if node.op in CALLS or (own and any(map(self.is_traced, node.results))) or any(inside):
                self.allocating.add(node)

    def threaded(self, node: Node) -> Sequence[Hashable]:
        return [_NAME] * (node in self.allocating)

    def is_traced(self, old: Value) -> bool:
        return refers(old) and self.aliases.class_of(old) in self.classes

    def parts(self, old: Value) -> list[Type]:
        return [loosen(old.type), *lifted([INT] * (_width(old) * self.is_traced(old)), old.type)]

    def pack(self, old: Value) -> list[Any]:
        return [self.new[old], *self.traces.get(old, ())]

    def unpack(self, old: Value, bundle: Sequence[Any]) -> None:
        self.bind([old], bundle[:1])
        self.traces[old] = [as_value(part) for part in bundle[1:]]

    def leave_undefined(self, old: Sequence[Value]) -> None:
        """A trace is computed on whether or not its tensor is defined."""
        for value in old:
            trace = [ops.list_new(item=part.item) for part in self.parts(value)[1:]] if value.is_list else None  # type: ignore[union-attr]
            self.bind([value], [ops.undefined(type=loosen(value.type))])
            self.traces[value] = trace or [UNSHARED, *[0] * _width(value)][: len(self.parts(value)) - 1]

    def begin(self, old: Value, new: Any, origin: Any = None, step: int = -1) -> None:
        """A storage of its own, or a list of them. Without an origin, it takes the next names."""
        self.bind([old], [new])
        if self.is_traced(old):
            start = self.state[_NAME] if origin is None else origin
            *self.traces[old], following = (
                _fresh(self.new[old], start, step) if _is_flat(old) else _fresh(self.new[old], UNSHARED, 0)
            )
            if origin is None and _is_flat(old):
                self.state[_NAME] = following

    def function(self, name: str, old: Region) -> Region:
        def called(*params: Value) -> list[Any]:
            self.spread(old.params, iter(params))
            self.state[_NAME] = params[-1]
            self.nodes(old)
            return [*self.gather(old.results), self.state[_NAME]]

        def entered(*params: Value) -> list[Any]:
            self.state[_NAME] = UNSHARED - 1
            for place, (param, new) in enumerate(zip(old.params, params, strict=True)):
                self.begin(param, new, place, len(params))
            self.nodes(old)
            traces = [self.traces[old.results[place]] for place in self.slots] if name == "main" else []
            return [*(self.new[result] for result in old.results), *(part for trace in traces for part in trace)]

        if name in self.called:
            return structure.function(
                name, [*(part for param in old.params for part in self.parts(param)), INT], called
            )
        return structure.function(name, [param.type for param in old.params], entered)

    def call(self, node: Node) -> None:
        types = (*(part for result in node.results for part in self.parts(result)), INT)
        operands = [*self.gather(node.operands), self.state[_NAME]]
        *results, self.state[_NAME] = node.op(*operands, callee=node.attrs["callee"], results=types)
        self.spread(node.results, iter(results))

    def operation(self, node: Node) -> None:
        results = self.node(node, [self.new[operand] for operand in node.operands])
        if node.op is ops.store and node.attrs["result"] in self.slots:
            stored = node.operands[0]
            for slot, part in enumerate(self.traces[stored], self.slots[node.attrs["result"]]):
                ops.store(part, result=slot)
        elif (
            node.op.view
            and node.op is not ops.watch
            and self.is_traced(node.result)
            and self.aliases.layouts.aliases(node)
        ):
            self.bind(node.results, results)
            self.traces[node.result] = self.viewed(node)
        else:
            for old, new in zip(node.results, results, strict=True):
                self.begin(old, new)

    def viewed(self, node: Node) -> list[Any]:
        x, *operands = (self.new[operand] for operand in node.operands)
        origin, kind, offset, *strides = self.traces[node.operands[0]]
        kind = kind | NEEDS_ROW_MAJOR if self.aliases.layouts.assumes(node) else kind
        if node.op in (ops.detach, ops.contiguous):
            return [origin, kind | DETACHED if node.op is ops.detach else kind, offset, *strides]
        whole, shape = equal(kind & MOVED, 0), self.new[node.result].shape
        strides = [pick(whole, *pair) for pair in zip(Strided.dense(x.shape).strides, strides, strict=True)]
        view = Strided(pick(whole, 0, offset), x.shape, strides)
        if node.op in (ops.reshape, ops.view):
            origin = pick(view.can_view(shape), origin, UNSHARED)
        view = view.viewed(node.op, operands, node.attrs, shape)
        return [origin, kind | MOVED, view.offset, *view.strides]


def trace_origins(module: Module) -> tuple[Module, dict[int, int]]:
    """The module with the further results, and where they begin for each result that has them."""
    module = separate_entries(module)
    aliases, main = Aliases(module), module.main
    roots = {place: aliases.root(result) for place, result in enumerate(main.results) if _is_flat(result)}
    ends = Counter([*roots.values(), *main.params])
    classes = Counter(aliases.class_of(root) for root in ends.elements())
    aliases.find_sharing(
        {aliases.class_of(root) for root in roots.values() if classes[aliases.class_of(root)] > 1 or root.is_list}
    )
    repeating = {aliases.class_of(node.result) for node in aliases.order if aliases.repeats_an_item(node)}
    places = [
        place
        for place, root in roots.items()
        if ends[root] > 1
        or any(other in ends for other in aliases.shared.get(root, ()))
        or (root.is_list and aliases.class_of(root) in repeating)
    ]
    if not places:
        return module, {}
    tracer = _Tracer(module, aliases, places)
    return tracer.rewrite(), tracer.slots
