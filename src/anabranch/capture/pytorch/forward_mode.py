"""A graph takes a forward derivative by transposing the backward pass. This refuses code in which the two differ."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from anabranch import torchlib
from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.errors import CaptureError
from anabranch.ir import Value, ops
from anabranch.ir.derivatives import is_differentiable
from anabranch.torchlib import conventions, storage
from anabranch.torchlib.arguments import require_all, values_in

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

# At ties, zeros or repeated places, or in the half of a matrix that is not read.
_DIFFER_AT_KINKS = re.compile(r"fmax|polar|max_unpool[123]d|as_strided_scatter|triangular_solve")


@builtin(intrinsics.in_forward_mode)
def _in_forward_mode(m: Machine, variables: Any, function: Any, *args: Any) -> Any:
    outer, m.forward_variables = m.forward_variables, [*m.forward_variables, *map(m.concrete, m.concrete(variables))]
    try:
        return calls.call(m, function, args)
    finally:
        m.forward_variables = outer


def _may_have_tangent(m: Machine, values: Iterable[Value]) -> bool:
    """In doubt it may, as for what an open loop carries."""
    pending, seen = list(values), set[Value]()
    writes = (node for region, _ in m.scopes for node in region.walk() if node.op is ops.write)
    written = [(storage.root(node.operands[0]), node.operands[1]) for node in writes]
    while pending:
        if (x := pending.pop()) in seen or not is_differentiable(x.type):
            continue
        seen.add(x)
        if x in m.forward_variables or (x.node is None and x not in m.outside.by_value):
            return True
        pending += [value for target, value in written if target is x]
        pending += x.node.inputs() if x.node and x.node.op is not ops.detach else ()
    return False


def _cause(what: str) -> str:
    return f"`jvp`, `jacfwd` or `hessian` goes through {what}, for which forward and reverse mode differ"


def refuse_for(m: Machine, operands: Iterable[Value], what: str) -> None:
    if m.forward_variables and _may_have_tangent(m, operands):
        raise Refusal(_cause(what), "use `vjp` or `jacrev`, or take the derivative outside the compiled code")


def check_call(m: Machine, name: str, arguments: Any, result: Any, mode: torchlib.Mode) -> None:
    operands = list(values_in(arguments))
    tensors = [x for x in operands if x.is_tensor]
    if name.startswith("detach") or not (result is None or any(is_differentiable(y.type) for y in values_in(result))):
        return
    if not mode.grad:
        refuse_for(m, operands, "a `no_grad` block")
    elif name == "embedding" and isinstance(result, Value) and result.made_by(ops.where, ops.keep_history):
        refuse_for(m, operands, "an embedding with `padding_idx` or `scale_grad_by_freq`")
    elif _DIFFER_AT_KINKS.fullmatch(name) or (name.startswith("scatter_reduce") and _picks(arguments)):
        refuse_for(m, operands, f"`{name}`")
    elif name.rstrip("_") in ("clamp", "clip") and len(tensors) > 2:
        refuse_for(m, operands[1:], "both bounds of a `clamp`")
    elif name.rstrip("_") in ("clamp", "clip") and len(tensors) == 2 and conventions.clamp_passes_at_bounds():
        _refuse_ties(m, tensors, tensors[1], "a `clamp` at its bound")
    elif name == "prelu":
        _refuse_ties(m, tensors[:1], 0, "`prelu` at 0")


def _refuse_ties(m: Machine, operands: list[Value], kink: Any, what: str) -> None:
    """Only a call in which the first operand is at the kink."""
    if _may_have_tangent(m, operands):
        require_all(torchlib.call(torch.ne, (operands[0], kink), {}, torchlib.Mode()), _cause(what), CaptureError)


def _picks(arguments: Any) -> bool:
    args, kwargs = arguments
    return any(isinstance(each, str) and each in ("amin", "amax") for each in (*args, *kwargs.values()))
