"""A module for inputs of known sizes, in which those sizes also reach into loops and called functions.

    main(x: float32[s0]): zeros(x.shape[0])    ->    main(x: float32[8]): zeros(8)

A size that stays the same in all iterations, or from call to call, cannot be derived: it is guessed, and the guess is
kept if the module that was built on it bears it out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anabranch.ir import Builder, Module, Node, TensorType, Type, Value, ops, sizes, structure
from anabranch.ir.limits import raised_limits
from anabranch.ir.ops.movement import replaced
from anabranch.ir.types import loosen, map_dims
from anabranch.passes import induction, pipeline
from anabranch.passes.functions import reachable
from anabranch.passes.simplify import Simplifier

_MOST_ROUNDS = 6
Key = tuple[str, str, int, int]  # "size", "constant" or "result"; a function; a parameter or result; an axis.


def for_sizes(module: Module, known: Mapping[Any, sizes.Dim]) -> Module:
    """The module for inputs in whose types some sizes or ints have these values. Lists learn them too."""
    types = [param.type for param in module.main.params]
    return specialise(module, [map_dims(t, lambda dim: known.get(dim, sizes.substitute(dim, known))) for t in types])


@raised_limits()
def specialise(module: Module, types: Sequence[Type]) -> Module:
    guesses: dict[Key, Any] = {}  # None for one that has proved wrong.
    for _ in range(_MOST_ROUNDS):
        attempt = _Attempt(module, guesses)
        built = attempt.run(types)
        if attempt.is_settled:
            return pipeline.optimise(built)
    return pipeline.specialise(module, types)


def ints_that_are_sizes(module: Module) -> list[int]:
    """The int inputs that the size of some tensor depends on."""
    shapes = {size for node in module.main.walk() for result in node.results for size in _sizes(result.type)}
    used = {symbol for size in shapes for symbol in sizes.symbols(size)}
    return [place for place, param in enumerate(module.main.params) if param.is_scalar and param.type.value in used]


def _sizes(type_: Type) -> tuple[Any, ...]:
    return type_.shape if isinstance(type_, TensorType) else ()


def _origins(value: Value) -> Iterator[Value]:
    """The values that branches choose this one from."""
    if value.node is None or value.node.op is not ops.if_:
        yield value
        return
    for side in value.node.regions:
        yield from _origins(side.results[value.node.results.index(value)])


def _length(items: Value, start: Value | None = None) -> int | None:
    """How many items a list has, or has more than `start`, if it only ever grew by a known number."""
    added, node = 0, items.node
    while node is not None and node.op in (ops.list_append, ops.list_insert):
        added, items, node = added + 1, node.operands[0], node.operands[0].node
    if items is start or node is None:
        return added if items is start else None
    if node.op is ops.list_new and start is None:
        return added + len(node.operands)
    if node.op is not ops.loop or (count := induction.exact_count(node)) is None:
        return None
    place, (body,) = node.results.index(items), node.regions
    before, each = _length(node.operands[1 + place], start), _length(body.results[1 + place], body.params[place])
    return None if before is None or each is None else added + before + count * each


def _with_length(joined: Value) -> Value:
    """The tensor that a list was joined into, with the size that follows from the list's length."""
    node = joined.made_by(ops.list_stack, ops.list_cat, ops.list_tensor)
    if node is None or not (count := _length(node.operands[0])):
        return joined
    axis = node.attrs.get("axis", 0)
    each = node.operands[0].type.item.shape[axis] if node.op is ops.list_cat else 1
    return ops.reshape(joined, *replaced(joined.shape, axis, count * each)) if isinstance(each, int) else joined


class _Attempt(Simplifier):
    def __init__(self, source: Module, guesses: dict[Key, Any]) -> None:
        super().__init__(source)
        self.guesses, self.is_settled = guesses, True

    def varying(self, loop: Node) -> structure.Varying:
        known = super().varying(loop)
        params = loop.regions[0].params
        known.groups = {key: group for key, group in known.groups.items() if not params[key[0]].is_tensor}
        return known

    def run(self, main_types: Sequence[Type] | None = None) -> Module:
        with Builder() as builder:
            for name in reachable(self.source):
                old = self.source.functions[name]
                if name == "main" and main_types is not None:
                    types = list(main_types)
                else:
                    types = [self.guessed("size", name, at, param.type) for at, param in enumerate(old.params)]
                made = structure.function(name, types, lambda *params, name=name: self.body(name, params))
                self.review(builder.module, name)
                for place, result in enumerate(made.results if name != "main" else ()):
                    self.review_result(name, place, result)
        return builder.module

    def guessed(self, kind: str, name: str, place: int, type_: Type) -> Type:
        if not isinstance(type_, TensorType):
            return type_
        found = [self.guesses.get((kind, name, place, axis)) for axis in range(type_.rank)]
        return type_.with_shape(old if new is None else new for old, new in zip(type_.shape, found, strict=True))

    def body(self, name: str, params: Sequence[Value]) -> list[Value]:
        constants = [self.guesses.get(("constant", name, place, 0)) for place in range(len(params))]
        given = [
            param if attrs is None else ops.constant(**attrs) for param, attrs in zip(params, constants, strict=True)
        ]
        return self.region(self.source.functions[name], given)

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op in (ops.list_stack, ops.list_cat, ops.list_tensor):
            return [_with_length(super().node(node, operands)[0])]
        if node.op is not ops.call:
            return super().node(node, operands)
        name = node.attrs["callee"]
        results = tuple(self.guessed("result", name, at, loosen(t)) for at, t in enumerate(node.attrs["results"]))
        return ops.call(*operands, callee=name, results=results)

    def review(self, built: Module, name: str) -> None:
        """The first call of a function proposes what its parameters are, and every other may refute that."""
        for call in (node for node in built.functions[name].walk() if node.op is ops.call):
            callee = call.attrs["callee"]
            was_used = callee in built.functions
            for place, operand in enumerate(call.operands):
                for axis, size in enumerate(_sizes(operand.type)):
                    self.note(("size", callee, place, axis), size if isinstance(size, int) else None, was_used)
                attrs = operand.node.attrs if operand.node and operand.node.op is ops.constant else None
                self.note(("constant", callee, place, 0), attrs, was_used)

    def note(self, key: Key, seen: Any, was_used: bool) -> None:
        guess = self.guesses.setdefault(key, None if was_used else seen)
        agrees = guess["value"] is seen["value"] if isinstance(guess, dict) and seen else guess == seen
        if guess is not None and not agrees:
            self.guesses[key] = None
            self.is_settled &= not was_used

    def review_result(self, name: str, place: int, result: Value) -> None:
        for axis, size in enumerate(_sizes(result.type)):
            key = ("result", name, place, axis)
            if key not in self.guesses:
                found = {origin.type.shape[axis] for origin in _origins(result)}
                known = [size for size in found if isinstance(size, int)]
                self.guesses[key] = known[0] if len(known) == 1 else None
                self.is_settled &= self.guesses[key] is None
            elif self.guesses[key] not in (None, size):
                self.guesses[key], self.is_settled = None, False
