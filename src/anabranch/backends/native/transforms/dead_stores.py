"""Dead store elimination: drops the buffers that nothing reads, such as those that fusion keeps in registers.

kernel i0 < 8: m1[i0] = exp(m0[i0])       ->    kernel i0 < 8: m2[i0] = exp(m0[i0]) * 2.0
               m2[i0] = exp(m0[i0]) * 2.0
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block


def remove_dead_stores(function: Block, program: loops.Program) -> None:
    mentions = Counter(symbol for statement in loops.walk(function) for symbol in statement.access.symbols)
    for block in loops.all_blocks(function):
        block[:] = filter(None, (_needed_part(statement, mentions) for statement in block))


def _needed_part(statement: loops.Statement, mentions: Counter[loops.Symbol]) -> loops.Statement | None:
    match statement:
        case loops.Assign([(loops.Own(buffer), None)]) if mentions[buffer] == 1:
            return None
        case loops.Kernel(_, outputs) if unread := {buffer for buffer in statement.allocates if mentions[buffer] == 1}:
            outputs = [out for out in outputs if not (isinstance(out, loops.Store) and out.buffer in unread)]
            allocates = [buffer for buffer in statement.allocates if buffer not in unread]
            return replace(statement, outputs=outputs, allocates=allocates) if outputs else None
    return statement
