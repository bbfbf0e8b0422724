"""Eager's autocast converts each weight once for a whole block, and goes on using that copy after the weight changes.

A graph converts it at each use. So a block is refused if it uses a weight, writes to it, and may use it again. A call
inside a block takes eager's copies as further inputs, and begins by checking that they are up to date.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from anabranch import torchlib
from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.interpreter.signals import Refusal, explain
from anabranch.capture.pytorch import ambient, leaves
from anabranch.capture.pytorch.identity import Flows
from anabranch.capture.world.outside import Input
from anabranch.errors import CaptureError
from anabranch.guards import Path
from anabranch.ir import DType, Node, Value, ops
from anabranch.torchlib import storage
from anabranch.torchlib.arguments import require_all

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_STALE = "inside an `autocast` block, in which eager would go on using its old value"
_REMEDY = "end the block before the step, or pass `cache_enabled=False`"


@builtin(intrinsics.open_weight_cache)
def _open(m: Machine, context: Any) -> None:
    m.weight_caches[id(context)] = m.region, len(m.region.nodes)


@builtin(intrinsics.close_weight_cache)
def _close(m: Machine, context: Any) -> None:
    region, start = m.weight_caches[id(context)]
    regions = [each for each, _ in m.scopes]
    if region in regions:
        _check(m, [*region.nodes[start:], *(x for each in regions[regions.index(region) + 1 :] for x in each.nodes)])


def _is_in_block() -> bool:
    """Even a block that is not enabled keeps the copies that inner ones make."""
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    return depth > 0 and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()


@functools.cache
def _no_elements(device: torch.device, dtype: torch.dtype, rank: int) -> torch.Tensor:
    return torch.empty(0, *[1] * (rank + 1), device=device, dtype=dtype, requires_grad=True)


def _eagers_copies(dtype: torch.dtype, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What an operator would get now for each weight. Autograd saves that for a product, here one of no elements."""
    saved: list[torch.Tensor] = []
    keep = saved_tensors_hooks(saved.append, lambda packed: packed)
    with torch.autocast(weights[0].device.type, dtype), torch.enable_grad(), keep:
        for weight in weights:
            torch.linalg.vecdot(weight, _no_elements(weight.device, dtype, weight.ndim))
    return [x for x in saved if not x.is_leaf]


def finish(m: Machine) -> None:
    """The whole call may stand in a block."""
    if not m.autocast_copies or not ambient.setting(m, _is_in_block):
        return
    flows, weights = Flows(m.module), dict[Value, Node]()
    for node in m.module.walk():
        if (x := _converted(m, node)) is not None:
            weights.update((weight, node) for weight in flows.origins(x) if _is_cached(m, weight))
    _check(m, m.module.main.nodes, used=weights)
    kinds = defaultdict(list)
    for given in m.outside.inputs:
        if given.value in weights and not m.plan.portable:
            kinds[weights[given.value].result.dtype, given.value.device].append(given)
    with m.inside(m.boundary.prologue, closed=True):
        for (dtype, _), inputs in kinds.items():
            _require_fresh(m, dtype, inputs, weights)


def _is_cached(m: Machine, x: Value) -> bool:
    given = m.outside.by_value.get(x)
    if given is None or not isinstance(given.example, torch.Tensor) or x in m.outside.optional:
        return False
    return all(m.outside.ask(x, name, f"has another `{name}`") for name in ("requires_grad", "is_leaf"))


def _require_fresh(m: Machine, dtype: DType, inputs: Sequence[Input], uses: dict[Value, Node]) -> None:
    read = functools.partial(_eagers_copies, torchlib.to_torch_dtype(dtype))
    copies = Path.tuple_of([given.source.path for given in inputs]).apply(read)
    for place, (weight, source, example) in enumerate(inputs):
        m.location, ours = uses[weight].location, ops.cast(ops.detach(weight), dtype=dtype)
        kept = m.outside.add_input(ours.type, source.step(copies.item(place), " under autocast"), *read([example]))
        message = explain(f"`{source.label}` has changed {_STALE}", _REMEDY, m.location)
        require_all(ours.eq(ops.detach(kept)) | ~ours.eq(ours), message, CaptureError)


def _converted(m: Machine, node: Node) -> Value | None:
    if node.op is not ops.cast or node.result not in m.autocast_copies:
        return None
    x = node.operands[0]
    x = detached.operands[0] if (detached := x.made_by(ops.detach)) else x
    return x if x.dtype is DType.float32 else None


def _check(m: Machine, block: Sequence[Node], used: Iterable[Value] = ()) -> None:
    """`used` are the weights that eager may have converted before these nodes."""
    used, stale = set(used), dict[Value, Node]()
    for node in (inner for outer in block for inner in _twice_if_loop(outer)):
        if node.op is ops.write and (root := storage.root(node.operands[0])) in used:
            stale[root] = node
        elif (x := _converted(m, node)) in stale and leaves.known_requires_grad(m, x):
            m.location = stale[x].location
            raise Refusal(f"a weight changes {_STALE}", _REMEDY)
        elif x in m.outside.by_value or x in m.training.variables:
            used.add(x)


def _twice_if_loop(node: Node) -> list[Node]:
    inner = [each for region in node.regions for outer in region.nodes for each in _twice_if_loop(outer)]
    return [node, *inner * (1 + (node.op is ops.loop))]
