"""What to do when capture needs the very number behind a run-time value, as for an axis or a rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.plan import InputKey
from anabranch.ir import Value, ops, sizes

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

MAX_CANDIDATES = 8


def _candidates(value: Value, depth: int = 0) -> list[Any] | None:
    """The few numbers that the value can be, if they are known."""
    if value.constant is not None:
        return [value.constant]
    if value.type.kind is bool:
        return [False, True]
    if value.type.kind is int:
        low, high = sizes.lower(value.type.value), sizes.upper(value.type.value)
        if high - low < MAX_CANDIDATES:
            return list(range(int(low), int(high) + 1))
    node = value.node
    if node is None or depth > MAX_CANDIDATES:
        return None
    if node.op is ops.if_:
        sources = [region.results[node.results.index(value)] for region in node.regions]
    elif node.attrs.get("fn") == "where":
        sources = node.operands[1:]
    elif node.op is ops.list_get and (literal := node.operands[0].made_by(ops.list_new)):
        sources = literal.operands
    else:
        return [] if node.op is ops.undefined else None
    found = [_candidates(source, depth + 1) for source in sources]
    return None if None in found else list({repr(x): x for side in found for x in side or ()}.values())


def has_few_values(value: Value) -> bool:
    return 0 < len(_candidates(value) or ()) <= MAX_CANDIDATES


def _inputs(m: Machine, value: Value) -> set[InputKey] | None:
    """The input sizes and numbers that decide the value, or None if data has a say."""
    keys: set[InputKey] = set()
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if value in seen or value.constant is not None:
            continue
        seen.add(value)
        node, fact = value.node, getattr(value.type, "value", None)
        symbols = sizes.symbols(fact) if fact is not None else {value}
        if all(symbol in m.outside.pinnable for symbol in symbols):
            keys.update(m.outside.pinnable[symbol] for symbol in symbols)
        elif node is not None and node.op in (ops.scalar, ops.list_len, ops.list_get):
            pending += node.operands
        elif node is not None and node.op is ops.if_:
            pending += [*node.operands, *(region.results[node.results.index(value)] for region in node.regions)]
        elif node is None or node.op is not ops.undefined:
            return None
    return keys


def mark_inputs(m: Machine, value: Value, why: str) -> bool:
    """Plan for the example's inputs to be constants, if they alone decide the value. False if that is no change."""
    return _mark(m, _inputs(m, value) or set(), why)


def mark_all(m: Machine) -> bool:
    """The same for all int arguments or, if that is no change, for all sizes. Loops over them can then be computed."""
    given = {found.source.label for found in m.outside.inputs if found.source.argument}
    keys = {key for symbol, key in m.outside.pinnable.items() if type(m.outside.examples[symbol]) is int}
    keys, why = {key for key in keys if key[0] in given}, "the structure of the graph may depend on it"
    return _mark(m, {key for key in keys if key[1] is None}, why) or _mark(m, keys, why)


def _mark(m: Machine, keys: set[InputKey], why: str) -> bool:
    keys = keys - m.plan.pinned
    for label, axis in sorted(keys, key=str):
        m.plan.pinned.add((label, axis))
        m.plan.pins.append((m.location, label if axis is None else f"{label}.shape[{axis}]", why))
    if keys == m.plan.pinned:
        m.plan.first_pins = frozenset(keys), tuple(m.plan.pins)
    return bool(keys)


def pin_inputs(m: Machine, value: Value, why: str) -> None:
    if mark_inputs(m, value, why):
        raise Restart


def pin(m: Machine, value: Value) -> Any:
    if value.constant is not None:
        return value.constant
    candidates = _candidates(value) if value.is_scalar else None
    if candidates and len(candidates) <= MAX_CANDIDATES:
        return next((x for x in candidates[:-1] if m.decide(value.eq(x))), candidates[-1])
    pin_inputs(m, value, "its value decides the structure of the graph")
    m.wants_constants = True
    what = "list's length" if value.node and value.node.op is ops.list_len else "number"
    raise Refusal(
        f"this needs a {what} that is known at capture time, but it depends on the data or on a loop",
        "use a constant, or a form of this code that takes a run-time value",
    )


def example(m: Machine, value: Value) -> Any:
    if value.constant is not None:
        return value.constant
    fact = getattr(value.type, "value", None)
    found = m.outside.examples.get(value) if fact is None else sizes.substitute(fact, m.outside.examples)
    return found if isinstance(found, (int, float)) else None


def depends_on(value: Value, params: list[Value]) -> bool:
    """Whether a number is computed from these values by scalar operations."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if value in params:
            return True
        if value not in seen and value.node is not None and value.node.op is ops.scalar:
            seen.add(value)
            pending += value.node.operands
    return False
