"""Which inputs and leaves are the ends of a backward pass, as far as the graph has got."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.training.tape import REQUIRES_GRAD, Tape
from anabranch.capture.world.outside import Spec
from anabranch.guards import Predicate
from anabranch.ir import Value
from anabranch.ir.derivatives import is_differentiable
from anabranch.ir.interface import nested

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def _any_requires_grad(value: Any) -> bool:
    return type(value) is not Spec and any(x.requires_grad for x in nested.leaves(value))


def input_flags(m: Machine) -> dict[Value, bool]:
    """Which inputs require grad in the example. `requires_grad` guards the answer for those on which it matters."""
    found = (given for given in m.outside.inputs if is_differentiable(given.value.type))
    return {x: m.boundary.requires_grad.get(x, _any_requires_grad(example)) for x, _, example in found}


def requires_grad(m: Machine, x: Value) -> bool:
    """Whether a source, or an item of it, requires grad at some point of the call."""
    if x not in m.outside.by_value or x in m.boundary.requires_grad:
        return m.boundary.requires_grad.get(x, True)
    _, source, example = m.outside.by_value[x]
    may_be_absent = any(x in (state.inputs or ()) for state in m.boundary.state.values())
    if isinstance(example, torch.Tensor) and not may_be_absent:
        return m.outside.ask(x, "requires_grad", "has another `requires_grad`")
    flag, answer = source.step(source.path.apply(_any_requires_grad)), _any_requires_grad(example)
    m.outside.guard(flag, Predicate.IS, answer, "has another `requires_grad`")
    return answer


def reached(m: Machine, tape: Tape, bits: int) -> list[Value]:
    return [x for x in tape.sources_in(bits) if requires_grad(m, x)]


def tape_so_far(m: Machine) -> Tape:
    """A tensor that an open loop carries is taken to lead back to what its first value does."""
    tape, initial = Tape(m.module, input_flags(m)), {id(loop.params): loop.initial for loop in m.loops}
    tape.run(m.boundary.prologue.nodes)
    for region, _ in m.scopes:
        tape.bind(region.params, [tape[x] for x in initial.get(id(region.params), ())])
        tape.run(region.nodes)
    return tape


def is_leaf(m: Machine, tape: Tape, x: Value) -> bool:
    """For a source that requires grad. `requires_grad_()` does nothing to a tensor that has a history."""
    if (given := m.outside.by_value.get(x)) is None:
        before = tape.behind[x]
        if reached(m, tape, before.may) and not before.must & REQUIRES_GRAD:
            raise Refusal(
                "whether a tensor is a leaf is known only at run time", "`detach()` before `requires_grad_()`"
            )
        return not before.may & REQUIRES_GRAD
    if x.is_list:
        raise Refusal(f"`backward()` reaches the tensors of `{given.source.label}`, a list of run-time length")
    if not m.outside.ask(x, "is_leaf", "has a history now"):
        raise Refusal(
            f"`backward()` would go on through `{given.source.label}`, into what was computed before the call",
            "detach it, or compute it inside the compiled function",
        )
    return True
