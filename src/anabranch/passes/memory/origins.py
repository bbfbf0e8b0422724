"""Makes a module say which storage each result lies in, so that the caller can give results eager's aliasing
and strides.

A result that may share a storage, or may not be row-major, gets further int results: its origin, its kind, and
an offset and strides, in elements of the origin taken as row-major. A list gets a list of each.

Where only a run can tell them, the same strides go to the nodes that depend on them: draws, queries of the layout
and opaque calls.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from anabranch.errors import CaptureError
from anabranch.ir import INT, Module, Node, Region, Type, Value, as_value, ops, structure
from anabranch.ir.derivatives import is_leaf_mark, keeps_flag
from anabranch.ir.types import loosen
from anabranch.passes.functions import separate_entries
from anabranch.passes.memory.aliases import MARKS, Aliases, closure
from anabranch.passes.memory.bundles import Bundler, lifted
from anabranch.passes.memory.flow import CALLS, COMPLEX_VIEWS, LIST_OPS, refers, tensor_in, transfers
from anabranch.passes.memory.heap import BAD_VIEW, map_lists
from anabranch.passes.memory.refusals import is_parted, refuse_parted_results
from anabranch.passes.memory.strides import orders
from anabranch.passes.memory.strides.gradients import guard_draw
from anabranch.passes.memory.strides.layouts import Layout, only_splits
from anabranch.passes.memory.strides.restrided import Restrided
from anabranch.passes.memory.strides.strided import Strided, equal, pick
from anabranch.passes.simplify import PASS_THROUGH

# An origin of 0 or more is `input + item * len(inputs)`. One below UNSHARED names an allocation.
UNSHARED = -1
# The bits of a kind. Without MOVED, the result is the origin itself and has no strides. Without VIEWED, it is the
# tensor that was allocated. With PERHAPS_A_COPY it is a reshape of a tensor of unknown strides, so eager may or may not
# share the origin. With UNRECORDED it is a view that was taken under `no_grad`.
MOVED, DETACHED, UNKNOWN_STRIDES, PERHAPS_A_COPY, VIEWED, UNRECORDED = 1, 2, 4, 8, 16, 32
_NO_STRIDES = "the graph does not know the strides of this tensor\nhint: call `contiguous` on it first"


def _width(value: Value) -> int:
    tensor = tensor_in(value.type)
    return 3 + tensor.rank if tensor else 0


def _fresh(value: Value, origin: Any, step: int) -> list[Any]:
    """The trace of whole storages that are named from `origin` on, and then the next name."""
    if value.is_tensor:
        return [origin, *[0] * (_width(value) - 1), origin + step]
    types = lifted([INT] * _width(value), value.type.item)
    return map_lists([value], types, [origin], lambda items, at: _fresh(items[0], at, step))


def _is_plain(layout: Layout | None) -> bool:
    """Whether the shape tells the strides."""
    return layout is None or (layout.order is not None and layout.dense)


def _with_models(aliases: Aliases, values: Sequence[Value]) -> dict[Value, None]:
    """The classes of these values, and those of the tensors whose run-time strides they follow."""
    layouts, followed = aliases.layouts, defaultdict[Value, list[Value]](list)
    for follower, (_, models) in layouts.rules.items():
        if follower in layouts and layouts[follower].order is None:
            followed[aliases.class_of(follower)] += [
                aliases.class_of(x) for x in models if not _is_plain(layouts.get(x))
            ]
    return dict.fromkeys(sorted(closure(map(aliases.class_of, values), followed), key=aliases.born.__getitem__))


def _keeps_flag_if_view(node: Node) -> bool:
    """Under `no_grad`, a `reshape` requires grad only if it does not copy."""
    return node.op in (ops.reshape, ops.contiguous) and keeps_flag(node.operands[0].node)


def _merging_views(aliases: Aliases) -> list[Node]:
    """Each `view` that eager may reject for its operand's strides."""
    views = (node for node in aliases.order if node.op is ops.view and node.operands[0] in aliases.layouts)
    return [node for node in views if not only_splits(node.operands[0].type.shape, node.result.type.shape)]


def _observed(aliases: Aliases) -> dict[Node, list[Value]]:
    """The nodes whose values depend on strides that purification does not know, with the tensors that have those."""
    layouts = aliases.layouts
    found = {node: node.operands[:1] for node in _merging_views(aliases) if not layouts[node.operands[0]].row_major}
    for node in aliases.order:
        if node.op in ops.LAYOUT_QUERIES and not _is_plain(layouts.get(node.operands[0])):
            found[node] = node.operands[:1]
        elif _keeps_flag_if_view(node) and not layouts.aliases(node):
            found[node] = [node.operands[0], node.result]
        elif node.op is ops.arranged and node.attrs["rule"] == "filled" and layouts[node.result].order is None:
            found[node] = [node.result]
        elif node.op is ops.opaque and node.attrs["effect"]:
            tensors = [x for x in node.operands if x.is_tensor and x in layouts]
            if any(x.rank > 1 or not layouts[x].dense for x in tensors):
                found[node] = [x for x in tensors if not _is_plain(layouts[x])]
    return found


