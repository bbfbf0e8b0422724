"""Loops: which are unrolled, which are peeled, and the fixed point of those that become graph loops.

The first iteration is always interpreted in line, as a trial. Pure Python, a short range or a list of modules goes on
like that. Otherwise the trial is taken back, unless it changed the structure of something that lives on (an empty
cache into a filled one): then it stays, as a peeled iteration, and the graph loop starts after it.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from anabranch.capture.flow import abstract, dropping, exceptions, iteration, packing, pinning
from anabranch.capture.flow.abstract import AbstractState, Unifier
from anabranch.capture.flow.paths import Checkpoint, labels, leave, normal
from anabranch.capture.interpreter import expressions, statements
from anabranch.capture.interpreter.heap import Moment, Slot
from anabranch.capture.interpreter.signals import Exit, Refusal, Rewind
from anabranch.capture.interpreter.values import (
    DEAD,
    MISSING,
    POSITION,
    Cell,
    Choice,
    Cursor,
    Frame,
    Status,
    is_tensor,
    options_of,
    without,
)
from anabranch.capture.plan import site_of
from anabranch.ir import Node, Region, Value, as_value, ops, sizes, structure, types
from anabranch.torchlib import storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

FEW_ITERATIONS, SHORT_NODES = 8, 96  # A loop within both of these is unrolled.
MAX_UNROLLED = 1024  # Iterations that emit nodes.
MAX_COMPUTED = 20_000  # Iterations that emit none.
MAX_PEELED_DEPTH = 2
USUAL_GROWTH, MAX_GROWTH = 2, 6  # In how many passes a tuple may get longer: at first, and if it cannot be open.
USUAL_PASSES, MAX_PASSES = 3, 24


@dataclass
class Memory:
    """What is known of a loop on one call path. Without it, nested loops would take passes to the power of depth."""

    unroll: bool = False
    peel: int | None = None
    carried: AbstractState = field(default_factory=dict)  # By where the slot's owner was made.
    outcome: abstract.AbstractValue = None  # How an iteration ends.
    varying: dict[Hashable, structure.Varying] = field(default_factory=dict)


@dataclass(eq=False)
class Loop:
    node: Any
    test: Callable[[], Any]
    body: Callable[[], Any]
    # The number of iterations, if it is bounded at capture time, and whether the items are better known than carried.
    outlook: Callable[[], tuple[int | None, bool]]
    is_iterator: bool = False
    cursor: Cursor | None = None
    memory: Memory = field(default_factory=Memory)
    can_unroll: bool = False
    iterations: int | None = None
    start: Moment = field(default_factory=lambda: Moment(0, 0))
    passes: int = 0  # Of its fixed point, so far.
    trial: AbstractState = field(default_factory=dict)  # What the iterations that were taken back left behind.
    params: list[Value] = field(default_factory=list)
    initial: list[Value] = field(default_factory=list)  # What the parameters start as.


def prefer_constant(m: Machine, number: Value) -> None:
    """Unroll the loop that this number comes from, if that would make it a constant at a fair price."""
    for loop in m.loops:
        if (
            loop.iterations is not None
            and loop.iterations <= abstract.MAX_ALTERNATIVES
            and pinning.depends_on(number, loop.params)
        ):
            raise Rewind(loop)


def while_statement(m: Machine, node: ast.While) -> None:
    def test() -> Any:
        m.locate(node.lineno)
        return expressions.evaluate_test(m, node.test)

    _statement(m, Loop(node, test, lambda: statements.block(m, node.body), lambda: (None, False)))


def for_statement(m: Machine, node: ast.For) -> None:
    frame, before = m.frame, m.heap.now()
    if frame.resuming:
        if (cursors := without(m.heap.read(frame, node), MISSING)) is DEAD:
            # An early pass of a fixed point has the generator's position, and not yet the cursor that goes with it.
            m.require(False, "a generator goes on in a loop that it has not begun")
            raise Exit(DEAD)
        return m.each(cursors, lambda cursor: _for(m, node, cursor, None))
    iterable = expressions.evaluate_iterable(m, node.iter)
    m.each(iterable, lambda option: m.each(iteration.cursor(m, option), lambda cursor: _for(m, node, cursor, before)))


def _for(m: Machine, node: ast.For, cursor: Cursor, before: Moment | None) -> None:
    frame, source = m.frame, m.refine(m.heap.read(cursor, "source"))
    if type(source) is Choice:
        return m.each(source, lambda option: _for(m, node, cursor, before))
    if frame.code.is_generator:
        m.heap.write(frame, node, cursor)

    def test() -> Any:
        m.locate(node.lineno)
        return iteration.has_next(m, cursor)

    def body() -> None:
        if not frame.resuming:
            m.locate(node.lineno)
            statements.assign(m, node.target, iteration.take(m, cursor))
        statements.block(m, node.body)

    loop = Loop(node, test, body, lambda: iteration.outlook(m, cursor), isinstance(source, iteration.Pulled), cursor)
    if loop.is_iterator and (
        m.heap.is_newer(source.parts[0], before) if before else m.heap.read(cursor, "owns") is True
    ):
        _owning(m, loop, source.parts[0], before)
    else:
        _statement(m, loop)
    if frame.code.is_generator:
        m.heap.write(frame, node, MISSING)


def _owning(m: Machine, loop: Loop, iterator: Any, before: Moment | None) -> None:
    """A loop over an iterator that was made for it, and that is dropped when it ends."""
    frame, kept, owned = m.frame, set[int](), [id(iterator)] * (type(iterator) is Frame)
    if before:
        slots = [slot for slot in m.heap.changes(before) if slot != (id(frame), loop.node)]
        kept = {*dropping.reached(m, before, [*map(m.heap.get, slots)])}
        owned = [key for key in dropping.reached(m, before, [iterator]) if key not in kept]
        if frame.code.is_generator and id(iterator) in owned:
            m.heap.write(loop.cursor, "owns", True)
    if not any(type(m.heap.objects[key]) is Frame for key in owned):
        return _statement(m, loop)

    def release() -> None:
        if before and dropping.any_wait(m):
            dropping.release(m, before, [iterator], kept, at_once=True)
        elif dropping.any_wait(m):
            dropping.drop(m, iterator)

    def failed(error: Any) -> None:
        release()
        leave("raise", error)

    if dropping.needs_closing(m, owned):
        return exceptions.with_cleanup(m, lambda: _statement(m, loop), failed, release)
    outcome = m.run(lambda: _statement(m, loop))
    if dropping.any_wait(m):
        return exceptions.after_cleanup(m, outcome, release)
    m.resume(outcome)


def _statement(m: Machine, loop: Loop) -> None:
    frame, node = m.frame, loop.node
    if statements.holds_resumption(m, node.orelse):
        return statements.block(m, node.orelse)
    m.locate(node.lineno)
    key = node, id(m.location), frame.code.is_internal and (m.own_call, len(m.activations)), m.unrolled_at
    loop.memory = m.memory.setdefault(key, loop.memory)
    outer, frame.loop_live = frame.loop_live, frame.code.live_in[node] | frame.code.live_out[node]

    def ended(status: Status) -> Status:
        ends_here = status.label in ("normal", "done", "break")
        return normal(status.label == "break" and bool(node.orelse)) if ends_here else status

    m.cursors.append(loop.cursor)
    try:
        outcome = m.run(lambda: _iterate(m, loop), frame.loop_live if node.orelse else frame.code.live_out[node], ended)
    finally:
        frame.loop_live = outer
        m.cursors.pop()
    broke = m.resume(outcome)
    if node.orelse:
        m.fork(broke, lambda: None, lambda: statements.block(m, node.orelse), frame.code.live_out[node])


def _continued(status: Status) -> Status:
    return normal() if status.label == "continue" else status


def _iteration(m: Machine, loop: Loop) -> None:
    """One pass through the body. Branches that it opens stay open, unless a `continue` has to rejoin."""
    if m.frame.code.continues(loop.node):
        m.catch(loop.body, _continued, m.frame.code.live_in[loop.node])
    else:
        loop.body()


def _go_on_if(m: Machine, condition: Any, cursor: Cursor | None = None) -> None:
    def end() -> None:
        if cursor is not None and m.heap.read(cursor, "is_private") is True:
            m.heap.write(cursor, "index", DEAD)  # So it stays a constant for a generator that goes on.
        leave("done")

    m.fork(condition, lambda: None, end)


def _iterate(m: Machine, loop: Loop) -> None:
    if m.frame.resuming:
        _iteration(m, loop)
    start, memory, first_refusal = m.checkpoint(), loop.memory, None
    while True:
        m.locate(loop.node.lineno)
        try:
            return _attempt(m, loop, start)
        except Rewind as rewind:
            if rewind.target is loop:
                memory.unroll = True
            elif rewind.target is not memory:
                raise
        except Refusal as refusal:
            if memory.unroll or not loop.can_unroll:
                raise first_refusal or refusal from None
            memory.unroll, first_refusal = True, refusal
        m.restore(start)


def _attempt(m: Machine, loop: Loop, start: Checkpoint) -> None:
    memory, location, count, busy = loop.memory, m.location, 0, 0
    loop.iterations, earlier, reranked = loop.outlook()[0], m.iterations, 0
    while True:
        before, work = m.heap.now(), m.work
        condition = loop.test()
        known = m.known(condition)
        m.location = location
        if known is False:
            return m.note("unrolled" if m.work > work or busy else "static")
        bounded, prefers_constants = loop.outlook()
        unrolls = known or bounded is not None
        forced = memory.unroll or (m.plan.unroll and loop.iterations is not None) or prefers_constants
        due = count > reranked and not known if memory.peel is None else count >= memory.peel
        if due and not (unrolls and forced):
            loop.can_unroll = bool(unrolls) and not memory.unroll and (loop.iterations or 0) <= MAX_UNROLLED
            m.rolled |= loop.can_unroll
            m.note("graph")
            return _graph_loop(m, loop, condition)
        _go_on_if(m, condition, loop.cursor)
        _peeled(m, loop, count, unrolls and forced)
        count, busy, m.iterations = count + 1, busy + (m.work > work), m.iterations + 1
        is_long = count > 1 and m.iterations - earlier > MAX_COMPUTED  # With the loops inside it.
        if unrolls and forced:
            if busy > MAX_UNROLLED or count > MAX_COMPUTED:
                raise Refusal(f"this loop must be unrolled, and it has more than {MAX_UNROLLED} iterations")
        elif memory.peel is None and count == reranked + 1 <= FEW_ITERATIONS and _changed_rank(m, loop, before):
            reranked = count  # It stays as a peeled iteration, and the next one is the trial.
        elif memory.peel is None and (is_long or not (known and _is_cheap(m, loop, start, count, busy, m.work - work))):
            keeps = count == 1 and m.peeling < MAX_PEELED_DEPTH and _changed_structure(m, loop, before)
            memory.peel = int(keeps) or reranked
            if not keeps:
                loop.trial = {} if reranked else _picture_of_trial(m, loop, start)
                raise Rewind(memory)
        m.flatten_branches(start.open_branches, m.frame.code.live_in[loop.node])


def _picture_of_trial(m: Machine, loop: Loop, start: Checkpoint) -> AbstractState:
    """The first pass of the graph loop would find the same, so this saves it."""
    if m.plan.open_tuples or m.plan.spells_strings:  # Those take another form inside a graph loop.
        return {}
    ends = {"normal"}.union(*(labels(branch.other.outcome) for branch in m.open_branches[start.open_branches :]))
    slots = [slot for slot in m.heap.changes(start.heap) if m.is_live(slot, m.frame.code.live_in[loop.node])]
    if any(key is POSITION for _, key in slots):  # A guess does not tie a generator's locals to its position.
        return {}
    describer = m.describer(start.heap)
    picture = describer.state({slot: m.heap.get(slot) for slot in slots})
    outcome = Unifier()(*(describer(Status(None, label=label)) for label in ("normal", "break") if label in ends))
    return {} if describer.kept else {"outcome": outcome, **picture}


def _peeled(m: Machine, loop: Loop, count: int, unrolled: bool) -> None:
    counts, outer = not unrolled and loop.memory.peel is not None, m.unrolled_at
    m.peeling += counts
    if unrolled and (loop.iterations or MAX_UNROLLED) <= FEW_ITERATIONS:
        m.unrolled_at += (count,)  # A loop inside may carry other types each time, as over the columns of a table.
    try:
        _iteration(m, loop)
    finally:
        m.peeling -= counts
        m.unrolled_at = outer


def _is_cheap(m: Machine, loop: Loop, start: Checkpoint, count: int, busy: int, nodes: int) -> bool:
    """Whether to go on unrolling a loop whose condition has been known so far."""
    if not busy:
        return count < MAX_COMPUTED and (loop.iterations or 0) <= MAX_COMPUTED
    if loop.is_iterator:
        return len(m.open_branches) == start.open_branches and busy < abstract.MAX_ALTERNATIVES
    return (
        loop.iterations is not None
        and loop.iterations <= FEW_ITERATIONS
        and (loop.iterations == 1 or loop.iterations * nodes <= SHORT_NODES)
    )


def _changed_structure(m: Machine, loop: Loop, before: Moment) -> bool:
    """Whether something alive has left its first kind of value for good."""
    describe = m.describer(before)

    def differs(old: abstract.AbstractValue, new: abstract.AbstractValue) -> bool:
        if isinstance(old, abstract.Parts) and isinstance(new, abstract.Parts):
            if abstract.is_items(old) and abstract.is_items(new) and len(old.parts) != len(new.parts):
                return any(getattr(part, "model", None) is not None for part in new.parts) and _holds_modules(new)
            if abstract.kind(old) == abstract.kind(new):
                return any(map(differs, old.parts, new.parts))
        if isinstance(old, abstract.Same) and getattr(new, "model", None) is not None:
            return type(old.value) is not type(new.model)  # type: ignore[union-attr]
        if abstract.is_items(old) or isinstance(old, abstract.Many):
            return False
        return not {*map(abstract.kind, abstract.alternatives(old))} & {*map(abstract.kind, abstract.alternatives(new))}

    live = m.frame.code.live_in[loop.node]
    for slot, old in m.heap.changes(before).items():
        owner = m.heap.objects[slot[0]]
        is_local = isinstance(owner, (Frame, Cursor)) or (type(owner) is Cell and old is MISSING)
        if m.is_live(slot, live) and not (is_local and (old is MISSING or slot[0] != id(m.frame))):
            if differs(describe(old), m.describer(before).state({"new": m.heap.get(slot)})["new"]):
                return True
    return False


def _changed_rank(m: Machine, loop: Loop, before: Moment) -> bool:
    """Whether a variable that the condition of a `while` reads has got other ranks, as in `while s.dim() < 4:`."""

    def ranks(value: Any) -> set[int]:
        return {option.rank for _, option in options_of(m.refine(value)) if is_tensor(option)}

    test = loop.node.test if isinstance(loop.node, ast.While) else ast.Pass()
    slots = {(id(m.frame), node.id) for node in ast.walk(test) if isinstance(node, ast.Name)}
    return any(slot in slots and ranks(old) != ranks(m.heap.get(slot)) for slot, old in m.heap.changes(before).items())


def _holds_modules(items: abstract.Parts) -> bool:
    """Objects with behaviour of their own, such as the layers of a cache, are set up once and not appended for ever."""
    models = [getattr(part, "model", None) for part in items.parts]
    return any(model is not None and type(model) not in (list, dict) for model in models)


def _site(m: Machine, slot: Slot) -> Hashable:
    return m.heap.sites.get(slot[0], slot[0]), slot[1]


def _layout(m: Machine, carried: AbstractState) -> Hashable:
    """Equal in two passes whose loops carry like values in like places."""
    return tuple(
        (_site(m, key) if type(key) is tuple else None, tuple(map(types.erase, packing.leaf_types(shape))))
        for key, shape in carried.items()
    )


def _remembered(m: Machine, loop: Loop) -> AbstractState:
    """The abstract values from the last time, for the objects that the loop can reach now."""
    if not loop.memory.carried:
        return {}
    describer = m.describer(Moment(0, 0))
    describer.count([m.frame, loop.cursor])
    # Of two that one line has made, as in `rows = [f(row) for row in rows]`, the loop changes the newer.
    owners = {m.heap.sites[made]: made for made in sorted(describer.references, key=m.heap.born.__getitem__)}
    found: AbstractState = {}
    for (site, key), shape in loop.memory.carried.items():
        if type(site) is int or site in owners:
            found[owners.get(site, site), key] = shape
    return found


def _timeless(m: Machine, shape: abstract.AbstractValue) -> abstract.AbstractValue:
    """Those alternatives that mean the same in a later pass, in which the program's objects are others."""
    match shape:
        case abstract.Shared():
            return None
        case abstract.Same(value) if m.heap.is_fresh(value):
            return None
        case abstract.OneOf(options):
            return Unifier(len(options))(*(_timeless(m, option) for option in options))
        case abstract.Parts(name, parts, model, keys):
            kept = tuple(_timeless(m, part) for part in parts)
            return None if None in kept else abstract.Parts(name, kept, model, keys)
        case abstract.Many(item) if abstract.outline(_timeless(m, item)) != abstract.outline(item):
            return None
    return shape


