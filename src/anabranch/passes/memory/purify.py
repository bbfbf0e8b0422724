"""Purification: the module without storages and writes.

An unwritten class costs nothing. A written root that conflicts with no other becomes a variable, whose contents are
threaded through branches, loops and calls, and whose views are read again after each write. The rest live in heaps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anabranch.errors import CaptureError
from anabranch.ir import Module, Node, Region, Type, Value, as_value, current, ops, structure
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import loosen
from anabranch.passes.dead import remove_dead_code
from anabranch.passes.functions import separate_entries
from anabranch.passes.memory.aliases import MARKS, Aliases, Heap, Writes
from anabranch.passes.memory.bundles import Bundler
from anabranch.passes.memory.checks import check_overlaps, check_view, check_windows, is_a_fill
from anabranch.passes.memory.commits import renew_commits
from anabranch.passes.memory.detached import merge_detached_aliases
from anabranch.passes.memory.flow import CALLS
from anabranch.passes.memory.heap import (
    Reference,
    bundle_parts,
    collected,
    extern,
    heap_type,
    input_contents,
    intern,
    undefined_bundle,
)
from anabranch.passes.memory.histories import discards_history, given_views, views_of_given_views
from anabranch.passes.memory.refusals import guard_layouts, refusal, refuse_parted_writes
from anabranch.passes.memory.strides.strided import Strided
from anabranch.passes.memory.views import Step, expanded, put
from anabranch.passes.phis import remove_trivial_phis
from anabranch.passes.simplify import PASS_THROUGH


@dataclass(frozen=True)
class Purified:
    module: Module
    written: tuple[int, ...]
    finals: tuple[int, ...]  # The written inputs whose final contents follow the original results.
    tracked: tuple[int, ...]  # The written inputs whose gradient history may change.
    certain: tuple[int, ...]  # Those that every run writes, unless it fails first.
    row_major: tuple[int, ...]  # The inputs whose strides decide between a view and a copy, taken to be row-major.
    needed: tuple[int, ...]  # The inputs that are read at the start, so that an undefined one needs a stand-in.


class _View(NamedTuple):
    root: Value
    chain: tuple[Step, ...]
    contents: Value | None  # Of the root when the view was made.
    value: Value  # What the view held then.


class Purifier(Bundler):
    def __init__(self, source: Module, aliases: Aliases, distinct: bool = False) -> None:
        """With `distinct`, a copy of a tensor is a value of its own."""
        super().__init__(source)
        self.aliases, self.layouts, self.writes = aliases, aliases.layouts, Writes(aliases)
        self.views: dict[Value, _View] = {}
        self.references: dict[Value, Reference] = {}
        self.bundles: dict[Value, Sequence[Any]] = {}  # Of the lists in heaps, and the references that were handed on.
        self.originals: dict[Value, Value] = {}  # Each written input in a heap, as the function at hand knows it.
        self.finals = [source.main.params[place] for place in self.writes.inputs]
        self.slots = {param: slot for slot, param in enumerate(self.finals, len(source.main.results))}
        self.called = {node.attrs["callee"] for node in aliases.order if node.op in CALLS}
        self.has_gradients = any(node.op is ops.gradient for node in aliases.order)
        self.watches_copies = distinct or self.has_gradients
        self.row_major = guard_layouts(aliases, self.writes) if self.writes.classes else set()
        # The caller may ask for the gradient of a view that it is given. That takes one value for all of its reads.
        self.given_views = given_views(source, aliases) if distinct and self.writes.classes else {}
        self.nested_views = views_of_given_views(source) if distinct and self.writes.heaps else set()
        self.open: list[Region] = []
        self.fills = {node.operands[0]: node for node in aliases.order if node.attrs.get("rule") == "filled"}

    def callee(self, node: Node) -> Region:
        return self.source.functions[node.attrs["callee"]]

    def read(self, old: Value) -> Value:
        """What the tensor or list holds now."""
        if old in self.views:
            view = self.views[old]
            if (old,) in self.state:
                return self.state[old,]
            return view.value if self.state[view.root] is view.contents else self.read_again(old, view)
        if heap := self.writes.heap(old):
            if old not in self.bundles:
                return self.references[old].read(self.state[heap])
            return extern(heap, self.state[heap], old.type, self.bundles[old])
        return self.new[old]

    def read_again(self, old: Value, view: _View) -> Value:
        """Reads between two writes give one value, as the gradient of the view is that of them all."""
        histories = (self.state[step.history] for step in view.chain if step.history is not None)
        key, builder = (old, self.state[view.root], *histories), current()
        found = builder.recall(key) if view.chain else self.state[view.root]
        return builder.remember(key, self.follow(view.root, view.chain)) if found is None else found

    def defined(self, old: Value) -> Value:
        """`read`, for an operand that is computed on."""
        reference = self.references.get(old)
        return reference.read(self.state[reference.heap]) if reference else self.read(old)

    def follow(self, root: Value, chain: Sequence[Step]) -> Value:
        x = self.state[root]
        for step in chain:
            x = step.read(x) if step.history is None else ops.keep_history(x, self.state[step.history])
        return x

    def parts(self, old: Value) -> list[Type]:
        heap = self.writes.heap(old)
        return bundle_parts(heap, old.type) if heap else [loosen(old.type)]

    def is_bundled(self, old: Value) -> bool:
        """A reference to a tensor without axes is one value, its handle."""
        return self.writes.heap(old) is not None

    def pack(self, old: Value) -> list[Any]:
        if not self.writes.heap(old):
            return [self.read(old)]
        return list(self.bundles[old]) if old in self.bundles else self.references[old].pack()

    def unpack(self, old: Value, bundle: Sequence[Any]) -> None:
        if heap := self.writes.heap(old):
            self.bundles[old] = bundle = [as_value(part) for part in bundle]
            if old.is_tensor:
                self.references[old] = Reference.unpack(heap, old.type, bundle)
            return
        self.bind([old], bundle)
        root = self.aliases.root(old)
        if root in self.writes.variables:
            self.views[old] = _View(old, (), self.new[old], self.new[old])
            self.state[old] = self.new[old]

    def leave_undefined(self, old: Sequence[Value]) -> None:
        for value in old:
            if heap := self.writes.heap(value):
                self.unpack(value, undefined_bundle(heap, value.type))
            else:
                super().leave_undefined([value])

    def allocated(self, old: Value, new: Any) -> None:
        heap = self.writes.heap(old)
        if not heap:
            return self.unpack(old, [new])
        order = self.layouts[old].order if old in self.layouts else None
        if old.is_tensor:
            self.references[old], self.state[heap] = Reference.allocate(heap, self.state[heap], new, order)
            self.bundles.pop(old, None)
        else:
            *self.bundles[old], self.state[heap] = intern(heap, self.state[heap], new, order)

    def threaded(self, node: Node) -> Sequence[Hashable]:
        changed = list(self.writes.changed.get(node, ()))
        return [*changed, *((x,) for x in self.open_views() if self.given_views[x][0] in changed)]

    def open_views(self) -> list[Value]:
        return [x for x, (_, region) in self.given_views.items() if region in self.open and (x,) in self.state]

    def nodes(self, region: Region) -> None:
        for x in [x for x, (_, own) in self.given_views.items() if own is region]:
            self.state.pop((x,), None)  # From an earlier attempt at this loop.
        self.open.append(region)
        try:
            super().nodes(region)
        finally:
            self.open.pop()

    def end_iteration(self, loop: Node, before: dict[Any, Any]) -> list[Any]:
        """Let go of the storages that the loop has made and no longer carries."""
        carried = loop.regions[0].results
        bundles = [self.pack(value) for value in carried]
        for heap, floor in before.items():
            own = [at for at, value in enumerate(carried) if self.writes.heap(value) is heap]
            if not isinstance(heap, Heap) or any(carried[at].is_list for at in own):
                continue
            inside = (node for node in loop.walk() if node.op in CALLS or self.aliases.allocates(node))
            if any(self.writes.heap(result) is heap for node in inside for result in node.results):
                handles = [bundles[at][0] for at in own]
                self.state[heap], *handles = collected(self.state[heap], ops.list_len(floor), handles)
                for at, handle in zip(own, handles, strict=True):
                    bundles[at][0] = handle
        return [part for bundle in bundles for part in bundle]

    def heaps_of(self, values: Sequence[Value]) -> list[Heap]:
        return list(dict.fromkeys(filter(None, map(self.writes.heap, values))))

    def convention(self, function: Region) -> tuple[list[Any], list[Heap], list[Value]]:
        """What a called function gives after its results, and the heaps and inputs that it takes after its own."""
        heaps = self.heaps_of([*function.params, *function.results])
        originals = [self.source.main.params[place] for heap in heaps for place in heap.inputs]
        return [*(param for param in function.params if param in self.writes.variables), *heaps], heaps, originals

    def function(self, name: str, old: Region) -> Region:
        changed, heaps, originals = self.convention(old) if name in self.called else ([], [], [])
        types = [part for param in old.params for part in self.parts(param)]
        types = [*types, *map(heap_type, heaps), *(loosen(param.type) for param in originals)]

        def body(*params: Value) -> list[Value]:
            self.state, given = {}, iter(params)
            inside = [value for node in old.walk() for value in node.results] if self.writes.heaps else []
            for heap in self.heaps_of([*old.params, *inside]):
                self.state[heap] = ops.list_new(item=heap_type(heap).item)
            if name in self.called:
                self.spread(old.params, given)
                self.state.update(zip(heaps, given, strict=False))
                self.originals = dict(zip(originals, given, strict=True))
                self.nodes(old)
                return [*self.gather(old.results), *(self.state[key] for key in changed)]
            self.originals = dict(zip(old.params, params, strict=True))
            for param in sorted(old.params, key=lambda param: param not in self.slots):
                self.enter(param, self.originals[param])
            self.nodes(old)
            return [self.read(value) for value in [*old.results, *(self.finals if name == "main" else ())]]

        return structure.function(name, types if name in self.called else [param.type for param in old.params], body)

    def enter(self, param: Value, given: Value) -> None:
        self.allocated(param, given)

    def call(self, node: Node) -> None:
        callee = self.callee(node)
        changed, heaps, originals = self.convention(callee)
        extra = [*(self.state[heap] for heap in heaps), *(self.originals[param] for param in originals)]
        types = [part for result in node.results for part in self.parts(result)]
        types += [heap_type(key) if isinstance(key, Heap) else loosen(key.type) for key in changed]
        results = node.op(*self.gather(node.operands), *extra, callee=node.attrs["callee"], results=tuple(types))
        for key, value in zip(changed, results[len(results) - len(changed) :], strict=True):
            if isinstance(key, Heap):
                self.state[key] = value
            else:
                self.assign(node.operands[callee.params.index(key)], value, key in self.writes.tracked)
        self.spread(node.results, iter(results))

    def operation(self, node: Node) -> None:
        op, first = node.op, node.operands[0] if node.operands else None
        if first is not None and op.view:
            return self.view(node, first)
        if op is ops.write:
            check_overlaps(self.aliases, self.strided, self.references, node)
            if self.writes_all_of_its_target(node):
                check_windows(self.aliases, self.strided, node)
            if first in self.references and not is_a_fill(self.aliases, node):
                self.references[first].require_no_repeats()
            return self.write(node)
        if first is not None and op is ops.has_order:
            return self.bind(node.results, [self.has_order(first, node.attrs["order"])])
        if first is not None and op is ops.stride:
            order = self.layouts[first].order if first in self.layouts else None  # `origins` has answered the others.
            return self.bind(node.results, [Strided.dense(self.read(first).shape, order).strides[node.attrs["axis"]]])
        if op is ops.size and first in self.references:
            return self.bind(node.results, [self.references[first].view.shape[node.attrs["axis"]]])
        if op is ops.list_len and first in self.bundles:
            return self.bind(node.results, [ops.list_len(self.bundles[first][0])])
        if first is not None and op is ops.store:
            return self.commit(node.attrs["result"], self.read(first))
        used = node.operands[:1] if op is ops.arranged else node.operands
        operands = [self.read(x) if op in PASS_THROUGH else self.defined(x) for x in used]
        if op is ops.gradient:
            start = 2 * node.attrs["outputs"]
            operands[start:] = [self.variable(node, operand) for operand in node.operands[start:]]
        for old, new in zip(node.results, self.computed(node, operands), strict=True):
            self.allocated(old, new)

    def computed(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is ops.random and node.attrs["kind"] == "normal" and (order := self.fill_order(node.result)):
            is_row_major = Strided.dense(operands[2:], order).is_row_major()  # Its sizes may be 1.
            serial = node.attrs | {"kind": "serial_normal"}
            return structure.branch(
                is_row_major, lambda: self.node(node, operands), lambda: [ops.random(*operands, **serial)]
            )
        if node.op not in (ops.clone, ops.arranged):
            return self.node(node, operands)
        x = operands[0]
        if node.op is ops.arranged and (order := self.fill_order(node.operands[0])):
            x = ops.reshape(x, *(x.size(axis) for axis in order))
            x = ops.permute(x, dims=tuple(map(order.index, range(x.rank))))
        return [self.copied(x)]

    def fill_order(self, draw: Value) -> tuple[int, ...] | None:
        """The order of the tensor whose memory a random draw fills, unless that is row-major."""
        layout = self.layouts[self.fills[draw].result] if draw in self.fills else None
        return None if layout is None or layout.in_order else layout.order

    def copied(self, x: Value) -> Value:
        """A copy is the same value, unless a gradient may need to tell them apart."""
        return ops.watch(x) if self.watches_copies and x.dtype.is_float else x

    def pinned(self, node: Node, value: Any) -> Any:
        """What the node computed from its operands, safe from later writes to them, as any pure value is."""
        return value

    def write(self, node: Node) -> None:
        target, value, tracked = node.operands[0], self.written_value(node), node.attrs["tracked"]
        if tracked and self.watches_copies and value.dtype.is_float and discards_history(self.aliases, node):
            # Eager's backward pass still comes to what the target held, with zeros.
            value = expanded(value, self.shape(target))
            value = ops.keep_history(value, value + ops.floor(self.defined(target)))
        value = self.copied(value)
        cut = target in self.references and ops.known(self.references[target].cut)
        may_bring_history = tracked and value.dtype.is_float and not is_a_fill(self.aliases, node)
        if may_bring_history and cut is not False and self.is_read_again(node):
            gains_history = cut & (self.has_gradients or ops.requires_grad(value))
            cause = (
                "a tensor that requires grad is written to a detached one, whose memory a branch, loop or list picks"
            )
            message = str(refusal(node, cause, "compute a new tensor, or detach what is written"))
            structure.require(ops.apply("not", gains_history), CaptureError, message)
        self.assign(target, value, tracked)

    def writes_all_of_its_target(self, write: Node) -> bool:
        return True

    def is_read_again(self, write: Node) -> bool:
        """False if the write goes through a detached alias that was made for it, as in `x.data.add_(y)`."""
        mark = next((view for view in self.aliases.chain(write.operands[0]) if view.op in MARKS), None)
        region = next((each for each in self.regions if mark in each.nodes and write in each.nodes), None)
        if mark is None or region is None:
            return True
        later = [x for node in region.nodes[region.nodes.index(write) + 1 :] for x in node.inputs()] + region.results
        return any(x.is_tensor and mark in self.aliases.chain(x) for x in later)

    @functools.cached_property
    def regions(self) -> list[Region]:
        return [*self.source.functions.values(), *(region for node in self.aliases.order for region in node.regions)]

    def written_value(self, node: Node) -> Value:
        target, value = node.operands[0], self.defined(node.operands[1])
        return expanded(value, self.shape(target)) if node.fallible and not self.writes.heap(target) else value

    def shape(self, old: Value) -> Sequence[Any]:
        return self.references[old].view.shape if old in self.references else self.read(old).shape

    def variable(self, node: Node, old: Value) -> Value:
        """The value that every read of `old` was computed from."""
        view = self.views.get(old)
        if view and view.chain and view.chain[-1].history is not None:
            return self.state[view.chain[-1].history]
        if self.writes.heap(old) or (view and view.chain and self.state[view.root] is not view.contents):
            cause = "a gradient is taken with respect to a tensor that is written through an alias"
            raise refusal(node, cause, "`clone()` the alias where it is kept, as in `w.detach().clone()`")
        return self.read(old)

    def view(self, node: Node, source: Value) -> None:
        result, certain = node.result, self.layouts.aliases(node)
        step = Step(node.op, [self.read(operand) for operand in node.operands[1:]], node.attrs)
        if source in self.references and node.op is ops.watch and node.attrs:
            cause = "`requires_grad_()` is called on a tensor that is written, and that a branch, loop or list picks"
            raise refusal(node, cause, "call it on a `.clone()`")
        if source in self.references and certain is not False:
            self.bundles.pop(result, None)
            if certain:
                self.references[result] = self.references[source].viewed(step)
            else:
                self.view_or_copy(node, self.references[source], step)
            if result in self.nested_views:
                cause = "a view and a view of that are both results, in memory that a branch, loop or list picks"
                message = str(refusal(node, cause, "call `.clone()` on one of them"))
                structure.require(ops.apply("not", ops.requires_grad(self.read(result))), CaptureError, message)
            return
        value = step.read(self.read(source))
        if node.op is ops.view:
            self.row_major |= check_view(self.aliases, self.strided, node, lambda: value.shape)
        if not certain:
            return self.allocated(result, self.pinned(node, value))
        self.bind([result], [value])
        if source in self.views:
            if node.op is ops.watch or result in self.writes.histories:
                self.state[result], step = value, step._replace(history=result)
            root, chain = self.views[source][:2]
            self.views[result] = _View(root, (*chain, step), self.state[root], value)
            if result in self.given_views:
                self.state[result,] = value

    def view_or_copy(self, node: Node, source: Reference, step: Step) -> None:
        heap, storages = source.heap, self.state[source.heap]
        viewed = source.viewed(step)
        fits = source.view.can_view(viewed.view.shape) if node.op is ops.reshape else source.view.is_row_major()
        *bundle, self.state[heap] = structure.branch(
            fits,
            lambda: [*viewed.pack(), storages],
            lambda: intern(heap, storages, self.pinned(node, step.read(source.read(storages))), None),
        )
        self.unpack(node.result, bundle)

    def has_order(self, old: Value, order: Sequence[int]) -> Any:
        """A tensor whose order is unknown counts as row-major."""
        layout, root = self.layouts.get(old), self.layouts.get(self.aliases.root(old))
        if layout and not layout.dense and (old in self.references or (root and root.row_major)):
            return self.strided(old).has_order(order)
        return Strided.dense(self.read(old).shape, layout.order if layout else None).has_order(order)

    def strided(self, old: Value) -> Strided:
        """Where a view lies in its storage. Outside a heap, one whose order is unknown counts as row-major."""
        if reference := self.references.get(old):
            return Strided.dense(reference.view.shape) if reference.whole else reference.view
        root = self.aliases.root(old)
        view = Strided.dense(self.read(root).shape, self.layouts[root].order if root in self.layouts else None)
        for each in reversed(list(self.aliases.chain(old))):
            operands = [self.read(operand) for operand in each.operands[1:]]
            view = view.viewed(each.op, operands, each.attrs, self.new[each.result].shape)
        return view

    def assign(self, target: Value, value: Value, tracked: bool) -> None:
        if heap := self.writes.heap(target):
            self.state[heap] = self.references[target].write(self.state[heap], value, tracked)
        else:
            root, chain = self.views[target][:2]
            mark = max((place for place, step in enumerate(chain) if step.op in MARKS), default=None)
            if tracked and mark is not None:
                value = put(self.follow(root, chain[: mark + 1]), chain[mark + 1 :], value)
                self.state[chain[mark].history], chain = value, chain[:mark]
            old = self.state[root]
            new = put(old, chain, value)
            self.state[root] = (
                new if (tracked and mark is None) or not new.dtype.is_float else ops.keep_history(new, old)
            )
            for x in (x for x in self.open_views() if self.given_views[x][0] is root):
                self.state[x,] = self.follow(root, self.views[x].chain)
        self.commit_inputs(target)

    def commit(self, slot: int, value: Value) -> None:
        if not self.probing:
            ops.store(value, result=slot)

    def commit_inputs(self, target: Value) -> None:
        """After a write. The written inputs of a heap are its first storages, in order."""
        heap, root = self.writes.heap(target), self.aliases.root(target)
        if heap is None:
            return self.commit(self.slots[root], self.state[root]) if root in self.slots else None
        handle: Any = 0
        for param in (self.source.main.params[place] for place in heap.inputs):
            value, handle = input_contents(self.state[heap], self.originals[param], handle)
            self.commit(self.slots[param], value)


def _without_needless_picks(module: Module) -> Aliases:
    """In place. A reference that only seems to be picked at run time, or to be needed later, would cost a heap."""
    while remove_trivial_phis(module):
        pass
    remove_dead_code(module, stores=False)
    return Aliases(module)


def purify(module: Module, make: Callable[[Module, Aliases], Purifier] = Purifier) -> Purified:
    """The pure form of a module as capture made it, which stays as it is."""
    module = separate_entries(module)
    used = {node.op for node in module.walk()}
    if ops.write in used and not used.isdisjoint((ops.if_, ops.loop, ops.store)):
        module = renew_commits(module) if ops.store in used else Rewriter(module).run()
        aliases = _without_needless_picks(module)
        aliases = _without_needless_picks(module) if merge_detached_aliases(aliases) else aliases
    else:
        aliases = Aliases(module)
    refuse_parted_writes(aliases)
    purifier = make(module, aliases)
    pure, inputs = purifier.rewrite(), purifier.writes.inputs
    sure = {aliases.root(node.operands[0]) for node in module.main.nodes if node.op is ops.write}
    return Purified(
        pure,
        tuple(inputs),
        tuple(map(module.main.params.index, purifier.finals)),
        tuple(place for place, tracked in inputs.items() if tracked),
        tuple(place for place in inputs if module.main.params[place] in sure),
        tuple(sorted(purifier.row_major)),
        tuple(place for place, param in enumerate(module.main.params) if purifier.writes.heap(param)),
    )