def _guard_draws(aliases: Aliases, observed: dict[Node, list[Value]]) -> set[int]:
    """The inputs whose order decides that of a draw by way of a gradient."""
    gradients = [x for node in aliases.order if node.op is ops.gradient for x in node.results if x.is_tensor]
    gradients, inputs = [x for x in gradients if aliases.layouts[x].order is None], set[int]()
    for node in (node for node in observed if gradients and node.op is ops.arranged):
        followed = _with_models(aliases, node.results)
        inputs.update(*(guard_draw(aliases, node, x) for x in gradients if aliases.class_of(x) in followed))
    return inputs


def _unwatched(x: Value) -> Value:
    while mark := x.made_by(ops.watch):
        x = mark.operands[0]
    return x


def _leaves_with_history(module: Module, aliases: Aliases) -> set[Value]:
    """The variables of a gradient that may be part of a result's history. Each counts as a storage of its own."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    for node in aliases.order:
        viewed = [(node.result, node.operands[0])] if node.op.view and node.op is not ops.detach else []
        for target, source in (*transfers(node, module), *viewed):
            sources[target].append(source)
    stored = (node.operands[0] for node in aliases.order if node.op is ops.store)
    given = closure([*module.main.results, *stored], sources)
    return {x for x in given if x.made_by(ops.watch) and _unwatched(x) not in module.main.params}


class _Tracer(Bundler):
    def __init__(self, source: Module, aliases: Aliases, places: list[int], observed: dict[Node, list[Value]]) -> None:
        super().__init__(source)
        self.aliases, self.observed = aliases, observed
        self.fills = {node.operands[0]: node.result for node in observed if node.op is ops.arranged}
        stored = (node.operands[0] for node in aliases.order if node.op is ops.store and node.attrs["result"] in places)
        seen = (x for tensors in observed.values() for x in tensors)
        self.classes = _with_models(aliases, [*(source.main.results[place] for place in places), *stored, *seen])
        self.called = {node.attrs["callee"] for node in aliases.order if node.op in CALLS}
        self.traces: dict[Value, Sequence[Any]] = {}
        self.leaves = _leaves_with_history(source, aliases)
        self.row_major: set[int] = set()
        self.slots: dict[int, int] = {}
        end = len(source.main.results)
        for place in places:
            self.slots[place], end = end, end + _width(source.main.results[place])
        # The state holds the name of each class's next allocation. One counter would chain independent loops.
        self.allocating: dict[Node, set[Value]] = {}
        for node in aliases.order:
            own = node.results if node.op is ops.watch or aliases.allocates(node) else []
            inside = (self.allocating[each] for region in node.regions for each in region.nodes)
            self.allocating[node] = set(self.classes if node.op in CALLS else map(aliases.class_of, own)).union(*inside)

    def threaded(self, node: Node) -> Sequence[Hashable]:
        return [key for key in self.classes if key in self.allocating[node]]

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

    def begin(self, old: Value, new: Any, origin: int | None = None, step: int = 0) -> None:
        """A storage of its own, or a list of them. Without an origin, it takes the next names."""
        self.bind([old], [new])
        if not self.is_traced(old):
            return
        if origin is None:
            key = self.aliases.class_of(old)
            *self.traces[old], self.state[key] = _fresh(self.new[old], self.state[key], -len(self.classes))
        else:
            self.traces[old] = _fresh(self.new[old], origin, step)[:-1]

    def function(self, name: str, old: Region) -> Region:
        def called(*params: Value) -> list[Any]:
            self.state = dict(zip(self.classes, params, strict=False))
            self.spread(old.params, iter(params[len(self.classes) :]))
            self.nodes(old)
            return [*(self.state[key] for key in self.classes), *self.gather(old.results)]

        def entered(*params: Value) -> list[Any]:
            self.state = {key: UNSHARED - number for number, key in enumerate(self.classes, 1)}
            for place, (param, new) in enumerate(zip(old.params, params, strict=True)):
                self.begin(param, new, place, len(params))
            self.nodes(old)
            traces = [self.traces[old.results[place]] for place in self.slots] if name == "main" else []
            return [*(self.new[result] for result in old.results), *(part for trace in traces for part in trace)]

        if name in self.called:
            return structure.function(name, self.signature(old.params), called)
        return structure.function(name, [param.type for param in old.params], entered)

    def signature(self, values: Sequence[Value]) -> tuple[Type, ...]:
        return (*[INT] * len(self.classes), *(part for value in values for part in self.parts(value)))

    def call(self, node: Node) -> None:
        operands = [*(self.state[key] for key in self.classes), *self.gather(node.operands)]
        results = node.op(*operands, callee=node.attrs["callee"], results=self.signature(node.results))
        self.state = dict(zip(self.classes, results, strict=False))
        self.spread(node.results, iter(results[len(self.classes) :]))

    def operation(self, node: Node) -> None:
        if node.op is ops.opaque and (node in self.observed or any(map(self.is_up_to_the_kernel, node.results))):
            return self.opaque(node)
        results = self.computed(node, [self.new[operand] for operand in node.operands])
        if node.op is ops.store and node.attrs["result"] in self.slots:
            for slot, part in enumerate(self.traces[node.operands[0]], self.slots[node.attrs["result"]]):
                ops.store(part, result=slot)
        elif node.op is ops.watch and node.result not in self.leaves and self.is_traced(node.result):
            self.unpack(node.result, [results[0], *self.traces[node.operands[0]]])
        elif node.op.view and (node.op is not ops.watch or is_leaf_mark(node)) and self.is_traced(node.result):
            self.view(node, results[0])
        else:
            for old, new in zip(node.results, results, strict=True):
                self.begin(old, new)
                self.lay_out(old)

    def computed(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is ops.random and node.result in self.fills:
            target = self.following(self.fills[node.result], operands[2:])
            return [orders.drawn_into(target, node, operands)]
        if node.op is ops.arranged and node in self.observed:
            return [ops.arranged(*operands, rule="like")]
        if node.op is ops.has_order and node in self.observed:
            return [self.strided(node.operands[0]).has_order(node.attrs["order"])]
        if node.op is ops.stride and node in self.observed:
            is_known = equal(self.traces[node.operands[0]][1] & (UNKNOWN_STRIDES | PERHAPS_A_COPY), 0)
            structure.require(is_known, CaptureError, _NO_STRIDES)
            return [self.strided(node.operands[0]).strides[node.attrs["axis"]]]
        if node.op is ops.view and node in self.observed:
            source, (made,) = node.operands[0], self.node(node, operands)
            is_known = equal(self.traces[source][1] & UNKNOWN_STRIDES, 0)
            structure.require(pick(is_known, self.strided(source).can_view(made.shape), True), RuntimeError, BAD_VIEW)
            return [made]
        if node in self.observed and _keeps_flag_if_view(node):
            before, (made,) = self.strided(node.operands[0]), self.node(node, operands)
            fits = before.can_view(made.shape) if node.op is ops.reshape else before.is_row_major()
            return structure.branch(fits, lambda: [made], lambda: [ops.detach(made)])
        return self.node(node, operands)

    def is_up_to_the_kernel(self, old: Value) -> bool:
        return old.is_tensor and self.is_traced(old) and self.aliases.layouts[old].order is None

    def opaque(self, node: Node) -> None:
        """The call gets eager's strides of its operands, and tells those of its results."""
        given = {place: x for place, x in enumerate(node.operands) if x.is_tensor and x in self.aliases.layouts}
        told = {place: x.rank for place, x in enumerate(node.results) if self.is_up_to_the_kernel(x)}
        ranks = {place: x.rank for place, x in given.items()}
        attrs = node.attrs | {
            "function": Restrided(node.attrs["function"], ranks, told, gaps=node.attrs["effect"]),
            "results": (*node.attrs["results"], *[INT] * sum(told.values())),
        }
        steps = [step for x in given.values() for step in self.strided(x).strides]
        results = ops.opaque(*(self.new[x] for x in node.operands), *steps, **attrs)
        strides = iter(results[len(node.results) :])
        for place, old in enumerate(node.results):
            self.begin(old, results[place])
            if place in told:
                self.traces[old] = [self.traces[old][0], MOVED, 0, *islice(strides, old.rank)]

    def lay_out(self, old: Value) -> None:
        """An allocation that is not row-major counts as a view of one that is."""
        layouts = self.aliases.layouts
        if not (old.is_tensor and self.is_traced(old) and old in layouts):
            return
        if layouts[old].in_order and not layouts[old].is_both:
            return
        shape, origin, order = self.new[old].shape, self.traces[old][0], layouts[old].order
        models = layouts.rules[old][1] if order is None else []
        if not models or not all(x.is_tensor for x in models):
            kind, made = MOVED if order else UNKNOWN_STRIDES, Strided.dense(shape, order)
        else:
            kind, made = MOVED | UNKNOWN_STRIDES * bool(old.made_by(ops.gradient)), self.following(old, shape)
            for x in models:
                kind |= 0 if _is_plain(layouts[x]) else self.traces[x][1] & UNKNOWN_STRIDES
        self.traces[old] = [origin, kind, 0, *made.strides]

    def following(self, old: Value, shape: Sequence[Any]) -> Strided:
        rule, models = self.aliases.layouts.rules[old]
        if (made := old.made_by(ops.arranged)) and made.attrs.get("depths"):
            return orders.nested(self.strided(models[0]), made.attrs["depths"], shape)
        if (
            rule in ("like", "alike", "filled")
            and self.aliases.layouts[models[0]].dense
            and models[0].type.shape == old.type.shape
        ):
            same = Strided(0, shape, self.strided(models[0]).strides)  # That is much less code than a vote.
            images = [self.strided(x) for x in models if x.rank == 4]
            return orders.in_a_format(images, same) if rule == "alike" and old.rank == 4 else same
        is_trained = rule == "attention" and len(models) > 3 and ops.requires_grad(self.new[models[3]])
        return orders.following(rule, list(map(self.strided, models)), shape, is_trained)

    def strided(self, old: Value) -> Strided:
        if not self.is_traced(old):
            return Strided.dense(self.new[old].shape, self.aliases.layouts[old].order)
        _, kind, offset, *strides = self.traces[old]
        whole, shape = equal(kind & MOVED, 0), self.new[old].shape
        return Strided(
            offset, shape, [pick(whole, *pair) for pair in zip(Strided.dense(shape).strides, strides, strict=True)]
        )

    def view(self, node: Node, new: Value) -> None:
        certain = self.aliases.layouts.aliases(node)
        self.row_major |= self.aliases.layouts.assumes(node)
        if certain:
            self.bind(node.results, [new])
        else:
            self.begin(node.result, new)
        if certain is False:
            return
        operands = [self.new[operand] for operand in node.operands[1:]]
        origin, kind, offset, *strides = trace = self.traces[node.operands[0]]
        if node.op in MARKS:
            self.traces[node.result] = [origin, kind | (UNRECORDED if keeps_flag(node) else DETACHED), offset, *strides]
            return
        before = self.strided(node.operands[0])
        if node.op is not ops.contiguous:
            after = before.viewed(node.op, operands, node.attrs, new.shape)
            origin = pick(before.can_view(new.shape), origin, UNSHARED) if node.op is ops.view else origin
            trace = [origin, kind | MOVED | VIEWED, after.offset, *after.strides]
        if not certain:
            fits = before.can_view(new.shape) if node.op is ops.reshape else before.is_row_major()
            trace = [pick(fits, *pair) for pair in zip(trace, self.traces[node.result], strict=True)]
            unsure = [origin, kind | MOVED | VIEWED | PERHAPS_A_COPY, 0, *Strided.dense(new.shape).strides]
            trace = [pick(equal(kind & UNKNOWN_STRIDES, 0), *pair) for pair in zip(trace, unsure, strict=True)]
        self.traces[node.result] = trace


