"""Eager's autocast converts each weight once for a whole block, and goes on using that copy after the weight changes.

A graph converts it at each use. So a block is refused if it uses a weight, writes to it, and may use it again. If the
block is around the call, a guard also has autocast keep a copy, and compares that with the weight at each later call.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from anabranch import torchlib
from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.pytorch import ambient, leaves
from anabranch.capture.pytorch.identity import Flows
from anabranch.guards import Path, Predicate
from anabranch.ir import DType, Module, Node, Region, Value, ops
from anabranch.ir.interface.nested import all_leaves
from anabranch.torchlib import private, storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_STALE = "inside an `autocast` block, in which eager would go on using its old value"
_REMEDY = "end the block before the step, or pass `cache_enabled=False`"
_twins = WeakIdKeyDictionary()


@builtin(intrinsics.caches_weights, torch.is_autocast_cache_enabled)
def _caches(m: Machine) -> Any:
    own = m.heap.read(m.ambient, "weight cache")
    return ambient.setting(m, torch.is_autocast_cache_enabled) if own is None else own


@builtin(intrinsics.open_weight_cache)
def _open(m: Machine, context: Any, caches: Any) -> Any:
    outer, caches = m.concrete(m.heap.read(m.ambient, "weight cache")), m.concrete(caches)
    if caches and not _caches(m):
        raise Refusal(
            "an `autocast` block keeps copies of weights, inside one that does not",
            "give both the same `cache_enabled`",
        )
    if caches and outer is None:
        m.weight_caches[id(context)] = m.region, len(m.region.nodes)
    m.heap.write(m.ambient, "weight cache", caches)
    return outer


@builtin(intrinsics.close_weight_cache)
def _close(m: Machine, context: Any, outer: Any) -> None:
    caches = m.concrete(m.heap.read(m.ambient, "weight cache"))
    m.heap.write(m.ambient, "weight cache", outer)
    if not caches or outer is not None:
        return
    region, start = m.weight_caches[id(context)]
    regions = [each for each, _ in m.scopes]
    if region in regions:
        block = [*region.nodes[start:], *(x for each in regions[regions.index(region) + 1 :] for x in each.nodes)]
        if any(node.op is ops.write for outer in block for node in outer.walk()):
            so_far = Region(nodes=[node for each in regions for node in each.nodes])
            _first_uses(m, block, Flows(Module({"main": so_far})))


def finish(m: Machine) -> None:
    """The whole call may stand in a block."""
    if not m.under_autocast or not ambient.setting(m, _is_in_block):
        return
    others = (node for name, function in m.module.functions.items() if name != "main" for node in function.nodes)
    flows = Flows(m.module)
    uses, certain = _first_uses(m, [*others, *m.module.main.nodes], flows), _always_converted(m, flows)
    groups = defaultdict(list)
    for given in m.outside.inputs if not m.plan.portable else ():
        if given.value in uses:
            may_thaw = given.value in m.training.switches
            groups[_narrow_dtype(uses[given.value]), given.value in certain and not may_thaw, may_thaw].append(given)
    for kind, group in groups.items():
        are_fresh = functools.partial(_are_fresh, *kind)
        for weight, source, example in group:
            if not are_fresh([example]):
                m.location = uses[weight].location
                raise Refusal(f"`{source.label}` has changed {_STALE}", _REMEDY)
        path = Path.tuple_of([given.source.path for given in group]).apply(are_fresh)
        m.outside.guards.add(path, Predicate.IS, True, "a weight", f"has changed {_STALE}", at_entry=True)


def _narrow_dtype(use: Node) -> torch.dtype | None:
    """None is that of the block."""
    return torchlib.to_torch_dtype(use.result.dtype) if use.op is ops.cast else None


def _converted(m: Machine, node: Node) -> Iterator[Value]:
    """The tensors that eager may convert for this node."""
    for x in node.operands if node in m.under_autocast else ():
        while same := x.made_by(ops.detach, ops.contiguous):
            x = same.operands[0]
        if x.is_tensor and x.dtype is DType.float32:
            yield x


def _weights(m: Machine, node: Node, flows: Flows) -> Iterator[Value]:
    origins = (origin for x in _converted(m, node) for origin in flows.origins(x))
    return (x for x in origins if x in m.outside.by_value or x in m.training.variables)


def _always_converted(m: Machine, flows: Flows) -> set[Value]:
    """The tensors that each eager call converts as it found them."""
    written = (flows.origins(storage.root(node.operands[0])) for node in m.module.walk() if node.op is ops.write)
    casts = (node for node in m.module.main.nodes if node.op is ops.cast)
    return {x for node in casts for x in _converted(m, node)}.difference(*written)


def _first_uses(m: Machine, block: Sequence[Node], flows: Flows) -> dict[Value, Node]:
    """Of the weights that the block converts. It is refused if it may do so again after a write."""
    used, stale = dict[Value, Node](), dict[Value, Node]()
    for node in (inner for outer in block for inner in _twice_if_loop(outer)):
        if node.op is ops.write:
            stale |= dict.fromkeys(flows.origins(storage.root(node.operands[0])) & used.keys(), node)
        for x in _weights(m, node, flows):
            if x in stale and leaves.known_requires_grad(m, x):
                m.location = stale[x].location
                raise Refusal(f"a weight changes {_STALE}", _REMEDY)
            used.setdefault(x, node)
    return used


def _twice_if_loop(node: Node) -> list[Node]:
    inner = [each for region in node.regions for outer in region.nodes for each in _twice_if_loop(outer)]
    return [node, *inner * (1 + (node.op is ops.loop))]


def _is_in_block() -> bool:
    """Even a block that is not enabled keeps the copies that inner ones make."""
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    return depth > 0 and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()


@functools.cache
def _no_elements(device: torch.device, rank: int) -> torch.Tensor:
    return torch.empty(0, *[1] * (rank + 1), device=device, dtype=torch.float32, requires_grad=True)


def _twin(weight: torch.Tensor) -> torch.Tensor:
    """Another leaf in the same memory. A copy of the weight itself would reach eager code, though no path used it."""
    twin = _twins.get(weight)
    if twin is None:
        twin = _twins[weight] = weight.detach().requires_grad_()
    twin.data = weight
    return twin


def _convert(weight: torch.Tensor) -> None:
    """Autograd saves autocast's copy of an operand for a product, here for one of no elements."""
    torch.linalg.vecdot(weight, _no_elements(weight.device, weight.ndim))


