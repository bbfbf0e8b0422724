"""`torch.utils.checkpoint`. Eager's backward pass runs the function again, and the graph's repeats only its values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch.utils.checkpoint

from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import recursion
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal, explain
from anabranch.capture.interpreter.values import ITEMS, is_tensor
from anabranch.capture.plan import site_of
from anabranch.capture.prelude import functions as prelude
from anabranch.capture.python import draws
from anabranch.capture.pytorch import autograd, leaves
from anabranch.capture.training import late_reads
from anabranch.ir import Node, Value, ops
from anabranch.torchlib import private, storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_OTHER_DRAWS = "a checkpointed function would draw other random numbers in the backward pass"
_ONCE_IS_ENOUGH = "call this part without `checkpoint`, or use `checkpoint` around the compiled function"


def _handed_on(node: Node, value: Value) -> Sequence[Value]:
    """The values whose elements this result of the node may have as they are."""
    if node.op is ops.if_:
        return [side.results[node.results.index(value)] for side in node.regions]
    if node.op is ops.index_put and node.attrs["combine"] == "set":
        return node.operands[:2]
    if node.op in (ops.where, ops.update, ops.maximum, ops.minimum):
        return node.operands
    return node.operands[:1] if node.op.view or node.op in (ops.clone, ops.cast, ops.arranged) else ()


def _accumulates(new: Value, old: Value) -> bool:
    """Whether `new` is computed from `old`, so that a second run would change it again."""
    pending, seen = [(new, False)], set()
    while pending:
        value, is_computed = entry = pending.pop()
        if value is old and is_computed:
            return True
        if entry not in seen and value is not old and (node := value.node) is not None and node.op is not ops.size:
            seen.add(entry)
            same = _handed_on(node, value)
            pending += [(x, is_computed) for x in same] if same else [(x, True) for x in node.inputs()]
    return False


def _unrepeated(m: Machine, before: dict[Any, Any], keeps_draws: bool) -> Iterator[str]:
    """Errors for what the function that has just run would do differently, or once more, in eager's backward pass."""
    again = "which PyTorch does again in the backward pass, and a graph does not"
    for node in (node for region, _ in m.scopes[-1:] for node in region.walk()):
        if node.op is ops.write and (root := storage.root(node.operands[0])) in m.outside.by_value:
            if _accumulates(node.operands[1], root):
                label = m.outside.by_value[root].source.label
                yield explain(f"a checkpointed function updates `{label}`, {again}", _ONCE_IS_ENOUGH, node.location)
        elif node.op in (ops.random, ops.bernoulli) and not keeps_draws:
            yield explain(_OTHER_DRAWS, "leave out `preserve_rng_state=False`", node.location)
        elif draws.is_draw(node):
            yield explain(_OTHER_DRAWS, "draw them with PyTorch, or pass them to `checkpoint`", node.location)
    for (owner, key), old in before.items():
        new = m.heap.get((owner, key))
        grows = key is ITEMS and new is not old and owner not in m.heap.born
        if grows or (type(old) is Value and type(new) is Value and _accumulates(new, old)):
            what = "a list" if grows else f"`{key}`" if type(key) is str else "a variable"
            yield explain(f"a checkpointed function updates {what}, {again}", _ONCE_IS_ENOUGH, m.location)


@builtin(torch.utils.checkpoint.checkpoint)
def _checkpoint(m: Machine, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_reentrant = m.concrete(kwargs.pop("use_reentrant", None)) is not False
    keeps_draws = m.decide(kwargs.pop("preserve_rng_state", True))
    for name in ("determinism_check", "debug", "early_stop"):
        kwargs.pop(name, None)
    if "context_fn" in kwargs:
        raise Refusal("`checkpoint` with a `context_fn` is not supported")
    if not autograd.records(m):
        return calls.call(m, function, args, kwargs)
    if is_reentrant:  # It is one node, with edges to its arguments alone.
        tensors = filter(is_tensor, map(m.concrete, args))
        if not any(m.decide(leaves.requires_grad(m, x)) for x in tensors):
            return calls.call(m, prelude.without_gradients, (function, *args), kwargs)
    graph, errors, start, reads = recursion.declare(m, "checkpointed"), list[str](), m.heap.now(), list[Any]()
    stale = m.plan.stale_calls.get((site_of(m.location), "checkpoint"))

    def body(_: Any) -> Any:
        before = {slot: m.heap.get(slot) for slot in graph.slots}
        outer, m.heap.reads = m.heap.reads, []
        m.reentrant += is_reentrant
        try:
            result = calls.call(m, function, args, kwargs)
        finally:
            m.reentrant -= is_reentrant
            reads[:], m.heap.reads = m.heap.reads, outer if outer is None else outer + m.heap.reads
        errors[:] = _unrepeated(m, before, keeps_draws)
        if stale:
            cause = f"a checkpointed function reads {stale}, which changes before PyTorch runs the function again"
            errors.append(explain(cause, "pass it to `checkpoint` as an argument", m.location))
        return result

    def call(*operands: Value, **attrs: Any) -> list[Value]:
        found = list(ops.checkpoint(*operands, **attrs))
        if found and not errors:
            late_reads.note_checkpoint(m, found[0].node, reads, start, graph.slots)
        places = [at for at, y in enumerate(found) if y.is_tensor and y.dtype.is_float]
        for place in places if errors else ():
            found[place] = m.concrete(
                calls.call(m, private.FUNCTION_APPLY, (prelude.Refusing, found[place], errors[0]))
            )
        return found

    recursion.define(m, graph, (), body)
    return recursion.emit_call(m, graph, (), call)