class PartedResult(NamedTuple):
    place: int
    view: Callable[[Any], Any]
    is_read: bool  # Whether the module computes on the view itself.


def without_parted_results(module: Module) -> tuple[Module, list[PartedResult]]:
    """A result that only PyTorch can make a view of gives way to its base. The caller is to make the view, in order."""
    stored = {node.attrs["result"] for node in module.walk() if node.op is ops.store}
    results, views = list(module.main.results), list[PartedResult]()
    read = {x for node in module.walk() if node.op is not ops.size for x in node.inputs()}
    for place in range(len(results)) if not any(node.attrs.get("callee") == "main" for node in module.walk()) else ():
        while place not in stored and is_parted(node := results[place].node):
            made = node.operands[0].made_by(ops.opaque, *COMPLEX_VIEWS)  # type: ignore[union-attr]
            if not made or len(made.operands) != 1 or len(made.results) != 1:
                break
            is_complex = made.op in COMPLEX_VIEWS
            view = COMPLEX_VIEWS[made.op][1] if is_complex else getattr(made.attrs["function"], "view", None)
            if view is None:  # It is a function of NumPy.
                break
            views.insert(0, PartedResult(place, view, results[place] in read))
            results[place] = made.operands[0]
    main = Region(module.main.params, module.main.nodes, results)
    return Module({**module.functions, "main": main}) if views else module, views


