"""Joins kernels that run over the same axes, so that a value with several readers is computed once and stays in
registers. Recipes have already fused each value that has one reader into that reader.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from anabranch.backends.native import expressions, poly, routines
from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.kernel_writer import KernelWriter
from anabranch.backends.native.kernels import Fold, Output, Plan, Store, roots
from anabranch.backends.native.lowering import Lowering
from anabranch.backends.native.steps import Block, Buffer, Code, Kernel, Step, buffer_number

_LOOK_BACK, _MOST_OUTPUTS, _MOST_NODES = 24, 12, 120


def finish_kernels(function: Block, low: Lowering) -> None:
    """Fuse the kernels of a function, add their C to the library, and leave calls in their places."""
    blocks = [function, *(block for step in function.walk() for block in step.blocks)]
    for block in blocks:
        _fuse(block)
    mentions = Counter(number for step in function.walk() for number in set(map(buffer_number, step.tokens())))
    for block in blocks:
        with low.inside(block):
            finished = [_calls(step, mentions, low) if isinstance(step, Kernel) else [step] for step in block.steps]
        block.steps = [step for steps in finished for step in steps]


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
        if not any(_holds_down(step, kernel, earlier) for step in steps[meeting:place]) and (
            both := _joined(earlier, kernel)
        ):
            steps[other : place + 1] = [*steps[other + 1 : meeting], both, *steps[meeting:place]]
            return meeting - 1
    return None


def _disturbs(step: Step, kernel: Kernel) -> bool:
    """Whether it changes, or takes in order to change, something that the kernel uses."""
    taken = {"$d" + token[2:] for token in step.tokens() if token[1] == "t"}
    return not _names(kernel).isdisjoint([*taken, *step.changes])


def _holds_up(step: Step, kernel: Kernel) -> bool:
    return any(_written(kernel) & _names(inner) or _disturbs(inner, kernel) for inner in step.walk())


def _holds_down(step: Step, kernel: Kernel, partner: Kernel) -> bool:
    """Whatever the partner does not use too might be made by this step."""
    if kernel.changes or step in kernel.guards:
        return True
    return any(_names(kernel) & _names(inner) - _names(partner) or _disturbs(inner, kernel) for inner in step.walk())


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


def _calls(kernel: Kernel, mentions: Counter[int | None], low: Lowering) -> list[Step]:
    """The kernel without the outputs that nothing else reads, after any copies that it would rather read."""
    unread = {buffer.data for buffer in kernel.allocates if mentions[buffer.number] == 1}
    outputs = [out for out in kernel.outputs if not (isinstance(out, Store) and out.pointer in unread)]
    if not outputs:
        return []
    plan, steps = Plan(kernel.axes, outputs), []
    loads: dict[Expr, Expr] = {}
    for load, axes in plan.copies().items():
        copy = low.empty(load.dtype, [size for _, size in axes])
        address, pointer = copy.address(tuple(poly.variable(name) for name, _ in axes)), copy.buffer.data
        # A variable that the plan has joined with the next stays 0 in the copy's own kernel.
        source = poly.linear(load.address, plan.joined.__contains__)[0]
        store = Store(pointer, address, Expr("load", load.dtype, detail=load.detail, address=source))
        steps.append(_call(kernel, Plan(axes, [store]), [copy.buffer], [], low))
        loads[load] = Expr("load", load.dtype, detail=pointer, address=plan.unjoined(address))
    if loads:
        plan = Plan(kernel.axes, [replace(out, value=expressions.substitute(out.value, loads)) for out in outputs])
    allocates = [buffer for buffer in kernel.allocates if buffer.data not in unread]
    return [*steps, _call(kernel, plan, allocates, kernel.changes, low)]


def _call(kernel: Kernel, plan: Plan, allocates: list[Buffer], changes: list[str], low: Lowering) -> Step:
    writer = KernelWriter(plan)
    name = routines.add(low.routines, writer.write())
    return Code(
        [f"{name}((ab_word[]){{{', '.join(writer.arguments)}}});"],
        name=kernel.name,
        locations=kernel.locations,
        allocates=allocates,
        changes=changes,
        guards=kernel.guards,
        cost=plan.cost(),
        shares=not plan.scattered,
        timed=True,
    )
