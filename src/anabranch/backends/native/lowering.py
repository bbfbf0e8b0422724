"""From the nodes of a function to steps. The rule of each operation is in `rules`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anabranch.backends.native import ctext, expressions, poly, tensors
from anabranch.backends.native.assembler import Assembler
from anabranch.backends.native.ctext import NAMES, NUMBERS
from anabranch.backends.native.poly import Size
from anabranch.backends.native.steps import Block, Buffer, Step
from anabranch.backends.native.tensors import Lazy, Stored, Tensor, current
from anabranch.ir import DType, ListType, Module, Node, Region, ScalarType, Type, Value, ops, sizes
from anabranch.ir.types import erase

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


class Lowering(Assembler):
    def __init__(self, module: Module, defined: set[Value]) -> None:
        super().__init__()
        self.module = module
        self.defined = defined  # Inputs that are never undefined.
        self.values: dict[Value, Any] = {}
        self.guards_of: dict[Value, frozenset[Step]] = {}
        self.uses = Uses(Region())
        # Nodes whose results an earlier rule has already given, and what that rule left to do when they come up.
        self.absorbed: dict[Node, Callable[[], None] | None] = {}
        self.constants: list[np.ndarray] = []
        self.sites: list[Node] = []
        self.caches: dict[Any, tuple[int, object]] = {}  # By what it holds: its place, and the constant behind that.
        self._written_anywhere = _written(module.walk())
        self.result_words = [0, *itertools.accumulate(ctext.words(result.type) for result in module.main.results)]
        self.facts: dict[Any, Any] = {}  # What rules keep for the whole module.
        self.routines: dict[str, str] = {}  # The C of each kernel, by name.

    def function(self, name: str) -> Block:
        """A function reads the row `in`, whose blocks it takes over, and fills the row `out`."""
        region = self.module.functions[name]
        self.name, self.location = "enter", None
        with self.inside(Block()) as block:
            lines: list[str] = []
            made = self.unpack([param.type for param in region.params], "in", lines, name != "main")
            self.code(*lines, makes=owned(made), pinned=True)
            results = self.region(region, made)
            self.name = "leave"
            words = self.pack([result.type for result in region.results], results, True)
            self.code(*(f"out[{at}].{member} = {text};" for at, (member, text) in enumerate(words)), pinned=True)
        return block

    def region(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        outer, self.uses = self.uses, Uses(region)
        self.values.update(zip(region.params, arguments, strict=True))
        for position, node in enumerate(region.nodes):
            self.uses.position = position
            if node not in self.absorbed:
                self.node(node, self.uses.inputs[position])
            elif finish := self.absorbed[node]:
                finish()
        self.uses, self.guards = outer, frozenset()
        self.depend_on(frozenset().union(*(self.guards_of.get(result, ()) for result in region.results)))
        return [self.values[result] for result in region.results]

    def node(self, node: Node, inputs: list[Value]) -> None:
        self.name, self.location, self.guards = node.op.name, node.location, frozenset()
        self.depend_on(frozenset().union(*(self.guards_of.get(value, ()) for value in inputs)))
        self.depend_on(self.known.get("gate", frozenset()))
        if node.regions or node.op is ops.call:
            self._prepare_for_regions(node, inputs)
        passing = node.op.name in _PASSING
        results = RULES[node.op.name](self, node, *(self.values[v] if passing else self.use(v) for v in node.operands))
        for value, result in zip(node.results, (results or []) if node.op.many else [results], strict=True):
            self.define(value, result)
        if node.op in (ops.check, ops.if_) and any(map(_is_gate, node.walk())):
            self.known["gate"] = frozenset(self.blocks[-1].steps[-1:])

    def define(self, value: Value, result: Any) -> None:
        if isinstance(result, Lazy) and self.location and not result.locations:
            result.locations = (self.location,)
        if isinstance(result, (Lazy, Stored)) and not (isinstance(result, Stored) and result.whole and result.shape):
            if poly.product(result.shape) == 1:
                result = tensors.filled(self.single(result), result.shape)
            elif isinstance(result, Lazy):
                limit = tensors.CHEAP if self._is_read_twice(value) else tensors.LONGEST
                result = self.stored(result) if result.depth > tensors.DEEPEST else self.at_most(result, limit)
            self.uses.borrowers.append(value)
        self.values[value], self.guards_of[value] = result, self.guards

    def _is_read_twice(self, value: Value) -> bool:
        """Readers that each select another place of one axis share no element."""
        readers = self.uses.readers.get(value, [])
        places = {(r.attrs["axis"], r.operands[1].constant) for r in readers if r.op is ops.select}
        apart = len(places) == self.uses.count(value) and len({axis for axis, _ in places}) == 1
        return self.uses.count(value) > 1 and not (apart and all(at is not None for _, at in places))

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
                self.depend_on(self.guards_of[other])
                (self.values[other],) = self.copies(y)
                self.guards_of[other] = self.guards

    def use(self, value: Value) -> Any:
        """A value that is certainly defined. Sizes that its type knows to be equal become the same variables."""
        x = self.values[value]
        if value.is_scalar and value.type.kind is int:
            size = self.settle(value.type.value, x)
            if value.type.value is not None and sizes.lower(value.type.value) >= 0:
                self.known["natural", size] = True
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

    def place_for(self, type_: Type, owned: bool = True) -> tuple[Any, list[tuple[str, str | None]]]:
        """New variables for a value, and for each of its words the member and the variable, if it needs one."""
        if isinstance(type_, ListType):
            made = self.buffer(None)
            return made, [("p", made.slot)]
        if isinstance(type_, ScalarType) or not type_.rank:
            dtype = NUMBERS[type_.kind] if isinstance(type_, ScalarType) else type_.dtype
            name = self.variable(NAMES[dtype])
            return self.number(type_, expressions.scalar(name, dtype)), [(NAMES[dtype], name)]
        made = self.buffer(type_.dtype, owned)
        names = [None if isinstance(size, int) else self.variable("i64") for size in type_.shape]
        shape = [poly.variable(name) if name else size for name, size in zip(names, type_.shape, strict=True)]
        words = [("p", made.slot if owned else None), ("p", made.data), *(("i64", name) for name in names)]
        return Stored.dense(type_.dtype, shape, made), words

    @staticmethod
    def number(type_: Type, expr: expressions.Expr) -> Any:
        """How a Python number or a tensor of rank 0 is held."""
        if isinstance(type_, ScalarType):
            return expressions.as_size(expr) if type_.kind is int else expr
        return tensors.filled(expr)

    def unpack(self, types: Sequence[Type], row: str, lines: list[str], owned: bool = True) -> list[Any]:
        """The values of a row, which the new lines take over."""
        made, words = [], []
        for type_ in types:
            value, own_words = self.place_for(type_, owned)
            made.append(value)
            words += own_words
        lines += [f"{name} = {row}[{at}].{member};" for at, (member, name) in enumerate(words) if name]
        return made

    def pack(self, types: Sequence[Type], values: Sequence[Any], give: bool) -> list[tuple[str, str]]:
        """The member and the C of each word of a row. With `give` the row owns its blocks, else they are lent."""
        words = []
        for type_, x in zip(types, values, strict=True):
            if isinstance(type_, ListType):
                words.append(("p", x.taken if give else x.slot))
            elif isinstance(type_, ScalarType):
                words.append((NAMES[NUMBERS[type_.kind]], poly.text(x) if type_.kind is int else self.element(x)))
            elif not type_.rank:
                words.append((NAMES[type_.dtype], self.element(self.single(x))))
            else:
                x = self.shared(x) if give else self.dense(x)
                words += [("p", x.buffer.taken if give else x.buffer.slot), ("p", x.pointer)]
                words += [("i64", poly.text(size)) for size in x.shape]
        return words

    def shape(self, node: Node, shape: Sequence[Size]) -> tuple[Size, ...]:
        """Sizes that the program gave for a new tensor."""
        for size in shape if node.fallible else ():
            if not isinstance(size, int) or size < 0:
                message = "Trying to create tensor with negative dimension {}"
                self.require(f"{poly.text(size)} >= 0", RuntimeError, message, size)
        return tuple(shape)

    def broadcast_shape(self, shapes: Sequence[Sequence[Size]], kind: type = RuntimeError) -> tuple[Size, ...]:
        result: list[Size] = []
        for axis in range(-max(map(len, shapes)), 0):
            size: Size = 1
            for other in dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1):
                if size != 1 and size != other:
                    a, b = poly.text(size), poly.text(other)
                    self.require(f"{a} == {b} || {a} == 1 || {b} == 1", kind, _NO_BROADCAST, size, other, len(result))
                    fixed = [one for one in (size, other) if isinstance(one, int)]
                    other = fixed[0] if fixed else self.integer(f"{a} == 1 ? {b} : {a}")
                size = other
            result.append(size)
        return tuple(result)

    def stretched(self, x: Tensor, shape: Sequence[Size], check: bool = False) -> Tensor:
        """Broadcast to a shape. Without `check` it is known to fit."""
        extra = len(shape) - len(x.shape)
        scales: list[Size] = []
        for axis, (have, want) in enumerate(zip(x.shape, shape[extra:], strict=True)):
            if check and have not in (1, want):
                a, b = poly.text(have), poly.text(want)
                self.require(f"{a} == {b} || {a} == 1", RuntimeError, _NO_EXPANSION, want, have, extra + axis)
            if have == want or isinstance(have, int):
                scales.append(int(have != 1))
            else:
                scales.append(poly.variable(self.let("i64", f"{have} != 1", "w")))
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

    def release_store(self, node: Node) -> None:
        """Let go of a stored value that this node's result is about to replace, so as to change it in place."""
        following, nodes = {node.result}, self.uses.region.nodes
        for position in range(self.uses.position + 1, min(len(nodes), self.uses.position + 64)):
            later = nodes[position]
            if later.op is ops.store and later.operands[0] in following:
                place = later.attrs["result"]
                forget = f"cx->run->stored[{place}] = 0, AB_DROP(cx->run->stores[{self.result_words[place]}].p);"
                self.code(forget, effect=True)
            elif later.op.view and later.operands[0] in following and not later.fallible:
                following.add(later.result)
            elif later.op not in (ops.store, ops.list_delete) and (later.fallible or later.regions or later.has_effect):
                return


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


def owned(values: Sequence[Any]) -> list[Buffer]:
    buffers = [x.buffer if isinstance(x, Stored) else x for x in values]
    return [buffer for buffer in buffers if isinstance(buffer, Buffer) and buffer.owned]


def row(words: Sequence[tuple[str, str]]) -> str:
    """The C initialiser of a row."""
    return "{" + (", ".join(f"{{.{member} = {text}}}" for member, text in words) or "{0}") + "}"
