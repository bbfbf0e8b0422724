"""Liveness: which buffers are on the stack, where each block is released, and which uses may move a count.

    new m1[4000]; kernel_0(m0, m1)                  new m1[4000]; kernel_0(m0, m1)
    new m2[4000]; kernel_1(m1, m2)            ->    new m2[4000]; kernel_1(m1, m2)
    return take m2, m2                              release m1
                                                    return move m2, m2

A slot is empty whenever its buffer is dead, so a failure frees everything by releasing every slot. An update that gets
the last count of a block finds itself the only owner, and writes in place.
"""

from __future__ import annotations

from collections.abc import Iterable

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer

_STACK_BUFFER = 4096  # Bytes.
_MAIN_STACK, _CALLED_STACK = 32768, 3072


def place_on_stack(function: Block, program: loops.Program) -> None:
    """Small buffers that nothing takes or borrows need no block."""
    statements = list(loops.walk(function))
    escaping = {buffer for each in statements for buffer in (*each.access.takes, *each.access.borrows)}
    left = _MAIN_STACK if function is program.functions[loops.MAIN] else _CALLED_STACK
    for buffer in dict.fromkeys(buffer for each in statements for buffer in each.allocates):
        if isinstance(buffer.size, int) and buffer.size <= min(_STACK_BUFFER, left) and buffer not in escaping:
            buffer.on_stack, buffer.owned = True, False
            left -= buffer.size + 64


def release_buffers(function: Block, program: loops.Program) -> None:
    _block(function, set())


def _owned(symbols: Iterable[loops.Symbol]) -> set[Buffer]:
    return {symbol for symbol in symbols if isinstance(symbol, Buffer) and symbol.owned}


def _releases(dead: set[Buffer]) -> Block:
    return [loops.Release(buffer, name="release") for buffer in sorted(dead, key=lambda buffer: buffer.name)]


def _block(block: Block, live: set[Buffer]) -> set[Buffer]:
    """Add releases, given what is live at the end. Gives what is live at the start."""
    backwards: Block = []
    for statement in reversed(block):
        dying = _nested(statement, live) if statement.blocks else _simple(statement, live)
        backwards += [*reversed(_releases(dying)), statement]
    block[:] = reversed(backwards)
    return live


def _simple(statement: loops.Statement, live: set[Buffer]) -> set[Buffer]:
    """Step `live` back over a statement, and give what to release after it."""
    access = statement.access
    made = _owned(access.fills)
    used = _owned([*access.takes, *access.borrows]) | (_owned(access.symbols) - made)
    unused = made - live
    if made:
        statement.live = frozenset(live | used | made)
    live -= made
    dying = used - live
    # Only an assignment takes its operands in a known order.
    once = (buffer for buffer in access.takes if isinstance(statement, loops.Assign) or access.takes.count(buffer) == 1)
    statement.moves = frozenset(dying.intersection(once).difference(access.borrows))
    live |= used
    return unused | (dying - statement.moves)


def _nested(statement: loops.Statement, live: set[Buffer]) -> set[Buffer]:
    if isinstance(statement, loops.If):
        starts = [_block(side, set(live)) for side in statement.blocks]
        live.clear()
        live.update(*starts, _owned(statement.access.symbols))
        dying = set()
    else:
        inside = [each.access for each in loops.walk(statement.blocks[0])]
        outer = _owned(x for access in inside for x in access.symbols).difference(*(access.fills for access in inside))
        dying = outer.union(statement.carried if isinstance(statement, loops.While) else ()) - live
        live |= dying
        starts = [_block(statement.blocks[0], set(live))]
    for block, start in zip(statement.blocks, starts, strict=True):
        block[:0] = _releases(live - start)
    return dying
