"""Gets forward values to the backward code that reads them: by computing them again, or by saving them.

A value inside a branch leaves as a result of the `if`. One inside a loop body or a function goes on a list of its own,
a tape, once for each run, and the backward code reads the entry with the run's number. Tapes are never changed by the
backward pass, so it can run many times. A value is saved at the level where it is defined, so invariants never are.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anabranch.autodiff.sweep import Mirror, Sweep
from anabranch.autodiff.variables import Variable, assign, inserting
from anabranch.ir import ListType, Node, Region, Type, Value, current, ops, sizes
from anabranch.ir.types import dims, map_dims

_CARRIERS = {ops.if_, ops.loop, ops.call, ops.checkpoint, ops.undefined, ops.store, ops.emit, ops.check, ops.opaque}
_CARRIERS |= {ops.custom_gradient, ops.list_new, ops.detach, ops.watch, ops.keep_history}
_MEASURES = (ops.size, ops.list_len)
_LITERALS = (ops.const, ops.constant, ops.full, ops.iota, ops.undefined)
_WINDOWS = (ops.select, ops.slice_)
_CHEAP = {ops.add, ops.sub, ops.mul, ops.neg, ops.cast, ops.eq, ops.ne, ops.lt, ops.le, ops.not_, ops.and_, ops.or_}
_CHEAP |= {ops.relu, ops.scalar}
MAX_RECOMPUTED = 6  # The longest chain of operations that is computed again rather than saved.


def drop_dead(region: Region, live: set[Value]) -> None:
    """Backward code repeats no check, so unlike the user's it may go even where it could fail."""
    live.update(region.results)
    kept = []
    for node in reversed(region.nodes):
        if not live.isdisjoint(node.results) or node.op is ops.check or node.has_effect:
            for inner in node.regions:
                drop_dead(inner, live)
            live.update(node.operands)
            kept.append(node)
    region.nodes[:] = reversed(kept)


def _proves_defined(node: Node, value: Value) -> bool:
    """Whether `node` would not run on an undefined `value`."""
    if node.op in _CARRIERS:
        return False
    return value in (node.operands[:1] if node.op.name.startswith("list_") else node.operands)


def _is_defined(value: Value) -> bool:
    return value.node is not None and value.node.op not in _CARRIERS and value.node.op is not ops.list_get


