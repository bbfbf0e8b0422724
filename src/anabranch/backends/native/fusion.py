"""Joins kernels that run over the same axes, so that a value with several readers is computed once and stays in
registers. Recipes have already fused each value that has one reader into that reader.
"""

from __future__ import annotations

from dataclasses import replace

from anabranch.backends.native import expressions
from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.kernels import Fold, Output, Store, roots
from anabranch.backends.native.steps import Block, Kernel, Step, buffer_number

_LOOK_BACK, _MOST_OUTPUTS, _MOST_NODES = 24, 12, 120


def _written(kernel: Kernel) -> set[str]:
    return {out.pointer if isinstance(out, Store) else out.variable for out in kernel.outputs}


def names_in(step: Step) -> set[str]:
    """Its tokens, with each buffer under the name of its data."""
    return {token if buffer_number(token) is None else "$d" + token[2:] for token in step.tokens()}


def fuse(block: Block, steady: frozenset[str] = frozenset()) -> None:
    """Also in the blocks inside. `steady` has the variables that a loop around them changes only between trips."""
    done: list[Step] = []
    for step in block.steps:
        for inner in step.blocks:
            fuse(inner, steady.union(name for name in step.changes if inner.repeats and name[1] == "v"))
        done.append(step)
        place = len(done) - 1
        while isinstance(done[place], Kernel) and (joined := _fuse_backwards(done, place, steady)) is not None:
            place = joined
    block.steps = done


def _fuse_backwards(steps: list[Step], place: int, steady: frozenset[str]) -> int | None:
    """Join a kernel with an earlier one, where that can sink to and this can rise to. Gives the place of the result."""
    kernel = steps[place]
    assert isinstance(kernel, Kernel)
    for other in reversed(range(max(0, place - _LOOK_BACK), place)):
        earlier = steps[other]
        if earlier.blocks and earlier.name != "check":
            break
        if not isinstance(earlier, Kernel) or earlier.axes != kernel.axes:
            continue
        meeting = next((at for at in range(other + 1, place) if _holds_up(steps[at], earlier)), place)
        passed = steps[meeting:place]
        if not any(_holds_down(step, kernel, earlier, steady) for step in passed) and (
            both := _joined(earlier, kernel)
        ):
            steps[other : place + 1] = [*steps[other + 1 : meeting], both, *passed]
            return meeting - 1
    return None


def _disturbs(step: Step, kernel: Kernel) -> bool:
    """Whether it changes, or takes in order to change, something that the kernel uses."""
    taken = {"$d" + token[2:] for token in step.tokens() if token[1] == "t"}
    return not names_in(kernel).isdisjoint([*taken, *step.changes])


def _holds_up(step: Step, kernel: Kernel) -> bool:
    return any(_written(kernel) & names_in(inner) or _disturbs(inner, kernel) for inner in step.walk())


def _holds_down(step: Step, kernel: Kernel, partner: Kernel, steady: frozenset[str]) -> bool:
    """Whatever the partner does not use too might be made by this step."""
    if kernel.changes or step in kernel.guards:
        return True
    new = names_in(kernel) - names_in(partner) - steady
    return any(new & names_in(inner) or _disturbs(inner, kernel) for inner in step.walk())


def _joined(first: Kernel, second: Kernel) -> Kernel | None:
    outputs = [*first.outputs, *second.outputs]
    stores = [out for out in outputs if isinstance(out, Store)]
    if not first.axes or len(outputs) > _MOST_OUTPUTS or any(out.scattered for out in stores):
        return None
    if not any(token[1] == "d" for token in names_in(first) & names_in(second)):
        return None
    if {out.variable for out in first.outputs if isinstance(out, Fold)} & names_in(second):
        return None
    ready: dict[Expr, Expr] = {
        Expr("load", out.value.dtype, detail=out.pointer, address=out.address): out.value
        for out in first.outputs
        if isinstance(out, Store) and out.combine == "set"
    }
    written, later = _written(first), expressions.walk(roots(second.outputs))
    if any(node.kind == "load" and node.detail in written and node not in ready for node in later):
        return None
    if any(isinstance(out, Store) and out.pointer in written and out.combine != "set" for out in second.outputs):
        return None
    rewritten: list[Output] = [replace(out, value=expressions.substitute(out.value, ready)) for out in second.outputs]
    if len(expressions.walk(roots([*first.outputs, *rewritten]))) > _MOST_NODES:
        return None
    return Kernel(
        first.axes,
        [*first.outputs, *rewritten],
        name=second.name,
        locations=tuple(dict.fromkeys([*second.locations, *first.locations])),
        allocates=[*first.allocates, *second.allocates],
        changes=[*first.changes, *second.changes],
        guards=first.guards | second.guards,
    )
