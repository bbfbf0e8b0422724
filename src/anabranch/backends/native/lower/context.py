"""Walks the nodes of a function, and hands each to its rule in `rules`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Expr, Size, affine, apply, expressions
from anabranch.backends.native.lower import layout, tensors
from anabranch.backends.native.lower.builder import Builder
from anabranch.backends.native.lower.tensors import Lazy, Stored, Tensor, current
from anabranch.ir import DType, ListType, Module, Node, Region, ScalarType, Type, Value, ops, sizes
from anabranch.ir.types import dims, erase

# A rule takes the lowering, the node and its lowered operands, and gives its lowered result, or a list of them.
# An int is a `Size`, another number an `Expr` that is a constant or a variable, and a list a `Buffer`.
RULES: dict[str, Callable[..., Any]] = {}
# These only pass values on, which may therefore be undefined, with sizes that contradict their types.
_PASSING = {"if", "loop", "probe", "call", "store", "check", "emit", "opaque"}
_PASSING |= {"list_new", "list_set", "list_append", "list_insert"}
_NO_BROADCAST = "The size of tensor a ({}) must match the size of tensor b ({}) at non-singleton dimension {}"
_NO_EXPANSION = "The expanded size of the tensor ({}) must match the existing size ({}) at non-singleton dimension {}"


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@dataclass
class Uses:
    """Who reads the elements of values, among the nodes of one region."""

    region: Region
    position: int = 0
    readers: dict[Value, list[Node]] = field(default_factory=dict)
    last: dict[Value, int] = field(default_factory=dict)
    inputs: list[list[Value]] = field(default_factory=list)
    borrowers: list[Value] = field(default_factory=list)  # Its values that may read another's buffer.

    def __post_init__(self) -> None:
        for position, node in enumerate(self.region.nodes):
            self.inputs.append(list(dict.fromkeys(node.inputs())))
            for value in self.inputs[-1] if node.op is not ops.size else ():
                self.readers.setdefault(value, []).append(node)
                self.last[value] = position
        self.last.update(dict.fromkeys(self.region.results, len(self.region.nodes)))

    def count(self, value: Value) -> int:
        return len(self.readers.get(value, ())) + (self.last.get(value) == len(self.region.nodes))

    def only_reader(self, value: Value) -> Node | None:
        return self.readers[value][0] if self.count(value) == 1 and value in self.readers else None


class Lowering(Builder):
    def __init__(self, program: loops.Program, module: Module, defined: set[Value]) -> None:
        super().__init__(program)
        self.module = module
        self.defined = defined  # Inputs that are never undefined.
        self.values: dict[Value, Any] = {}
        self.checks_of: dict[Value, frozenset[loops.Statement]] = {}  # What the readers of each must come after.
        self.uses = Uses(Region())
        # Nodes whose results an earlier rule has already given, and what that rule left to do when they come up.
        self.absorbed: dict[Node, Callable[[], None] | None] = {}
        self._written_anywhere = _written(module.walk())
        self.result_words = [0, *itertools.accumulate(loops.words(result.type) for result in module.main.results)]
        self.facts: dict[Any, Any] = {}  # What rules keep for the whole module.

    def function_name(self, name: str) -> str:
        """Names in a graph are anyone's text, so functions get numbers."""
        return loops.MAIN if name == "main" else f"function_{list(self.module.functions).index(name)}"

    def function(self, name: str) -> None:
        """A function takes over the blocks of its arguments. The tensors of the main one belong to the host."""
        region = self.module.functions[name]
        self.name, self.location = "enter", None
        with self.inside() as block:
            made, places = self.places_for(region.params, name != "main")
            self.invariants.arguments.update(place for place in places if isinstance(place, loops.Var))
            self.add(loops.Enter(places, is_pinned=True))
            results = self.region(region, made)
            self.name = "leave"
            self.add(loops.Return(self.words(region.results, results), is_pinned=True))
        self.program.functions[self.function_name(name)] = block

    def region(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        outer, self.uses = self.uses, Uses(region)
        self.values.update(zip(region.params, arguments, strict=True))
        for position, node in enumerate(region.nodes):
            self.uses.position = position
            if node not in self.absorbed:
                self.node(node, self.uses.inputs[position])
            elif finish := self.absorbed[node]:
                finish()
        self.uses, self.after = outer, frozenset()
        self.depend_on(frozenset().union(*(self.checks_of.get(result, ()) for result in region.results)))
        return [self.values[result] for result in region.results]

    def node(self, node: Node, inputs: list[Value]) -> None:
        self.name, self.location, self.after = node.op.name, node.location, frozenset()
        self.depend_on(frozenset().union(*(self.checks_of.get(value, ()) for value in inputs)))
        self.depend_on(self.known.get("gate", frozenset()))
        if node.regions or node.op is ops.call:
            self._prepare_for_regions(node, inputs)
        passing = node.op.name in _PASSING
        results = RULES[node.op.name](self, node, *(self.values[v] if passing else self.use(v) for v in node.operands))
        for value, result in zip(node.results, (results or []) if node.op.many else [results], strict=True):
            self.define(value, result)
        if node.op in (ops.check, ops.if_) and any(map(_is_gate, node.walk())):
            self.known["gate"] = frozenset(self.scopes[-1].block[-1:])

    def define(self, value: Value, result: Any) -> None:
        if isinstance(result, Lazy) and self.location and not result.locations:
            result.locations = (self.location,)
        if isinstance(result, (Lazy, Stored)) and not (isinstance(result, Stored) and result.whole and result.shape):
            if affine.product(result.shape) == 1:
                result = tensors.filled(self.single(result), result.shape)
            elif isinstance(result, Lazy):
                is_shared = self._is_read_twice(value, result) and not self._is_bound_by_memory(result)
                if result.cost >= tensors.REDUCTION and value.rank and value not in self.uses.readers:
                    result = self.dense(result) if value in self.uses.last else result  # Its operands can go now.
                elif result.depth > tensors.DEEPEST:
                    result = self.stored(result)
                else:
                    result = self.at_most(result, tensors.CHEAP if is_shared else tensors.LONGEST)
            self.uses.borrowers.append(value)
        self.values[value], self.checks_of[value] = result, self.after

    def _is_bound_by_memory(self, x: Lazy) -> bool:
        """Whether it is a little arithmetic on one or two large tensors, which costs less to repeat than to store."""
        count = affine.expected(affine.product(x.shape))
        if x.cost >= tensors.SLOW_OPERATION or count < self.target.second_cache // 4:
            return False
        stored = [part for part in tensors.parts(x) if isinstance(part, Stored)]
        large = [part for part in stored if 8 * affine.guess(affine.product(layout.without_repeats(part))) > count]
        return len(large) <= 2 and all(part.is_dense and part.shape == x.shape for part in large)

    def _is_read_twice(self, value: Value, x: Lazy) -> bool:
        """Readers that each take another part of one axis share no element, though they may share a reduction."""
        if self.uses.count(value) < 2:
            return False
        parts = [_part_taken(reader, x.cost < tensors.REDUCTION) for reader in self.uses.readers[value]]
        known = sorted(filter(None, parts))
        are_apart = all(a[0] == b[0] and a[2] <= b[1] for a, b in itertools.pairwise(known))
        return len(known) < self.uses.count(value) or not are_apart

    def _prepare_for_regions(self, node: Node, inputs: list[Value]) -> None:
        for value in inputs if node.regions else ():
            if isinstance(self.values[value], Lazy) and value not in node.operands:
                self.at_most(self.values[value], tensors.CHEAP - 1)
        written = self._written_anywhere if node.op is ops.call else _written(node.walk())
        for value in inputs:
            if written and erase(value.type) in written:
                self.free_for_writing(value, node.op is not ops.call)

    def free_for_writing(self, value: Value, including_this_node: bool = False) -> None:
        """If this is the last use of a tensor, copy the views of it that live on, which are usually far smaller."""
        uses, x = self.uses, self.values[value]
        x = current(x) if isinstance(x, (Lazy, Stored)) else None
        if not isinstance(x, Stored) or not x.whole or not x.buffer.owned or uses.last.get(value) != uses.position:
            return
        uses.borrowers = [other for other in uses.borrowers if uses.last.get(other, -1) >= uses.position]
        for other in uses.borrowers:
            y = current(self.values[other])
            lives = uses.last[other] > uses.position or (including_this_node and other is not value)
            if lives and tensors.reads(y, x.buffer) and not (isinstance(y, Stored) and (y.whole or 0 in y.strides)):
                self.depend_on(self.checks_of[other])
                (self.values[other],) = self.copies(y)
                self.checks_of[other] = self.after

    def use(self, value: Value) -> Any:
        """A value that is certainly defined. Sizes that its type knows to be equal become the same variables."""
        x = self.values[value]
        if value.is_scalar and value.type.kind is int:
            size = self.settle(value.type.value, x)
            if value.type.value is not None and sizes.lower(value.type.value) >= 0:
                self.assume_natural(size)
            return size
        if not value.is_tensor:
            return x
        x = current(x)
        shape = tuple(self.settle(fact, size) for fact, size in zip(value.type.shape, x.shape, strict=True))
        if shape == x.shape:
            return x
        if isinstance(x, Stored) and x.is_dense:
            return tensors.reshaped(x, shape)
        return tensors.view(x, shape, lambda at: at)

    def settle(self, fact: Any, size: Size) -> Size:
        if isinstance(size, int) or fact is None:
            return size
        return fact if isinstance(fact, int) else self.known.setdefault(fact, size)

    def places_for(self, values: Sequence[Value], owned: bool = True) -> tuple[list[Any], list[loops.Place]]:
        """New variables and buffers for some values: what they lower to, and a place for each of their words."""
        made = [self._place_for(value.type, owned) for value in values]
        return [x for x, _ in made], [place for _, places in made for place in places]

    def _place_for(self, type_: Type, owned: bool) -> tuple[Any, list[loops.Place]]:
        if isinstance(type_, ListType):
            made = self.buffer(None)
            return made, [loops.Own(made)]
        if isinstance(type_, ScalarType) or not type_.rank:
            dtype = loops.NUMBERS[type_.kind] if isinstance(type_, ScalarType) else type_.dtype
            number = self.variable(dtype, hint=_hint(*dims(type_)))
            return self.number(type_, number), [number]
        made = self.buffer(type_.dtype, owned)
        unknown = [
            None if isinstance(size, int) else self.variable(DType.int64, hint=_hint(size, axis > 1 and type_.rank > 3))
            for axis, size in enumerate(type_.shape)
        ]
        shape = [variable.size if variable else size for variable, size in zip(unknown, type_.shape, strict=True)]
        made.length = affine.product(shape)
        return Stored.dense(type_.dtype, shape, made), [loops.Own(made) if owned else None, loops.Data(made), *unknown]

    @staticmethod
    def number(type_: Type, expr: Expr) -> Any:
        """How a Python number or a tensor of rank 0 is held."""
        if isinstance(type_, ScalarType):
            return expressions.as_size(expr) if type_.kind is int else expr
        return tensors.filled(expr)

    def words(self, values: Sequence[Value], lowered: Sequence[Any], give: bool = True) -> list[loops.Operand]:
        """The words of some values. With `give` they own their blocks, and else they only borrow them."""
        block = loops.Take if give else loops.Borrow
        words: list[loops.Operand] = []
        for value, x in zip(values, lowered, strict=True):
            if not value.is_tensor:
                words.append(block(x) if value.is_list else x)
            elif not value.rank:
                words.append(self.single(x))
            else:
                x = self.shared(x) if give else self.dense(x)
                words += [block(x.buffer), x.pointer, *x.shape]
        return words

    def shape(self, node: Node, shape: Sequence[Size]) -> tuple[Size, ...]:
        """Sizes that the program gave for a new tensor."""
        for size in shape if node.fallible else ():
            if not self.ranges.is_natural(size):
                message = "Trying to create tensor with negative dimension {}"
                self.require(apply("le", 0, size), RuntimeError, message, size)
        return tuple(shape)

    def broadcast_shape(self, shapes: Sequence[Sequence[Size]], kind: type = RuntimeError) -> tuple[Size, ...]:
        result: list[Size] = []
        for axis in range(-max(map(len, shapes)), 0):
            size: Size = 1
            for other in dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1):
                if size != 1 and size != other:
                    fits = expressions.any_of(apply("eq", size, other), apply("eq", size, 1), apply("eq", other, 1))
                    self.require(fits, kind, _NO_BROADCAST, size, other, len(result))
                    fixed = [one for one in (size, other) if isinstance(one, int)]
                    other = fixed[0] if fixed else self.integer(apply("where", apply("eq", size, 1), other, size))
                size = other
            result.append(size)
        return tuple(result)

    def stretched(self, x: Tensor, shape: Sequence[Size], check: bool = False) -> Tensor:
        """Broadcast to a shape. Without `check` it is known to fit."""
        extra = len(shape) - len(x.shape)
        scales: list[Size] = []
        for axis, (have, want) in enumerate(zip(x.shape, shape[extra:], strict=True)):
            if check and have not in (1, want):
                fits = expressions.any_of(apply("eq", have, want), apply("eq", have, 1))
                self.require(fits, RuntimeError, _NO_EXPANSION, want, have, extra + axis)
            if have == want or isinstance(have, int):
                scales.append(int(have != 1))
            else:
                scales.append(self.let(expressions.cast(apply("ne", have, 1), DType.int64), loops.Role.FLAG).size)
        if x.shape == tuple(shape):
            return x
        return tensors.view(
            x, shape, lambda at: [place * scale for place, scale in zip(at[extra:], scales, strict=True)]
        )

    def combined(self, dtype: DType, function: Callable[..., Any], operands: Sequence[Tensor], cost: int = 1) -> Lazy:
        """A function of the elements of tensors that broadcast together."""
        shape = self.broadcast_shape([x.shape for x in operands])
        stretched = {x: self.stretched(x, shape) for x in operands}
        return tensors.mapped(dtype, function, [stretched[x] for x in operands], cost)

    def applied(self, fn: str, *operands: Tensor) -> Lazy:
        """An elementwise operation, likewise."""
        dtype = DType.bool if fn in expressions.TESTS else operands[-1].dtype
        return self.combined(dtype, functools.partial(apply, fn), operands)

    def release_store(self, node: Node) -> None:
        """Let go of a stored value that this node's result is about to replace, so as to change it in place."""
        following, nodes = {node.result}, self.uses.region.nodes
        for position in range(self.uses.position + 1, min(len(nodes), self.uses.position + 64)):
            later = nodes[position]
            if later.op is ops.store and later.operands[0] in following:
                place = later.attrs["result"]
                self.add(loops.Commit(place, self.result_words[place], has_block=True, has_effect=True))
            elif later.op.view and later.operands[0] in following and not later.fallible:
                following.add(later.result)
            elif later.op not in (ops.store, ops.list_delete) and (later.fallible or later.regions or later.has_effect):
                return


