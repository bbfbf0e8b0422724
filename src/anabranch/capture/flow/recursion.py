"""Recursion of run-time depth, and other calls that become functions of the graph.

A call is interpreted in line until it meets itself, with the same objects as arguments, under a run-time branch. Then
the outer call starts again as a graph function. Its arguments, the older slots that it writes and its result widen to
a fixed point, as the carried values of a loop do. The values that it reads from its caller become further parameters.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from anabranch.capture import prelude
from anabranch.capture.flow import abstract, copies, dropping, failures, packing
from anabranch.capture.flow.abstract import AbstractState, Unifier
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.heap import Moment, Slot
from anabranch.capture.interpreter.signals import Exit, Refusal, Rewind
from anabranch.capture.interpreter.values import (
    COPIED,
    DEAD,
    ITEMS,
    MISSING,
    Choice,
    Closure,
    Entity,
    Frame,
    Rows,
    is_number,
    is_tensor,
    options_of,
    take_apart,
)
from anabranch.ir import Module, Region, Value, ops, types

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

MAX_CALL_DEPTH = 400
USUAL_PASSES, MAX_PASSES = 3, 16


@dataclass(eq=False)
class Function:
    name: str
    born: Moment
    handlers: int
    slots: dict[Slot, None] = field(default_factory=dict)
    inputs: AbstractState = field(default_factory=dict)
    outputs: AbstractState = field(default_factory=dict)
    entered: Moment | None = None  # When the present pass over the body began.
    catches: bool = False  # Whether a call of it stands under a handler of its own.
    widened: bool = False
    calls_itself: bool = False


@dataclass(eq=False)
class Activation:
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    depth: int
    born: Moment
    discarded: bool  # Whether the caller drops the result.
    graph: Function | None = None


def _skeleton(m: Machine, value: Any, born: Moment, varying: set[type]) -> Hashable:
    """What must be equal in two calls for one graph function to serve both."""
    if type(value) is Frame:  # A generator cannot be passed as a copy. In `sum(sum(...) for ...)`, nothing recurs.
        return abstract.identity(value)
    if is_tensor(value) or is_number(value) or value is None or type(value) is Choice or m.heap.is_newer(value, born):
        return None
    if m.heap.row(value):
        return None
    if split := take_apart(value):
        return tuple(_skeleton(m, part, born, varying) for part in split[1])
    return None if type(value) in varying and m.heap.is_fresh(value) else abstract.identity(value)


def _is_compound(shape: abstract.AbstractValue) -> bool:
    return isinstance(shape.value, (dict, list)) if type(shape) is abstract.Same else type(shape) is abstract.Parts


def _nesting(m: Machine, value: Any) -> float:
    """Ranks a number or a tensor below a list, a list of run-time length by the containers in an item, and all of these
    below a dict or an object. Any other value has NaN, which is neither above nor below."""
    if type(value) is Value:
        return 0
    if type(value := m.refine(value)) is Choice:
        return max((rank for _, option in value.options if (rank := _nesting(m, option)) == rank), default=math.nan)
    if not m.heap.is_fresh(value) or m.heap.row(value):
        return math.nan
    if type(rows := m.refine(m.heap.get((id(value), ITEMS)))) is Rows:
        return 1 + sum(map(_is_compound, abstract.walk(rows.item)))
    return 1 if rows is not MISSING else math.inf


def _same_call(m: Machine, outer: Activation, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    first, second = ((*a, *k.values()) for a, k in ((outer.args, outer.kwargs), (args, kwargs)))
    if any(_nesting(m, new) < _nesting(m, old) for old, new in zip(first, second, strict=False)):
        return False  # It follows the structure of a value, as collating a batch does, and so it ends.
    is_linked = any(m.heap.row(option) for value in second for _, option in options_of(m.refine(value)))
    if str(getattr(outer.function, "__module__", "")).startswith(prelude.__name__) and not is_linked:
        return False  # So do `deepcopy`, `repr` and their like, except on the objects in a pool.
    varying: set[type] = {list, *(type(value) for value in second if m.heap.is_newer(value, outer.born))}
    skeletons = (_skeleton(m, given, outer.born, varying) for given in (first, second))
    return list(outer.kwargs) == list(kwargs) and operator.eq(*skeletons)


def invoke(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    for outer in m.activations:
        if outer.function is function and outer.depth < len(m.scopes) and _same_call(m, outer, args, kwargs):
            if outer.graph is None:
                raise Rewind(outer)
            return _emit_call(m, outer.graph, (tuple(args), tuple(kwargs.items())))
    if len(m.activations) > MAX_CALL_DEPTH:
        raise Refusal(
            f"calls are nested more than {MAX_CALL_DEPTH} deep at capture time", "make the depth a run-time value"
        )
    start = m.checkpoint()
    discarded = m.discarded is not None and m.calling is m.discarded
    activation = Activation(function, args, kwargs, len(m.scopes), start.heap, discarded)
    m.activations.append(activation)
    try:
        try:
            return calls.interpret(m, function, args, kwargs)
        except Rewind as rewind:
            if rewind.target is not activation:
                raise
        m.restore(start)
        name = function.code.name if isinstance(function, Closure) else function.__name__
        graph = activation.graph = declare(m, name)
        arguments = tuple(args), tuple(kwargs.items())
        define(m, graph, arguments, lambda given: calls.interpret(m, function, given[0], dict(given[1])))
        return _emit_call(m, graph, arguments)
    finally:
        m.activations.pop()


def declare(m: Machine, stem: str) -> Function:
    name = m.module.unused_name(stem if stem.isascii() and stem.isidentifier() else "function")
    m.module.functions[name] = Region()
    return Function(name, m.heap.now(), len(m.handlers))


def _picture(m: Machine, graph: Function, name: str, value: Any) -> AbstractState:
    describer = m.describer(graph.born)
    return describer.state({name: value, **{slot: m.heap.get(slot) for slot in graph.slots}})


def _widen(graph: Function, old: AbstractState, seen: AbstractState) -> AbstractState:
    new = Unifier(1).states(old, seen)
    new = {key: abstract.forget_sizes(shape, lambda dim: isinstance(dim, int)) for key, shape in new.items()}
    before, after = ([(k, abstract.outline(s), packing.leaf_types(s)) for k, s in p.items()] for p in (old, new))
    graph.widened |= before != after
    return new


def _note_writes(m: Machine, graph: Function) -> None:
    for slot in m.heap.changes(graph.entered) if graph.entered else ():
        if m.heap.born.get(slot[0], 0) <= graph.born.births and slot not in graph.slots:
            graph.slots[slot], graph.widened = None, True


def define(m: Machine, graph: Function, arguments: Any, body: Callable[[Any], Any]) -> None:
    """Build the function, as `body` of its arguments, over and over until its abstract values settle."""
    for passes in range(MAX_PASSES):
        before = graph.inputs | graph.outputs
        graph.inputs = _widen(graph, graph.inputs, _picture(m, graph, "arguments", arguments))
        graph.widened, start, handlers = False, m.checkpoint(), m.handlers
        region = Region([Value(types.instantiate(type_)) for type_ in packing.picture_types(graph.inputs)])
        m.enter(region)
        m.scopes = [(outer, {}) for outer, _ in m.scopes]  # So that it reads no more of its caller than it must.
        m.handlers = [*handlers, failures.Catches((BaseException,))] if graph.catches else handlers
        try:
            given = packing.install(m.heap, graph.inputs, region.params)["arguments"]
            _forbid_writes(m, given, start.heap)
            graph.entered = m.heap.now()
            outcome = m.unhandled(m.run(functools.partial(body, given)))
        finally:
            m.handlers = handlers
        _note_writes(m, graph)
        seen = _picture(m, graph, "outcome", outcome) if outcome is not DEAD else {}
        was_widened = graph.widened
        graph.outputs, graph.entered = _widen(graph, graph.outputs, seen), None
        if not graph.calls_itself:  # Then nothing in the body has relied on the structure of the result.
            graph.widened = was_widened
        if graph.widened and passes >= USUAL_PASSES:
            m.pools.notice_growth(before, graph.inputs | graph.outputs)
        if not graph.widened:
            region.results = packing.defined(
                packing.flatten_picture(graph.outputs, seen), packing.picture_types(graph.outputs)
            )
        m.restore(start)
        if not graph.widened:
            m.module.functions[graph.name] = region
            return
    raise Refusal("the structure of this recursion's values keeps growing", "pass and return tensors, numbers or lists")


def _forbid_writes(m: Machine, arguments: Any, since: Moment) -> None:
    """Objects that are passed by value are copies, and the caller would not see them change."""
    describer = m.describer(since)
    describer.state({"arguments": arguments})
    for made in describer.opened:
        m.heap.fields[id(made)][COPIED] = True


def _emit_call(m: Machine, graph: Function, arguments: Any) -> Any:
    _note_writes(m, graph)
    if graph.entered and len(m.handlers) > graph.handlers + graph.catches and not graph.catches:
        graph.catches = graph.widened = True
    _mind_originals(m, graph, arguments)
    return emit_call(m, graph, arguments, ops.call)


def _mind_originals(m: Machine, graph: Function, arguments: Any) -> None:
    """The caller keeps the objects that the function gets copies of, and the copies may outlive the call."""

    def reached(values: Iterable[Any]) -> list[Any]:
        return [m.heap.objects[key] for key in dropping.reached(m, graph.born, list(values))]

    held = {*map(id, reached(m.roots))} if graph.slots else ()
    shared = [made for made in reached(map(m.heap.get, graph.slots)) if id(made) in held]
    m.pools.request(shared)
    classes = {cls for shape in graph.outputs.values() for cls in copies.classes_in(shape)}
    for made in (*shared, *reached([arguments])):
        if type(made) in classes and not isinstance(made, Entity):
            m.heap.put((id(made), COPIED), True)


def emit_call(m: Machine, graph: Function, arguments: Any, op: Callable[..., Any]) -> Any:
    seen = _picture(m, graph, "arguments", arguments)
    if graph.entered:
        graph.calls_itself = True
        graph.inputs = _widen(graph, graph.inputs, seen)
    operands = packing.defined(packing.flatten_picture(graph.inputs, seen), packing.picture_types(graph.inputs))
    results = op(*operands, callee=graph.name, results=tuple(packing.picture_types(graph.outputs)))
    if not graph.outputs:
        raise Exit(DEAD)
    return m.resume(packing.install(m.heap, graph.outputs, results)["outcome"])


def close_functions(module: Module) -> None:
    """Drop the functions that nothing calls, and pass to the others the outer values that they read."""
    used = ["main"]
    for name in used:
        called = (node.attrs["callee"] for node in module.functions[name].walk() if "callee" in node.attrs)
        used += [callee for callee in dict.fromkeys(called) if callee not in used]
    module.functions = {name: module.functions[name] for name in used}
    extra: dict[str, list[Value]] = {name: [] for name in used[1:]}
    sites = [node for node in module.walk() if "callee" in node.attrs]
    while found := [(n, v) for n in extra for v in module.functions[n].free_values() if v not in extra[n]]:
        for name, value in found:
            extra[name].append(value)
            for node in sites:
                if node.attrs["callee"] == name:
                    node.operands.append(value)
                    if node.op is ops.batch_call:
                        node.attrs["batched"] += (False,)
    for name, values in extra.items():
        params = {value: Value(value.type) for value in values}
        module.functions[name].substitute(params)
        module.functions[name].params += params.values()
