"""Operands that PyTorch keeps for a gradient, where the graph keeps only what it computed from them.

Those are masks, indices, narrower numbers, and the statistics of a batch normalisation in evaluation mode. If one is
written without a trace in its history, capture starts again and makes a backward pass through that call an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import explain
from anabranch.capture.interpreter.values import is_tensor
from anabranch.capture.plan import site_of
from anabranch.capture.prelude.functions import Refusing
from anabranch.capture.training.records import Applied
from anabranch.ir import DType, Node, Value, ops
from anabranch.ir.derivatives import is_differentiable, is_linear
from anabranch.torchlib import private, storage
from anabranch.torchlib.arguments import values_in

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_HALF = (DType.float16, DType.bfloat16)
_SELECTIONS = (ops.where, ops.index, ops.index_put)


def _kept(name: str, operands: list[Value], result: Value, nodes: Sequence[Node]) -> set[Value]:
    if name == "batch_norm":
        found = [] if any(node.op is ops.normalise for node in nodes) else operands[1:]
    else:
        found = [
            x for x in operands if not is_differentiable(x.type) or (x.dtype in _HALF and result.dtype not in _HALF)
        ]
    steps = (node for node in nodes if any(is_differentiable(x.type) for x in node.operands))
    is_saving = any(node.op in _SELECTIONS or not (is_linear(node) or node.op is ops.size) for node in steps)
    return set(map(storage.root, found)) if is_saving else set()


def note(m: Machine, name: str, arguments: Any, result: Any, nodes: Sequence[Node]) -> Any:
    """The result of a call of PyTorch's that made these nodes, while gradients are recorded."""
    if not (is_tensor(result) and is_differentiable(result.type) and result.node in nodes):
        return result
    operands = [x for x in values_in(arguments) if x.is_tensor]
    if not (kept := _kept(name, operands, result, nodes)):
        return result
    if (site_of(m.location), name) not in m.plan.stale_calls:
        m.training.applied.append(Applied(result.node, [], kept, name))
        return result
    cause = f"the gradient of `{name}` needs a tensor that is changed in place afterwards"
    message = explain(cause, "change it after the backward pass, or use a `.clone()`", m.location)
    return calls.call(m, private.FUNCTION_APPLY, (Refusing, result, message))
