"""Branches, loops, calls, and what leaves the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import counters, ctext, expressions, poly, recurrences, routines, sweeps
from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.lowering import Lowering, owned, row, rule
from anabranch.backends.native.rules.concat import Growth
from anabranch.backends.native.steps import Block, Nested
from anabranch.ir import Node, Type, Value, ops, patterns
from anabranch.schedule.cost import node_cost

Words = list[tuple[str, Any]]


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


def _places(low: Lowering, types: Sequence[Type]) -> tuple[list[Any], Words]:
    made = [low.place_for(type_) for type_ in types]
    return [value for value, _ in made], [word for _, words in made for word in words]


def _assignments(places: Words, words: Words) -> list[str]:
    return [f"{name} = {text};" for (_, name), (_, text) in zip(places, words, strict=True) if name]


@rule("undefined")
def _undefined(low: Lowering, node: Node) -> Any:
    made, words = low.place_for(node.result.type, owned=False)
    low.code(*(f"{name} = 0;" for _, name in words if name), makes=owned([made]))
    return made


@rule("if")
def _if(low: Lowering, node: Node, condition: Expr) -> list[Any]:
    made, places = _places(low, _types(node.results))
    sides = []
    for region in node.regions:
        with low.inside(Block()) as side:
            if node.operands[0].made_by(ops.scalar):  # It may be just what keeps an index in range.
                low.known["hopes"] = None
            words = low.pack(_types(region.results), low.region(region), True)
            low.code(*_assignments(places, words), makes=owned(made), pinned=True)
        sides.append(side)
    return _nest(low, Nested("if", low.element(condition), sides), made)


@rule("loop")
def _loop(low: Lowering, node: Node, *initial: Any) -> list[Any]:
    """The carried values live in one set of variables, which also hold the results."""
    if (swept := sweeps.lower(low, node)) is not None:
        return swept
    (region,) = node.regions
    words = low.pack(_types(node.operands), initial, True)
    made, places = _places(low, [node.operands[0].type, *_types(region.params)])
    low.code(*_assignments(places, words), makes=owned(made))
    concats = {at: Growth.find(region, param, region.results[at]) for at, param in enumerate(region.params, 1)}
    growing = {at: Growth(low, concat, made[at]) for at, concat in concats.items() if concat}
    places += [("i64", growth.room) for growth in growing.values()]
    fixed, counting = set(low.types) - {name for _, name in places}, counters.find(low, node, made[1:])
    with low.inside(Block(repeats=True)) as body:
        hopes = counters.declare(low, node, counting, fixed)
        for buffer in owned(made):
            buffer.block = body
        results = low.region(region, [growing[at].inside if at in growing else x for at, x in enumerate(made)][1:])
        before = recurrences.forward_stores(low, body, counting, list(zip(made, results, strict=True)), fixed)
        rooms = []
        for at, growth in growing.items():
            results[at], room = growth.following(results[at])
            rooms.append(("i64", poly.text(room)))
        words = low.pack(_types(region.results), results, True) + rooms
        spare = [(member, name and low.variable("void *" if member == "p" else member)) for member, name in places]
        low.code(*_assignments(spare, words), pinned=True)
        low.code(*_assignments(places, spare), makes=owned(made), pinned=True)
    for buffer in owned(made):
        buffer.block = low.blocks[-1]
    if before:
        low.code(*(f"{name} = {first};" for name, first in before.items()))
    changes = [*(name for _, name in places if name), *before]
    trips = min((each.trips for each in counting if each.trips is not None), default=None)
    loop = Nested("loop", made[0].detail, [body], trips, changes=changes)
    if hopes and any(hopes.flag in step.tokens() for step in body.walk()):
        low.code(f"{hopes.flag} = {hopes.test};")
        loop.flag = hopes.flag
    _nest(low, loop, [])
    wanted = [at for at in growing if low.uses.count(node.results[at - 1])]
    return [growing[at].closed() if at in wanted else x for at, x in enumerate(made)][1:]


def _nest(low: Lowering, step: Nested, results: list[Any]) -> list[Any]:
    low.guards = frozenset([low.add(step)])
    return results


@rule("probe")
def _probe(low: Lowering, node: Node) -> list[Any]:
    with low.inside(Block()) as body:
        low.region(node.regions[0])
    outcome = low.variable("i64")
    return _nest(low, Nested("probe", outcome, [body]), [poly.variable(outcome)])


def _exchange(low: Lowering, node: Node, words: Words, call: str, **traits: Any) -> list[Any]:
    """Pass the row `given` to some C that fills the row `taken`."""
    room = sum(ctext.words(result.type) for result in node.results)
    lines = ["{", f"ab_word given[] = {row(words)}, taken[{room + 1}] = {{{{0}}}};", f"if ({call}) goto fail;"]
    made = low.unpack(_types(node.results), "taken", lines)
    low.code(*lines, "}", makes=owned(made), **traits)
    return made


def _reaches(low: Lowering, name: str) -> list[Node]:
    """The nodes that a call may run."""
    if ("reaches", name) not in low.facts:
        names = [name]
        found: list[Node] = []
        for callee in names:
            found += low.module.functions[callee].walk()
            called = dict.fromkeys(node.attrs["callee"] for node in found if node.op is ops.call)
            names += [other for other in called if other not in names]
        low.facts["reaches", name] = [
            node for node in found if node.op is not ops.call and (node.op is ops.opaque or node.op.has_effect(node))
        ]
    return low.facts["reaches", name]


@rule("call")
def _call(low: Lowering, node: Node, *arguments: Any) -> list[Any]:
    callee = node.attrs["callee"]
    words, outward = low.pack(_types(node.operands), arguments, True), _reaches(low, callee)
    call = f"{routines.function_name(low.module, callee)}(cx, given, taken)"
    pinned = any(inner.op is not ops.store for inner in outward)
    return _exchange(low, node, words, call, effect=bool(outward), pinned=pinned, cost=node_cost(node))


def _site(low: Lowering, node: Node) -> int:
    low.sites.append(node)
    return len(low.sites) - 1


@rule("emit", "opaque", "load", "overwrite", "snapshot")
def _host(low: Lowering, node: Node, *operands: Any) -> list[Any]:
    looks = node.op is ops.opaque and node.attrs["effect"]
    given, taken = ctext.describe(_types(node.operands)), "!" * looks + ctext.describe(_types(node.results))
    call = f"cx->run->call(cx, {_site(low, node)}, {ctext.string(given)}, given, {ctext.string(taken)}, taken)"
    words = low.pack(_types(node.operands), operands, False)
    return _exchange(low, node, words, call, effect=True, pinned=True, timed=True)


def _probed(pattern: patterns.Pattern, operands: Sequence[Any]) -> str:
    """What a probe gives for this error."""
    if isinstance(pattern, patterns.Choice):
        tag = poly.text(operands[pattern.tag])
        return (
            "(" + "".join(f"{tag} == {at} ? {_probed(p, operands)} : " for at, p in enumerate(pattern.options)) + "0)"
        )
    if isinstance(pattern, patterns.Object):
        cls = pattern.cls.real or pattern.cls.base_class
    else:
        cls = type(pattern.value) if isinstance(pattern, patterns.Const) else Exception
    return str(next((code for code, kind in enumerate(ops.PROBED_ERRORS, 1) if issubclass(cls, kind)), 0))


@rule("check")
def _check(low: Lowering, node: Node, condition: Expr, *operands: Any) -> None:
    """The error's operands are put into rows only if it happens."""
    types = _types(node.operands[1:])
    with low.inside(Block()) as failing:
        words = low.pack(types, operands, False)
        arguments = (
            f"{_site(low, node)}, {_probed(node.attrs['error'], operands)}, {ctext.string(ctext.describe(types))}"
        )
        low.code(f"ab_raise_site(cx, {arguments}, (ab_word[]){row(words)});", "goto fail;")
    failed = low.element(expressions.apply("not", condition))
    low.add(Nested("if", f"AB_RARE({failed})", [failing, Block()]))


@rule("store")
def _store(low: Lowering, node: Node, value: Any) -> None:
    place, type_ = node.attrs["result"], node.operands[0].type
    words, first = low.pack([type_], [value], True), low.result_words[place]
    lines = [f"AB_DROP(cx->run->stores[{first}].p);"] * ctext.owns(type_)
    lines += [f"cx->run->stores[{first + at}].{member} = {text};" for at, (member, text) in enumerate(words)]
    low.code(*lines, f"cx->run->stored[{place}] = 1;", effect=True)
