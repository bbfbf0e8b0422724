"""Outlining: plans the loops of each kernel, decides whether threads share them, and makes them a procedure.

    kernel i0 < n: m1[i0] = m0[i0] * 2.0      ->    kernel_0(n, m0, 2.0, m1)

A kernel that would gather the same elements many times first gets a copy which has them side by side.
"""

from __future__ import annotations

from dataclasses import replace

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Expr, affine, expressions
from anabranch.backends.native.target import Target
from anabranch.backends.native.transforms.loop_nests import as_launch


def outline_kernels(function: Block, program: loops.Program) -> None:
    for block in loops.all_blocks(function):
        plans: dict[loops.Statement, loops.Plan | None] = {}
        for statement in block:
            plans |= _planned(statement, program) if isinstance(statement, loops.Kernel) else {statement: None}
        shared = _worth_sharing(plans, program.target)
        block[:] = [as_launch(each, plan, each in shared, program) if plan else each for each, plan in plans.items()]


def _planned(kernel: loops.Kernel, program: loops.Program) -> dict[loops.Statement, loops.Plan | None]:
    """The kernel, after any copies that it would rather read."""
    plan = loops.Plan(kernel.axes, kernel.outputs, program.target)
    made: dict[loops.Statement, loops.Plan | None] = {}
    loads: dict[Expr, Expr] = {}
    for load, axes in plan.copies().items():
        copy, shape = program.buffer(load.dtype), [size for _, size in axes]
        copy.size = expressions.saturating_product([load.dtype.itemsize, *shape])
        address = affine.dot([axis.size for axis, _ in axes], affine.dense_strides(shape))
        # An axis that the plan has joined with the next stays 0 in the copy's own kernel.
        source = affine.linear(load.address, plan.joined.__contains__)[0]
        stores = [loops.Store(copy, address, expressions.load(load.detail, source))]
        made[replace(kernel, axes=axes, outputs=stores, allocates=[copy])] = loops.Plan(axes, stores, program.target)
        loads[load] = expressions.load(copy, plan.unjoined(address))
    if loads:
        outputs = [replace(out, value=expressions.substitute(out.value, loads)) for out in kernel.outputs]
        kernel, plan = replace(kernel, outputs=outputs), loops.Plan(kernel.axes, outputs, program.target)
    return made | {kernel: plan}


def _time(plan: loops.Plan) -> float | None:
    """The estimate, if the sizes are known. It assumes that each step of a reduction waits for the last."""
    total, unit = plan.work
    is_plain = not any(node.kind in expressions.SLOW for node in plan.nodes)
    return total / unit / (plan.jammed(False, plan.lanes)[1] if is_plain else 1) if isinstance(total, int) else None


def _worth_sharing(plans: dict[loops.Statement, loops.Plan | None], target: Target) -> set[loops.Statement]:
    """The kernels whose work outweighs the memory that they would exchange with statements which one thread runs."""
    kernels = {
        each: plan for each, plan in plans.items() if plan and isinstance(each, loops.Kernel) and not each.is_short
    }
    work: dict[loops.Statement, float | None] = {each: _time(plan) for each, plan in kernels.items() if plan.may_split}
    gains = {each: time - target.thread_hand_off for each, time in work.items() if time is not None}
    shared = {each for each in work if gains.get(each, 0) >= 0}
    fresh = {buffer: buffer.size for each in plans for buffer in each.allocates if isinstance(buffer.size, int)}
    used = {each: fresh.keys() & each.access.symbols.keys() for each, plan in plans.items() if plan or each.is_timed}
    while True:
        alone = set().union(*(found for each, found in used.items() if each not in shared and not each.is_threaded))
        moved = {each: sum(fresh[buffer] for buffer in used[each] & alone) for each in shared & gains.keys()}
        losses = {each: min(size, target.second_cache) * target.byte_between_cores for each, size in moved.items()}
        losing = {each for each, loss in losses.items() if loss > gains[each]}
        if not losing:
            return shared
        shared -= losing
