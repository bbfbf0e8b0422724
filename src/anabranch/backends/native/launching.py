"""Turns the kernels of a function into C and calls of it, and decides which of them threads should share."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from anabranch.backends.native import expressions, fusion, poly, routines
from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.kernel_writer import KernelWriter
from anabranch.backends.native.kernels import Plan, Store
from anabranch.backends.native.lowering import Lowering
from anabranch.backends.native.steps import Block, Code, Kernel, Step, buffer_number

_SPLIT_COST = 10_000  # Estimated nanoseconds above which a kernel is offered to the thread pool.
# Each byte that has to move from one core's cache to another's raises that, up to what a cache is likely to hold.
_COST_OF_A_BYTE, _CACHED_BYTES = 0.6, 1 << 18


def finish_kernels(function: Block, low: Lowering) -> None:
    """Fuse the kernels of a function, add their C to the library, and leave calls in their places."""
    fusion.fuse(function)
    blocks = [function, *(block for step in function.walk() for block in step.blocks)]
    mentions = Counter(number for step in function.walk() for number in set(map(buffer_number, step.tokens())))
    for block in blocks:
        steps: dict[Step, Plan | None] = {}
        with low.inside(block):
            for step in block.steps:
                if isinstance(step, Kernel):
                    steps |= _planned(step, mentions, low)
                elif step.name != "reserve" or mentions[step.makes[0].number] > 1:
                    steps[step] = None
        shared = _worth_sharing(steps)
        block.steps = [_call(step, plan, step in shared, low) if plan else step for step, plan in steps.items()]


def _planned(kernel: Kernel, mentions: Counter[int | None], low: Lowering) -> dict[Step, Plan]:
    """The kernel without the outputs that nothing else reads, after any copies that it would rather read."""
    unread = {buffer.data for buffer in kernel.allocates if mentions[buffer.number] == 1}
    outputs = [out for out in kernel.outputs if not (isinstance(out, Store) and out.pointer in unread)]
    if not outputs:
        return {}
    plan = Plan(kernel.axes, outputs)
    made: dict[Step, Plan] = {}
    loads: dict[Expr, Expr] = {}
    for load, axes in plan.copies().items():
        copy = low.empty(load.dtype, [size for _, size in axes])
        address, pointer = copy.address(tuple(poly.variable(name) for name, _ in axes)), copy.buffer.data
        # A variable that the plan has joined with the next stays 0 in the copy's own kernel.
        source = poly.linear(load.address, plan.joined.__contains__)[0]
        store = Store(pointer, address, Expr("load", load.dtype, detail=load.detail, address=source))
        made[replace(kernel, axes=axes, outputs=[store], allocates=[copy.buffer], changes=[])] = Plan(axes, [store])
        loads[load] = Expr("load", load.dtype, detail=pointer, address=plan.unjoined(address))
    if loads:
        outputs = [replace(out, value=expressions.substitute(out.value, loads)) for out in outputs]
        plan = Plan(kernel.axes, outputs)
    allocates = [buffer for buffer in kernel.allocates if buffer.data not in unread]
    return made | {replace(kernel, outputs=outputs, allocates=allocates): plan}


def _time(plan: Plan) -> float | None:
    """The estimate, if the sizes are known. It assumes that each step of a reduction waits for the last."""
    total, unit = plan.work
    is_plain = not any(node.kind in expressions.SLOW for node in plan.nodes)
    return total / unit / (plan.interleaved(False)[1] if is_plain else 1) if isinstance(total, int) else None


def _worth_sharing(steps: dict[Step, Plan | None]) -> set[Step]:
    """The kernels whose work outweighs the memory that they would exchange with steps which one thread runs."""
    kernels = {step: plan for step, plan in steps.items() if plan and isinstance(step, Kernel) and not step.alone}
    work: dict[Step, float | None] = {
        step: _time(plan) for step, plan in kernels.items() if plan.axes and not plan.scattered
    }
    margins = {step: time - _SPLIT_COST for step, time in work.items() if time is not None}
    shared = {step for step in work if margins.get(step, 0) >= 0}
    fresh = {buffer.data: buffer.size for step in steps for buffer in step.allocates if isinstance(buffer.size, int)}
    used = {step: fusion.names_in(step) & fresh.keys() for step, plan in steps.items() if plan or step.timed}
    while True:
        alone = set().union(*(names for step, names in used.items() if step not in shared and not step.shares))
        moved = {step: sum(fresh[name] for name in used[step] & alone) for step in shared & margins.keys()}
        losing = {step for step, size in moved.items() if min(size, _CACHED_BYTES) * _COST_OF_A_BYTE > margins[step]}
        if not losing:
            return shared
        shared -= losing


def _call(kernel: Step, plan: Plan, splits: bool, low: Lowering) -> Step:
    writer = KernelWriter(plan, splits)
    name = routines.add(low.routines, writer.write())
    return Code(
        [f"{name}((ab_word[]){{{', '.join(writer.arguments)}}});"],
        name=kernel.name,
        locations=kernel.locations,
        allocates=kernel.allocates,
        changes=kernel.changes,
        guards=kernel.guards,
        cost=plan.cost(),
        shares=not plan.scattered,
        timed=True,
    )
