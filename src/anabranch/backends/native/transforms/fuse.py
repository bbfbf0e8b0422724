"""Loop fusion: joins kernels over the same axes, so that a value with several readers stays in registers.

Lazy tensors have already fused each value that has one reader into that reader.

    kernel i0 < 8: m1[i0] = exp(m0[i0])       ->    kernel i0 < 8: m1[i0] = exp(m0[i0])
    kernel i0 < 8: m2[i0] = m1[i0] * 2.0                           m2[i0] = exp(m0[i0]) * 2.0
"""

from __future__ import annotations

from dataclasses import replace

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer, Var, expressions

_LOOK_BACK, _MOST_OUTPUTS, _MOST_NODES = 24, 12, 120


def fuse(function: Block, program: loops.Program) -> None:
    for block in loops.all_blocks(function):
        done: Block = []
        for statement in block:
            done.append(statement)
            place: int | None = len(done) - 1
            while place is not None and isinstance(kernel := done[place], loops.Kernel):
                place = _fuse_backwards(done, kernel, place)
        block[:] = done


def _fuse_backwards(block: Block, kernel: loops.Kernel, place: int) -> int | None:
    """Join a kernel with an earlier one, where that can sink to and this can rise to. Gives the place of the result."""
    for other in reversed(range(max(0, place - _LOOK_BACK), place)):
        earlier = block[other]
        if earlier.blocks and not _is_plain_branch(earlier):
            break
        if not isinstance(earlier, loops.Kernel) or earlier.axes != kernel.axes:
            continue
        meeting = next((at for at in range(other + 1, place) if _conflicts(block[at], earlier)), place)
        passed = block[meeting:place]
        is_held = any(kernel.access.changes or each in kernel.after or _conflicts(each, kernel) for each in passed)
        if not is_held and (both := _joined(earlier, kernel)):
            block[other : place + 1] = [*block[other + 1 : meeting], both, *passed]
            return meeting - 1
    return None


def _is_plain_branch(statement: loops.Statement) -> bool:
    """Whether it holds no loop and has no effect, so that only what it reads and writes keeps a kernel in place."""
    inside = loops.walk([statement])
    is_plain = not any(each.has_effect or isinstance(each, loops.While | loops.Try) for each in inside)
    return isinstance(statement, loops.If) and is_plain


def _conflicts(statement: loops.Statement, kernel: loops.Kernel) -> bool:
    """Whether either writes what the other uses. To take a buffer may be the first step to writing it."""
    ours, accesses = kernel.access, (inner.access for inner in loops.walk([statement]))
    for theirs in accesses:
        if ours.writes.keys() & theirs.symbols or ours.symbols.keys() & {*theirs.writes, *theirs.takes}:
            return True
    return False


def _joined(first: loops.Kernel, second: loops.Kernel) -> loops.Kernel | None:
    outputs = [*first.outputs, *second.outputs]
    is_scattered = any(isinstance(out, loops.Store) and out.is_scattered for out in outputs)
    if not first.axes or len(outputs) > _MOST_OUTPUTS or is_scattered:
        return None
    written, common = first.access.writes, [x for x in first.access.symbols if x in second.access.symbols]
    if not any(isinstance(x, Buffer) for x in common) or any(isinstance(x, Var) and x in written for x in common):
        return None
    stores = [out for out in first.outputs if isinstance(out, loops.Store) and out.combine == "set"]
    ready = {expressions.load(out.buffer, out.address): out.value for out in stores}
    later = expressions.walk(loops.roots(second.outputs))
    if any(node.kind == "load" and node.detail in written and node not in ready for node in later):
        return None
    if any(isinstance(out, loops.Store) and out.buffer in written and out.combine != "set" for out in second.outputs):
        return None
    rewritten = [replace(out, value=expressions.substitute(out.value, ready)) for out in second.outputs]
    if len(expressions.walk(loops.roots([*first.outputs, *rewritten]))) > _MOST_NODES:
        return None
    return loops.Kernel(
        first.axes,
        [*first.outputs, *rewritten],
        name=second.name,
        locations=tuple(dict.fromkeys([*second.locations, *first.locations])),
        allocates=[*first.allocates, *second.allocates],
        after=first.after | second.after,
    )
