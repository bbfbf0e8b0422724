"""Joins kernels that run over the same axes, so that a value with several readers is computed once and stays in
registers. Recipes have already fused each value that has one reader into that reader.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from anabranch.backends.native import expressions, routines
from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.kernel_writer import KernelWriter
from anabranch.backends.native.kernels import Fold, Output, Plan, Store, roots
from anabranch.backends.native.steps import Block, Code, Kernel, Step, buffer_number

_LOOK_BACK, _MOST_OUTPUTS, _MOST_NODES = 24, 12, 120


def finish_kernels(function: Block, library: dict[str, str]) -> None:
    """Fuse the kernels of a function, add their C to the library, and leave calls in their places."""
    blocks = [function, *(block for step in function.walk() for block in step.blocks)]
    for block in blocks:
        _fuse(block)
    mentions = Counter(number for step in function.walk() for number in set(map(buffer_number, step.tokens())))
    for block in blocks:
        finished = (_call(step, mentions, library) if isinstance(step, Kernel) else step for step in block.steps)
        block.steps = list(finished)


def _written(kernel: Kernel) -> set[str]:
    return {out.pointer if isinstance(out, Store) else out.variable for out in kernel.outputs}


def _names(step: Step) -> set[str]:
    """Its tokens, with each buffer under the name of its data."""
    return {token if buffer_number(token) is None else "$d" + token[2:] for token in step.tokens()}


def _fuse(block: Block) -> None:
    done: list[Step] = []
    for step in block.steps:
        done.append(step)
        place = len(done) - 1
        while isinstance(done[place], Kernel) and (joined := _fuse_backwards(done, place)) is not None:
            place = joined
    block.steps = done


def _fuse_backwards(steps: list[Step], place: int) -> int | None:
    """Join a kernel with an earlier one, if either can pass the steps between them. Gives the place of the result."""
    kernel = steps[place]
    assert isinstance(kernel, Kernel)
    passed: set[str] = set()
    disturbed: set[str] = set()
    is_held_back = bool(kernel.changes)
    for other in reversed(range(max(0, place - _LOOK_BACK), place)):
        earlier = steps[other]
        if earlier.blocks and earlier.name != "check":
            break
        if isinstance(earlier, Kernel) and earlier.axes == kernel.axes:
            sinks = not _written(earlier) & passed and not _names(earlier) & disturbed
            rises = not is_held_back and not _names(kernel) & (disturbed | (passed - _names(earlier)))
            if (sinks or rises) and (both := _joined(earlier, kernel)):
                steps[place if sinks else other] = both
                del steps[other if sinks else place]
                return place - 1 if sinks else other
        is_held_back |= earlier in kernel.guards
        for inner in earlier.walk():
            passed |= _names(inner)
            disturbed |= {"$d" + token[2:] for token in inner.tokens() if token[1] == "t"} | set(inner.changes)
    return None


def _joined(first: Kernel, second: Kernel) -> Kernel | None:
    outputs = [*first.outputs, *second.outputs]
    stores = [out for out in outputs if isinstance(out, Store)]
    if not first.axes or len(outputs) > _MOST_OUTPUTS or any(out.scattered for out in stores):
        return None
    if not any(token[1] == "d" for token in _names(first) & _names(second)):
        return None
    if {out.variable for out in first.outputs if isinstance(out, Fold)} & _names(second):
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


def _call(kernel: Kernel, mentions: Counter[int | None], library: dict[str, str]) -> Code:
    unread = {buffer.data for buffer in kernel.allocates if mentions[buffer.number] == 1}
    outputs = [out for out in kernel.outputs if not (isinstance(out, Store) and out.pointer in unread)]
    if not outputs:
        return Code([], guards=kernel.guards)
    plan = Plan(kernel.axes, outputs)
    writer = KernelWriter(plan)
    name = routines.add(library, writer.write())
    return Code(
        [f"{name}((ab_word[]){{{', '.join(writer.arguments)}}});"],
        name=kernel.name,
        locations=kernel.locations,
        allocates=[buffer for buffer in kernel.allocates if buffer.data not in unread],
        changes=kernel.changes,
        guards=kernel.guards,
        cost=plan.cost(),
        shares=not plan.scattered,
        timed=True,
    )