class Residuals:
    """`outer` are the regions whose values the backward code sees as they are, and `ran` their nodes so far."""

    def __init__(self, sweep: Sweep, outer: Sequence[Region], ran: set[Node], backward: Region) -> None:
        self.sweep, self.outer, self.ran = sweep, outer, ran
        self.module = current().module
        self.roots = [backward, *(self.module.functions[name] for name in sweep.backward_functions.values())]
        self.home: dict[Value, Region] = {}
        self.tapes: dict[Value, Variable] = {}
        self.measured: dict[tuple[object, ...], Value] = {}
        self.needed: set[Value] = set()
        self.open: dict[Region, tuple[Mirror, Region, dict[Value, Value]]] = {}  # By forward region.
        self.repeated: set[Region] = set()  # The forward regions that may run more than once.
        self.stable = {symbol for x in outer[0].params for dim in dims(x.type) if dim for symbol in sizes.symbols(dim)}

    def run(self) -> None:
        for region in self.outer:
            self.note(region)
        for root in self.roots:
            drop_dead(root, set())
            self.survey(root, False)
        for root in self.roots:
            self.measure(root, None)
            self.needed.update(value for value in _reads(root) if value in self.home)
        for root in self.roots:
            self.repair(root)
            self.stable = set()  # The other roots are functions, which have symbols of their own.
        self.start_variables()

    def note(self, region: Region) -> None:
        self.home.update(dict.fromkeys([*region.params, *(y for node in region.nodes for y in node.results)], region))

    def survey(self, region: Region, repeated: bool) -> None:
        if mirror := self.sweep.mirrors.get(region):
            self.note(mirror.forward)
            repeated |= mirror.branch is None
            if repeated:
                self.repeated.add(mirror.forward)
        for node in region.nodes:
            for inner in node.regions:
                self.survey(inner, repeated)

    def measure(self, region: Region, mirror: Mirror | None) -> None:
        """Move the sizes and lengths of forward values into the forward pass, which then saves only an int."""
        mirror = self.sweep.mirrors.get(region, mirror)
        moved = {}
        for node in region.nodes:
            for inner in node.regions:
                self.measure(inner, mirror)
            if node.op in _MEASURES and node.operands[0] in self.home:
                found = self.measurement(node, mirror)
                if found is not None:
                    moved[node.result] = found
        if moved:
            region.nodes[:] = [node for node in region.nodes if not (node.results and node.results[0] in moved)]
            region.substitute(moved)

    def measurement(self, node: Node, mirror: Mirror | None) -> Value | None:
        """The same node in the forward pass, at a place where the operand is certain to be defined."""
        (value,) = node.operands
        region = self.home[value] if _is_defined(value) else mirror.forward if mirror else self.outer[-1]
        key = (region, mirror, value if value.is_list else node.result.type)
        if key not in self.measured:
            for place, other in enumerate(region.nodes):
                if other is value.node and _is_defined(value):
                    place += 1
                elif not (_proves_defined(other, value) and (mirror or other in self.ran)):
                    continue
                with inserting(region, place):
                    self.measured[key] = made = node.op(value, **node.attrs)
                self.home[made] = region
                break
        return self.measured.get(key)

    def repair(self, region: Region) -> None:
        mirror = self.sweep.mirrors.get(region)
        if mirror:
            self.open[mirror.forward] = mirror, region, {}
        nodes, region.nodes = region.nodes, []
        for node in nodes:
            node.operands = [self.load(operand) for operand in node.operands]
            for inner in node.regions:
                self.repair(inner)
            region.nodes.append(node)
        region.results = [self.load(result) for result in region.results]
        if mirror:
            del self.open[mirror.forward]

    def load(self, value: Value) -> Value:
        """The value as the backward code at this point can read it."""
        home = self.home.get(value)
        if home not in self.open and (home is None or home in self.outer):
            return value
        mirror, backward, loaded = self.open[home]
        if value not in loaded:
            if value.node is not None and self.recomputes(value, 0):
                operands = [self.load(operand) for operand in value.node.operands]
                with inserting(backward):
                    node = current().append(value.node.op, operands, value.node.attrs, [value.type])
                node.location, loaded[value] = value.node.location, node.result
            elif mirror.branch is not None:
                loaded[value] = self.load(self.export(self.unpinned(value), mirror.branch))
            else:
                tape = self.tape(value)
                with inserting(backward):
                    loaded[value] = ops.list_get(tape, mirror.frame)
        return loaded[value]

    def tape(self, value: Value) -> Variable:
        if value not in self.tapes:
            self.tapes[value] = tape = Variable(ListType(self.item_type(value)))
            saved = self.unpinned(value)
            with inserting(self.home[value]):
                assign(tape, ops.list_append, tape, saved)
        return self.tapes[value]

    def item_type(self, value: Value) -> Type:
        """Only the sizes that the function's parameters fix are the same in all entries."""
        return map_dims(value.type, lambda dim: dim if sizes.symbols(dim) <= self.stable else None)

    def recomputes(self, value: Value, depth: int) -> bool:
        node = value.node
        if node is None or depth > MAX_RECOMPUTED:
            return False
        if node.op in _LITERALS or node.op in (ops.unsqueeze, ops.permute, ops.expand):
            return True
        if node.op in _WINDOWS:
            base = node.operands[0]
            return self.home[base] not in self.repeated or self.is_free(base, depth + 1)
        return node.op in _CHEAP and all(self.is_free(operand, depth + 1) for operand in node.operands)

    def is_free(self, value: Value, depth: int) -> bool:
        """Whether reading the value saves nothing more."""
        if value in self.needed or (value.is_scalar and self.home[value] not in self.repeated):
            return True
        node = value.node
        if node is not None and node.op in _WINDOWS and self.home[node.operands[0]] not in self.repeated:
            return False  # That would hold all of a tensor that eager may not hold at all.
        if not self.recomputes(value, depth):
            return False
        assert node is not None
        return all(self.is_free(operand, depth + 1) for operand in node.operands)

    def unpinned(self, value: Value) -> Value:
        """A copy, of a window that would otherwise keep a whole tensor from being updated in place."""
        base, narrowed = value, False
        while (view := base.node) is not None and view.op.view:
            base, narrowed = view.operands[0], narrowed or view.op in _WINDOWS
        is_updated = base.node is not None and base.node.op in (ops.update, ops.index_put)
        if not narrowed or (_is_defined(base) and not is_updated):
            return value
        region = self.home[value]
        assert value.node is not None
        with inserting(region, region.nodes.index(value.node) + 1):
            copy = ops.clone(value)
        self.home[copy] = region
        return copy

    def export(self, value: Value, branch: Node) -> Value:
        for side in branch.regions:
            with inserting(side):
                side.results.append(value if side is self.home[value] else ops.undefined(type=value.type))
        result = Value(value.type, branch)
        self.home[result] = self.home[branch.results[0]]
        branch.results.append(result)
        return result

    def start_variables(self) -> None:
        """Each tape and counter begins just before the first outer node that may add to it."""
        variables = {*self.tapes.values(), *self.sweep.counters.values()}
        for region in self.outer:
            for node in list(region.nodes):
                if variables and node in self.sweep.region_of and (node.regions or node.op is ops.call):
                    started = variables.intersection(self.assigned(node))
                    variables -= started
                    with inserting(region, region.nodes.index(node)):
                        self.start(started)

    def assigned(self, node: Node) -> Iterator[Value]:
        waiting, seen = list(node.walk()), set()
        for each in waiting:
            yield from each.results
            if each.op is ops.call and each.attrs["callee"] not in seen:
                seen.add(each.attrs["callee"])
                waiting += self.module.functions[each.attrs["callee"]].walk()

    def start(self, variables: set[Variable]) -> None:
        for counter in self.sweep.counters.values():
            if counter in variables:
                assign(counter, ops.const, value=-1)
        for tape in self.tapes.values():
            if tape in variables:
                assign(tape, ops.list_new, item=tape.type.item)


def _reads(region: Region) -> Iterator[Value]:
    yield from region.results
    for node in region.nodes:
        yield from node.operands
        for inner in node.regions:
            yield from _reads(inner)