class Traced(NamedTuple):
    module: Module
    starts: dict[int, int]  # For each result that has an origin, the first of its further results.
    row_major: set[int]  # The inputs whose strides decide between a view and a copy.
    ordered: set[int]  # Those whose order of strides decides that of a result, or of a random draw.
    ones_matter: bool  # Whether an input's size of 1 may decide such an order.
    orders: dict[int, tuple[int, ...]]  # Of the axes of the new, dense results that are known not to be row-major.


def _known_order(aliases: Aliases, x: Value) -> tuple[int, ...] | None:
    """Only a result that an operation of the function itself makes is certain to be defined."""
    layout = aliases.layouts.get(x)
    is_made = x.is_tensor and x.node is not None and not x.node.regions and x.node.op not in LIST_OPS | PASS_THROUGH
    return layout.order if is_made and layout and layout.dense and not layout.in_order else None


def trace_strides(module: Module) -> Module:
    """For an export, which has no use for origins: only a program that asks for strides has them followed."""
    if not any(node.op is ops.stride for node in module.walk()):
        return module
    aliases = Aliases(module := separate_entries(module))
    observed = {node: tensors for node, tensors in _observed(aliases).items() if node.op in ops.LAYOUT_QUERIES}
    return _Tracer(module, aliases, [], observed).rewrite() if observed else module


