"""Puts a call of a marked function into the graph, as an opaque node with an effect."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch.capture.arrays import foreign, held
from anabranch.capture.builtins import dicts
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.flow import abstract, failures, packing
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import COPIED, Closure, options_of
from anabranch.capture.plan import NumPy
from anabranch.capture.python import reach
from anabranch.capture.python.examples import example_of
from anabranch.capture.python.marked import Marked, ResultUnknown, eager
from anabranch.capture.python.modes import Modes
from anabranch.capture.python.results import MAX_EXACT_FORMS, Forms
from anabranch.capture.python.running import Input, Runner
from anabranch.capture.pytorch import autograd, functions, hooks, reshaping, tensors  # noqa: F401
from anabranch.capture.pytorch.identity import Flows
from anabranch.capture.pytorch.weights import PythonCall
from anabranch.capture.training import variables
from anabranch.capture.world import patterns
from anabranch.capture.world.outside import is_gradient
from anabranch.guards import Predicate
from anabranch.ir import BOOL, DType, Node, TensorType, Value, as_value, ops, structure, types
from anabranch.ir.derivatives import is_differentiable
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def _as_input(m: Machine, x: Value) -> Input | None:
    detach = x.made_by(ops.detach)
    given = m.outside.by_value.get(detach.operands[0] if detach else x) if x.is_tensor else None
    return given and Input([each.value for each in m.outside.inputs].index(given.value), detach is not None)


def _constant(m: Machine, value: Any) -> p.Pattern:
    """An array that capture has computed would be a new one in each call, and the function may write to it."""
    if type(value) is np.ndarray and id(value) in m.outside.computed:
        held.prefer(m, NumPy.VALUES)
        return p.Const(foreign.read_only(value))
    m.outside.identify(value)
    return p.Const(value)


def _forms(m: Machine, marked: Marked, call: p.Pattern, leaves: list[Value], modes: Modes) -> Forms:
    """Of the result, which the program uses."""
    is_steady = marked.exact_results.revision <= MAX_EXACT_FORMS
    seen = marked.exact_results if m.plan.fixes_results and is_steady else marked.results
    if not m.plan.portable and (seen.shape is None or (autograd.records(m) and not marked.has_recorded)):
        raise ResultUnknown(marked.name)
    if seen.shape is None:
        try:
            with contextlib.redirect_stdout(io.StringIO()), torch.random.fork_rng(devices=[]), modes.entered():
                examples, named, _ = p.build(call, [example_of(m, leaf) for leaf in leaves])
                marked.call(*examples, **named)
        except Exception as error:
            raise Refusal(f"the result of `{marked.name}` is not known", "call it once before the capture") from error
    for owner in (marked, seen):  # Unlike other numbers that keep changing, these must never become inputs.
        source = m.outside.constant(owner, marked.name)
        path = source.path.attribute("revision")
        m.outside.guard(source.step(path), Predicate.EQUALS, owner.revision, "has acted unlike its earlier calls")
    m.may_fix_results |= is_steady and abstract.outline(seen.shape) != abstract.outline(marked.exact_results.shape)
    m.lost_attributes |= seen.lost
    return seen


def _histories(m: Machine, operands: dict[int, Value]) -> dict[tuple[str, int], Any]:
    """For the tensors that Python gets copies of, a bool that says if they require grad, unless they never do."""
    if not m.plan.tracks_gradients:
        return {}
    values = {("operand", place): x for place, x in operands.items()}
    for slot, state in m.boundary.state.items() if not m.plan.portable else ():
        is_untouched = slot not in m.boundary.first or m.heap.get(slot) is m.boundary.first[slot]
        if not (is_untouched or is_gradient(state.owner, state.key)) and (row := m.boundary.leaves(slot)):
            values |= {("state", place): x for place, x in zip(state.results, row, strict=True)}
    flags = {key: foreign.any_requires_grad(m, x) for key, x in values.items() if is_differentiable(x.type)}
    return {key: flag for key, flag in flags.items() if flag is not False}


def _by_age(m: Machine) -> Callable[[tuple[int, Value]], int]:
    ages = {node: age for age, node in enumerate(node for region, _ in m.scopes for node in region.nodes)}
    return lambda pair: ages.get(pair[1].node, -1) if pair[1].node else -1


def _is_leaf_from_outside(m: Machine, x: Value) -> bool:
    return x in m.outside.by_value and isinstance(m.outside.by_value[x].example, torch.nn.Parameter)


def _is_weight(m: Machine, x: Value) -> bool:
    return _is_leaf_from_outside(m, x) and not m.outside.by_value[x].source.argument and not m.is_frozen(x)


def _watch_for_changes(m: Machine, runner: Runner, lent: set[int]) -> None:
    """What a loop has changed before the call, it changes again after it."""
    for identity in lent:
        m.heap.lent.setdefault(identity, []).append(runner)
    changed = (slot[0] for loop in m.loops for slot in m.heap.changes(loop.start))
    runner.changes_arguments_later = not lent.isdisjoint(changed)


def _arguments(m: Machine, args: Any, kwargs: dict[str, Any]) -> tuple[p.Pattern, list[Value], set[int]]:
    """A pattern of the arguments, the keywords, and the new leaves with their `.grad`. Also the copied objects."""
    lent: set[int] = set()

    def is_copied(value: Any) -> bool:
        lent.update([id(value)] if m.heap.is_fresh(value) else [])
        return m.heap.is_fresh(value)

    def describe(gradients: tuple[Any, ...]) -> tuple[p.Pattern, list[Value]]:
        given = args, dicts.new(m, kwargs), gradients
        return patterns.of_value(m, given, is_copied, others=functools.partial(_constant, m))

    call, leaves = describe(())
    made = [x for x in dict.fromkeys(leaves) if x in m.training.variables and x not in m.outside.by_value]
    if gradients := tuple((x, variables.gradient(m, x)) for x in made if m.training.variables[x].has_gradient):
        call, leaves = describe(gradients)
    distinct = list(dict.fromkeys(x if x.is_tensor else at for at, x in enumerate(leaves)))
    places = {each: place for place, each in enumerate(distinct)}
    call = patterns.substitute(call, [p.Leaf(places[x if x.is_tensor else at]) for at, x in enumerate(leaves)])
    return call, [each if isinstance(each, Value) else leaves[each] for each in distinct], lent


@builtin(Marked.call)
def _call(m: Machine, marked: Marked, /, *args: Any, **kwargs: Any) -> Any:
    m.outside.identify(marked)
    modes, records = Modes.now(m), autograd.records(m)
    call, leaves, lent = _arguments(m, args, kwargs)
    hooks.require_removed(m, f"`{marked.name}` is called")
    seen = None if m.activations[-1].discarded else _forms(m, marked, call, leaves, modes)
    shape = seen.shape if seen else None
    written = [place for place, leaf in enumerate(leaves) if leaf.is_tensor] if m.heap.read(marked, "writes") else []
    contents: list[Any] = [types.loosen(leaves[place].type) for place in written]
    returned = packing.leaf_types(shape, True)
    trains = records and bool(returned or written) and not m.plan.portable
    flagged = [at for at, x in enumerate(returned) if trains and isinstance(x, TensorType) and is_differentiable(x)]
    results = (*returned, *[BOOL] * len(flagged), *contents, *(replace(each, dtype=DType.bool) for each in contents))
    weights = marked.living_weights() if trains else []
    inputs = {place: each for place, x in enumerate(leaves) if (each := _as_input(m, x))}
    inputs = {} if written or m.plan.portable else inputs
    own = {at: x for at, x in enumerate(leaves) if trains and not written and _is_weight(m, x)}
    real = {at: m.identities.fix(x) for at, x in own.items()}
    weights = [x for x in weights if all(x is not other for other in real.values())]
    tracked = _histories(m, dict(sorted(enumerate(leaves), key=_by_age(m))))
    operands = [x if records or not x.is_tensor else ops.detach(x) for x in leaves]
    operands += [*map(as_value, tracked.values()), *(tensors.outside_tensor(m, x) for x in weights)]
    with failures.out_of_reach(m) as awaited:
        run = Runner(
            marked,
            call,
            shape,
            written,
            inputs,
            parameters=list(real.values()),
            weights=weights if records else None,
            trains=trains,
            awaited=awaited,
            modes=modes,
            tracked=list(tracked),
            flagged=flagged,
            guards=m.outside.guards if m.plan.portable else None,
        )
        reach.require_no_swap_in_reach(m, run)
        _watch_for_changes(m, run, lent)
        function = PythonCall(run, real | dict(enumerate(weights, len(leaves) + len(tracked))))
        found = m.emit(lambda: ops.opaque(*operands, name=marked.name, function=function, results=results, effect=True))
    m.calls_python = True
    m.boundary.python_is_called()
    m.work += 1
    for number, place in enumerate(written, len(found) - 2 * len(written)):
        is_tracked = records and not _is_leaf_from_outside(m, leaves[place])  # Only `no_grad` lets Python write that.
        ops.write(leaves[place], found[number], found[number + len(written)], tracked=is_tracked, masked=True)
    if seen is None:
        return None
    row = list(found)
    for place, has_history in zip(flagged, found[len(returned) :], strict=False):
        row[place] = _detached_unless(has_history, row[place])
    result = packing.realise(m.heap, packing.fill(shape, iter(row), True), copied=seen.is_kept)
    for made in _outermost(result) if seen.is_kept and not seen.is_all_kept else ():
        m.heap.fields.get(id(made), {}).pop(COPIED, None)
    return result


def _outermost(value: Any) -> Iterator[Any]:
    """What is inside nothing but tuples, on any path."""
    for _, option in options_of(value):
        if isinstance(option, tuple):
            for part in option:
                yield from _outermost(part)
        else:
            yield option


def _detached_unless(has_history: Value, x: Value) -> Value:
    return structure.branch(has_history, lambda: [x], lambda: [ops.detach(x)])[0]


def finish(m: Machine) -> None:
    """Once the graph is whole."""
    called = ((node, node.attrs["function"]) for node in m.module.walk() if node.op is ops.opaque)
    runners: dict[Node, Any] = {node: function.run for node, function in called if type(function) is PythonCall}
    if m.plan.portable:
        return reach.require_no_state_in_reach(m, runners)
    for runner in runners.values():
        runner.in_reach = reach.in_reach
    makers = {x: runner for node, runner in runners.items() for x in node.results if not x.is_scalar}
    flows = Flows(m.module, through_views=True)
    for node, runner in runners.items() if makers else ():
        path = next(filter(None, (reshaping.path_to(function, node) for function in m.module.functions.values())))
        needed = {origin for x in set(reshaping.later_reads(path)) if not x.is_scalar for origin in flows.origins(x)}
        runner.earlier = {makers[x] for x in needed & makers.keys()}
        for earlier in runner.earlier:
            earlier.is_needed_later = True


@builtin(eager)
def _mark(m: Machine, function: Any) -> Any:
    if type(m.concrete(function)) is Closure:
        cause = "`ab.eager` marks a function that the compiled code itself defines"
        raise Refusal(cause, "define it outside, and pass it the variables that it needs")
    return DECLINED
