"""Makes a module say what each of its results was computed from, on the path that ran.

A tensor's *history* is a row of ints that travels with it, and a list has a list for each column. An operation joins
the rows of its operands. In straight-line code the rows are constants, and cost nothing.

The sources that a history names are the inputs that need a gradient, and the *sites*: the places that make a tensor
which may be both a result and the source of another one. Each run of a site has a number, and a `tap` through which the
backward pass shows that tensor's gradient. A source that there is one of has a bit. The items of a list input and the
runs of a repeated site have two columns, for the first and the last of them that were used.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anabranch.autodiff import opaque
from anabranch.autodiff.flow import Flow, merged, reads_a_heap, reversed_edges
from anabranch.ir import INT, ListType, Module, Node, Region, Type, Value, as_value, ops, structure
from anabranch.ir.derivatives import is_leaf_mark, keeps_flag, sources
from anabranch.ir.types import loosen
from anabranch.passes.functions import separate_entries
from anabranch.passes.memory.aliases import closure
from anabranch.passes.memory.bundles import Bundler, lifted
from anabranch.passes.memory.flow import CALLS
from anabranch.passes.memory.heap import map_lists

_BITS = 62
_END = 1 << 48  # The first of a range is kept as its distance from this, so that both columns join by their maximum.


class Input(NamedTuple):
    place: int
    is_list: bool


@dataclass(frozen=True, eq=False)
class Site:
    is_leaf: bool
    probe: int  # Which of the lists of probes its taps use.


Source = Input | Site | None  # None is any leaf that the module makes and does not return.


class History(NamedTuple):
    inputs: dict[int, range | None]  # By place. For a list, the items.
    sites: dict[Site, range | None]  # For a repeated site, the numbers of the runs.
    has_leaf: bool  # Whether a leaf that the module made is among the sources.
    has_hidden_leaf: bool  # Likewise, of the leaves that are never results.
    site: Site | None  # Where the tensor itself was made, if at a site.
    number: int  # The number of that run.
    passed: tuple[int, int] | None  # The input and the item that the tensor is, if it is one.

    @property
    def starts_here(self) -> bool:
        """Whether it is the result of `requires_grad_()` on a tensor that no earlier leaf of the module led to."""
        if self.site is None or not self.site.is_leaf or self.has_hidden_leaf:
            return False
        leaves = {site: runs for site, runs in self.sites.items() if site.is_leaf}
        return leaves in ({self.site: None}, {self.site: range(self.number, self.number + 1)})


@dataclass(frozen=True, eq=False)
class Columns:
    """Words of bits, then the ranges, and last, if it `identifies`, an int that says which tensor this is."""

    bits: tuple[Source, ...]
    ranges: tuple[Source, ...]
    sites: tuple[Site, ...]
    inputs: int
    identifies: bool

    @functools.cached_property
    def words(self) -> int:
        return -(-len(self.bits) // _BITS)

    @functools.cached_property
    def joined(self) -> int:
        return self.words + 2 * len(self.ranges)

    @functools.cached_property
    def width(self) -> int:
        return self.joined + self.identifies

    @functools.cached_property
    def _places(self) -> dict[Source, int]:
        return {source: place for group in (self.bits, self.ranges) for place, source in enumerate(group)}

    def row(self, source: Source, number: Any = 0) -> list[Any]:
        """The joined columns for just this source, or for this item or run of it."""
        row: list[Any] = [0] * self.joined
        place = self._places[source]
        if source in self.ranges:
            row[self.words + 2 * place : self.words + 2 * place + 2] = _END - number, number + 1
        else:
            row[place // _BITS] = 1 << place % _BITS
        return row

    def read(self, row: Sequence[int]) -> History:
        found: dict[Source, range | None] = {
            source: None for place, source in enumerate(self.bits) if row[place // _BITS] >> place % _BITS & 1
        }
        for at, source in zip(range(self.words, self.joined, 2), self.ranges, strict=True):
            if row[at]:
                found[source] = range(_END - row[at], row[at + 1])
        sites = {source: runs for source, runs in found.items() if isinstance(source, Site)}
        identity = row[-1] if self.identifies else 0
        number, site = divmod(identity - 1, len(self.sites)) if identity > 0 else (0, 0)
        return History(
            inputs={source.place: items for source, items in found.items() if isinstance(source, Input)},
            sites=sites,
            has_leaf=None in found or any(each.is_leaf for each in sites),
            has_hidden_leaf=None in found,
            site=self.sites[site] if identity > 0 else None,
            number=number,
            passed=divmod(-identity - 1, self.inputs)[::-1] if identity < 0 else None,
        )


@dataclass(frozen=True)
class Traced:
    """The module takes an empty list for each of `probes` after its inputs.

    After its results it gives the columns of each of `results`, and then how often any site has run.
    """

    module: Module
    columns: Columns
    probes: tuple[ListType, ...]
    results: dict[int, frozenset[int]]  # The results that may require grad, with the inputs that any path leads to.
    in_heaps: frozenset[int]  # Those whose taps may see the gradient of a whole storage instead.


Terms = tuple[Any, ...]  # What a column is the join of: a constant, and then values.


def _join(is_word: bool, a: Any, b: Any) -> Any:
    a, b = ops.known(a), ops.known(b)
    if a is b or a == 0 or b == 0:
        return b if a == 0 else a
    return ops.apply("or", a, b) if is_word else ops.apply("where", ops.apply("lt", a, b), b, a)


def _repeated(module: Module) -> set[Node]:
    loops = (node for node in module.main.walk() if node.op is ops.loop)
    others = (function for name, function in module.functions.items() if name != "main")
    return {node for loop in loops for node in loop.walk()} | {node for other in others for node in other.walk()}


class _Tracer(Bundler):
    def __init__(self, module: Module, wanted: Sequence[bool], relates: bool) -> None:
        super().__init__(module)
        main, flow = module.main, Flow(module, wanted)
        self.flow = flow
        self.traced = closure(flow.values, merged(flow.handed, reversed_edges(flow.handed)))
        self.called = {node.attrs["callee"] for node in module.walk() if node.op in CALLS}
        intermediates, repeated = flow.intermediates() if relates else set(), _repeated(module)
        self.probe_types: dict[ListType, int] = {}
        self.sites: dict[Value, Site] = {}
        self.inputs = {x: Input(place, x.is_list) for place, x in enumerate(main.params) if x in flow.values}
        groups: tuple[list[Source], list[Source]] = [None], []
        for source in self.inputs.values():
            groups[source.is_list].append(source)
        for node in module.walk():
            for y in node.results:
                if y in intermediates:
                    probe = self.probe_types.setdefault(ListType(y.type.with_shape([None])), len(self.probe_types))
                    self.sites[y] = Site(is_leaf_mark(node), probe)
                    groups[node in repeated].append(self.sites[y])
        identifies = bool(self.sites) or flow.has_several_results
        self.columns = Columns(*map(tuple, (*groups, self.sites.values())), len(main.params), identifies)  # type: ignore[call-arg, arg-type]
        self.terms: dict[Value, list[Terms]] = {}  # Of tensors. A join is emitted only where a row is handed on.
        self.identities: dict[Value, Any] = {}
        self.lists: dict[Value, list[Any]] = {}
        self.probes: Sequence[Value] = ()

    def join(self, rows: Sequence[Sequence[Terms]]) -> list[Terms]:
        found = []
        for place in range(self.columns.joined):
            constants = [row[place][0] for row in rows]
            constant = functools.reduce(int.__or__ if place < self.columns.words else max, constants, 0)
            found.append((constant, *dict.fromkeys(value for row in rows for value in row[place][1:])))
        return found

    def as_terms(self, row: Sequence[Any]) -> list[Terms]:
        return [(0, x) if isinstance(x, Value) else (x,) for x in map(ops.known, row[: self.columns.joined])]

    def emitted(self, terms: Sequence[Terms]) -> list[Any]:
        joins = (functools.partial(_join, place < self.columns.words) for place in range(len(terms)))
        return [functools.reduce(join, column) for join, column in zip(joins, terms, strict=True)]

    def of_items(self, columns: Sequence[Any]) -> list[Terms]:
        """The join of all that these columns hold, be they ints or lists."""
        if not columns[0].is_list:
            return self.as_terms(columns)

        def step(items: Sequence[Value], *total: Value) -> list[Any]:
            return self.emitted(self.join([self.as_terms(total), self.of_items(items)]))

        return self.as_terms(map_lists(columns[: self.columns.joined], [], [0] * self.columns.joined, step))

    def for_items(self, value: Value, row: Sequence[Any]) -> list[Any]:
        """The columns that give this row to each tensor in the value."""
        if not value.is_list:
            return list(row)
        types = lifted([INT] * self.columns.width, value.type.item)
        return map_lists([value], types, [], lambda items: self.for_items(items[0], row))

    def row(self, terms: Sequence[Terms], identity: Any) -> list[Any]:
        return [*self.emitted(terms), *[identity] * self.columns.identifies]

    def give(self, old: Value, terms: list[Terms], identity: Any = 0) -> None:
        if old.is_list:
            self.lists[old] = self.for_items(self.new[old], self.row(terms, 0))
        else:
            self.terms[old], self.identities[old] = terms, identity

    def parts(self, old: Value) -> list[Type]:
        return [loosen(old.type), *lifted([INT] * (self.columns.width * (old in self.traced)), old.type)]

    def pack(self, old: Value) -> list[Any]:
        if old not in self.traced:
            return [self.new[old]]
        return [self.new[old], *(self.lists[old] if old.is_list else self.row(self.terms[old], self.identities[old]))]

    def unpack(self, old: Value, bundle: Sequence[Any]) -> None:
        self.bind([old], bundle[:1])
        if old in self.traced and old.is_list:
            self.lists[old] = list(bundle[1:])
        elif old in self.traced:
            self.give(old, self.as_terms(bundle[1:]), bundle[-1] if self.columns.identifies else 0)

    def leave_undefined(self, old: Sequence[Value]) -> None:
        """A history is computed on whether or not its tensor is defined."""
        for value in old:
            first, *others = self.parts(value)
            columns = [ops.list_new(item=part.item) if isinstance(part, ListType) else 0 for part in others]
            self.unpack(value, [ops.undefined(type=first), *columns])

    def threaded(self, node: Node) -> Sequence[Hashable]:
        counts = (each.op in CALLS or not self.sites.keys().isdisjoint(each.results) for each in node.walk())
        return ["runs"] if self.sites and any(counts) else []

    def function(self, name: str, old: Region) -> Region:
        count = len(self.probe_types)

        def called(*params: Value) -> list[Any]:
            self.probes, rest = params[:count], iter(params[count:])
            self.state = {"runs": next(rest)} if self.sites else {}
            self.spread(old.params, rest)
            self.nodes(old)
            return [*self.state.values(), *self.gather(old.results)]

        def entered(*params: Value) -> list[Any]:
            self.state = {"runs": 0} if self.sites else {}
            self.probes = params[len(old.params) :] or [ops.list_new(item=type_.item) for type_ in self.probe_types]
            for param, new in zip(old.params, params, strict=False):
                self.enter(param, new)
            self.nodes(old)
            results = [self.new[y] for y in old.results]
            if name != "main":
                return results
            columns = [column for y in self.flow.results.values() for column in self.pack(y)[1:]]
            return [*results, *columns, self.state.get("runs", 0)]

        if name in self.called:
            return structure.function(name, [*self.probe_types, *self.signature(old.params)], called)
        probes = self.probe_types if name == "main" else ()
        return structure.function(name, [*(param.type for param in old.params), *probes], entered)

    def enter(self, param: Value, new: Value) -> None:
        source = self.inputs.get(param)
        self.bind([param], [new])
        if source is None:
            if param in self.traced:
                self.give(param, self.join([]))
        elif param.is_tensor:
            self.give(param, self.as_terms(self.columns.row(source)), -1 - source.place)
        else:

            def item(items: Sequence[Value], at: Value) -> list[Any]:
                identity = -1 - source.place - at * self.columns.inputs if items[0].is_tensor else 0
                row = self.row(self.as_terms(self.columns.row(source, at)), identity)
                return [*self.for_items(items[0], row), at + 1]

            self.lists[param] = map_lists([new], lifted([INT] * self.columns.width, new.type.item), [0], item)[:-1]

    def signature(self, values: Sequence[Value]) -> tuple[Type, ...]:
        return (*[INT] * bool(self.sites), *(part for value in values for part in self.parts(value)))

    def call(self, node: Node) -> None:
        operands = [*self.probes, *self.state.values(), *self.gather(node.operands)]
        results = iter(node.op(*operands, callee=node.attrs["callee"], results=self.signature(node.results)))
        self.state = {key: next(results) for key in self.state}
        self.spread(node.results, results)

    def operation(self, node: Node) -> None:
        if node.op is ops.requires_grad:
            return self.bind(node.results, [self.requires_grad(node.operands[0])])
        operands = [self.new[operand] for operand in node.operands]
        if node.op is ops.opaque:
            node = Node(node.op, node.operands, self.naming_inputs(node), node.location, [], node.results)
        self.bind(node.results, operands if node.op is ops.watch else self.node(node, operands))
        traced = [y for y in node.results if y in self.traced]
        if not traced:
            return
        origins = [x for x in sources(node) if x in self.flow.values] if self.flow.values.intersection(traced) else []
        rows = [self.of_items(self.lists[x]) if x.is_list else self.terms[x] for x in origins]
        if is_leaf_mark(node) and node.result not in self.sites:
            rows.append(self.as_terms(self.columns.row(None)))
        if keeps_flag(node):  # No gradient reaches its operand, so it counts as a leaf of the module's own.
            shown = ops.known(self.requires_grad(node.operands[0]))
            rows.append(self.as_terms([bit and ops.apply("where", shown, bit, 0) for bit in self.columns.row(None)]))
        identity = self.identities[origins[0]] if origins and traced[0] in self.flow.rewritten else 0
        for y in traced:
            self.give(y, self.join(rows if y in self.flow.values else []))
            if y in self.flow.rewritten:  # It is the same tensor still, but an input no longer holds its elements.
                self.identities[y] = ops.apply("where", ops.apply("lt", identity, 0), 0, identity)
            if y in self.sites:
                self.tap(y, self.sites[y])

    def requires_grad(self, old: Value) -> Any:
        if old not in self.flow.values:
            return False
        ends = (x for x in (*self.columns.bits, *self.columns.ranges) if not isinstance(x, Site) or x.is_leaf)
        counted = self.emitted(self.join([self.as_terms(self.columns.row(source)) for source in ends]))
        found: Any = False
        for place, (column, mask) in enumerate(zip(self.emitted(self.terms[old]), counted, strict=True)):
            if mask:
                used = ops.apply("and", column, mask) if place < self.columns.words else column
                found = ops.apply("or", found, ops.apply("ne", used, 0))
        return found

    def tap(self, old: Value, site: Site) -> None:
        number = self.state["runs"]
        self.state["runs"] = number + 1
        self.bind([old], [ops.tap(self.new[old], as_value(number), self.probes[site.probe])])
        terms = self.join([self.terms[old], self.as_terms(self.columns.row(site, number))])
        self.give(old, terms, 1 + number * len(self.sites) + self.columns.sites.index(site))

    def naming_inputs(self, node: Node) -> dict[str, Any]:
        """The attributes of an opaque call that knows which of its operands are certainly inputs."""
        if node.attrs["effect"]:
            return node.attrs
        places = {place: at for place, x in enumerate(node.operands) for at in self.input_of(x)}
        return node.attrs | {"function": opaque.OnInputs(node.attrs["function"], places)} if places else node.attrs

    def input_of(self, value: Value) -> Iterator[int]:
        same = self.flow.same
        ends = [x for x in closure([value], same) if not same.get(x) and not structure.is_undefined(x)]
        if len(ends) == 1 and ends[0] in self.inputs and ends[0].is_tensor:
            yield self.inputs[ends[0]].place


def answer_requires_grad(module: Module) -> Module:
    """The module without `requires_grad` nodes, for calls in which no input requires grad."""
    answered = trace_history(module, (), relates=False).module
    del answered.main.results[len(module.main.results) :]
    return answered


def trace_history(module: Module, wanted: Sequence[bool], relates: bool = True) -> Traced:
    """Without `relates` there are no sites. With it, the module must have a value for each tensor of the program."""
    tracer = _Tracer(separate_entries(module), wanted, relates)
    results = {
        place: frozenset(tracer.inputs[x].place for x in tracer.flow.behind([y]) if x in tracer.inputs)
        for place, y in tracer.flow.results.items()
    }
    names = {place: closure([y], tracer.flow.same) for place, y in tracer.flow.results.items()}
    in_heaps = frozenset(place for place in names if any(reads_a_heap(x.node) for x in names[place]))
    return Traced(tracer.rewrite(), tracer.columns, tuple(tracer.probe_types), results, in_heaps)
