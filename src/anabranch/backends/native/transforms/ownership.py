"""Ownership: follows blocks from slot to slot, so that a loop which keeps one never moves it or asks who holds it.

    new m1[32]; kernel_0(m1)                        new m1[32]; kernel_0(m1)
    data m2 = writable(own m2 from move m1, m1, 32)   ->    own m2, data m2 = move m1, m1

After that, m1 and m2 can have the same slot, and the move takes no code.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer, routines


def _whole_moves(statement: loops.Statement) -> list[tuple[Buffer, Buffer]]:
    """Its hand-overs that leave no other count behind."""
    takes = statement.access.takes
    return [(x, to) for x, to in statement.handovers() if x in statement.moves and takes.count(x) == 1]


def _is_claim(statement: loops.Statement) -> bool:
    return isinstance(statement, loops.Call) and statement.routine is routines.WRITABLE


def skip_copies_on_write(function: Block, program: loops.Program) -> None:
    """A block that comes only from allocations and copies on write, and is never shared or lent, has one owner."""
    onward: dict[Buffer, list[Buffer]] = defaultdict(list)
    doubtful: set[Buffer] = set()
    for statement in loops.walk(function):
        access, moves = statement.access, _whole_moves(statement)
        shared = (x for x in access.takes if x not in statement.moves or access.takes.count(x) > 1)
        doubtful.update(access.borrows, shared)
        if not _is_claim(statement):
            doubtful |= set(access.fills).difference(statement.allocates, (to for _, to in moves))
            for source, to in moves:
                onward[source].append(to)
    waiting = list(doubtful)
    while waiting:
        found = set(onward.pop(waiting.pop(), ())) - doubtful
        doubtful |= found
        waiting += found
    for block in loops.all_blocks(function):
        for place, statement in enumerate(block):
            if _is_claim(statement) and any(source not in doubtful for source, _ in _whole_moves(statement)):
                block[place] = _as_move(statement)


def _as_move(claim: Any) -> loops.Assign:
    own, pointer, _ = claim.arguments
    pairs = (loops.Own(own.buffer), loops.Take(own.source)), (claim.result, pointer)
    return loops.Assign(pairs, moves=claim.moves, live=claim.live, **claim.origin)


def _connected(pairs: list[tuple[Buffer, Buffer]]) -> dict[Buffer, set[Buffer]]:
    """For each buffer, all that a chain of pairs links it to."""
    found = {buffer: {buffer} for pair in pairs for buffer in pair}
    for pair in pairs:
        smaller, larger = sorted((found[buffer] for buffer in pair), key=len)
        if smaller is not larger:
            larger |= smaller
            found.update(dict.fromkeys(smaller, larger))
    return found


def share_slots(function: Block, program: loops.Program) -> None:
    """Give a buffer the slot of the one that it takes over, unless the two are ever needed at once."""
    # Tasks tell buffers apart by their slots.
    if any(isinstance(statement, loops.Parallel) for statement in loops.walk(function)):
        return
    moves = {statement: _whole_moves(statement) for statement in loops.walk(function)}
    pairs = [pair for found in moves.values() for pair in found]
    related = _connected(pairs)
    rivals: dict[Buffer, set[Buffer]] = defaultdict(set)
    for statement, own_moves in moves.items():
        fills = statement.access.fills
        for made in (made for made in fills if made in related):
            for other in (related[made] & statement.live) - {made}:
                if (other, made) not in own_moves or other in fills:
                    rivals[made].add(other)
                    rivals[other].add(made)
    groups = {buffer: [buffer] for buffer in related}
    for first, second in pairs:
        if groups[first] is not groups[second] and all(rivals[x].isdisjoint(groups[second]) for x in groups[first]):
            both = groups[first] + groups[second]
            groups.update(dict.fromkeys(both, both))
    for buffer, group in groups.items():
        buffer.home = group[0]
