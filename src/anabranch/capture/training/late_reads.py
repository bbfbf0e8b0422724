"""What the `backward` of an `autograd.Function` reads. Eager reads it in the backward pass, and a graph at `apply`.

So it must not change in between. If the call itself changes it, that backward function becomes an error. For changes
after the call, the caller gets the outside slots to watch. A checkpointed function is read late in the same way.
"""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture.interpreter.heap import Moment, Slot
from anabranch.capture.interpreter.signals import Restart, explain
from anabranch.capture.interpreter.values import DEAD, MISSING, Frame, options_of
from anabranch.capture.plan import Appended, site_of
from anabranch.capture.training.records import Applied, LateRead, Read
from anabranch.capture.training.saved import is_unseen_write
from anabranch.errors import CaptureError
from anabranch.ir import Location, Node, Region, Value, ops, structure
from anabranch.torchlib import storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, staticmethod, property)


def cause(what: str) -> str:
    return f"the `backward` of a `torch.autograd.Function` reads {what}, which changes after `apply`"


def name_of(key: Any) -> str:
    return f"`{key[0]}`" if type(key) is tuple else f"`{key}`" if type(key) is str else "a variable or a list"


def note(m: Machine, node: Node, reads: Sequence[Any], start: Moment, saved: Sequence[Any]) -> None:
    """`reads` are those of the heap while this node's backward function was built. `start` is before `apply`."""
    older = (Read(*read) for read in reads if not m.heap.is_newer(read[0], start) and read[0] is not m.ambient)
    kept = {(id(read.owner), read.key): read for read in older if not isinstance(read.owner, Frame | Appended)}
    function = m.module.functions[node.attrs["callee"]]
    used = {x for each in function.walk() if each.op is not ops.size for x in each.operands}.union(function.results)
    tensors = {storage.root(x) for x in function.free_values() if x.is_tensor and x in used}
    tensors -= {storage.root(x) for x in saved if type(x) is Value}
    if node.op is ops.custom_gradient:  # A result is the same memory as what `forward` returned.
        tensors |= {y for x, y in zip(node.operands, node.results, strict=False) if storage.root(x) in tensors}
    m.training.applied.append(Applied(node, list(kept.values()), tensors))


def note_checkpoint(m: Machine, node: Node, reads: Sequence[Any], start: Moment, written: Container[Slot]) -> None:
    """The same for a checkpointed function, less what it writes itself."""
    function = m.module.functions[node.attrs["callee"]]
    own = {storage.root(each.operands[0]) for each in function.walk() if each.op is ops.write}
    note(m, node, [read for read in reads if (id(read[0]), read[1]) not in written], start, list(own))
    m.training.applied[-1].call = "checkpoint"


def _is_equal(a: Any, b: Any) -> bool:
    return type(a) is type(b) and type(a) in (bool, int, float, str) and a == b


def _holds_still(now: Any, then: Any, node: Node) -> bool:
    """Whether a slot that held `then` when the node ran holds the same, on the paths through that node."""
    if now is then or now is DEAD:
        return True
    if type(now) is not Value:
        options = [option for _, option in options_of(now) if option is not now]
        return any(_holds_still(option, then, node) for option in options) or _is_equal(now, then)
    maker: Any = now.node
    for region in maker.regions if maker is not None else ():
        if node in (inside := set(region.walk())):
            if maker.op is ops.loop and type(then) is Value and (then.node in inside or then in region.params):
                return False  # Each iteration has its own.
            place = maker.results.index(now) - len(maker.results)
            return _holds_still(region.results[place], then, node)
    return now.is_scalar and _is_equal(now.constant, then)


def _changes(
    m: Machine, applied: Applied, nodes: Sequence[Node], writes: set[Node]
) -> Iterator[tuple[str, Location | None]]:
    for owner, key, value in applied.reads:
        if not _holds_still(m.heap.get((id(owner), key)), value, applied.node):
            yield name_of(key), applied.node.location
    if applied.call not in ("", "checkpoint"):  # After any other write, eager's backward pass fails.
        writes = set(filter(is_unseen_write, writes))
    if not writes:
        return
    place = nodes.index(applied.node)
    later = [(nodes[place:], applied.tensors)]
    for loop in (node for node in nodes[:place] if node.op is ops.loop and applied.node in node.walk()):
        later.append((list(loop.walk()), applied.tensors.intersection(map(storage.root, loop.inputs()))))
    for following, tensors in later:
        found = (node for node in following if node in writes and storage.root(node.operands[0]) in tensors)
        yield from (("a tensor", node.location) for node in found)


def check(m: Machine, regions: Sequence[Region]) -> None:
    """A backward pass may start at the end of these regions."""
    nodes = [node for region in regions for node in region.walk()] if m.training.applied else []
    present, writes = set(nodes) - m.training.freed, defaultdict[Value, set[Node]](set)
    for node in (node for node in nodes if node.op is ops.write):
        writes[storage.root(node.operands[0])].add(node)
    for applied in [each for each in m.training.applied if each.node in present]:
        own = {node for x in applied.tensors for node in writes[x]}
        if change := next(_changes(m, applied, nodes, own), None):
            if applied.call:
                m.plan.stale_calls[site_of(applied.node.location), applied.call] = change[0]
                raise Restart
            message = explain(cause(change[0]), "keep a copy in `ctx`", change[1])
            with m.inside(Region(), closed=True) as failure:
                structure.require(False, CaptureError, message)
            m.module.functions[applied.node.attrs["callee"]].nodes[:0] = failure.nodes
            m.training.applied.remove(applied)


def _is_data(m: Machine, read: Read) -> bool:
    if m.heap.is_fresh(read.owner) or isinstance(read.owner, types.FunctionType) or isinstance(read.value, _CODE):
        return False
    return not (read.value is MISSING and isinstance(read.owner, type | dict))


def finish(m: Machine, objects: list[Any]) -> tuple[LateRead, ...]:
    """At the end of the call. The owners of the slots to watch are added to `objects`."""
    if not m.training.applied:
        return ()
    check(m, list(m.module.functions.values()))
    nodes, found = () if m.plan.portable else set(m.module.walk()) - m.training.freed, {}
    for applied in m.training.applied:
        for read in applied.reads if applied.node in nodes and not applied.call else ():
            if _is_data(m, read) and (id(read.owner), read.key) not in found:
                found[id(read.owner), read.key] = LateRead(len(objects), read.key, applied.node.location)
                objects.append(read.owner)
    return tuple(found.values())