def _held_once(m: Machine) -> set[int]:
    """The containers that this call made and that have one reference. A loop that replaces one carries it by value."""
    if m.frame.code.is_generator or not m.activations:
        return set()
    since = m.activations[-1].born
    describer = m.describer(since)
    describer.count([m.frame, *m.cursors, *map(m.heap.get, m.heap.changes(since))])
    once = (
        m.heap.objects[key] for key, count in describer.references.items() if count == 1 and key not in describer.kept
    )
    return {id(made) for made in once if type(made) in (list, dict)}


def _note_changed_sizes(
    varying: structure.Varying, values: list[Value], carried: AbstractState, last: AbstractState
) -> None:
    """The pass that found what is carried ran on the initial values, so it shows which of their sizes change."""
    before = [value.type for value in values]
    after = [type_ for key, shape in carried.items() for type_ in packing.types_in(shape, last.get(key))]
    varying.settle(before, [new or old for old, new in zip(before, after, strict=True)])


def _writes_known_item(node: Node) -> bool:
    """Whether it writes to one of several known tensors. Naming each is much cheaper than picking it at run time."""
    item = storage.root(node.operands[0]).made_by(ops.list_get) if node.op is ops.write else None
    items = item.operands[0].made_by(ops.list_new) if item else None
    return items is not None and len(items.operands) > FEW_ITERATIONS