def _part_taken(node: Node, of_slices: bool) -> tuple[int, int, int] | None:
    """The axis, start and end of a selection or a slice, if they are known."""
    bounds = [operand.constant for operand in node.operands[1:]]
    if node.op is ops.select and None not in bounds:
        return node.attrs["axis"], bounds[0], bounds[0] + 1
    if node.op is ops.slice_ and of_slices and len(bounds) == 3 and None not in bounds and bounds[2] == 1:
        return node.attrs["axes"][0], bounds[0], bounds[0] + bounds[1]
    return None


def _hint(dim: sizes.Dim | None = None, is_of_image: bool = False) -> int | None:
    """A first call is often a trial on one example or none, which says nothing of the later ones.

    An image of one pixel is no trial, but what a generator starts from.
    """
    found = None if dim is None else sizes.hint(dim)
    return found if found and (found > 1 or is_of_image) else None


def _written(nodes: Iterable[Node]) -> set[Type]:
    return {erase(node.result.type) for node in nodes if node.op in (ops.update, ops.index_put)}


def _is_gate(node: Node) -> bool:
    """Whether this check may be all that keeps later code from an undefined value, which then cannot begin early.

    One that compares sizes is not: operations check for themselves what they need of those.
    """
    waiting, seen = node.operands[:1] if node.op is ops.check else [], set()
    while waiting:
        source = waiting.pop().node
        if source is not None and source.op is ops.size:
            return False
        if source is not None and source.op is ops.scalar and source not in seen and source.attrs["fn"] != "and":
            seen.add(source)
            waiting += source.operands
    return node.op is ops.check
