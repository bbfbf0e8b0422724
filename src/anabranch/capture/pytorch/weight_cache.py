"""Eager's autocast converts each weight once for a whole block, and goes on using that copy after the weight changes.

A graph converts it at each use. So a block is refused if it uses a weight, writes to it, and may use it again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.pytorch import leaves
from anabranch.ir import DType, Node, Value, ops
from anabranch.torchlib import storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


@builtin(intrinsics.open_weight_cache)
def _open(m: Machine, context: Any) -> None:
    m.weight_caches[id(context)] = m.region, len(m.region.nodes)


@builtin(intrinsics.close_weight_cache)
def _close(m: Machine, context: Any) -> None:
    region, start = m.weight_caches[id(context)]
    regions = [each for each, _ in m.scopes]
    if region in regions:
        _check(m, [*region.nodes[start:], *(x for each in regions[regions.index(region) + 1 :] for x in each.nodes)])


def finish(m: Machine) -> None:
    """The whole call may stand in a block."""
    if intrinsics.get_autocast() and torch.is_autocast_cache_enabled():
        _check(m, m.module.main.nodes)


def _converted(node: Node) -> Value | None:
    if node.op is not ops.cast or node.result.dtype not in (DType.bfloat16, DType.float16):
        return None
    x = node.operands[0]
    x = detached.operands[0] if (detached := x.made_by(ops.detach)) else x
    return x if x.dtype is DType.float32 else None


def _check(m: Machine, block: Sequence[Node]) -> None:
    used, stale = set[Value](), dict[Value, Node]()
    for node in (inner for outer in block for inner in _twice_if_loop(outer)):
        if node.op is ops.write and (root := storage.root(node.operands[0])) in used:
            stale[root] = node
        elif (x := _converted(node)) in stale and leaves.known_requires_grad(m, x):
            m.location = stale[x].location
            raise Refusal(
                "a weight changes inside an `autocast` block, in which eager would go on using its old value",
                "end the block before the step, or pass `cache_enabled=False`",
            )
        elif x in m.outside.by_value or x in m.training.variables:
            used.add(x)


def _twice_if_loop(node: Node) -> list[Node]:
    inner = [each for region in node.regions for outer in region.nodes for each in _twice_if_loop(outer)]
    return [node, *inner * (1 + (node.op is ops.loop))]