def _are_fresh(dtype: torch.dtype | None, is_certain: bool, may_thaw: bool, inputs: Sequence[Any]) -> bool:
    tensors = (x for x in all_leaves(list(inputs)) if isinstance(x, torch.Tensor))
    weights = [x for x in tensors if (x.requires_grad or may_thaw) and x.is_leaf and x.numel()]
    if not weights or not private.SAVED_TENSOR_HOOKS_ARE_ALLOWED():
        return True
    uncertain = [] if is_certain else weights
    saved, start = list[torch.Tensor](), private.NEXT_NODE_NUMBER()
    keep = saved_tensors_hooks(saved.append, lambda packed: packed)
    with torch.autocast(weights[0].device.type, dtype), torch.enable_grad(), keep:
        weights = [*(weights if is_certain else ()), *(_twin(x) for x in weights if not is_certain or x in _twins)]
        for weight in weights:
            _convert(weight)
        weights += private.without_conversions(_convert, uncertain)  # Eager code may have left copies too.
    return all(
        private.was_made_since(copy, start) or _has_bits_of(copy, weight.detach().to(copy.dtype))
        for copy, weight in zip(filter(torch.numel, saved), weights, strict=True)
    )


def _has_bits_of(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.view(torch.int16), b.view(torch.int16))