def _keeps_growing() -> Refusal:
    return Refusal(
        "the structure of a value keeps growing in this loop",
        "keep what grows in a list: a tuple, a dict or a chain of objects has a fixed structure in a graph",
    )


def note_tuple(m: Machine, length: int) -> None:
    """Hears of a sum of tuples. If each pass makes it longer, another attempt gives it a run-time length."""
    longest, passes = m.longest_tuples.get(id(m.location), {}), tuple(loop.passes for loop in m.loops)
    if length > max(longest.values(), default=0):
        m.longest_tuples[id(m.location)] = longest = longest | {passes: length}
        if m.loops and len(longest) > (USUAL_GROWTH if m.plan.allows_open_tuples else MAX_GROWTH):
            m.growing_tuples.add(site_of(m.location))
            raise _keeps_growing()


def _waits_for_a_flag(m: Machine, loop: Loop, body: Region) -> bool:
    """Whether the loop has a condition that stays true, and no other way out."""
    if m.frame.code.is_internal or not isinstance(loop.node, ast.While) or isinstance(loop.node.test, ast.Constant):
        return False
    raises = (node.op is ops.check and ops.known(node.operands[0]) is False for node in body.walk())
    return ops.known(body.results[0]) is True and not any(raises)


def _graph_loop(m: Machine, loop: Loop, condition: Any) -> None:
    frame, memory, location = m.frame, loop.memory, m.location
    start, older = m.checkpoint(), sizes.mark()
    head, alone = frame.code.live_in[loop.node], _held_once(m)
    guess = {"outcome": memory.outcome, **_remembered(m, loop)} if memory.outcome else loop.trial
    carried: AbstractState = dict.fromkeys(["outcome", *guess])

    def initial() -> AbstractState:
        certain, roots = m.known(condition), dict[Any, Any]()
        for slot in abstract.slots_of(carried):
            exists = not m.heap.is_newer(
                m.heap.objects[slot[0]], start.heap
            )  # An earlier pass may have made the owner.
            roots[slot] = m.heap.get(slot) if exists and (m.is_live(slot, head) or not certain) else DEAD
        describer = abstract.Describer(m.heap, m.refine, lambda value: id(value) in alone)
        return describer.state({"outcome": Status(None, label="done"), **roots})

    def step() -> None:
        _iteration(m, loop)
        _go_on_if(m, loop.test())

    def widened(*pictures: AbstractState) -> AbstractState:
        merged = Unifier(1).states(carried, *pictures)
        return {
            key: abstract.forget_sizes(shape, lambda dim: sizes.newest(dim) < older) for key, shape in merged.items()
        }

    last, had_params = guess, guess is not loop.trial or not guess
    loop.start = m.heap.now()
    m.loops.append(loop)
    try:
        for passes in itertools.count():
            m.location, loop.passes = location, passes
            first = initial()
            carried, guess = widened(first, guess), {}
            layout = _layout(m, carried)
            values = packing.defined(packing.flatten_picture(carried, first), packing.picture_types(carried))
            varying = memory.varying.setdefault(layout, structure.Varying())
            if not had_params:
                _note_changed_sizes(varying, values, carried, last)
            had_params = bool(values)
            body = Region([Value(type_) for type_ in varying.types([value.type for value in values])])
            inside, loop.params, loop.initial = m.checkpoint(), body.params, values
            m.enter(body)
            packing.install(m.heap, carried, body.params)
            outcome = m.unhandled(m.run(step, head))
            if loop.can_unroll and any(map(_writes_known_item, body.walk())):
                raise Rewind(loop)
            m.location = location
            live = m.live_after(outcome, head)
            slots = [
                slot for slot in (*abstract.slots_of(carried), *m.heap.changes(start.heap)) if m.is_live(slot, live)
            ]
            roots: dict[Any, Any] = {
                "outcome": outcome,
                **{slot: m.heap.get(slot) for slot in slots if outcome is not DEAD},
            }
            last = m.describer(start.heap).state(roots)
            following = widened(last)
            exact = Unifier(1, following)(first["outcome"], last["outcome"])
            if not passes and len([*abstract.walk(exact)]) < len([*abstract.walk(following["outcome"])]):
                following["outcome"] = exact  # The guess had ways out that this loop lacks.
            settled = [(k, abstract.outline(s)) for k, s in following.items()] == [
                (k, abstract.outline(s)) for k, s in carried.items()
            ]
            if settled:
                row = packing.flatten_picture(carried, last)
                results = [
                    param if leaf is None else as_value(leaf) for leaf, param in zip(row, body.params, strict=True)
                ]
                body.results = [as_value(outcome is not DEAD and m.partition(m.refine(outcome), "normal")[0]), *results]
                settled = varying.settle([param.type for param in body.params], [result.type for result in results])
            if not settled and passes >= USUAL_PASSES:
                m.pools.notice_growth(carried, following)
            carried = following
            m.restore(inside if settled else start)
            if settled:
                break
            if passes >= MAX_PASSES:
                raise _keeps_growing()
    finally:
        m.loops.pop()
    if _waits_for_a_flag(m, loop, body):
        cause = "nothing in this loop can end it, and a graph does not see what another thread changes meanwhile"
        remedy = "ask for the flag in a function marked with `ab.eager`, or compile only the loop's body"
        m.require(ops.apply("not", condition), cause, remedy)
    loop.can_unroll, m.graph_loops = False, m.graph_loops + 1
    memory.carried = {_site(m, slot): _timeless(m, carried[slot]) for slot in abstract.slots_of(carried)}
    memory.outcome = _timeless(m, carried["outcome"])
    outcome = packing.install(m.heap, carried, structure.close_loop(condition, values, body, varying))["outcome"]
    m.resume(m.partition(outcome, "normal")[2])