def trace_origins(module: Module) -> Traced:
    module = separate_entries(module)
    aliases, main = Aliases(module), module.main
    roots = {place: aliases.root(result) for place, result in enumerate(main.results) if tensor_in(result.type)}
    ends = Counter([*roots.values(), *main.params])
    classes = Counter(aliases.class_of(root) for root in ends.elements())
    # What a run commits before it fails need not be what any run ends with.
    stores = (node for node in aliases.order if node.op is ops.store and node.attrs["result"] in roots)
    committed = {(node.attrs["result"], aliases.root(node.operands[0])) for node in stores}
    given = set(map(aliases.class_of, main.params))
    aliases.find_sharing(
        {aliases.class_of(root) for root in roots.values() if classes[aliases.class_of(root)] > 1 or root.is_list}
        | given.intersection(aliases.class_of(root) for _, root in committed)
    )
    holders = Counter([*(root for _, root in committed), *main.params])
    shared_early = {
        place
        for place, root in committed
        if holders[root] > 1 or any(other in main.params for other in aliases.shared.get(root, ()))
    }
    repeating = {aliases.class_of(node.result) for node in aliases.order if aliases.repeats_an_item(node)}
    unrecorded = {aliases.class_of(node.result) for node in aliases.order if keeps_flag(node)}
    layouts, held = aliases.layouts, list(enumerate(main.results))
    held += [(node.attrs["result"], node.operands[0]) for node in aliases.order if node.op is ops.store]
    refuse_parted_results(aliases, (value for _, value in held))
    held = [(place, value) for place, value in held if value in layouts]
    strided = {place for place, value in held if not layouts[value].row_major or layouts[value].is_both}
    ordered = layouts.drawn.union(
        *(layouts[value].inputs for _, value in held if aliases.root(value) not in main.params)
    )
    places = [
        place
        for place, root in roots.items()
        if ends[root] > 1
        or place in strided
        or place in shared_early
        or aliases.class_of(root) in unrecorded
        or any(other in ends for other in aliases.shared.get(root, ()))
        or (root.is_list and aliases.class_of(root) in repeating)
    ]
    # The gaps of an input matter too, where eager picks a kernel by them.
    tested = layouts.keys() & (node.operands[0] for node in aliases.order if node.op in ops.LAYOUT_QUERIES)
    row_major = set[int]().union(*(layouts[x].inputs for x in tested if aliases.class_of(x) in given))
    row_major.update(*map(layouts.assumes, filter(_keeps_flag_if_view, aliases.order)))
    for x in (node.operands[0] for node in _merging_views(aliases)):
        (row_major if aliases.class_of(x) in given else ordered).update(layouts[x].inputs)
    observed = _observed(aliases)
    ordered |= _guard_draws(aliases, observed)
    if not observed and not places:
        return Traced(module, {}, row_major, ordered, layouts.ones_matter, {})
    tracer = _Tracer(module, aliases, places, observed)
    new = (place for place in strided.intersection(roots) if aliases.class_of(roots[place]) not in given)
    known = {place: order for place in new if (order := _known_order(aliases, main.results[place]))}
    return Traced(tracer.rewrite(), tracer.slots, row_major | tracer.row_major, ordered, layouts.ones_matter, known)
