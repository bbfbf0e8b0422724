"""Branches, loops, calls, and what leaves the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Expr, Var, affine, apply, expressions, routines
from anabranch.backends.native.lower import wavefront
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.concat import Growth
from anabranch.ir import DType, Node, Value, ops
from anabranch.ir.interface import patterns
from anabranch.passes import induction
from anabranch.passes.functions import reachable
from anabranch.schedule.cost import iterations, node_cost


def _assign(places: Sequence[loops.Place], words: Sequence[loops.Operand], is_pinned: bool = False) -> loops.Assign:
    return loops.Assign([pair for pair in zip(places, words, strict=True) if pair[0]], is_pinned=is_pinned)


def _add_nested(low: Lowering, statement: loops.Statement) -> None:
    """What uses its results comes after the checks inside it."""
    low.after = frozenset([low.add(statement)])


@rule("undefined")
def _undefined(low: Lowering, node: Node) -> Any:
    (made,), places = low.places_for(node.results, owned=False)
    low.add(_assign(places, [expressions.const(0, x.dtype) if isinstance(x, Var) else None for x in places]))
    return made


@rule("if")
def _if(low: Lowering, node: Node, condition: Expr) -> list[Any]:
    made, places = low.places_for(node.results)
    sides = []
    for region in node.regions:
        with low.inside() as side:
            low.add(_assign(places, low.words(region.results, low.region(region)), is_pinned=True))
        sides.append(side)
    _add_nested(low, loops.If(condition, sides[0], sides[1]))
    return made


@rule("loop")
def _loop(low: Lowering, node: Node, *initial: Any) -> list[Any]:
    """The carried values live in one set of variables, which also hold the results."""
    if (filled := wavefront.lower(low, node)) is not None:
        return filled
    (region,) = node.regions
    words = low.words(node.operands, initial)
    made, places = low.places_for([node.operands[0], *region.params])
    low.add(_assign(places, words))
    concats = {at: Growth.find(region, param, region.results[at]) for at, param in enumerate(region.params, 1)}
    growing = {at: Growth(low, concat, made[at]) for at, concat in concats.items() if concat}
    places += [growth.capacity for growth in growing.values()]
    carried, inductions = [x.buffer for x in places if isinstance(x, loops.Own)], _inductions(low, node, made[1:])
    with low.inside(repeats=True) as body:
        low.ranges = low.ranges.inside(inductions)
        low.scope_of.update(dict.fromkeys(carried, low.scopes[-1]))
        results = low.region(region, [growing[at].inside if at in growing else x for at, x in enumerate(made)][1:])
        capacities = []
        for at, growth in growing.items():
            results[at], capacity = growth.following(results[at])
            capacities.append(capacity)
        low.add(_assign(places, [*low.words(region.results, results), *capacities], is_pinned=True))
    low.scope_of.update(dict.fromkeys(carried, low.scopes[-1]))
    _add_nested(low, loops.While(made[0], body, carried, inductions, iterations(node)))
    wanted = [at for at in growing if low.uses.count(node.results[at - 1])]
    return [growing[at].closed() if at in wanted else x for at, x in enumerate(made)][1:]


def _inductions(low: Lowering, loop: Node, carried: Sequence[Any]) -> list[loops.Induction]:
    """Before the body is lowered, so that `low.values` has only what comes from outside."""
    found = []
    for place, step in enumerate(induction.steps(loop)):
        if step > 0:
            limits = [
                fact if isinstance(fact := limit.type.value, int) else low.known.get(fact, low.values[limit])
                for limit in induction.limits(loop, place)
                if isinstance(limit.type.value, int) or limit in low.values
            ]
            limits.sort(key=lambda limit: not isinstance(limit, int))
            (variable,) = affine.atoms(carried[place])
            assert isinstance(variable, Var)
            found.append(loops.Induction(variable, low.values[loop.operands[1 + place]], step, limits))
    return found


@rule("probe")
def _probe(low: Lowering, node: Node) -> list[Any]:
    with low.inside() as body:
        low.region(node.regions[0])
    outcome = low.variable(DType.int64)
    _add_nested(low, loops.Try(outcome, body))
    return [outcome.size]


def _effects_of(low: Lowering, name: str) -> list[Node]:
    """The nodes with effects that a call may run."""
    if ("effects", name) not in low.facts:
        found = (node for callee in reachable(low.module, name) for node in low.module.functions[callee].walk())
        low.facts["effects", name] = [
            node for node in found if node.op is not ops.call and (node.op is ops.opaque or node.op.has_effect(node))
        ]
    return low.facts["effects", name]


@rule("call")
def _call(low: Lowering, node: Node, *arguments: Any) -> list[Any]:
    callee, effects = low.function_name(node.attrs["callee"]), _effects_of(low, node.attrs["callee"])
    given, (made, places) = loops.Words(low.words(node.operands, arguments)), low.places_for(node.results)
    call = loops.Call(routines.function(callee), [given, loops.Results(places)], cost=node_cost(node))
    call.has_effect, call.is_pinned = bool(effects), any(inner.op is not ops.store for inner in effects)
    call.is_tunable = True
    low.add(call)
    return made


def _site(low: Lowering, node: Node) -> int:
    low.program.sites.append(node)
    return len(low.program.sites) - 1


def _signature(values: Sequence[Value], sees_state: bool = False) -> loops.Signature:
    return loops.Signature([value.type for value in values], sees_state)


@rule("emit", "opaque", "load", "overwrite")
def _host(low: Lowering, node: Node, *operands: Any) -> list[Any]:
    given, (made, places) = loops.Words(low.words(node.operands, operands, give=False)), low.places_for(node.results)
    gives = _signature(node.results, node.op is ops.opaque and node.attrs["effect"])
    arguments: list[loops.Operand] = [_site(low, node), _signature(node.operands), given, gives, loops.Results(places)]
    routine = routines.INPUT if node.op in (ops.load, ops.overwrite) else routines.HOST
    low.add(loops.Call(routine, arguments, has_effect=True, is_pinned=True, is_timed=True))
    return made


@rule("snapshot")
def _snapshot(low: Lowering, node: Node, x: Any) -> list[Any]:
    """What fits in a variable needs only to be there in time."""
    if node.result.is_tensor and node.result.rank:
        return _host(low, node, x)
    words, (made, places) = low.words(node.operands, [x], give=False), low.places_for(node.results)
    low.add(loops.Assign(list(zip(places, words, strict=True)), has_effect=True, is_pinned=True))
    return made


def _probed(pattern: patterns.Pattern, operands: Sequence[Any]) -> Expr:
    """What a probe gives for this error."""
    if isinstance(pattern, patterns.Choice):
        found = expressions.from_size(0)
        for at, option in enumerate(pattern.options):
            found = apply("where", apply("eq", operands[pattern.tag], at), _probed(option, operands), found)
        return found
    if isinstance(pattern, patterns.Object):
        cls = pattern.cls.real or pattern.cls.base_class
    else:
        cls = type(pattern.value) if isinstance(pattern, patterns.Const) else Exception
    codes = (code for code, kind in enumerate(ops.PROBED_ERRORS, 1) if issubclass(cls, kind))
    return expressions.from_size(next(codes, 0))


@rule("check")
def _check(low: Lowering, node: Node, condition: Expr, *operands: Any) -> None:
    """The error's operands are put into memory only if it happens."""
    with low.inside() as failing:
        values = node.operands[1:]
        given = loops.Words(low.words(values, operands, give=False))
        arguments = _site(low, node), _probed(node.attrs["error"], operands), _signature(values), given
        low.add(loops.Check(expressions.const(False, DType.bool), routines.RAISE_SITE, arguments))
    low.add(loops.If(apply("not", condition), failing, is_rare=True))


@rule("store")
def _store(low: Lowering, node: Node, value: Any) -> None:
    place, has_block = node.attrs["result"], loops.has_block(node.operands[0].type)
    low.add(loops.Commit(place, low.result_words[place], has_block, low.words(node.operands, [value]), has_effect=True))
